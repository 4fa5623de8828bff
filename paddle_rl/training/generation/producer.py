"""The work of whichever ranks generate: it is the same under every placement, and so are its results."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.stopping import Signals, agreeing
from paddle_rl.records import Prompt, Sampling
from paddle_rl.rollout.buffer import Buffer, OpenWork, Round, read_open_work
from paddle_rl.rollout.episodes import Rollout, RolloutModels, StepRollout
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.rollout.generator import GroupRequest, sampling_of
from paddle_rl.rollout.partial import PartialRollout, plays
from paddle_rl.rollout.pausing import PausingEpisodes
from paddle_rl.training.inputs import Inputs

PROBE_SAMPLES, PROBE_TOKENS = 8, 4
GREEDY_PROBE_TOKENS = 16


class Producer:
    """It moves the stream of prompts and the rewards' running moments. All methods but `close` are collective."""

    def __init__(
        self,
        inputs: Inputs,
        models: RolloutModels,
        phases: Phases,
        signals: Signals,
        buffer_from: Path | None,
        on_tokens: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        self.inputs, self._config, self._mesh, self.world = inputs, inputs.config, models.mesh, models.mesh.world
        setup, config = inputs.agent_setup, inputs.config
        if self._mesh.rollout_place.tensor_rank == 0:
            setup.open()
        self._rollout = rollout = Rollout(
            models, inputs.tokenizer, config.rollout, setup.agent, setup.loop, phases, signals, on_tokens
        )
        open_work = read_open_work(buffer_from, partial(plays, self._mesh)) if buffer_from else OpenWork()
        episodes = PausingEpisodes(setup.agent, setup.loop, rollout.max_positions)
        self._partial = PartialRollout(
            rollout, episodes, self._mesh, config, inputs.stage, inputs.prompts.train.again, open_work
        )

    def _take(self, number: int, count: int) -> list[Prompt]:
        steps = self.inputs.steps
        with agreeing(self.world):
            return self.inputs.prompts.train.take(count, step=min(number, steps), total_steps=steps)

    def rounds(self, numbers: range, version: int) -> Buffer:
        return Buffer([self._round(number, version) for number in numbers], self._partial.open_work)

    def _round(self, number: int, version: int) -> Round:
        config, stream, steps_before = self._config.rollout, self.inputs.prompts.train, self._rollout.decode_steps
        if config.partial_tokens or self._partial.open_work:  # which a resume without that key must still finish
            self.inputs.scorer.begin_step(config.prompts_per_step * config.samples_per_prompt)
            made = self._partial.round(number, version, self.inputs.scorer, partial(self._take, number))
        elif config.staleness:
            made = self._whole_round(number).stamped(version)
        else:
            made = self._whole_round(number)
        with agreeing(self.world):
            stream.observe(made.drawn)
        decode_steps = self._rollout.decode_steps - steps_before
        return replace(made, metrics={**made.metrics, **stream.metrics(), "rollout/decode_steps": decode_steps})

    def _whole_round(self, number: int) -> Round:
        config, exchange = self._config.rollout, EpisodeExchange(self.world)
        self.inputs.scorer.begin_step()
        key, take = (self._config.seed, self.inputs.stage, number), partial(self._take, number)
        rollout = StepRollout(self._rollout, config, self.inputs.scorer, exchange, take, key, number)
        collected = self.inputs.algorithm.collect(rollout, config.prompts_per_step, config.samples_per_prompt)
        groups = len({episode.group for episode in collected.drawn})
        metrics = {"tokens/generated": rollout.tokens, "prompts/drawn": groups, "prompts/open": 0}
        return Round.of(number, collected.drawn, collected.episodes, exchange, collected.metrics | metrics)

    def evaluate(self, step: int, name: str) -> Round:
        config, exchange = self._config.evaluation, EpisodeExchange(self.world)
        # No step has the number 0, and one key for all evaluations keeps chance out of their differences.
        key, samples = (self._config.seed, 0, 0), range(config.samples or 1)
        prompts = self.inputs.prompts.eval[name]
        if config.max_new_tokens:
            prompts = [prompt.without_own_limit() for prompt in prompts]
        requests = [GroupRequest(prompt, place, samples, key) for place, prompt in enumerate(prompts)]
        sampling = sampling_of(config.sampling(self._config.rollout), greedy=config.samples is None)
        episodes = self._rollout.run(requests, sampling, self.inputs.eval_scorer, exchange, training=False, step=step)
        return Round.of(step, episodes, [], exchange, {})

    def probe(self, prompt_tokens: int, temperature: float) -> dict[str, Any]:
        """A few tokens from every replica, with their log-probabilities, for the trainer to compare with its own."""
        room = (self._rollout.max_positions or prompt_tokens + PROBE_TOKENS) - PROBE_TOKENS
        prompt = Prompt(np.resize(self._first_prompt.token_ids, min(prompt_tokens, room)))
        return self._probe(prompt, PROBE_SAMPLES, Sampling(PROBE_TOKENS, temperature=temperature))

    def greedy_probe(self) -> dict[str, Any]:
        """The same for one greedy response. Unchanged weights give it again."""
        tokens = min(self._config.rollout.max_new_tokens, GREEDY_PROBE_TOKENS)
        return self._probe(self._first_prompt, 1, Sampling(tokens, greedy=True))

    def _probe(self, prompt: Prompt, count: int, sampling: Sampling) -> dict[str, Any]:
        request = GroupRequest(prompt, self._mesh.rollout_replica, range(count), (self._config.seed,))
        samples = self._rollout.probe(request, sampling)
        shares = self.world.gather([[one.token_ids.tolist(), one.logprobs.tolist()] for one in samples])
        routes = self.world.gather([None if one.routes is None else one.routes.tolist() for one in samples])
        return {
            "prompt": prompt.token_ids.tolist(),
            "responses": [one for share in shares for one in share],
            "routes": [one for share in routes for one in share],
        }

    @cached_property
    def _first_prompt(self) -> Prompt:
        return next(self.inputs.prompts.train.in_order()).without_own_limit()

    def close(self) -> None:
        self._partial.close()
