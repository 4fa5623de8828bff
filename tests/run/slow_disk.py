"""A reward that stalls the saving of checkpoints at one file operation, and kills its process a step later.

HOLD_AT is the number of that operation among those of the checkpoints' threads, on the rank in HOLD_RANK.
With FAIL_RANK the stall ends after three seconds, and that rank fails meanwhile.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import paddle

from tests.support.runs import varied_reward

is_held, operations, calls_since = threading.Event(), 0, 0


def hook(event, arguments):
    global operations
    is_ours = os.environ.get("PADDLE_TRAINER_ID", "0") == os.environ.get("HOLD_RANK", "0")
    if is_ours and event in ("open", "os.rename") and threading.current_thread().name == "checkpoint":
        operations += 1
        if operations == int(os.environ["HOLD_AT"]):
            is_held.set()
            threading.Event().wait(3 if "FAIL_RANK" in os.environ else None)


def reward(completion_ids, **_):
    """Five groups are more than a step has, so the weights have changed while the save was under way."""
    global calls_since
    calls_since += is_held.is_set()
    if calls_since > 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return varied_reward(completion_ids)


def failing_backward(loss, backward=paddle.Tensor.backward):
    """In the middle of work that the ranks share, once a checkpoint is begun."""
    if os.environ["PADDLE_TRAINER_ID"] == os.environ["FAIL_RANK"] and any(Path(os.environ["RUN"]).glob(".draft-*")):
        raise MemoryError
    backward(loss)


if "FAIL_RANK" in os.environ:
    paddle.Tensor.backward = failing_backward
if "HOLD_AT" in os.environ:
    sys.addaudithook(hook)
