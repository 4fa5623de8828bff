"""What partial rollout saves on a long tail of lengths, and what a generating rank gains beside a training rank.

python benchmarks/asynchrony.py {tail,overlap} [--steps N]

`tail` counts decoding steps on a tiny random model whose responses end at random. `overlap` times SmolLM2-135M-Instruct
on two ranks of one thread each, and needs two idle cores.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, quantiles

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.agents import write_calling_model
from tests.support.runs import read_rows, run_ranks, settings, train

TOKENS = 128  # at which generating and training take about equally long


def tail(folder, steps):
    model = write_calling_model(folder / "model", words=[f"<{number}>" for number in range(60)])
    whole = None
    for partial in None, 128, 64, 32:
        rollout = {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 1024, "partial_tokens": partial}
        changes = {"rollout": rollout | {"max_sequences": 1024}, "optimizer": {"lr": 1e-6}, "train": {"steps": steps}}
        run = train(settings(folder / str(partial), model, **changes))
        rows, lengths = read_rows(run), [row["tokens"] for row in read_rows(run, "samples.jsonl")]
        cost = 1000 * sum(row["rollout/decode_steps"] for row in rows) / sum(lengths)
        whole = whole or cost
        print(
            f"partial_tokens {partial}: {cost:.1f} decoding steps for 1,000 trained tokens ({cost / whole:.2f}×); "
            f"staleness {fmean(row['rollout/staleness'] for row in rows):.1f}; lengths: median {median(lengths):.0f}, "
            f"99th percentile {quantiles(lengths, n=100)[-1]:.0f}, longest {max(lengths)}"
        )


def overlap(folder, steps):
    def run(name, staleness, rollout_ranks):
        rollout = {"prompts_per_step": 2, "samples_per_prompt": 4, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        config = settings(
            folder / name,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            algorithm={"kl_coef": 0},
            data={"train": "task:word_problems"},
            rollout=rollout | {"staleness": staleness},
            optimizer={"lr": 1e-6},
            train={"steps": steps, "save_optimizer": False},
            parallel={"rollout_ranks": rollout_ranks},
        )
        status, output = run_ranks(2, [config], timeout=None)
        if status:
            sys.exit(output)
        rows = read_rows(folder / name)[1:]  # the first step fills the buffer
        parts = [key for key in rows[0] if key.startswith("time/")]
        print(f"{name}: " + ", ".join(f"{key[5:]} {median(row[key] for row in rows):.2f} s" for key in parts))
        return median(row["time/step"] for row in rows)

    in_turns, side_by_side = run("in turns", 0, 1), run("side by side", 1, 1)
    print(f"side by side is {in_turns / side_by_side:.2f} times as fast")
    run("both ranks do both", 0, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["tail", "overlap"])
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "tail":
            tail(Path(scratch), arguments.steps or 40)
        else:
            overlap(Path(scratch), arguments.steps or 6)


if __name__ == "__main__":
    main()
