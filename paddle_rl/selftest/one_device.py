"""The checks that each rank makes of its own device."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import numpy as np
import paddle

from paddle_rl.agents import SingleReply
from paddle_rl.config.schema import Config
from paddle_rl.device import current_device
from paddle_rl.kernels import ModelShape, guard, selection
from paddle_rl.models.loading import kernel_shape
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.storage import require_writes_through_views
from paddle_rl.parallel.world import Mesh
from paddle_rl.records import Prompt
from paddle_rl.rollout.generator import GroupRequest, LocalGenerator, sampling_of
from paddle_rl.run.plan import plan_models
from paddle_rl.selftest import runs, tiny_model
from paddle_rl.selftest.check import Check, CheckFailed, CheckSkipped
from paddle_rl.selftest.graphs import check_graphs
from paddle_rl.training.agreement import BOUNDS
from paddle_rl.training.plan import load_tokenizer
from paddle_rl.training.role import Role, RoleContext

REPORT_IT = "Attach the report to a bug report."
SUSPECT_DEVICE = (
    "Do not train on this device yet. Try again with PADDLE_RL_KERNELS=portable, and on another device: if that "
    "passes, a kernel or the hardware is at fault."
)
TINY_GAP = 0.03  # the tiny model's logits are small, so its rounding is far below the bound for real ones
ALL_OFFLOADS = ["frozen", "trained", "optimizer"]
TINY_SHAPE = ModelShape(tiny_model.HIDDEN, tiny_model.HEADS, tiny_model.KV_HEADS, tiny_model.HEAD_DIM)
# The others are those of Qwen2.5-1.5B and of a quarter of Qwen2.5-32B.
KERNEL_SHAPES = [TINY_SHAPE, ModelShape(1536, 12, 2, 128), ModelShape(5120, 10, 2, 128)]
QUESTIONS = [
    "A train covers 180 km in two and a half hours. What is its average speed? Reason step by step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Why is the sky blue by day, red at sunset and black at night? " * 4,
    "Tell a short story about a lighthouse keeper.",
]


class DeviceChecks:
    def __init__(self, trainer: runs.TinyTrainer, dtype: str) -> None:
        """`trainer` has a world of one rank. `dtype` is the one that users will train in."""
        self._trainer = trainer
        self._device = trainer.device
        self._dtype = dtype
        self._dtypes = list(dict.fromkeys(["float32", dtype]))

    def checks(self, model: str | None) -> Iterator[Check]:
        yield Check("device", self._check_device, REPORT_IT)
        yield from self._kernel_checks()
        for dtype in self._dtypes:
            measure = partial(self._measure_gap, str(self._trainer.model), runs.PROMPTS[:4], dtype, 80, TINY_GAP)
            yield Check(f"sampler against trainer, {dtype}", measure, SUSPECT_DEVICE)
        if self._device.has_graphs:
            check = partial(self._check_graphs, model or str(self._trainer.model))
            yield Check("graphs", check, f"Training falls back by itself, and is slower. {REPORT_IT}")
        reference = "the CPU" if self._device.is_accelerator else "portable kernels"
        yield Check(f"device against {reference}, float32", self._check_against_cpu, SUSPECT_DEVICE)
        if self._dtype != "float32":
            remedy = f"Set dtype=float32. {REPORT_IT}"
            yield Check(f"device against {reference}, {self._dtype}", self._check_gradients, remedy)
        yield Check("GRPO learns", self._check_learning, SUSPECT_DEVICE)
        yield Check("a stopped run resumes", self._check_resuming, f"Check the disk of TMPDIR. {REPORT_IT}")
        yield Check("offload", self._check_offload, f"Leave parallel.offload empty. {REPORT_IT}")
        if model is not None:
            remedy = "Try again with PADDLE_RL_KERNELS=portable or --dtype float32, and train with the one that passes."
            measure = partial(self._measure_gap, model, QUESTIONS, self._dtype, 64)
            yield Check("sampler against trainer, real weights", measure, remedy)

    @cached_property
    def plain_run(self) -> Path:
        """GRPO in float32 on this device alone, which other ways of running it must equal."""
        return self._trainer.train("plain", runs.grpo())

    @cached_property
    def exact_gradients(self) -> Path:
        """A step of fine-tuning in float32 on the CPU, whose gradients those in 16 bits are compared with."""
        with _portable_kernels_on_the_cpu():
            return replace(self._trainer, device=current_device()).train("exact", runs.fine_tuning("float32"))

    def _check_device(self) -> str:
        require_writes_through_views(self._dtype)
        return f"{self._device} with {self._device.total_bytes() / 2**30:.1f} GiB, training in {self._dtype}"

    def _kernel_checks(self) -> Iterator[Check]:
        remedy = f"Train with PADDLE_RL_KERNELS=portable, which is slower. {REPORT_IT}"
        names = dict.fromkeys(name for dtype in self._dtypes for name in selection.offered(dtype))
        if not names:
            yield Check("kernels", _no_fused_kernels, remedy)
        for name in names:
            yield Check(f"kernel {name}", partial(self._check_kernel, name), remedy)

    def _check_kernel(self, name: str) -> str:
        passed = []
        dtypes = self._dtypes if self._device.is_accelerator else ["float32"]  # a CPU computes in nothing else
        for dtype in dtypes:
            if name not in selection.offered(dtype):
                continue
            faults = [selection.verdicts(dtype, shape)[name] for shape in KERNEL_SHAPES]
            for shape, fault in zip(KERNEL_SHAPES, faults, strict=True):
                if fault and fault != guard.ABSENT:
                    where = f" at a hidden size of {shape.hidden}" if self._device.is_accelerator else ""
                    raise CheckFailed(f"in {dtype}{where}, it {fault}")
            if any(faults):
                continue
            if name in guard.ATTENTION_KERNELS:  # whose operators work in tiles, of which the guard fills only two
                fused = selection.offered(dtype)[name]
                [heads] = TINY_SHAPE.shapes_for(name)
                fault = guard.find_fault(name, fused, selection.PORTABLE[name], dtype, heads, length_factor=16)
                if fault:
                    raise CheckFailed(f"in {dtype} on long sequences, it {fault}")
            passed.append(dtype)
        if not passed:
            raise CheckSkipped(f"it {guard.ABSENT}, so the portable one serves")
        return f"equals the portable one in {' and '.join(passed)}"

    def _measure_gap(
        self, model: str, questions: list[str], dtype: str, new_tokens: int, limit: float = math.inf
    ) -> str:
        """Compares the sampler's log-probabilities with the trainer's, by the bound of training and by `limit`."""
        config = _evaluation_of(model, new_tokens)
        world = self._trainer.world
        with world.watchdog.excused():  # this may download it
            tokenizer = load_tokenizer(config)
            plan = plan_models(config, tokenizer).actor
        self._device.choose_dtype(dtype)
        requests = []
        for group, text in enumerate(questions):
            if tokenizer.has_chat_template:
                text = tokenizer.render_chat([{"role": "user", "content": text}], add_generation_prompt=True)
            requests.append(GroupRequest(Prompt(tokenizer.encode_prompt(text)), group, range(2), key=(0,)))
        with Phases(world) as phases:
            with phases("load"):
                role = Role(plan, RoleContext(Mesh(world), dtype, config.train.micro_batch_tokens))
            with phases("rollout"):
                generator = LocalGenerator(role.decoder, tokenizer, config.rollout)
                sampling = sampling_of(config.rollout)
                samples = generator.play(SingleReply(), requests, sampling, on_tokens=lambda _: world.watchdog.beat())
            with phases("old_policy"):
                recomputed = role.per_token([sample.paths for sample in samples], "logprobs")
        gaps = np.concatenate([np.abs(sample.logprobs - recomputed[place]) for place, sample in enumerate(samples)])
        statistic, bound = BOUNDS[dtype]
        bound = min(bound, limit)
        measured = f"mean gap {gaps.mean():.1e} and largest {gaps.max():.1e} over {len(gaps)} tokens in {dtype}"
        gap = gaps.max() if statistic == "largest" else gaps.mean()
        if not gap <= bound:  # NaN fails too
            raise CheckFailed(f"{measured}, where the {statistic} may be {bound}")
        for name, fault in selection.verdicts(dtype, kernel_shape(plan.spec, 1)).items():
            if fault and fault != guard.ABSENT:
                measured += f"; without the fused {name}, which {fault}"
        return measured

    def _check_graphs(self, model: str) -> str:
        config, world = _evaluation_of(model, 1), self._trainer.world
        with world.watchdog.excused():  # this may download it
            tokenizer = load_tokenizer(config)
            plan = plan_models(config, tokenizer).actor
        self._device.choose_dtype(self._dtype)
        role = Role(plan, RoleContext(Mesh(world), self._dtype, config.train.micro_batch_tokens))
        return check_graphs(role.decoder, tokenizer)

    def _check_against_cpu(self) -> str:
        with _portable_kernels_on_the_cpu():
            expected = replace(self._trainer, device=current_device()).train("cpu", runs.grpo())
        return runs.compare_runs(self.plain_run, expected)

    def _check_gradients(self) -> str:
        return runs.compare_gradients(
            self._trainer.train("16-bit", runs.fine_tuning(self._dtype)), self.exact_gradients
        )

    def _check_learning(self) -> str:
        run = self._trainer.train("learn", runs.learning(self._dtype))
        rewards = [row["reward/mean"] for row in runs.read_rows(run)]
        first = rewards[0]
        last = fmean(rewards[-3:])
        measured = f"the reward went from {first:.2f} to {last:.2f} in {len(rewards)} steps"
        if not last > first + 0.4:
            raise CheckFailed(measured)
        return measured

    def _check_resuming(self) -> str:
        self._trainer.interrupt("stopped", runs.grpo())
        return runs.compare_runs(self._trainer.train("stopped", runs.grpo()), self.plain_run)

    def _check_offload(self) -> str:
        parallel = {"offload": ALL_OFFLOADS}
        measured = runs.compare_runs(self._trainer.train("offload", runs.grpo(), parallel), self.plain_run)
        if self._dtype != "float32":
            rounded = self._trainer.train("offload-16-bit", runs.fine_tuning(self._dtype), parallel)
            measured += f"; in {self._dtype}, {runs.compare_gradients(rounded, self.exact_gradients)}"
        return measured


def require_model(model: str) -> None:
    """Refuse a model that cannot be run, before any check has taken time."""
    config = _evaluation_of(model, 1)
    plan_models(config, load_tokenizer(config), weights=False)


def _evaluation_of(model: str, new_tokens: int) -> Config:
    """A config for sampling from `model`. Its data and rewards are only there to make it valid."""
    return Config.model_validate(
        {
            "method": "eval",
            "output_dir": "unused",
            "actor": {"path": model},
            "data": {"eval": [{"prompt": "unused"}]},
            "rewards": runs.grpo()["rewards"],
            "rollout": {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens},
        }
    )


def _no_fused_kernels() -> str:
    raise CheckSkipped("only the portable ones are in use, because of PADDLE_RL_KERNELS or for want of a C++ compiler")


@contextmanager
def _portable_kernels_on_the_cpu() -> Iterator[None]:
    place = paddle.get_device()
    choice = os.environ.get("PADDLE_RL_KERNELS", "auto")
    paddle.set_device("cpu")
    os.environ["PADDLE_RL_KERNELS"] = "portable"
    try:
        yield
    finally:
        os.environ["PADDLE_RL_KERNELS"] = choice
        paddle.set_device(place)
