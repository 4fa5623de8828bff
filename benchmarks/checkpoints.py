"""For how long a save holds up training, with a buffer that takes all of it, half of it, and nothing.

    python benchmarks/checkpoints.py [--layers 8] [--hidden 1024] [--saves 5] [--folder DIR]

Each is a real run, in which one save ends before the next is timed. The disk matters, so `--folder` names it.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_rl import Trainer, load_config
from paddle_rl.run.saving import Saver
from tests.support.tiny import write_tiny_model


def measure(run: Path, model: Path, saves: int, buffer_gib: float) -> list[float]:
    """The seconds for which each save but the final one held up the run."""
    config = {
        "method": "sft",
        "output_dir": str(run),
        "actor": {"path": str(model)},
        "data": {"train": [{"prompt": "1", "response": "2"}]},
        "train": {"steps": saves + 1, "batch_size": 1, "save_every": 1, "save_buffer_gib": buffer_gib},
        "logging": {"loggers": []},
    }
    seconds, save = [], Saver.save

    def timed(saver: Saver, roles: Any, progress: Any, buffer: Any, *, in_background: bool) -> None:
        saver.finish()  # as it would have during the steps of a longer run
        start = time.perf_counter()
        save(saver, roles, progress, buffer, in_background=in_background)
        if in_background and progress.step:  # step 0 needs no checkpoint
            seconds.append(time.perf_counter() - start)

    with patch.object(Saver, "save", timed):
        Trainer(load_config(config)).train()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--saves", type=int, default=5, help="of each kind")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()
    shape = {"hidden_size": args.hidden, "intermediate_size": 4 * args.hidden, "num_attention_heads": args.hidden // 64}
    lines = []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        model = write_tiny_model(Path(folder) / "model", scale=0.02, num_hidden_layers=args.layers, **shape)
        gib = 3 * (model / "model.safetensors").stat().st_size / 2**30  # the weights and two moments
        for share in 1.0, 0.5, 0.0:
            with tempfile.TemporaryDirectory(dir=folder) as run:
                seconds = measure(Path(run), model, args.saves, share * gib)
            spread = f"from {min(seconds):.2f} to {max(seconds):.2f} s"
            lines.append(f"A buffer for {share:.0%} of {gib:.2f} GiB: median {median(seconds):.2f} s, {spread}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
