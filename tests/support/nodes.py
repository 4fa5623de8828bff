"""Two nodes on one machine, each with Paddle's real launcher."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.runs import ROOT, RUN_RL

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def nodes():
    """Two network namespaces of this test's own, joined by a cable."""
    names = [f"prl{os.getpid()}n{node}" for node in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs `ip` and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {one}" for one in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@contextmanager
def launched(nodes, config, folders, wrapper=(), script=RUN_RL):
    """`wrapper` is a command that runs the launcher."""
    launchers = []
    for node, (name, folder) in enumerate(zip(nodes, folders, strict=True)):
        options = f"--nnodes 2 --master {ADDRESSES[0]}:8090 --rank {node} --host {ADDRESSES[node]} --nproc_per_node 1"
        command = ["ip", "netns", "exec", name, *wrapper, sys.executable, "-m", "paddle.distributed.launch"]
        with open(folder / f"node-{node}.txt", "w") as log:
            launchers.append(
                subprocess.Popen(
                    [*command, *options.split(), "--log_dir", f"log-{node}", script, config],
                    cwd=folder,
                    env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": str(ROOT)},
                    stdout=log,
                    stderr=log,
                )
            )
    try:
        yield launchers
    finally:
        for launcher in launchers:
            kill_with_children(launcher)


def kill_with_children(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
