"""How a rank leaves: without the native teardown that can abort it, and with nothing else lost."""

import platform
import subprocess
import sys

import pytest

# `abort` as a C exit handler stands in for the teardown, whose real fault shows only now and then.
PROGRAM = """
import atexit, ctypes, sys
from paddle_rl.parallel import world

libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
atexit.register(print, "Python's handlers ran")
atexit.register(world._skip_native_destructors)
sys.exit(3)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs on_exit")
def test_native_teardown_is_skipped_and_status_and_output_are_kept():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (3, "Python's handlers ran\n")
