"""Score samples in the background while generation goes on."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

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


class Scorer:
    """`submit` and `combine` score each sample on one rank. Every rank then has all scores to `normalise` and check.

    `pad_token` is left out of the text sent to servers, as PaddleNLP's client leaves it out.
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
    ) -> None:
        if (scoring.overlong_buffer or 0) > max_new_tokens:
            limit = "the most that an episode can sample" if agent else "rollout.max_new_tokens"
            raise UserError(f"scoring.overlong_buffer is above {limit} ({max_new_tokens}). Lower it.")
        self._scoring, self._max_new_tokens, self._pad_token = scoring, max_new_tokens, pad_token
        self._reward_set = RewardSet(rewards, log_dir, agent_rewards=agent is not None and agent.gives_rewards)
        self._agent = agent
        self.reads_environments = any(one.reads_environments for one in self._reward_set.rewards.values())
        self.model_rewards = {
            name: config for name, config in self._reward_set.configs.items() if isinstance(config, ModelRewardConfig)
        }
        self._normaliser = Normaliser(Moments())
        self._unscored_file = log_dir and log_dir / failures.FILE_NAME
        self._tracebacks = failures.Tracebacks(logging.DEBUG)
        self._first_draw = True
        self._drawn: list[Score] = []  # in this step
        self._usual_samples = 1
        self._loop = BackgroundLoop("rewards", self._reward_set.close)

    def unusable(self, prompt: Prompt) -> str | None:
        """Why no response to this row could ever be scored, or None. Asks no user code, worker or server."""
        return self._reward_set.unusable(self._completed(Attempt.to(prompt, ""))) if self._reward_set.configs else None

    def reads_column(self, name: str) -> bool:
        return reads_column(list(self._reward_set.configs.values()), name)

    def report_rows(self) -> None:
        """Warn about what `unusable` has seen since the last report."""
        for warning in self._reward_set.coverage.take_warnings():
            logger.warning("%s", warning)

    def probe(self, prompts: Sequence[Prompt]) -> None:
        """Raise UserError if a reward could not score responses to these prompts."""
        self._loop.submit(
            self._reward_set.probe([self._completed(Attempt.to(prompt, PROBE_REPLY)) for prompt in prompts])
        ).result()

    def try_functions(self, prompts: Sequence[Prompt], encode: Callable[[str], Ints], group_size: int) -> None:
        """Call the user's functions, as `probe` does not, on groups of right replies and on groups of other ones."""
        configs = list(self._reward_set.configs.values())
        rows = [Attempt.to(prompt, "") for prompt in prompts]
        for name, config in self._reward_set.configs.items():
            if isinstance(config, PythonRewardConfig):
                if self._agent and self._agent.environment and self._reward_set.rewards[name].reads_environments:
                    continue  # only a played episode has one to give it
                groups = [
                    [self._completed(replace(row, text=text, raw_text=text, token_ids=encode(text), dialogue=None))]
                    * group_size
                    for row in self._reward_set.trials(name, rows)
                    for text in filter(None, (label_reply(row, configs), PROBE_REPLY))
                ]
                self._loop.submit(self._reward_set.try_function(name, groups)).result()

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
        played = [row for row, own in enumerate(verdicts) if AGENT not in own]
        attempts = [self._completed(Attempt.of(samples[row], self._pad_token)) for row in played]
        for row, judged in zip(played, await self._reward_set.judge(attempts), strict=True):
            verdicts[row] |= judged
        return verdicts

    def _completed(self, attempt: Attempt) -> Attempt:
        """Under an agent, rewards may count on a conversation."""
        return attempt.as_episode() if self._agent and attempt.dialogue is None else attempt

    def combine(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Mapping[str, Verdict]],
        model_scores: Mapping[str, Sequence[float]],
        *,
        training: bool,
    ) -> list[Score]:
        """Penalties and clipping are for training only."""
        scores = []
        for row, (sample, judged) in enumerate(zip(samples, verdicts, strict=True)):
            for name, config in self.model_rewards.items():
                modelled = model_verdict(model_scores[name][row]) if applies(config, Attempt.of(sample)) else Verdict()
                judged = {**judged, name: modelled}
            score = self._reward_set.total(judged)
            scores.append(self._shaped(sample, score) if training else score)
        return scores

    def normalise(self, scores: Sequence[Score]) -> list[Score]:
        """The training scores of one draw, from all ranks, under the running mean and deviation if those are kept."""
        if not self._scoring.normalize:
            return list(scores)
        # A step that is about to be abandoned must leave no trace in the state that is saved.
        if self._first_draw and not self._too_many_unscored(scores, training=True):
            self._normaliser.observe([one.training_value for one in scores if one.training_value is not None])
            self._first_draw = False
        return [
            one
            if one.training_value is None
            else replace(one, training_value=self._normaliser.apply(one.training_value))
            for one in scores
        ]

    def _shaped(self, sample: Sample, score: Score) -> Score:
        scoring = self._scoring
        if score.value is None or not (scoring.overlong_buffer or scoring.missing_eos_penalty or scoring.clip):
            return score
        penalties = {}
        if scoring.overlong_buffer:
            excess = max(0, len(sample) - (self._max_new_tokens - scoring.overlong_buffer))
            penalties["overlong_penalty"] = scoring.overlong_penalty * (-excess / scoring.overlong_buffer)
        if scoring.missing_eos_penalty:
            penalties["missing_eos_penalty"] = -scoring.missing_eos_penalty if sample.finish == "length" else 0.0
        value = score.value + sum(penalties.values())
        clipped = max(-scoring.clip, min(scoring.clip, value)) if scoring.clip else value
        return replace(score, value=value, training_value=clipped, parts={**score.parts, **penalties})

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
            raise RunStopped(
                f"{summary}, more than scoring.max_unscored ({self._scoring.max_unscored:g}) allows:\n  {details}\n"
                f"Mend the {'agent or the ' if self._agent else ''}reward, then run the same command to continue."
            )
        logger.warning("%s and are left out:\n  %s", summary, details)

    def state(self) -> dict[str, Any]:
        return asdict(self._normaliser.moments)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._normaliser = Normaliser(Moments(state["count"], state["mean"], state["squares"]))

    def close(self) -> None:
        """Abandon what is in flight and end the workers."""
        self._loop.close()


def _own_verdicts(sample: Sample) -> dict[str, Verdict]:
    """What an agent's episode brings along: the reward of its environment or program, or its failure."""
    dialogue = sample.dialogue
    if dialogue is None:
        return {}
    if dialogue.error is None:
        return {name: Verdict(**fields) for name, fields in dialogue.rewards.items()}
    return {AGENT: failed(CallFailed(dialogue.error, dialogue.traceback))}
