"""Run agents against an engine in this process, or against a server."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from paddle_rl import kernels
from paddle_rl.agents import Agent, SingleReply
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.engine import Engine, PaddleNLPEngine
from paddle_rl.engine.server import ServerEngine
from paddle_rl.engine.stopping import Detokenizer
from paddle_rl.engine.vllm import VLLMServer
from paddle_rl.models.decoder import Decoder
from paddle_rl.records import Sample, Sampling
from paddle_rl.rollout.admissions import Admissions, Peers
from paddle_rl.rollout.playing import Episodes, GroupRequest, OnGroup

__all__ = ["GroupRequest", "LocalGenerator", "sampling_of"]


def sampling_of(config: RolloutConfig, *, greedy: bool = False) -> Sampling:
    settings = config.model_dump(include={field.name for field in fields(Sampling)})
    settings.update(stop=tuple(config.stop), greedy=greedy)
    return Sampling(**settings)


class LocalGenerator:
    """Drives the engine of our decoder, of PaddleNLP's models or of a server. A request joins at the next step.

    Ranks that share an engine need `peers` unless every episode is a single reply, whose order no clock can change.
    """

    def __init__(self, model: Any, tokenizer: Detokenizer, config: RolloutConfig, peers: Peers | None = None) -> None:
        self.engine: Engine | PaddleNLPEngine | ServerEngine
        if isinstance(model, VLLMServer):
            self.engine = ServerEngine(model, tokenizer, config.usual_sequences)
        elif isinstance(model, Decoder):
            self.engine = Engine(model, tokenizer, config.max_sequences, config.kv_cache_tokens, config.routing_replay)
        else:
            self.engine = PaddleNLPEngine(model, tokenizer, config.usual_sequences, config.kv_cache_tokens)
        self._peers = peers

    def play(
        self,
        agent: Agent,
        requests: Sequence[GroupRequest],
        sampling: Sampling,
        *,
        loop: BackgroundLoop | None = None,
        on_group: OnGroup = lambda samples: None,
        on_tokens: Callable[[int], None] = lambda count: None,
    ) -> list[Sample]:
        """Run every episode to its end, then free the cache. Samples are in the order of requests and indices.

        Only the leading rank gets any. `loop` is the one on which the agent was opened. `on_group` gets a request's
        samples when the last of them ends. `on_tokens` is as in `Engine.step`, and gets 0 while the engine waits.
        """
        with ExitStack() as stack:
            if loop is None:
                loop = BackgroundLoop("agents")
                stack.callback(loop.close)
            episodes = Episodes(agent, loop, self.engine.max_positions)
            stack.callback(episodes.close)
            self.play_round(episodes, requests, sampling, on_group=on_group, on_tokens=on_tokens)
            return episodes.samples()

    def play_round(
        self,
        episodes: Episodes,
        requests: Sequence[GroupRequest],
        sampling: Sampling,
        *,
        on_group: OnGroup,
        on_tokens: Callable[[int], None],
    ) -> None:
        """Add the requests to `episodes`, and run until each has ended or is paused. Then free the cache."""
        with ExitStack() as stack:
            stack.callback(self.engine.release)  # a traceback would keep the cache alive
            # The clock decides which turns share a batch.
            if not isinstance(episodes.agent, SingleReply) and not isinstance(self.engine, ServerEngine):
                stack.enter_context(kernels.batch_invariant())
            if self._peers and not self._peers.leads:
                self._follow(self._peers, on_tokens)
            else:
                episodes.start(requests, sampling, on_group)
                self._lead(episodes, on_tokens)

    def _lead(self, episodes: Episodes, on_tokens: Callable[[int], None]) -> None:
        is_final = False
        while not (is_final and self.engine.idle):
            admissions = episodes.take(waits=self.engine.idle)
            if not is_final:
                if self._peers:
                    self._peers.tell(admissions.to_bytes())
                is_final = self._admit(admissions, on_tokens)
            episodes.deliver(self.engine.step(on_tokens))
        episodes.settle()

    def _follow(self, peers: Peers, on_tokens: Callable[[int], None]) -> None:
        is_final = False
        while not (is_final and self.engine.idle):
            is_final = is_final or self._admit(Admissions.from_bytes(peers.hear()), on_tokens)
            self.engine.step(on_tokens)

    def _admit(self, admissions: Admissions, on_tokens: Callable[[int], None]) -> bool:
        for request in admissions.requests:
            self.engine.add(request)
        for episode in admissions.ended:
            self.engine.end_episode(episode)
        if self.engine.idle and not admissions.is_final:
            on_tokens(0)
        return admissions.is_final
