"""Score samples in the background while generation goes on."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.agent import AgentConfig
from paddle_rl.config.rewards import ModelRewardConfig, PythonRewardConfig, RewardConfig, ScoringConfig
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.records import Ints, Prompt, Sample, Score, Verdict
from paddle_rl.rewards import failures
from paddle_rl.rewards.base import AGENT, Attempt, failed, model_verdict
from paddle_rl.rewards.label_reply import label_reply
from paddle_rl.rewards.normaliser import Moments, Normaliser
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.rewards.reward_set import PROBE_REPLY, RewardSet
from paddle_rl.rewards.rows import applies
from paddle_rl.rewards.used_columns import reads_column

logger = logging.getLogger(__name__)
CAUSES_SHOWN = 3

ModelScores = Mapping[str, Mapping[int, float]]  # by the reward's name and the sample's place


class Scope(NamedTuple):
    """What decides the scores of a run's episodes, or of one source's."""

    rewards: Sequence[RewardConfig]
    max_new_tokens: int
    agent: AgentConfig | None = None


class Scorer:
    """`submit` and `combine` score each sample on one rank. Every rank then has all scores to `normalise` and check.

    `pad_token` is left out of the text sent to servers, as PaddleNLP's client leaves it out. `sources` are those with
    settings of their own, by their keys. With `optional`, a sample to which no reward applies scores 0.
    """

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        scoring: ScoringConfig,
        *,
        max_new_tokens: int,
        log_dir: Path | None = None,
        pad_token: str = "",
        agent: AgentConfig | None = None,
        sources: Mapping[str, Scope] | None = None,
        optional: bool = False,
    ) -> None:
        self._scoring, self._pad_token = scoring, pad_token
        self._scopes = {"": Scope(rewards, max_new_tokens, agent), **(sources or {})}
        self._reward_sets: dict[str, RewardSet] = {}
        for key, scope in self._scopes.items():
            if (scoring.overlong_buffer or 0) > scope.max_new_tokens and not key.startswith("data.eval"):
                limit = "the most that an episode can sample" if scope.agent else f"{key or 'rollout'}.max_new_tokens"
                raise UserError(f"scoring.overlong_buffer is above {limit} ({scope.max_new_tokens}). Lower it.")
            self._reward_sets[key] = RewardSet(
                scope.rewards,
                log_dir,
                agent_rewards=scope.agent is not None and scope.agent.gives_rewards,
                optional=optional,
                key=_in_scope(key, "rewards"),
            )
        built = (reward for reward_set in self._reward_sets.values() for reward in reward_set.rewards.values())
        self.reads_environments = any(reward.reads_environments for reward in built)
        self._normaliser = Normaliser(Moments())
        self._unscored_file = log_dir and log_dir / failures.FILE_NAME
        self._tracebacks = failures.Tracebacks(logging.DEBUG)
        self._first_draw = True
        self._drawn: list[Score] = []  # in this step
        self._usual_samples = 1
        self._loop = BackgroundLoop("rewards", self._close_rewards)

    async def _close_rewards(self) -> None:
        for reward_set in self._reward_sets.values():
            await reward_set.close()

    def _key_of(self, prompt: Prompt) -> str:
        return prompt.source.key if prompt.source.key in self._scopes else ""

    def rewards_of(self, prompt: Prompt) -> Sequence[RewardConfig]:
        return self._scopes[self._key_of(prompt)].rewards

    def unusable(self, prompt: Prompt) -> str | None:
        """Why no response to this row could ever be scored, or None. Asks no user code, worker or server."""
        key = self._key_of(prompt)
        reward_set = self._reward_sets[key]
        return reward_set.unusable(self._completed(Attempt.to(prompt, ""), key)) if reward_set.configs else None

    def reads_column(self, name: str) -> bool:
        return any(reads_column(scope.rewards, name) for scope in self._scopes.values())

    def report_rows(self) -> None:
        """Warn about what `unusable` has seen since the last report."""
        for reward_set in self._reward_sets.values():
            for warning in reward_set.coverage.take_warnings():
                logger.warning("%s", warning)

    def probe(self, prompts: Sequence[Prompt]) -> None:
        """Raise UserError if a reward could not score responses to these prompts."""
        for key, reward_set in self._reward_sets.items():
            own = [self._completed(Attempt.to(one, PROBE_REPLY), key) for one in prompts if self._key_of(one) == key]
            self._loop.submit(reward_set.probe(own)).result()

    def try_functions(self, prompts: Sequence[Prompt], encode: Callable[[str], Ints], group_size: int) -> None:
        """Call the user's functions, as `probe` does not, on groups of right replies and on groups of other ones."""
        for key in self._scopes:
            rows = [Attempt.to(prompt, "") for prompt in prompts if self._key_of(prompt) == key]
            self._try_functions(key, rows, encode, group_size)

    def _try_functions(self, key: str, rows: Sequence[Attempt], encode: Callable[[str], Ints], group_size: int) -> None:
        reward_set, (configs, _, agent) = self._reward_sets[key], self._scopes[key]
        for name, config in reward_set.configs.items():
            if isinstance(config, PythonRewardConfig):
                if agent and agent.environment and reward_set.rewards[name].reads_environments:
                    continue  # only a played episode has one to give it
                replies = [
                    replace(row, text=text, raw_text=text, token_ids=encode(text), dialogue=None)
                    for row in reward_set.trials(name, rows)
                    for text in filter(None, (label_reply(row, configs), PROBE_REPLY))
                ]
                groups = [[self._completed(reply, key)] * group_size for reply in replies]
                self._loop.submit(reward_set.try_function(name, groups)).result()

    def begin_step(self, usual_samples: int = 1) -> None:
        """Only a step's first draw moves the running moments, so that equal rewards stay equal throughout the step.

        The share of unscored samples is out of at least `usual_samples`, for steps in which only a few groups end.
        """
        self._first_draw, self._drawn, self._usual_samples = True, [], usual_samples

    def submit(self, samples: Sequence[Sample]) -> Future[list[dict[str, Verdict]]]:
        """For each sample, the verdict of every reward but the models. A reward's fault is a verdict too."""
        return self._loop.submit(self._judge(samples))

    async def _judge(self, samples: Sequence[Sample]) -> list[dict[str, Verdict]]:
        verdicts = list(map(_own_verdicts, samples))
        keys = [self._key_of(sample.prompt) for sample in samples]
        for key in dict.fromkeys(keys):
            played = [row for row, own in enumerate(verdicts) if keys[row] == key and AGENT not in own]
            attempts = [self._completed(Attempt.of(samples[row], self._pad_token), key) for row in played]
            for row, judged in zip(played, await self._reward_sets[key].judge(attempts), strict=True):
                verdicts[row] |= judged
        return verdicts

    def _completed(self, attempt: Attempt, key: str) -> Attempt:
        """Under an agent, rewards may count on a conversation."""
        return attempt.as_episode() if self._scopes[key].agent and attempt.dialogue is None else attempt

    def model_scores(
        self, samples: Sequence[Sample], run: Callable[[ModelRewardConfig, Sequence[Sample]], Sequence[float]]
    ) -> ModelScores:
        """Calls `run` for every reward model, also with no samples, since it may be collective."""
        scores = {}
        for key in self._scopes:
            for name, config in self._models_of(key).items():
                own = (row for row, sample in enumerate(samples) if self._key_of(sample.prompt) == key)
                rows = [row for row in own if applies(config, Attempt.of(samples[row]))]
                scores[_in_scope(key, name)] = dict(zip(rows, run(config, [samples[row] for row in rows]), strict=True))
        return scores

    def _models_of(self, key: str) -> dict[str, ModelRewardConfig]:
        return {name: one for name, one in self._reward_sets[key].configs.items() if isinstance(one, ModelRewardConfig)}

    def combine(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Mapping[str, Verdict]],
        model_scores: ModelScores,
        *,
        training: bool,
    ) -> list[Score]:
        """Penalties and clipping are for training only."""
        scores = []
        for row, (sample, judged) in enumerate(zip(samples, verdicts, strict=True)):
            key = self._key_of(sample.prompt)
            for name, config in self._models_of(key).items():
                outputs = model_scores[_in_scope(key, name)]
                judged = {
                    **judged,
                    name: model_verdict(outputs[row]) if applies(config, Attempt.of(sample)) else Verdict(),
                }
            score = self._reward_sets[key].total(judged)
            scores.append(self._shaped(sample, score) if training else score)
        return scores

    def normalise(self, scores: Sequence[Score]) -> list[Score]:
        """The training scores of one draw, from all ranks, under the running mean and deviation if those are kept."""
        if not self._scoring.normalize:
            return list(scores)
        # A step that is about to be abandoned must leave no trace in the state that is saved.
        if self._first_draw and not self._too_many_unscored(scores, training=True):
            rewarded = [one.training_value for one in scores if one.is_rewarded]
            self._normaliser.observe([value for value in rewarded if value is not None])
            self._first_draw = False
        return [
            one
            if one.training_value is None or not one.is_rewarded
            else replace(one, training_value=self._normaliser.apply(one.training_value))
            for one in scores
        ]

    def _shaped(self, sample: Sample, score: Score) -> Score:
        scoring = self._scoring
        if score.value is None or not score.is_rewarded:
            return score
        if not (scoring.overlong_buffer or scoring.missing_eos_penalty or scoring.clip):
            return score
        penalties = {}
        if scoring.overlong_buffer:
            limit = self._scopes[self._key_of(sample.prompt)].max_new_tokens
            excess = max(0, len(sample) - (limit - scoring.overlong_buffer))
            penalties["overlong_penalty"] = scoring.overlong_penalty * (-excess / scoring.overlong_buffer)
        if scoring.missing_eos_penalty:
            penalties["missing_eos_penalty"] = -scoring.missing_eos_penalty if sample.finish == "length" else 0.0
        value = score.value + sum(penalties.values())
        clipped = max(-scoring.clip, min(scoring.clip, value)) if scoring.clip else value
        weights = {**score.weights, **{name: getattr(scoring, name) for name in penalties}}
        return replace(score, value=value, training_value=clipped, parts={**score.parts, **penalties}, weights=weights)

    def _too_many_unscored(self, scores: Sequence[Score], *, training: bool) -> bool:
        out_of = max(self._usual_samples if training else 1, len(scores))
        return sum(score.value is None for score in scores) / out_of > self._scoring.max_unscored

    def keep_unscored(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Mapping[str, Verdict]],
        scores: Sequence[Score],
        step: int | None,
    ) -> None:
        """On one rank: log the rewards' tracebacks, and write down the samples. An evaluation has no `step`."""
        if any(score.value is None for score in scores):
            self._tracebacks.log(verdicts)
            if self._unscored_file:
                failures.keep_unscored(self._unscored_file, step, samples, verdicts, scores)

    def check_unscored(self, scores: Sequence[Score], *, training: bool = False) -> None:
        """Show why samples are unscored, and raise RunStopped if too many are. A step's draws count together."""
        if training:
            self._drawn += scores
        if all(score.value is not None for score in scores):
            return
        scores = self._drawn if training else scores
        causes = Counter(score.error for score in scores if score.value is None)
        lines = [f"{count} × {failures.printable(str(cause))}" for cause, count in causes.most_common(CAUSES_SHOWN)]
        if len(causes) > CAUSES_SHOWN:
            lines.append(f"and {len(causes) - CAUSES_SHOWN} other causes")
        summary, details = f"{causes.total()} of {len(scores)} samples could not be scored", "\n  ".join(lines)
        if self._unscored_file:
            details += f"\nThe samples are in {self._unscored_file}, and any traceback is in train.log beside it."
        if self._too_many_unscored(scores, training=training):
            has_agent = any(scope.agent for scope in self._scopes.values())
            raise RunStopped(
                f"{summary}, more than scoring.max_unscored ({self._scoring.max_unscored:g}) allows:\n  {details}\n"
                f"Mend the {'agent or the ' if has_agent else ''}reward, then run the same command to continue."
            )
        logger.warning("%s and are left out:\n  %s", summary, details)

    def state(self) -> dict[str, Any]:
        return asdict(self._normaliser.moments)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._normaliser = Normaliser(Moments(state["count"], state["mean"], state["squares"]))

    def close(self) -> None:
        """Abandon what is in flight and end the workers."""
        self._loop.close()


def _in_scope(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def _own_verdicts(sample: Sample) -> dict[str, Verdict]:
    """What an agent's episode brings along: the reward of its environment or program, or its failure."""
    dialogue = sample.dialogue
    if dialogue is None:
        return {}
    if dialogue.error is None:
        return {name: Verdict(**fields) for name, fields in dialogue.rewards.items()}
    return {AGENT: failed(CallFailed(dialogue.error, dialogue.traceback))}
