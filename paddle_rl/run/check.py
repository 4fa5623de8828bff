"""`paddle-rl check`: will this config run, and in how much memory?"""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import islice
from statistics import fmean, median

from paddle_rl.config.pipeline import Pipeline
from paddle_rl.config.schema import Config
from paddle_rl.device import Device
from paddle_rl.errors import UserError
from paddle_rl.methods import method_class
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec
from paddle_rl.monitoring import check_loggers
from paddle_rl.parallel.layout import Layout
from paddle_rl.parallel.world import World
from paddle_rl.records import Prompt
from paddle_rl.run.layout import choose_layout, generating_layout
from paddle_rl.run.memory import GIB, Workload, estimate_memory, suggest_layout
from paddle_rl.run.plan import plan_models
from paddle_rl.run.rehearsal import rehearse
from paddle_rl.run.split import Split, suggest_split
from paddle_rl.run.stages import awaits_data, with_stand_ins
from paddle_rl.training.generation.on_server import check_server
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.plan import load_tokenizer

logger = logging.getLogger(__name__)

MEASURED_PROMPTS = 256
TRIED_PROMPTS = 2
USABLE_SHARE = 0.9  # an allocator cannot fill a device


class ConfigChecker:
    """Tries a config's data, rewards and layout, and compares its memory with what the device has."""

    def __init__(self, world: World, device: Device, ranks: int | None, device_gib: float | None, steps: int) -> None:
        """`device_gib` asks about GPUs of that size, whatever this machine has. `steps` are run and measured."""
        self._world = world
        self._device = device
        self._steps = steps
        self._ranks = ranks or world.ranks
        self._device_gib = device_gib
        if steps and self._ranks != world.ranks:
            raise UserError(
                f"--steps measures on real ranks. Start {ranks} with paddle.distributed.launch, and drop --ranks."
            )

    def run(self, config: Config | Pipeline) -> bool:
        """Whether everything fits. A mistake raises."""
        if isinstance(config, Config):
            return self._check(config, has_data=True)
        fits = True
        for stage in config.stages:
            logger.info("Stage %s", stage.name)
            fits &= self._check(with_stand_ins(stage.config, config), has_data=not awaits_data(stage.config, config))
        return fits

    def _check(self, config: Config, *, has_data: bool) -> bool:
        check_loggers(config.logging)
        plan = plan_models(config, load_tokenizer(config), weights=False)
        layout, rollout_tensor = choose_layout(config.parallel, self._ranks, plan)
        if self._steps and (config.parallel.rollout_ranks or config.rollout.server):
            raise UserError(
                "--steps measures ranks that both generate and train. Drop it, or measure the training ranks alone "
                "with parallel.rollout_ranks=0 and rollout.server=null."
            )
        if self._world.rank == 0:
            check_server(config, plan)
        length = self._check_inputs(config) if has_data else config.data.max_prompt_tokens
        dtype = self._device.choose_dtype(config.dtype) if self._device_gib is None else config.dtype
        device_kind = "gpu" if self._device_gib else self._device.kind
        work = Workload(length, device_kind, dtype.replace("auto", "bfloat16"))
        estimates = estimate_memory(config, plan, layout, rollout_tensor, work)
        measured = []
        if self._steps and has_data and config.takes_steps:
            measured = rehearse(config, plan, self._world, dtype, self._steps)
        _show_memory(config, estimates, measured, work, layout)
        if any(isinstance(role.spec, PaddleNLPSpec) for role in plan.roles):
            logger.warning(
                "For a model in PaddleNLP's own class, activations are not estimated. Measure them with a run."
            )
        limit = USABLE_SHARE * (self._device_gib or self._own_memory())
        if config.parallel.rollout_ranks or (config.rollout.staleness and not config.rollout.server):
            _show_split(config, suggest_split(config, plan, self._ranks, work, limit))
        peak = max(estimates.values())
        if peak <= limit:
            logger.info("The config is valid, and its peak of %.1f GiB fits in the usable %.1f GiB.", peak, limit)
            return True
        suggestion = suggest_layout(config, plan, self._ranks, work, limit)
        if suggestion:
            overrides, lower_peak = suggestion
            remedy = f"These overrides bring it to {lower_peak:.1f} GiB:\n  {' '.join(overrides)}"
        else:
            remedy = (
                "No layout does. Add ranks, set actor.lora, or lower train.micro_batch_tokens and "
                "rollout.max_sequences."
            )
        logger.warning("The peak of %.1f GiB does not fit in the usable %.1f GiB. %s", peak, limit, remedy)
        return False

    def _check_inputs(self, config: Config) -> int:
        """Tries the data and the rewards. Returns the mean length of a prompt, with its answers if it has any."""
        with Inputs(config) as inputs:
            if self._world.rank == 0:
                inputs.probe()
                method_class(config).check_servers(inputs, self._world)
                _try_functions(inputs)
            prompts: Sequence[Prompt]
            if inputs.steps:
                prompts = inputs.prompts.train.preview(MEASURED_PROMPTS)
            else:
                prompts = next(iter(inputs.prompts.eval.values()))
            # An agent adds its tools and a first observation. Starting one episode tries its environment too.
            added = len(inputs.agent_setup.preview(prompts[0]).token_ids) - len(prompts[0].token_ids)
        lengths = [len(one.token_ids) + sum(len(answer.token_ids) for answer in one.answers) for one in prompts]
        length = round(fmean(lengths)) + added
        logger.info("%d steps; %s have %d tokens on average.", inputs.steps, config.data_kind, length)
        return length

    def _own_memory(self) -> float:
        """The GiB that one rank has here. Ranks on a CPU share the host's memory."""
        total = self._device.total_bytes() / GIB
        return total if self._device.is_accelerator else total / self._ranks


