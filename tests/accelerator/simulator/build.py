"""Builds the plug-in if its sources or Paddle have changed, and prints the folder that holds it."""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]


def compiler(*arguments):
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *map(str, arguments)]
    try:
        subprocess.run(command, check=True, stdout=sys.stderr)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"The simulated accelerator did not build. It needs a C++17 compiler, c++ or the one in CXX. {error}")


def build(paddle, library):
    headers = ["-isystem", paddle / "include", "-isystem", paddle / "include" / "third_party"]
    with tempfile.TemporaryDirectory(dir=library.parent.parent) as scratch:

        def compile_one(source):
            compiled = Path(scratch) / f"{source.stem}.o"
            level = "-O3" if source.stem in ("kernels", "fused") else "-O0"  # the rest does no arithmetic to speak of
            compiler(*FLAGS, level, *headers, "-c", source, "-o", compiled)
            return compiled

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cc"))))
        # No path to Paddle's libraries is kept: it has loaded them before the plug-in, in whichever environment.
        linked = Path(scratch) / library.name
        compiler("-shared", *objects, "-o", linked, f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon")
        linked.replace(library)


def main():
    paddle = find_spec("paddle")
    if paddle is None:
        sys.exit(f"{sys.executable} has no Paddle. Activate an environment in which `pip install '.[cpu]'` has run.")
    digest = hashlib.sha256(repr((FLAGS, version("paddlepaddle"))).encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_rl"
    library = cache / f"simulator-{digest.hexdigest()[:16]}" / "libsim.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.parent.with_suffix(".lock")):
        if not library.exists():
            print("Building the simulated accelerator. This happens once.", file=sys.stderr)
            build(Path(paddle.origin).parent, library)
    print(library.parent)


if __name__ == "__main__":
    main()
