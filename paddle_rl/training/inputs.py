"""Everything a run needs besides the models' weights. Building it finds a user's mistakes before the long work."""

import math
from datetime import datetime
from pathlib import Path
from typing import Any

from paddle_rl.algorithms import Algorithm
from paddle_rl.config.data import Source
from paddle_rl.config.schema import Config
from paddle_rl.data import load_prompts
from paddle_rl.errors import UserError
from paddle_rl.rewards.scorer import Scope, Scorer
from paddle_rl.training.agent_setup import AgentSetup, RowReaders
from paddle_rl.training.plan import load_tokenizer

PROBED_PROMPTS = 4


class Inputs:
    """A context manager, because the scorers and the agent own threads and processes."""

    def __init__(
        self, config: Config, log_dir: Path | None = None, stage: int = 0, date: datetime | None = None
    ) -> None:
        """`date` is the one that the chat template is told, by default today's."""
        self.config, self.stage = config, stage
        self.algorithm = Algorithm(
            config.algorithm,
            max_new_tokens=config.max_sampled_tokens,
            seed=config.seed,
            teacher_coef=config.distill.coef if config.uses("distill") else 0.0,
        )
        self.tokenizer = load_tokenizer(config)
        self.tokenizer.date = date or self.tokenizer.date
        self.scorer = self._open_scorer(log_dir, evaluates=False)
        evaluates_otherwise = config.eval_rewards or config.uses("teacher") != config.may_lack_rewards
        self.eval_scorer = self._open_scorer(log_dir, evaluates=True) if evaluates_otherwise else self.scorer
        keeps_environments = self.scorer.reads_environments or self.eval_scorer.reads_environments
        self.agent_setup = AgentSetup(config, self.tokenizer, keeps_environments=keeps_environments)
        self.prompts = load_prompts(
            config.data,
            self.tokenizer,
            config.seed,
            kind=config.data_kind,
            training=config.takes_steps,
            rewards=RowReaders(self.scorer, self.agent_setup.agent),
            eval_rewards=RowReaders(self.eval_scorer, self.agent_setup.agent),
        )
        self.scorer.report_rows()
        self.eval_scorer.report_rows()
        self.steps = self._count_steps()

    def _open_scorer(self, log_dir: Path | None, *, evaluates: bool) -> Scorer:
        def scope(source: Source | None) -> Scope:
            own = self.config.for_source(source)
            return Scope((evaluates and own.eval_rewards) or own.rewards, own.max_sampled_tokens, own.agent)

        rewards, max_new_tokens, agent = scope(None)
        if all(source.changes_episodes for source in self.config.data.train):  # then no penalty goes by the run's limit
            max_new_tokens = self.config.max_sampled_tokens
        return Scorer(
            rewards,
            self.config.scoring,
            max_new_tokens=max_new_tokens,
            agent=agent,
            sources={key: scope(one) for key, one in self.config.data.sources.items() if one.changes_episodes},
            optional=self.config.uses("teacher") if evaluates else self.config.may_lack_rewards,
            log_dir=log_dir,
            pad_token=self.tokenizer.pad_token,
        )

    def __enter__(self) -> "Inputs":
        return self

    def __exit__(self, *error: object) -> None:
        self.scorer.close()
        self.eval_scorer.close()
        self.agent_setup.close()

    def probe(self) -> None:
        """Raises UserError if the agent or a reward would not work."""
        if self.config.all_agents:
            trained = self.prompts.train.preview(PROBED_PROMPTS * len(self.config.data.train)) if self.steps else []
            trained = list({prompt.source: prompt for prompt in reversed(trained)}.values())  # each source's first
            self.agent_setup.probe([*trained, *(prompts[0] for prompts in self.prompts.eval.values())])
        self.probe_rewards()

    def probe_rewards(self) -> None:
        if not self.config.generates:
            return
        if self.steps:
            self.scorer.probe(self.prompts.train.preview(PROBED_PROMPTS))
        for prompts in self.prompts.eval.values():
            self.eval_scorer.probe([prompts[place] for place in range(min(len(prompts), PROBED_PROMPTS))])

    def _count_steps(self) -> int:
        train, steps = self.config.train, self.config.train.steps
        if not self.config.takes_steps:
            return 0
        per_step = self.config.rollout.prompts_per_step if self.config.generates else train.batch_size
        if steps is None or train.epochs is not None:
            in_epochs = math.ceil((train.epochs or 1) * len(self.prompts.train) / per_step)
            steps = min(in_epochs, steps or in_epochs)
        if self.config.critic.warmup_steps >= steps:
            raise UserError(f"critic.warmup_steps covers all {steps} steps, so the actor would never move. Lower it.")
        return steps

    def state(self) -> dict[str, Any]:
        return self.generation_state() | {"algorithm": self.algorithm.state()}

    def generation_state(self) -> dict[str, Any]:
        """The part that generation changes. That may run ahead, and in another process."""
        return {"data": self.prompts.train.state(), "scorer": self.scorer.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.restore_generation(state)
        self.algorithm.restore(state["algorithm"])

    def restore_generation(self, state: dict[str, Any]) -> None:
        if "data" in state:
            self.prompts.train.restore(state["data"])
        self.scorer.restore(state["scorer"])