def _try_functions(inputs: Inputs) -> None:
    """Calls the user's reward functions on the first few prompts of each set."""
    config = inputs.config
    if not config.generates:
        return
    encode = partial(inputs.tokenizer.encode, add_special_tokens=False)
    if inputs.steps:
        rows = inputs.prompts.train.preview(TRIED_PROMPTS)
        inputs.scorer.try_functions(rows, encode, config.rollout.samples_per_prompt)
    for prompts in inputs.prompts.eval.values():
        inputs.eval_scorer.try_functions(list(islice(prompts, TRIED_PROMPTS)), encode, config.evaluation.samples or 1)


def _show_memory(
    config: Config, estimates: dict[str, float], measured: list[dict[str, float]], work: Workload, layout: Layout
) -> None:
    parallel, sides = config.parallel, {"rank": (layout, estimates)}
    if parallel.rollout_ranks:
        of_generation = {phase: gib for phase, gib in estimates.items() if phase in ("rollout", "reward")}
        sides = {
            "training rank": (layout, {phase: gib for phase, gib in estimates.items() if phase not in of_generation}),
            "generating rank": (generating_layout(parallel), of_generation),
        }
    for who, (own_layout, own) in sides.items():
        logger.info("Memory per %s (%s, %s, %s):\n%s", who, work.device, work.dtype, own_layout, _table(own, measured))


def _show_split(config: Config, split: Split | None) -> None:
    if not config.parallel.rollout_ranks:
        logger.info("rollout.staleness saves time only if other ranks or a server generate.")
    elif not config.rollout.staleness:
        logger.info("The two sides take turns. With rollout.staleness=1 they work at once.")
    if split:
        keys = ["rollout_ranks"]
        keys += [
            key
            for key in ("sharding", "sharding_stage")
            if getattr(split.parallel, key) != getattr(config.parallel, key)
        ]
        logger.info(
            "By a rough estimate the best split is %s, where generation takes %.1f times as long as training. A run's "
            "time/trainer_idle and time/generator_idle tell better.",
            " ".join(f"parallel.{key}={getattr(split.parallel, key)}" for key in keys),
            split.generation / split.training,
        )


def _table(estimates: dict[str, float], measured: list[dict[str, float]]) -> str:
    header = f"  {'phase':<11}{'estimated':>12}"
    if measured:
        header += f"{'measured':>12}{'time':>10}"
    lines = [header]
    for phase, gib in estimates.items():
        line = f"  {phase:<11}{gib:8.2f} GiB"
        rows = [row for row in measured if f"time/{phase}" in row]
        if rows:
            peak = max(row[f"memory/{phase}"] for row in rows)
            seconds = median(row[f"time/{phase}"] for row in rows)
            line += f"{peak:8.2f} GiB{seconds:8.1f} s"
        lines.append(line)
    if measured:
        lines.append(f"  {'step':<35}{median(row['time/step'] for row in measured):8.1f} s")
    return "\n".join(lines)
