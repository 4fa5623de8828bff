"""Prompts in, scored episodes out. Replicas generate and score their share, and all ranks learn the summaries."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, Protocol

import paddle

from paddle_rl.agents import Agent, SingleReply
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.engine import Engine
from paddle_rl.engine.vllm import ServerFailed
from paddle_rl.errors import RunStopped
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.stopping import AgreedStop, Interrupted, Signals
from paddle_rl.parallel.world import Mesh
from paddle_rl.records import Episode, EpisodeSummary, Prompt, Sample, Sampling, Verdict
from paddle_rl.rewards import Scorer
from paddle_rl.rewards.base import Failure
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.rollout.generator import LocalGenerator, sampling_of
from paddle_rl.rollout.playing import Episodes, GroupRequest
from paddle_rl.tensors import to_tensor
from paddle_rl.text.tokenizer import Tokenizer

Verdicts = Mapping[str, Verdict]  # of one sample, by the reward's name
_DECODE_STEPS_PER_AGREEMENT = 16


class RolloutModels(Protocol):
    """What a rollout needs of the loaded roles."""

    @property
    def mesh(self) -> Mesh: ...

    @property
    def rollout_decoder(self) -> Any: ...

    def rollout_phase(self, phases: Phases) -> AbstractContextManager[None]:
        """Collective. Inside, `rollout_decoder` has the actor's present weights."""

    def model_scores(self, reward: ModelRewardConfig, samples: Sequence[Sample]) -> list[float]:
        """Collective. Each rank gives its own samples, and gets their scores."""


class Judged(NamedTuple):
    """Samples, and for each the verdicts of all rewards but the models."""

    samples: list[Sample]
    verdicts: list[Verdicts]


class _Abandoned(Exception):
    """This replica has seen a signal."""


class _Replica:
    """The ranks that share an engine. The first plays the episodes, so a tool runs once and sets the pace for all."""

    def __init__(self, mesh: Mesh) -> None:
        self._world, place = mesh.world, mesh.rollout_place
        self.leads = place.tensor_rank == 0
        first = mesh.world.rank - place.tensor_rank
        self._leader, *self._followers = range(first, first + place.tensor)

    def tell(self, message: bytes) -> None:
        self._world.tell(self._followers, message)

    def hear(self) -> bytes:
        return self._world.hear(self._leader)


