"""Starting commands on the simulated devices, from a test process that has none."""

import os
import sys
from pathlib import Path

from tests.support.runs import RUN_RL, fork_ranks, free_port, run_command, write_config

# The harness builds for the `python` on the path, which must be this one.
HARNESS = ["env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}", str(Path(__file__).with_name("run"))]


def simulate(command, timeout=600, **environment):
    """Returns (status, output). A rank may wait for a slow peer for as long as the command may run."""
    environment.setdefault("SIM_DEADLINE_SECONDS", timeout)
    return run_command([*HARNESS, *map(str, command)], timeout, **environment)


def launcher(ranks, folder):
    """Paddle's own, on loopback. What it is to run comes after."""
    options = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{free_port()}", "--log_dir", str(folder / "log")]
    return [sys.executable, "-m", "paddle.distributed.launch", *options, "--devices", ",".join(map(str, range(ranks)))]


def training(ranks, *configs):
    """The command that trains the configs in turn."""
    return (
        [sys.executable, RUN_RL, write_config(*configs)] if len(configs) == ranks == 1 else fork_ranks(ranks, configs)
    )


def train_on_devices(ranks, *configs, **environment):
    status, output = simulate(training(ranks, *configs), **environment)
    assert status == 0, f"status {status}: {output[-6000:]}"
    runs = [Path(config["output_dir"]) for config in configs]
    assert all("Device sim:0" in (run / "train.log").read_text() for run in runs)
    return runs
