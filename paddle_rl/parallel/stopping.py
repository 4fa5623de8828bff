"""Stops at which all ranks agree, so that they can still write a checkpoint together."""

import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from paddle_rl.errors import PaddleRLError, RunStopped
from paddle_rl.parallel.ranks import Ranks

logger = logging.getLogger(__name__)


class AgreedStop(RunStopped):
    """Raised on every rank at once, with the weights as they were after the last complete step."""


class Interrupted(AgreedStop):
    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. The same command continues the run.")
        self.exit_status = 128 + signal_number


@contextmanager
def agreeing(world: Ranks) -> Iterator[None]:
    """Collective. Turns an error on any rank into an `AgreedStop` on all. Ranks must exchange nothing inside it."""
    if world.ranks == 1:
        yield
        return
    failure = None
    cause: BaseException | None = None
    try:
        yield
    except KeyboardInterrupt:  # the second Ctrl-C does not wait
        raise
    except PaddleRLError as error:
        failure = (str(error), error.exit_status)
        cause = error
    except BaseException as error:
        failure = (f"Rank {world.rank} failed:\n{traceback.format_exc()}", 1)
        cause = error
    failures = [one for one in world.gather(failure) if one]
    if failures:
        raise agreed_stop(*failures[0]) from cause


def agreed_stop(message: str, exit_status: int) -> AgreedStop:
    stop = AgreedStop(message)
    stop.exit_status = exit_status
    return stop


class Signals:
    """Inside this context, Ctrl-C and SIGTERM are only noted. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received = 0  # may also be set for a signal that another rank has had
        self._own = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._own == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self._own = number
        # From a thread of its own: the interrupted code may hold the display's lock.
        message = "Stopping after a checkpoint. Ctrl-C again leaves without one."
        threading.Thread(target=logger.warning, args=(message,), daemon=True).start()
