"""One side, in a process of its own."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from paddle_rl.kernels.cpu.memory import GLIBC_TUNABLES

CHECKOUT = Path(__file__).resolve().parents[2]


class Worker:
    def __init__(self, side: str, python: str | None, work: dict[str, Any], checkout: Path = CHECKOUT) -> None:
        """The side "release" is the side "ours" of another `checkout`."""
        self.peak_memory = 0  # resident bytes
        self._side, self._folder = side, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "output.log"
        self._socket, theirs = socket.socketpair()
        self._stream = self._socket.makefile("rw")
        # Importing paddle_rl put the thread count in the environment. Both sides get that and our allocator settings.
        environment = {"GLIBC_TUNABLES": GLIBC_TUNABLES, **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join([str(checkout / "benchmarks"), str(checkout)])
        module = "speed_parts.peer" if side == "peer" else "speed_parts.ours"
        command = [python or sys.executable, "-m", module, str(theirs.fileno())]
        with theirs, self._log.open("w") as log:
            self._process = psutil.Popen(
                command, cwd=checkout, env=environment, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )
        print(json.dumps({**work, "output_dir": f"{self._folder.name}/run"}), file=self._stream, flush=True)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.wait()
        self._stream.close()
        self._socket.close()
        self._folder.cleanup()

    def step(self) -> dict[str, Any]:
        print("go", file=self._stream, flush=True)
        return self.receive()

    def receive(self) -> dict[str, Any]:
        while not select.select([self._socket], [], [], 0.05)[0]:
            self.peak_memory = max(self.peak_memory, self._process.memory_info().rss)
        line = self._stream.readline()
        if not line:
            self._process.wait()
            raise SystemExit(f"{self._log.read_text(errors='replace')[-4000:]}\nThe side '{self._side}' failed.")
        message, own_peak = json.loads(line)
        self.peak_memory = max(self.peak_memory, own_peak)
        return message


def run_quickstart(checkout: Path, overrides: list[str]) -> dict[str, Any]:
    """A checkout's own quickstart as a user runs it: loading, evaluating, saving and exporting count."""
    with tempfile.TemporaryDirectory() as folder:
        output, log_path = Path(folder) / "run", Path(folder) / "output.log"
        command = [sys.executable, "tools/run_rl.py", "configs/quickstart.yaml", f"output_dir={output}", *overrides]
        started = time.perf_counter()
        with log_path.open("w") as log:
            process = subprocess.Popen(command, cwd=checkout, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{log_path.read_text(errors='replace')[-4000:]}\nThe quickstart of {checkout} failed.")
        rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return {
        "seconds": seconds,
        "tokens": sum(row.get("tokens/generated", 0) for row in rows),
        "phases": {name: sum(row.get(f"time/{name}", 0) for row in rows) for name in ("rollout", "update")},
        "accuracies": [row["eval/accuracy"] for row in rows if "eval/accuracy" in row],
        "peak_memory": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def run_host(side: str, checkout: Path, steps: int) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("host.py")), side, str(steps)]
    # Without the CPU's kernels nothing tunes the allocator, as on a GPU.
    environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "PADDLE_RL_KERNELS": "portable"}
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{result.stderr[-4000:]}\nThe side '{side}' failed.")
    return json.loads(result.stdout.splitlines()[-1])
