"""A server generates. Its weights reach it as a model folder."""

import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.rollout import ServerConfig
from paddle_rl.config.schema import Config
from paddle_rl.engine.vllm import VLLMServer
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec
from paddle_rl.models.starting_weights import RoundedWeights, StartingWeights
from paddle_rl.models.writing import model_settings, write_model
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.stopping import Signals, agreeing
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.records import Sample
from paddle_rl.training.generation.base import GenerationContext
from paddle_rl.training.generation.producer import Producer
from paddle_rl.training.generation.remote import Remote, Reply, carry_out
from paddle_rl.training.plan import ModelPlan
from paddle_rl.training.role import Role
from paddle_rl.training.roles import Roles
from paddle_rl.weights.checkpoint import RoleCheckpoint, write_rank

_OTHER_TEMPERATURE = 0.7  # at 1, log-probabilities from before the temperature look like those from after it


def check_server(config: Config, plan: ModelPlan) -> None:
    """Raises UserError if the config names a server that cannot be reached, or that could not run the model."""
    if config.rollout.server is None:
        return
    if isinstance(plan.actor.spec, PaddleNLPSpec):
        raise UserError("rollout.server: vLLM cannot read a model in PaddleNLP's own class. Remove that key.")
    with closing(VLLMServer(config.rollout.server, plan.actor.spec.architecture.vocab_size)) as server:
        if server.max_positions and server.max_positions <= config.rollout.max_new_tokens:
            raise UserError(
                f"rollout.server: its sequences may have {server.max_positions} tokens, which leaves no room for a "
                "prompt and rollout.max_new_tokens. Raise its --max-model-len."
            )


@dataclass
class _ServedModels:
    mesh: Mesh
    rollout_decoder: VLLMServer
    roles: Roles

    def rollout_phase(self, phases: Phases) -> AbstractContextManager[None]:
        return phases("rollout")

    def model_scores(self, reward: ModelRewardConfig, samples: Sequence[Sample]) -> list[float]:
        return self.roles.model_scores(reward, samples)


class OnServer(Remote):
    """To overlap, a thread of rank 0 plays all episodes. Reward models need the devices, and rule that out."""

    probe_prompt_tokens = 144  # more than a block of the prefix cache, so that one which outlived a reload shows

    def __init__(self, context: GenerationContext, config: ServerConfig) -> None:
        super().__init__(context)
        roles = context.roles
        self.overlaps = self.config.rollout.staleness > 0 and not roles.reward_models
        self._folder = context.folder / ".draft-server"
        self._pending: Future[Reply] = Future()
        self._idle_since = time.perf_counter()
        self._own_phases = Phases(World()) if self.overlaps else self.phases
        self._signals = Signals() if self.overlaps else context.signals
        self._plays = self.world.rank == 0 or not self.overlaps
        if self._plays:
            self._server = VLLMServer(config, self.actor.plan.spec.architecture.vocab_size)
            models = _ServedModels(Mesh(World() if self.overlaps else self.world), self._server, roles)
            self._producer = Producer(self.inputs, models, self._own_phases, self._signals, context.buffer_from)

    def _probed_temperatures(self, *, is_first: bool) -> Sequence[float]:
        own = self.config.rollout.temperature
        return [_OTHER_TEMPERATURE, own] if is_first else [own]

    def _transfer(self) -> None:
        actor, is_first_rank = self.actor, self.world.rank == 0
        with self._writing():
            if is_first_rank:
                shutil.rmtree(self._folder, ignore_errors=True)
        with self._writing(), actor.trained.resident():
            (self._folder / "trained").mkdir(parents=True, exist_ok=True)
            write_rank(self._folder / "trained", self.world.rank, actor.trained_entries())
        with self._writing():
            if is_first_rank:
                spec = replace(actor.plan.spec, value_head=False)
                settings = model_settings(actor.plan.folder.settings, spec, actor.context.dtype)
                source, base = _WholeActor(actor, self._folder / "trained"), actor.plan.folder
                write_model(self._folder / "model", spec, source, settings, base.file_layout, base.carried)
                self._server.load(self._folder / "model")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with agreeing(self.world), self.world.watchdog.excused():
            try:
                yield
            except OSError as error:
                raise RunStopped(
                    f"Could not write the server's weights to {self._folder}: {error.strerror or error}. Make room, "
                    "and run the same command."
                ) from error

    def keep_weights(self, folder: Path) -> None:
        with self._writing():
            if self.world.rank == 0:
                (self._folder / "trained").rename(folder)

    def _send(self, kind: str, **details: Any) -> None:
        self._pending = Future()
        if not self.overlaps:
            self._pending.set_result(carry_out(self._producer, kind, details))
        elif self._plays:
            Thread(target=self._work, args=(kind, details), name="rollout", daemon=True).start()

    def _work(self, kind: str, details: Mapping[str, Any]) -> None:
        idle = time.perf_counter() - self._idle_since
        try:
            reply = carry_out(self._producer, kind, details)
        except BaseException as error:
            self._pending.set_exception(error)
            return
        times = {name: value for name, value in self._own_phases.take_metrics().items() if name.startswith("time/")}
        if kind != "probe":
            self._idle_since = time.perf_counter()
        self._pending.set_result(Reply(reply.common | {"metrics": times | {"time/generator_idle": idle}}, reply.share))

    def _poll(self, seconds: float) -> Reply | None:
        if not self.overlaps:
            return self._pending.result()
        if self._plays:
            self.world.watchdog.beat()  # the server's requests have deadlines of their own
            if wait([self._pending], seconds).not_done:
                return None
        common, share = self._pending.result() if self._plays else (None, {})
        return Reply(self.world.gather(common)[0], share)

    def _interrupt(self, signal_number: int) -> None:
        self._signals.received = signal_number

    def close(self) -> None:
        if self._plays:
            if self.overlaps and self._is_working:
                self._interrupt(signal.SIGTERM)
                wait([self._pending])
            self._producer.close()
            self._server.close()
        if self.world.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)


class _WholeActor:
    """What trains comes from the ranks' files, and the rest from the starting model as the actor computes with it."""

    def __init__(self, actor: Role, trained: Path) -> None:
        plan = actor.plan
        self._trained = RoleCheckpoint(trained, {})
        self._frozen = RoundedWeights(
            StartingWeights(plan.folder, plan.spec, actor.context.seed, plan.adapter), plan.spec
        )

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        return (self._trained if name in self._trained else self._frozen).read(name, rows, columns)
