"""Generation that has weights of its own. It is given orders, and can work on one while the trainers go on."""

import signal
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle_rl.errors import PaddleRLError
from paddle_rl.parallel.stopping import AgreedStop, agreed_stop
from paddle_rl.parallel.transfer import Arrays
from paddle_rl.rollout.buffer import Buffer, Round
from paddle_rl.training.agreement import check_probe, check_unchanged
from paddle_rl.training.generation.base import Generation, GenerationContext
from paddle_rl.training.generation.producer import Producer

_POLL_SECONDS = 0.05


class Reply(NamedTuple):
    common: dict[str, Any]  # JSON, the same on all ranks
    share: Arrays


def carry_out(producer: Producer, kind: str, details: Mapping[str, Any]) -> Reply:
    """Collective among those that generate. A failure that they all know of is a reply too."""
    try:
        if kind == "probe":
            return Reply(producer.probe(**details), {})
        if kind == "evaluate":
            evaluated = producer.evaluate(**details)
            return Reply({"round": evaluated.to_json()}, evaluated.to_arrays())
        config = producer.inputs.config
        # A server is not ours alone, and the update can vouch only for fresh tokens.
        before = producer.greedy_probe() if config.rollout.server and config.rollout.is_asynchronous else None
        made = producer.rounds(range(*details["numbers"]), details["version"])
        if before:
            check_unchanged(before, producer.greedy_probe(), config, details["dtype"])
        return Reply({"buffer": made.to_json(), "state": producer.inputs.generation_state()}, made.to_arrays())
    except PaddleRLError as error:
        if producer.world.ranks > 1 and not isinstance(error, AgreedStop):
            raise
        return Reply({"failure": [str(error), error.exit_status]}, {})


class Remote(Generation):
    overlaps = True  # whether `start` returns before the rounds have ended
    probe_prompt_tokens: int

    def __init__(self, context: GenerationContext) -> None:
        super().__init__(context)
        self._version: int | None = None  # that the sampler has
        self._probe_gap = 0.0
        self._is_working = False

    @abstractmethod
    def _transfer(self) -> None:
        """Give the sampler the actor's weights."""

    @abstractmethod
    def keep_weights(self, folder: Path) -> None:
        """Leave the sampler's weights in `folder`, as a checkpoint has a role's."""

    @abstractmethod
    def _send(self, kind: str, **details: Any) -> None: ...

    @abstractmethod
    def _poll(self, seconds: float) -> Reply | None: ...

    @abstractmethod
    def _interrupt(self, signal_number: int) -> None:
        """Make the order that is under way fail soon."""

    def rounds(self, numbers: range, version: int) -> Buffer:
        self.start(numbers, version)
        return self.finish()

    def start(self, numbers: range, version: int) -> None:
        self._publish(version)
        self.note_largest("policy/logprob_gap", self._probe_gap)
        self._state_before = self.inputs.generation_state()
        self._order("rounds", numbers=[numbers.start, numbers.stop], version=version, dtype=self.actor.context.dtype)

    def finish(self) -> Buffer:
        """If it raises, the inputs are as they were before `start`."""
        self.phases.on_phase("rollout")
        began = time.perf_counter()
        try:
            common, share = self._receive()
        except AgreedStop:
            self.inputs.restore_generation(self._state_before)
            raise
        self.note_seconds("time/trainer_idle", time.perf_counter() - began)
        for name, value in common.get("metrics", {}).items():
            (self.note_seconds if name.startswith("time/") else self.note_largest)(name, value)
        self.inputs.restore_generation(common["state"])
        return Buffer.decode(common["buffer"], share, self.inputs.prompts.train.again)

    def evaluate(self, step: int, name: str) -> Round:
        self._publish(step)
        self._order("evaluate", step=step, name=name)
        common, share = self._receive()
        prompts = list(self.inputs.prompts.eval[name])
        return Round.decode(common["round"], share, lambda fields: prompts[fields["group"]])

    def _publish(self, version: int) -> None:
        if version == self._version:
            return
        temperatures = self._probed_temperatures(is_first=self._version is None)
        with self.phases("reshard"):
            self._transfer()
            for temperature in temperatures:
                self._order("probe", prompt_tokens=self.probe_prompt_tokens, temperature=temperature)
                probe = self._receive().common
                self._probe_gap = check_probe(probe, self.actor, self.config, temperature)
        self._version = version

    def _probed_temperatures(self, *, is_first: bool) -> Sequence[float]:
        return [self.config.rollout.temperature]

    def _order(self, kind: str, **details: Any) -> None:
        self._is_working = True
        self._send(kind, **details)

    def _receive(self) -> Reply:
        signals, is_interrupted = self.context.signals, False
        with self.world.watchdog.watching("waiting for generation"):
            while (reply := self._poll(_POLL_SECONDS)) is None:
                if signals.received and not is_interrupted:
                    self._interrupt(signals.received)
                    is_interrupted = True
        self._is_working = False
        if "failure" in reply.common:
            raise agreed_stop(*reply.common["failure"])
        return reply

    def abandon(self) -> None:
        """Collective. End the order that is under way, if there is one."""
        if self._is_working:
            self._interrupt(signal.SIGTERM)
            while self._poll(_POLL_SECONDS) is None:
                pass
            self._is_working = False
