import os

from tests.support.layouts import expected, models  # noqa: F401
from tests.support.mixtures import mixtures  # noqa: F401
from tests.support.nodes import nodes  # noqa: F401

# A plug-in is loaded with Paddle and then becomes the default device, so these need a process of their own.
# test_on_device.py starts one for each file.
collect_ignore = [] if "CUSTOM_DEVICE_ROOT" in os.environ else ["on_device"]
