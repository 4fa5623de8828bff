"""Ask several rewards about the same responses, and add up what they say."""

import asyncio
import logging
import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from paddle_rl.config.rewards import BaseRewardConfig, FormatRewardConfig, ModelRewardConfig, RewardConfig, reward_names
from paddle_rl.errors import UserError, did_you_mean
from paddle_rl.records import Score, Verdict
from paddle_rl.rewards.base import AGENT, MISSING, Attempt, Failure, Reward, failed
from paddle_rl.rewards.build import build_reward
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.rewards.rows import RewardCoverage, applies
from paddle_rl.user_code import describe_exception

logger = logging.getLogger(__name__)
NOTHING_APPLIES = "no reward applies to the row"
MAX_VALUE = 1e15  # training squares scores and sums them, in float32
PROBE_REPLY = "The answer is 1."
_AGENTS_OWN = BaseRewardConfig(type="agent")


class RewardSet:
    """The rewards of one config. A reward model is run by whoever holds its weights, unless put into `rewards`."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        log_dir: Path | None = None,
        *,
        agent_rewards: bool = False,
        optional: bool = False,
        key: str = "rewards",
    ) -> None:
        """None of these needs to apply if episodes may bring `agent_rewards`, or if any reward is `optional`."""
        self._one_must_apply, self._optional = not (agent_rewards or optional), optional
        self.configs = dict(zip(reward_names(configs), configs, strict=True))
        self.rewards: dict[str, Reward] = {}
        for index, (name, config) in enumerate(self.configs.items()):
            if not isinstance(config, ModelRewardConfig):
                log_file = log_dir / f"judgements-{name}.jsonl" if log_dir else None
                self.rewards[name] = build_reward(config, f"{key}.{index}", log_file)
        self.coverage = RewardCoverage(self.configs)
        self._gates = {name for name, one in self.configs.items() if isinstance(one, FormatRewardConfig) and one.gate}

    def unusable(self, attempt: Attempt) -> str | None:
        """Why no response to this row could be scored, if that is so."""
        names = [name for name, config in self.configs.items() if applies(config, attempt)]
        self.coverage.see(attempt, names)
        if not names and self._one_must_apply:
            columns = dict.fromkeys(column for config in self.configs.values() for column in config.only)
            return f"{NOTHING_APPLIES}. Check each reward's 'only' against its {', '.join(map(repr, columns))}."
        for name in names:
            if name not in self.rewards:
                continue
            try:
                self.rewards[name].check_row(attempt)
            except UserError as error:
                return f"reward '{name}': {error}"
            if doubt := self.rewards[name].doubt(attempt):
                self.coverage.note_doubt(name, doubt, attempt)
        self.coverage.keep_example(attempt, names)
        return None

    def trials(self, name: str, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those of `attempts` that a reward applies to, or else a row that it was seen to apply to."""
        chosen = [attempt for attempt in attempts if applies(self.configs[name], attempt)]
        example = self.coverage.examples.get(name)
        if chosen or example is None:
            return chosen
        return [replace(example, text=PROBE_REPLY, raw_text=PROBE_REPLY)]

    async def probe(self, attempts: Sequence[Attempt]) -> None:
        for name, config in self.configs.items():
            if attempts and not self.coverage.rows:
                _warn_of_missing_columns(name, config, attempts)
            try:
                if name in self.rewards and (chosen := self.trials(name, attempts)):
                    await self.rewards[name].probe(chosen)
            except (UserError, CallFailed) as error:
                raise UserError(f"Reward '{name}': {error}") from error
        any_applies = any(applies(config, one) for config in self.configs.values() for one in attempts)
        if attempts and not any_applies and self._one_must_apply:
            raise UserError("No reward applies to the first rows of the data. Check each reward's 'only'.")

    async def try_function(self, name: str, groups: Sequence[Sequence[Attempt]]) -> None:
        """Raise UserError if every call fails. A function may fairly refuse some replies that no model wrote."""
        verdicts = [verdict for group in groups for verdict in await self._ask(name, group)]
        verdicts = [_within_range(one, self.configs[name]) for one in verdicts]
        failures = [one for one in verdicts if one.error]
        if failures and len(failures) == len(verdicts):
            trace = failures[0].traceback if isinstance(failures[0], Failure) else ""
            raise UserError(
                f"Reward '{name}' failed on all {len(verdicts)} trial responses: {failures[0].error}\n{trace}"
                "Mend it. 'paddle-rl score --responses FILE' tries it on responses of your own."
            )
        if failures:
            message = "Reward '%s' failed on %d of %d trial responses, and training would leave such ones unscored: %s"
            logger.warning(message, name, len(failures), len(verdicts), failures[0].error)
        elif verdicts and all(one.value is None for one in verdicts):
            logger.warning(
                "Reward '%s' returned None for all trial responses, which means that it does not apply.", name
            )

    async def judge(self, attempts: Sequence[Attempt]) -> list[dict[str, Verdict]]:
        """For each attempt, the verdict of each reward by name."""
        if len(self.rewards) == 1:  # a task would cost more than a rule does
            (name,) = self.rewards
            return [{name: verdict} for verdict in await self._ask(name, attempts)]
        columns = await asyncio.gather(*(self._ask(name, attempts) for name in self.rewards))
        by_name = dict(zip(self.rewards, columns, strict=True))
        return [{name: column[row] for name, column in by_name.items()} for row in range(len(attempts))]

    async def _ask(self, name: str, attempts: Sequence[Attempt]) -> list[Verdict]:
        rows = [row for row, attempt in enumerate(attempts) if applies(self.configs[name], attempt)]
        try:
            verdicts = await self.rewards[name].score([attempts[row] for row in rows]) if rows else []
            by_row = dict(zip(rows, verdicts, strict=True))
        except Exception as error:
            by_row = dict.fromkeys(rows, failed(CallFailed(describe_exception(error), traceback.format_exc())))
        return [by_row.get(row) or Verdict() for row in range(len(attempts))]

    def total(self, verdicts: Mapping[str, Verdict]) -> Score:
        """The weighted sum. A response is correct, or well formed, when every reward that has a view says so.

        Verdicts under other names than the rewards' are an agent's own.
        """
        if AGENT in verdicts:
            return unscored(str(verdicts[AGENT].error))
        own: dict[str, BaseRewardConfig] = {name: _AGENTS_OWN for name in verdicts if name not in self.configs}
        parts: dict[str, float] = {}
        metrics: dict[str, float] = {}
        terms = []
        correct = well_formed = None
        gated = False
        for name, config in {**own, **self.configs}.items():
            verdict = _within_range(verdicts[name], config)
            if verdict.error is not None:
                return unscored(f"reward '{name}': {verdict.error}")
            if (value := verdict.value) is None:
                continue
            parts[name] = value
            terms.append(config.weight * value)
            correct = _agreed(correct, verdict.correct if config.correct_at is None else value >= config.correct_at)
            well_formed = _agreed(well_formed, verdict.well_formed)
            gated = gated or (name in self._gates and not verdict.well_formed)
            for key, cell in verdict.metrics.items():
                metrics[f"{name}/{key}"] = cell
        if not parts:
            return Score(0.0, 0.0, is_rewarded=False) if self._optional else unscored(NOTHING_APPLIES)
        if gated:  # the other rewards can only lower the score
            terms = [min(term, 0.0) for term in terms]
        value = math.fsum(terms)
        weights = {name: one.weight for name, one in self.configs.items() if name in parts and one.weight != 1}
        return Score(value, value, None, parts, correct, well_formed, metrics, weights)

    async def close(self) -> None:
        for reward in self.rewards.values():
            await reward.close()


def unscored(cause: str) -> Score:
    return Score(None, None, error=cause)


def _warn_of_missing_columns(name: str, config: RewardConfig, attempts: Sequence[Attempt]) -> None:
    for column in config.only:
        if all(attempt.cell(column) is MISSING for attempt in attempts):
            hint = did_you_mean(column, attempts[0].columns)
            logger.warning("Reward '%s': the first rows have no column '%s' for 'only'.%s", name, column, hint)


def _within_range(verdict: Verdict, config: BaseRewardConfig) -> Verdict:
    if verdict.value is None or abs(verdict.value * config.weight) <= MAX_VALUE:
        return verdict
    return Verdict(error=f"its value is {verdict.value:.3g}, and once weighted must be within ±{MAX_VALUE:g}")


def _agreed(so_far: bool | None, view: bool | None) -> bool | None:
    """Adds one reward's view to those so far. One "no" decides, and None is no view."""
    if view is None:
        return so_far
    return so_far is not False and bool(view)
