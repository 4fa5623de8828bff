"""`python -m tests.accelerator.late_clock SCRIPT…` or `… -m MODULE…`: the watchdog's limit waits for `start`.

A test starts it at the moment of its fault, so the healthy work before may take any time.
"""

import runpy
import sys

from paddle_rl.parallel.watchdog import Watchdog

_configure, _asked = Watchdog.configure, []


def hold():
    def remember(watchdog, stall_seconds, log=None):
        _asked[:] = watchdog, stall_seconds, log
        stop()

    Watchdog.configure = remember


def start():
    """With the limit that the job asked for. Rank 0's counts."""
    _configure(*_asked)


def stop():
    watchdog, _, log = _asked
    _configure(watchdog, None, log)


def with_late_clock(command):
    return [command[0], "-m", "tests.accelerator.late_clock", *command[1:]]


if __name__ == "__main__":
    from tests.accelerator import late_clock  # the copy that the job's rewards import

    late_clock.hold()
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
