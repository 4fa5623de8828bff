"""The trainers' end of the link to ranks that only generate. run/generating_rank.py has the other."""

import logging
from pathlib import Path
from typing import Any

from paddle_rl.device import current_device
from paddle_rl.parallel.reshard import ReshardController
from paddle_rl.parallel.sides import Sides
from paddle_rl.parallel.transfer import from_bytes
from paddle_rl.training.generation.base import GenerationContext
from paddle_rl.training.generation.remote import Remote, Reply
from paddle_rl.training.rollout_model import reshard_plan

logger = logging.getLogger(__name__)

TRANSFERRING = "transferring weights to the generating ranks"


class OnRanks(Remote):
    def __init__(self, context: GenerationContext, sides: Sides) -> None:
        """Waits until the generating ranks have loaded their models."""
        super().__init__(context)
        self._sides, actor = sides, self.actor
        self.probe_prompt_tokens = 72 if current_device().is_accelerator else 24  # more than a block of the cache
        plan = reshard_plan(actor.plan.spec, actor.mesh.layout, self.config.parallel, actor.context.dtype)
        self._controller = ReshardController(plan, sides.job, actor.shards, {}, {})
        self._receive()

    def _transfer(self) -> None:
        self._send("weights")
        with self.actor.trained.resident(), self.world.watchdog.watching(TRANSFERRING):
            self._controller.fill()

    def keep_weights(self, folder: Path) -> None:
        self._order("keep", folder=str(folder))
        self._receive()

    def _send(self, kind: str, **details: Any) -> None:
        self._sides.order(kind, **details)

    def _poll(self, seconds: float) -> Reply | None:
        reply = self._sides.poll_reply(seconds)
        if reply is None:
            return None
        common, shares = reply
        if self.world.rank == 0:
            for level, message in common["log"]:
                logger.log(level, "%s", message)
        return Reply(common, from_bytes(shares))

    def _interrupt(self, signal_number: int) -> None:
        self._send("interrupt", signal_number=int(signal_number))

    def close(self) -> None:
        """The generating ranks are told to stop when the run ends."""
