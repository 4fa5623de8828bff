"""The model roles."""

from typing import Literal

from pydantic import Field, model_validator

from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.config.section import Section

Quantization = Literal["nf4", "int8"]
LinearName = Literal[
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj",
]  # fmt: skip


class LoraConfig(Section):
    """Train low-rank adapters on frozen weights. `lora: {}` takes the defaults."""

    rank: int = Field(16, ge=1, le=2**16)
    """Rank of each adapter."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is multiplied by alpha ÷ rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Of the adapters' inputs, in SFT and on pairs. A method that samples runs without, and says so."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases are trained too."""
    target_modules: Literal["all-linear"] | list[LinearName] = "all-linear"
    """The projections that get an adapter. An MLP's names reach the experts too, and routers get none."""
    modules_to_save: list[Literal["embed_tokens", "lm_head", "norm"]] = []
    """Modules that are trained in full. Tied embeddings stay tied, so either name trains both."""
    path: str | None = None
    """A PEFT adapter (folder or hub name) to start from. It supplies all other settings of this section."""

    @model_validator(mode="after")
    def _check(self) -> "LoraConfig":
        if not self.target_modules:
            raise ValueError("'target_modules' is empty. Name some projections, or write all-linear.")
        if self.path is not None:
            others = [key for key in type(self).model_fields if key != "path"]
            self.refuse_changed(*others, because="beside 'path', whose adapter_config.json decides it")
        return self


class _TrainedModel(Section):
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    recompute: bool = False
    """Keep only each layer's input for the backward pass: far less memory for a third more computation."""
    lora: LoraConfig | None = None
    """Train adapters instead of the weights."""
    quantization: Quantization | None = None
    """Store the frozen projections under LoRA in 4 or 8 bits."""
    frozen_layers: int = Field(0, ge=0)
    """Freeze the embeddings and this many of the lowest layers. The reference shares what the actor freezes."""

    @model_validator(mode="after")
    def _check_quantization(self) -> "_TrainedModel":
        if self.quantization and self.lora is None:
            raise ValueError("quantised weights cannot be trained. Add 'lora: {}', or remove 'quantization'.")
        if self.frozen_layers and self.lora and {"embed_tokens"} & set(self.lora.modules_to_save):
            raise ValueError("'frozen_layers' freezes the embeddings that 'lora.modules_to_save' trains. Remove one.")
        return self


class ActorConfig(_TrainedModel):
    """The policy that is trained."""

    path: str = Field(min_length=1)
    """A hub name or a folder."""


class CriticConfig(_TrainedModel):
    """The value model, for algorithms that use one."""

    path: str | None = None
    """A language model or a reward model with the actor's vocabulary. By default the actor's starting weights."""
    shared: bool = False
    """Put a value head on the actor's backbone instead of loading a second model."""
    warmup_steps: int = Field(0, ge=0)
    """Steps in which only the critic is updated."""
    optimizer: OptimizerConfig | None = None
    """The critic's own settings. Keys left out are taken from `optimizer`."""

    @model_validator(mode="after")
    def _check(self) -> "CriticConfig":
        if self.shared:
            self.refuse_changed("path", *_TrainedModel.model_fields, because="on a critic that shares the actor")
        if self.path is None:
            self.refuse_changed("revision", because="without 'path'")
        return self


class ReferenceConfig(Section):
    """The frozen model that KL terms and DPO measure against. It is loaded only when one of them needs it."""

    path: str | None = None
    """By default the actor's starting weights, without any adapter."""
    adapter: bool = False
    """Include the adapter in `actor.lora.path`, as it is at the start, so that KL begins at 0."""
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    quantization: Quantization | None = None
    """Store the projections in 4 or 8 bits. By default as the actor's."""

    @model_validator(mode="after")
    def _check(self) -> "ReferenceConfig":
        if self.path is not None:
            self.refuse_changed("adapter", because="beside 'path', which names the whole reference")
        if self.path is None:
            self.refuse_changed("revision", because="without 'path'")
        return self
