"""How responses are drawn."""

from typing import Literal

from pydantic import Field, field_validator, model_validator

from paddle_rl.config.rewards import VARIABLE_NAME, check_url
from paddle_rl.config.section import Section

USUAL_SEQUENCES = 256


class ServerConfig(Section):
    """A server that generates in place of the built-in engine. It must see `output_dir` under the same path."""

    type: Literal["vllm"] = "vllm"
    """Which server this is."""
    url: str
    """Its address, such as http://127.0.0.1:8000."""
    token_env: str | None = Field(None, pattern=VARIABLE_NAME)
    """The name of the environment variable that holds its API key."""
    timeout: float = Field(1800.0, gt=0)
    """Seconds for one completion, its time in the server's queue included, or for one reload of weights."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        check_url(url)
        return url


class RolloutConfig(Section):
    """Sampling. Only these keys decide how responses are drawn: the model's own generation settings are not read."""

    prompts_per_step: int = Field(64, ge=1, le=2**24)
    """Prompts in one step, over all ranks."""
    samples_per_prompt: int = Field(8, ge=1, le=2**20)
    """Responses drawn for each prompt: the group size. The default is 1 for presets that compare no responses."""
    max_new_tokens: int = Field(512, ge=1, le=2**24)
    """Length at which a response is cut off."""
    min_new_tokens: int = Field(0, ge=0)
    """Tokens that a response must have before it may stop."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits, for sampler and trainer alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that together hold this probability."""
    top_k: int | None = Field(None, ge=1)
    """Draw from this many of the likeliest tokens."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, discourages tokens that are already in the prompt or the response."""
    stop: list[str] = []
    """Strings that end a response, besides the model's stop tokens."""
    keep_stop_string: bool = True
    """Whether rewards see the stop string at the end of the text."""
    max_sequences: int | None = Field(USUAL_SEQUENCES, ge=1)
    """Sequences that one replica decodes at once. With null, an accelerator's free memory decides, up to 1,024."""
    kv_cache_tokens: int | None = Field(None, ge=1)
    """The most that one replica's KV cache grows to. By default a share of the free memory."""
    staleness: int = Field(0, ge=0, le=64)
    """Steps that generation runs ahead of training. From 1 on, generating ranks or a server work during the update."""
    partial_tokens: int | None = Field(None, ge=1)
    """New tokens that an episode gets in one step. It goes on in the next, and is trained once its group has ended."""
    routing_replay: bool = True
    """In a mixture of experts, the trainer sends each token to the experts that the sampler chose."""
    server: ServerConfig | None = None
    """Generate on a server of your own."""

    @property
    def usual_sequences(self) -> int:
        """`max_sequences` for plans, and for engines whose memory we do not see."""
        return self.max_sequences or USUAL_SEQUENCES

    @property
    def is_asynchronous(self) -> bool:
        """Whether a step may train on tokens that older weights drew."""
        return self.staleness > 0 or self.partial_tokens is not None

    @property
    def replays_routing(self) -> bool:
        return self.routing_replay and self.server is None

    @model_validator(mode="after")
    def _check(self) -> "RolloutConfig":
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens. Lower it.")
        if "" in self.stop:
            raise ValueError("'stop' holds an empty string, which would end every response at once. Remove it.")
        if not self.stop:
            self.refuse_changed("keep_stop_string", because="without 'stop'")
        return self

    @model_validator(mode="after")
    def _check_server(self) -> "RolloutConfig":
        if self.server is None:
            return self
        self.refuse_changed("kv_cache_tokens", because="with 'server', which has a cache of its own")
        self.refuse_changed("routing_replay", because="with 'server', which does not report its choice of experts")
        for key in "top_p", "top_k", "repetition_penalty", "min_new_tokens":
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"'{key}' changes the log-probabilities that vLLM reports, so they could not be checked or "
                    "trained on. Remove it, or 'server'."
                )
        return self
