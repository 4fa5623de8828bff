"""The part of a rank that only generates: it loads, and then carries out the trainers' orders until the run ends."""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from paddle_rl import kernels
from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.models.loading import kernel_shape
from paddle_rl.parallel.offload import make_offload_store
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.reshard import ReshardController
from paddle_rl.parallel.sides import Sides
from paddle_rl.parallel.stopping import Signals, agreed_stop
from paddle_rl.parallel.storage import require_writes_through_views
from paddle_rl.parallel.transfer import to_bytes
from paddle_rl.records import Sample
from paddle_rl.run.layout import choose_layout
from paddle_rl.run.plan import plan_models
from paddle_rl.training.generation.producer import Producer
from paddle_rl.training.generation.remote import Reply, carry_out
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.plan import ModelPlan, scorer_key
from paddle_rl.training.reward_model import RewardModel
from paddle_rl.training.role import Role, RoleContext, weight_entries
from paddle_rl.training.rollout_model import reshard_plan, rollout_copy
from paddle_rl.weights.checkpoint import write_rank

Order = tuple[str, dict[str, Any]]


def serve(config: Config, folder: Path, sides: Sides, dtype: str, signals: Signals) -> dict[str, float]:
    """Collective. Returns the metrics of the run's last step, or raises the stop that the trainers agreed on."""
    orders = _Orders(sides, signals)
    kind, details = orders.next()
    if kind == "load":  # a run that has finished needs no model
        with ExitStack() as stack:
            inputs = Inputs(config, folder, details["stage"], datetime.fromisoformat(details["date"]))
            stack.enter_context(inputs).restore_generation(details["state"])
            plan = plan_models(config, inputs.tokenizer)
            phases = stack.enter_context(Phases(sides.world))
            models = GeneratingModels(config, plan, sides, phases, dtype, folder)
            buffer_from = details["buffer_from"] and Path(details["buffer_from"])
            producer = stack.enter_context(closing(Producer(inputs, models, phases, signals, buffer_from)))
            with signals, _collected_log() as log:
                details = _follow(orders, sides, models, producer, phases, log)
    sides.rejoin()
    if details["failure"]:
        raise agreed_stop(*details["failure"])
    return details["metrics"]


def _follow(
    orders: "_Orders", sides: Sides, models: "GeneratingModels", producer: Producer, phases: Phases, log: list[Any]
) -> dict[str, Any]:
    """Returns the details of the order to stop."""
    reply: Reply | None = Reply({}, {})  # the first says that the models are loaded
    idle = 0.0
    while True:
        if reply:
            lines = [log.pop(0) for _ in range(len(log))]
            sides.reply(reply.common | {"log": lines}, to_bytes(reply.share))
        began = time.perf_counter()
        kind, details = orders.next()
        idle += time.perf_counter() - began
        if kind == "stop":
            return details
        if kind == "weights":
            models.receive_weights()
            reply = None
        elif kind == "keep":
            models.write_weights(Path(details["folder"]))
            reply = Reply({}, {})
        else:
            reply = carry_out(producer, kind, details)
            metrics = phases.take_metrics()
            if kind == "rounds":
                reply.common["metrics"], idle = metrics | {"time/generator_idle": idle}, 0.0


class GeneratingModels:
    """The actor in the rollout layout, and the reward models."""

    def __init__(
        self, config: Config, plan: ModelPlan, sides: Sides, phases: Phases, dtype: str, scratch: Path
    ) -> None:
        layout, rollout_tensor = choose_layout(config.parallel, sides.job.ranks, plan)
        self._phases, self._probed = phases, False
        with phases("start-up", measured=False):
            require_writes_through_views(dtype)
            kernels.prepare(dtype, kernel_shape(plan.actor.spec, rollout_tensor))
        with phases("load", measured=False):
            self.mesh = sides.generating_mesh()
            context = RoleContext(self.mesh, dtype, config.train.micro_batch_tokens, config.seed)
            self.rollout_decoder = decoder = rollout_copy(plan.actor, context)
            store = make_offload_store(scratch) if "frozen" in config.parallel.offload else None
            self._reward_models = {
                key: RewardModel(Role(role, context, store=store)) for key, role in plan.reward_models.items()
            }
        moves = reshard_plan(plan.actor.spec, layout, config.parallel, dtype)
        self._controller = ReshardController(moves, sides.job, None, decoder.weights, decoder.layouts)

    def receive_weights(self) -> None:
        """Collective over the job."""
        with self._phases("reshard", measured=False):
            self._controller.fill()
            if not self._probed and self.rollout_decoder.needs_probe:
                self.rollout_decoder.probe_attention(None)
            self._probed = True

    def write_weights(self, folder: Path) -> None:
        """Collective."""
        decoder, world = self.rollout_decoder, self.mesh.world
        if self.mesh.rollout_replica == 0:
            folder.mkdir(exist_ok=True)
            trained = {key: layout for key, layout in decoder.layouts.items() if layout.trainable}
            write_rank(folder, world.rank, weight_entries(trained, decoder.weights.__getitem__))
        world.barrier()

    def rollout_phase(self, phases: Phases) -> AbstractContextManager[None]:
        return phases("rollout")

    def model_scores(self, reward: ModelRewardConfig, samples: Sequence[Sample]) -> list[float]:
        return self._reward_models[scorer_key(reward)].score_samples(samples)


class _Orders:
    """A thread listens, so that an interruption reaches a round that is under way."""

    def __init__(self, sides: Sides, signals: Signals) -> None:
        self._sides, self._signals = sides, signals
        self._waiting: queue.SimpleQueue[Order] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="orders", daemon=True).start()

    def next(self) -> Order:
        with self._sides.world.watchdog.watching("waiting for the trainers"):
            return self._waiting.get()

    def _listen(self) -> None:
        kind = ""
        while kind != "stop":
            kind, details = self._sides.next_order()
            if kind == "interrupt":
                self._signals.received = details["signal_number"]
            else:
                self._waiting.put((kind, details))


@contextmanager
def _collected_log() -> Iterator[list[Any]]:
    """The level and text of each message, to be sent to the rank that writes train.log."""
    lines: list[Any] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append([record.levelno, self.format(record)])

    logger, collector = logging.getLogger("paddle_rl"), Collector()
    logger.addHandler(collector)
    try:
        yield lines
    finally:
        logger.removeHandler(collector)
