"""The teacher of `method: distill`, and what the student learns from it."""

from typing import Literal

from pydantic import Field, model_validator

from paddle_rl.config.algorithm import GROUP_ESTIMATORS, AlgorithmConfig
from paddle_rl.config.models import Quantization
from paddle_rl.config.rewards import VARIABLE_NAME, HttpConfig, check_url
from paddle_rl.config.section import Section


class TeacherConfig(Section):
    """The model that scores the student's tokens: one that the run loads, or a server. It needs the same token ids."""

    path: str | None = Field(None, min_length=1)
    """A hub name or a folder. It is split and offloaded as a reference is."""
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    quantization: Quantization | None = None
    """Store the projections in 4 or 8 bits."""
    url: str | list[str] | None = None
    """A server with vLLM's `/v1/completions` and `prompt_logprobs`. Several addresses share the load."""
    model: str | None = None
    """The model's name on a server that has several."""
    token_env: str | None = Field(None, pattern=VARIABLE_NAME)
    """The name of the environment variable that holds a bearer token."""
    timeout: float = Field(600.0, gt=0)
    """Seconds for one request."""
    retries: int = Field(6, ge=0)
    """Further tries after a failed request. After the last, the run saves a checkpoint and stops."""
    concurrency: int = Field(32, ge=1)
    """Most requests in flight from one rank."""
    stop_tokens: list[str] = []
    """The tokens with which a server's model ends a reply, if they are not the student's."""

    @property
    def http(self) -> HttpConfig:
        return HttpConfig(**self.model_dump(include=set(HttpConfig.model_fields)))

    @model_validator(mode="after")
    def _check(self) -> "TeacherConfig":
        if self.url is None:
            keys = "model", "token_env", "timeout", "retries", "concurrency", "stop_tokens"
            self.refuse_changed(*keys, because="without 'url'")
            return self
        self.refuse_changed("path", "revision", "quantization", because="beside 'url'")
        for url in [self.url] if isinstance(self.url, str) else self.url or [""]:
            check_url(url)
        return self


class DistillConfig(Section):
    """How far the student's distribution is from the teacher's, at each token that the student has drawn."""

    form: Literal["full", "top_k", "sampled"] = "full"
    """Over the whole vocabulary; over the teacher's likeliest tokens, with the rest as one outcome; or from the drawn
    token alone. With `teacher.url` the default is `sampled`."""
    top_k: int = Field(20, ge=1, le=1024)
    """top_k: how many tokens. vLLM allows 20 unless it is started with a higher `--max-logprobs`."""
    beta: float = Field(1.0, ge=0, le=1)
    """full and top_k: 1 is the reverse KL, 0 the forward KL, and between them is the generalised Jensen-Shannon
    divergence."""
    coef: float = Field(1.0, gt=0)
    """Weight of the divergence beside the rewards."""

    @model_validator(mode="after")
    def _check(self) -> "DistillConfig":
        if self.form != "top_k":
            self.refuse_changed("top_k", because=f"with the form '{self.form}'")
        if self.form == "sampled":
            self.refuse_changed("beta", because="with the form 'sampled', which is the reverse KL")
        return self


def part_needing_rewards(algorithm: AlgorithmConfig) -> str | None:
    """The key, if any, whose setting would drop or misjudge an episode that has no reward."""
    unusable = {
        "estimator": algorithm.estimator not in GROUP_ESTIMATORS,
        "whiten_advantages": algorithm.whiten_advantages,
        "keep": algorithm.keep != "all",
        "drop_zero_advantage": algorithm.drop_zero_advantage,
        "dynamic_sampling_rounds": algorithm.dynamic_sampling_rounds,
        "kl_in": algorithm.kl_coef and algorithm.kl_in == "reward",
    }
    return next(filter(unusable.get, unusable), None)
