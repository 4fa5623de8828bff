"""Jobs on a mixture and on a mixture with delta nets, and their results in one CPU process."""

import shutil
from pathlib import Path

import pytest

from tests.support.layouts import ADAFACTOR
from tests.support.runs import SENSITIVE_OPTIMIZER, assert_equivalent_runs, merged, settings, train
from tests.support.tiny_families import write_tiny_hybrid, write_tiny_mixture

# What each job changes, and its model. In "idle", the second of two expert ranks never gets a token.
JOBS = {
    "idle": ("mixture", {"actor": {"recompute": True}}),
    "ppo": ("hybrid", {"algorithm": {"name": "ppo"}, "train": {"mini_batch_prompts": 3}}),
    "lora": ("hybrid", {"actor": {"lora": {"rank": 3}, "recompute": True}, "optimizer": {"lr": 0.1}}),
    "nf4": ("hybrid", {"actor": {"lora": {"rank": 3}, "quantization": "nf4"}, "optimizer": {"lr": 0.1}}),
    "adafactor": ("hybrid", {}),
}
FOR_STAGE_3 = ["idle", "ppo"]  # which takes neither LoRA nor Adafactor


class MixtureJobs:
    def __init__(self, folder):
        self._folder, self._expected = folder, {}
        self.models = {
            "mixture": write_tiny_mixture(folder / "mixture", unwanted=range(4, 8)),
            # A random delta net's output comes close to zero, where its norm would magnify rounding a thousandfold.
            "hybrid": write_tiny_hybrid(folder / "hybrid", tie_word_embeddings=False, rms_norm_eps=1e-3),
        }

    def job(self, name, folder, **changes):
        model, own = JOBS[name]
        common = {
            "dtype": "float32",
            "optimizer": ADAFACTOR if name == "adafactor" else SENSITIVE_OPTIMIZER,
            "algorithm": {"kl_coef": 0.05},
            "train": {"save_every": 1, "keep_checkpoints": 3},
        }
        return settings(folder / name, self.models[model], **merged(merged(common, own), changes))

    def under(self, parallel, folder, names):
        """Small buckets and micro-batches, so that there are many of each, and filler."""
        changes = {"parallel": {**parallel, "bucket_mb": 0.02}, "train": {"micro_batch_tokens": 80}}
        return [self.job(name, folder, **changes) for name in names]

    def expected(self, name):
        if name not in self._expected:
            self._expected[name] = train(self.job(name, self._folder / "one-process", device="cpu"))
        return self._expected[name]

    def assert_as_one_process(self, runs):
        for run in runs:
            assert_equivalent_runs(run, self.expected(run.name), self.models[JOBS[run.name][0]])


@pytest.fixture(scope="session")
def mixtures(tmp_path_factory):
    return MixtureJobs(tmp_path_factory.mktemp("mixtures"))


def rewind(run, step):
    """As if the run had been killed after that step's checkpoint."""
    later = [path for path in Path(run).glob("checkpoints/step-*") if int(path.name.removeprefix("step-")) > step]
    for path in run / "final", *later:
        shutil.rmtree(path)
