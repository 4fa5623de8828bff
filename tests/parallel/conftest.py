from tests.support.layouts import expected, models  # noqa: F401
from tests.support.nodes import nodes  # noqa: F401
