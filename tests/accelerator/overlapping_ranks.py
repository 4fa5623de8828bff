"""`fork_ranks`, where rank 0 notes in `<config>.passes.json` how many collectives began inside each backward pass."""

import json
import os
import runpy
import sys
from pathlib import Path

from tests.support import fork_ranks  # isort: skip - it sets the environment before Paddle is imported

import paddle

from paddle_rl.training.learner import Learner
from tests.accelerator.controls import counting

passes, configs = [], iter(sys.argv[2:])


def backward(loss, backward=paddle.Tensor.backward):
    with counting() as counted:
        backward(loss)
    passes.append(counted["collectives"])


def apply_gradients(learner, rates, apply_gradients=Learner.apply_gradients):
    """Each job makes one update."""
    notes = Path(next(configs)).with_suffix(".passes.json")
    if os.environ["PADDLE_TRAINER_ID"] == "0":
        notes.write_text(json.dumps({"passes": passes, "buckets": len(learner.role.shards.buckets)}))
    passes.clear()
    return apply_gradients(learner, rates)


if __name__ == "__main__":
    paddle.Tensor.backward, Learner.apply_gradients = backward, apply_gradients
    runpy.run_path(fork_ranks.__file__, run_name="__main__")
