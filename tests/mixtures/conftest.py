from tests.support.kernels import each_implementation  # noqa: F401
from tests.support.mixtures import mixtures  # noqa: F401