class Rollout:
    def __init__(
        self,
        models: RolloutModels,
        tokenizer: Tokenizer,
        config: RolloutConfig,
        agent: Agent,
        loop: BackgroundLoop,
        phases: Phases,
        signals: Signals,
        on_tokens: Callable[[int], None],
    ) -> None:
        self._models, self._mesh, self._world = models, models.mesh, models.mesh.world
        self._phases, self._signals, self._on_tokens = phases, signals, on_tokens
        self._agent, self._loop = agent, loop
        peers = None if self._mesh.rollout is None else _Replica(self._mesh)
        self._generator = LocalGenerator(models.rollout_decoder, tokenizer, config, peers)
        self.max_positions = self._generator.engine.max_positions
        self.decode_steps = 0  # so far, counting the slowest replica of each rollout
        self._own_steps = 0

    def run(
        self,
        requests: Sequence[GroupRequest],
        sampling: Sampling,
        scorer: Scorer,
        exchange: EpisodeExchange,
        *,
        training: bool,
        step: int,
    ) -> list[EpisodeSummary]:
        """Collective. The summaries are by group and index, and `exchange` knows where the episodes are."""
        own_requests = requests[self._mesh.rollout_replica :: self._mesh.rollout_replicas]
        with closing(Episodes(self._agent, self._loop, self.max_positions)) as episodes:
            judged = self.play(episodes, own_requests, sampling, scorer)
        prompts = {request.group: request.prompt for request in requests}
        return self.score(judged, prompts, scorer, exchange, training=training, step=step)

    def play(
        self, episodes: Episodes, own_requests: Sequence[GroupRequest], sampling: Sampling, scorer: Scorer
    ) -> Judged:
        """Collective. A round of this replica's episodes. Its first rank gets the groups that ended."""
        judged = Judged([], [])
        with self._stopping_together():
            judged = self._generate_and_judge(episodes, own_requests, sampling, scorer)
        return judged

    def probe(self, request: GroupRequest, sampling: Sampling) -> list[Sample]:
        """Collective. Single replies that are not scored, on the first rank of each replica."""
        samples = []
        with self._stopping_together(), self._models.rollout_phase(self._phases):
            samples = self._generator.play(SingleReply(), [request], sampling, loop=self._loop)
        return samples

    @contextmanager
    def _stopping_together(self) -> Iterator[None]:
        """Collective. A signal or a server's failure on any rank stops them all."""
        failure, self._own_steps = None, 0
        try:
            yield
        except _Abandoned:
            pass
        except ServerFailed as error:
            failure = str(error)
        with self._phases("reward"):
            reports = self._world.gather([self._signals.received, failure, self._own_steps])
        signals, failures, steps = zip(*reports, strict=True)
        if any(signals):
            raise Interrupted(max(signals))
        if any(failures):
            raise AgreedStop(next(filter(None, failures)))
        self.decode_steps += max(steps)

    def score(
        self,
        judged: Judged,
        prompts: Mapping[int, Prompt],
        scorer: Scorer,
        exchange: EpisodeExchange,
        *,
        training: bool,
        step: int,
    ) -> list[EpisodeSummary]:
        """Collective. Add the reward models' scores, and announce the episodes. `prompts` has each group's."""
        samples, verdicts = judged
        with self._phases("reward"):
            model_scores = scorer.model_scores(samples, self._models.model_scores)
            scores = scorer.combine(samples, verdicts, model_scores, training=training)
            own = [Episode(sample, score) for sample, score in zip(samples, scores, strict=True)]
            summaries = exchange.announce(own, prompts)
        if training:
            for summary, score in zip(summaries, scorer.normalise([one.score for one in summaries]), strict=True):
                summary.score = score
        if unscored := [summary for summary in summaries if summary.score.value is None]:
            self._keep_unscored(exchange.fetch(unscored, [0]), dict(zip(own, verdicts, strict=True)), scorer, step)
        try:
            scorer.check_unscored([summary.score for summary in summaries], training=training)
        except RunStopped as stop:
            raise AgreedStop(str(stop)) from None
        return summaries

    def _generate_and_judge(
        self, episodes: Episodes, requests: Sequence[GroupRequest], sampling: Sampling, scorer: Scorer
    ) -> Judged:
        calls = count(1)
        judging: list[tuple[list[Sample], Future[list[dict[str, Verdict]]]]] = []
        releases: list[Future[None]] = []

        def judge(samples: list[Sample]) -> None:
            judged = scorer.submit(samples)
            judging.append((samples, judged))
            if any(sample.environment is not None for sample in samples):
                releases.append(self._loop.submit(self._release_when_done(judged, samples)))

        def after_decode_step(tokens: int) -> None:
            self._world.watchdog.beat()
            self._own_steps += tokens > 0
            self._on_tokens(tokens * self._mesh.rollout_replicas)
            if self._replica_must_stop(next(calls)):
                raise _Abandoned

        with self._models.rollout_phase(self._phases):
            self._generator.play_round(episodes, requests, sampling, on_group=judge, on_tokens=after_decode_step)
        if not (isinstance(self._agent, SingleReply) and isinstance(self._generator.engine, Engine)):
            # The clock decides which turns share a step, or another library does. This many are needed at the least.
            self._own_steps = max(episodes.new_tokens(), default=0)
        with self._phases("reward"), self._world.watchdog.excused():
            pending: list[Future[Any]] = [*(future for _, future in judging), *releases]
            while wait(pending, timeout=0.2).not_done:
                if self._signals.received:
                    raise _Abandoned
        judging.sort(key=lambda one: one[0][0].group)  # the order in which they ended depends on the clock
        samples = [replace(sample, environment=None) for group, _ in judging for sample in group]
        return Judged(samples, [verdicts for _, future in judging for verdicts in future.result()])

    async def _release_when_done(self, judged: Future[Any], samples: Sequence[Sample]) -> None:
        await asyncio.wrap_future(judged)
        await self._agent.release(samples)

    def _replica_must_stop(self, decode_step: int) -> bool:
        """Whether a signal has come. The ranks of a replica must leave the engine at the same step."""
        if self._mesh.rollout is None:
            return bool(self._signals.received)
        if decode_step % _DECODE_STEPS_PER_AGREEMENT:
            return False
        flag = to_tensor([self._signals.received])
        paddle.distributed.all_reduce(flag, group=self._mesh.rollout)
        return bool(flag.item())

    def _keep_unscored(
        self, fetched: Sequence[Episode], own: Mapping[Episode, Verdicts], scorer: Scorer, step: int
    ) -> None:
        """Collective. Rank 0, which has `fetched` the unscored episodes, records them with the rewards' failures."""
        message = [
            [episode.sample.group, episode.sample.index, name, vars(verdict)]
            for episode, verdicts in own.items()
            for name, verdict in verdicts.items()
            if isinstance(verdict, Failure)
        ]
        failures: dict[tuple[int, int], dict[str, Verdict]] = {}
        for share in self._world.gather(message):
            for group, index, name, fields in share:
                failures.setdefault((group, index), {})[name] = Failure(**fields)
        if self._world.rank == 0:
            samples = [episode.sample for episode in fetched]
            verdicts = [failures.get((sample.group, sample.index), {}) for sample in samples]
            scorer.keep_unscored(samples, verdicts, [episode.score for episode in fetched], step)


class StepRollout:
    """What the algorithm draws one step's episodes from."""

    def __init__(
        self,
        rollout: Rollout,
        config: RolloutConfig,
        scorer: Scorer,
        exchange: EpisodeExchange,
        take: Callable[[int], list[Prompt]],
        key: tuple[int, ...],
        step: int,
    ) -> None:
        self._rollout, self._config, self._scorer, self._take = rollout, config, scorer, take
        self._key, self._step, self.exchange = key, step, exchange
        self._prompts: list[Prompt] = []
        self.tokens = 0

    def new_groups(self, count: int) -> list[int]:
        self._prompts += self._take(count)
        return list(range(len(self._prompts) - count, len(self._prompts)))

    def draw(self, wanted: Mapping[int, range], *, greedy: bool = False) -> list[EpisodeSummary]:
        requests = [GroupRequest(self._prompts[group], group, samples, self._key) for group, samples in wanted.items()]
        sampling = sampling_of(self._config, greedy=greedy)
        episodes = self._rollout.run(requests, sampling, self._scorer, self.exchange, training=True, step=self._step)
        self.tokens += sum(episode.length for episode in episodes)
        return episodes
