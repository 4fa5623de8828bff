"""Paddle RL against its release, TRL and transformers on the same work. docs/results.md has the method.

python benchmarks/speed.py [A B C D E F G H ppo accuracy quickstart host] --peer-python PYTHON --gsm8k train.jsonl

Results accumulate in --results, so that works and sides can be measured one at a time.
"""

import argparse
import json
import os
import platform
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from speed_parts import report, works
from speed_parts.process import CHECKOUT, Worker, run_host, run_quickstart

from paddle_rl.environment import usable_cores

Result = dict[str, Any]

RELEASE = "5198269"
SIDES = ["ours", "release", "peer"]


def model_name(name: str) -> str:
    """The sides run in other folders."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("PADDLE_RL_TEST_DATA")
    parser.add_argument("works", nargs="*", default=list(works.TITLES), help=f"any of {', '.join(works.TITLES)}")
    parser.add_argument("--sides", nargs="*", default=SIDES, help=f"{', '.join(SIDES)}; none only redraws the report")
    parser.add_argument("--release", default=RELEASE, help="the commit of the side 'release'")
    parser.add_argument("--peer-python", default=os.environ.get("PADDLE_RL_PEER_PYTHON"), help="has trl and peft")
    parser.add_argument("--peer-micro-batch", type=int, help="sequences; by default a short probe finds the fastest")
    parser.add_argument("--gsm8k", type=Path, default=data and Path(data) / "gsm8k" / "train.jsonl")
    parser.add_argument(
        "--solutions",
        type=Path,
        default=data and Path(data) / "gsm8k_model_solutions.jsonl",
        help="for G: example_model_solutions.jsonl, published with GSM8K",
    )
    parser.add_argument("--model", type=model_name, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--mixture", type=model_name, default="ibm-granite/granite-3.1-1b-a400m-instruct", help="the model of E and F"
    )
    parser.add_argument("--steps", type=int, default=3, help="the median is reported")
    parser.add_argument("--accuracy", type=float, default=0.5, help="the goal of the work 'accuracy'")
    parser.add_argument("--toy", action="store_true", help="a few tokens only, to check the set-up")
    parser.add_argument("--results", type=Path, default=Path("runs/speed/speed.json"), help="the plot goes beside it")
    args = parser.parse_args()
    if unknown := {*args.works} - {*works.TITLES} or {*args.sides} - {*SIDES}:
        parser.error(f"unknown work or side: {', '.join(sorted(unknown))}")
    if "peer" in args.sides and not args.peer_python:
        parser.error("name an interpreter with torch, trl and peft in --peer-python, or pass --sides ours")
    if args.sides and not (args.gsm8k and args.gsm8k.is_file()):
        parser.error("give GSM8K's train.jsonl in --gsm8k")
    if args.sides and "G" in args.works and not (args.solutions and args.solutions.is_file()):
        parser.error("give GSM8K's example_model_solutions.jsonl in --solutions, or name other works than G")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def check_out(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        raise SystemExit(f"This clone lacks commit {commit}. Fetch its history, or pass --sides ours peer.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def measure(name: str, args: argparse.Namespace, checkouts: dict[str, Path]) -> dict[str, Result]:
    """The sides take their steps in turn, so that a slow spell of the machine falls on both."""
    work = works.describe(name, args)
    pythons = {side: args.peer_python if side == "peer" else None for side in checkouts}
    if "peer" in pythons and name != "D":
        work["peer_micro_batch"] = args.peer_micro_batch or probe_micro_batch(work, args.peer_python)
    results: dict[str, Result] = {}
    with ExitStack() as stack:
        workers = {}
        for side, python in pythons.items():
            workers[side] = stack.enter_context(Worker(side, python, work, checkouts[side]))
            results[side] = {**workers[side].receive(), "machine": describe_machine(), "toy": args.toy, "steps": []}
        for _ in range(work["steps"]):
            for side, worker in list(workers.items()):
                step = worker.step()
                print(f"{name}, {side}: {json.dumps(step)}", flush=True)
                results[side]["steps"].append(step)
                results[side].update(peak_memory=worker.peak_memory, goal=work.get("goal"))
                if step.get("accuracy", -1) >= args.accuracy:
                    del workers[side]
    return results


def measure_processes(name: str, args: argparse.Namespace, checkouts: dict[str, Path]) -> dict[str, Result]:
    """For the works in which each figure is a whole process's."""
    toy = ["train.steps=1", "data.eval.count=2", "rollout.prompts_per_step=1"] if args.toy else []
    results: dict[str, Result] = {side: {"toy": args.toy, "steps": []} for side in checkouts}
    for _ in range(args.steps):
        for side, checkout in checkouts.items():
            if name == "host":
                run = run_host(side, checkout, steps=1 if args.toy else 11)
            else:
                run = run_quickstart(checkout, [f"actor.path={args.model}", *toy])
                results[side]["peak_memory"] = max(run["peak_memory"], results[side].get("peak_memory", 0))
            print(f"{name}, {side}: {json.dumps(run)}", flush=True)
            results[side]["steps"].append(run)
    return results


def probe_micro_batch(work: works.Work, python: str) -> int:
    with Worker("peer", python, {**work, "kind": "probe"}) as worker:
        seconds = worker.receive()
    print(f"TRL's seconds per sequence, by micro-batch size: {seconds}", flush=True)
    return int(min(seconds, key=seconds.__getitem__))


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {os.environ['OMP_NUM_THREADS']} threads on {usable_cores()} cores"


def main() -> None:
    args = parse_arguments()
    args.results.parent.mkdir(parents=True, exist_ok=True)

    def saved() -> dict[str, dict[str, Result]]:
        return json.loads(args.results.read_text()) if args.results.exists() else {}

    with tempfile.TemporaryDirectory() as release:
        if "release" in args.sides:
            check_out(args.release, Path(release))
        for name in args.works if args.sides else []:
            sides = [side for side in args.sides if name not in works.LACKING[side]]
            checkouts = {side: Path(release) if side == "release" else CHECKOUT for side in sides}
            measured = (measure_processes if name in works.OF_PROCESSES else measure)(name, args, checkouts)
            results = saved()
            results.setdefault(name, {}).update(measured)
            args.results.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(saved()))
    report.plot(saved(), args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
