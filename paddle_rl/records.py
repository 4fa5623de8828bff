"""The typed records of one step: Prompt → Completion → Sample → Score → Episode, and its summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]
Routes = NDArray[np.integer[Any]]  # [tokens, mixtures, choices]: the experts that each token visited, ascending
NO_ROUTE = -1
Message = dict[str, Any]
FinishReason = Literal["stop_token", "stop_string", "length"]
Ending = Literal["answer", "environment", "max_new_tokens", "max_turns", "max_tokens", "failure"]


@dataclass(frozen=True, eq=False)
class TokenPath:
    """Tokens that the model reads from the first on. It gives an output for each trained one, from those before it."""

    token_ids: Ints  # [length]
    train_mask: Bools  # [length], never true for the first
    routes: Routes | None = None  # the sampler's, for all tokens but the last

    @staticmethod
    def of(prompt: Ints, response: Ints, train_mask: Bools | None = None, routes: Routes | None = None) -> "TokenPath":
        """A response after a prompt. Without `train_mask`, all of the response is trained."""
        if train_mask is None:
            train_mask = np.ones(len(response), bool)
        mask = np.concatenate([np.zeros(len(prompt), bool), train_mask])
        return TokenPath(np.concatenate([prompt, response], dtype=np.int64), mask, routes)


@dataclass(frozen=True, eq=False)
class Answer:
    """A continuation that the data gives, for supervised training."""

    token_ids: Ints  # [length]
    train_mask: Bools  # [length], the tokens that are learnt
    is_rejected: bool = False  # among preferences, which have the chosen answer's sequences first


@dataclass(frozen=True)
class SharedVocabulary:
    """What a student and its teacher are compared on."""

    size: int  # ids from here on are padding, or known to only one of them
    stop_ids: tuple[int, ...] = ()  # which are one outcome


@dataclass(frozen=True)
class PromptSource:
    key: str = ""  # in the config, such as data.train.0, by which its own rewards and agent are found
    name: str | None = None  # in metrics; the only source of a set needs none
    max_new_tokens: int | None = None  # in place of the run's


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: Ints  # [prompt length]
    text: str = ""  # what the ids spell: chat markers and prefill included
    content: str | list[Message] = ""  # the row's text or messages after the prompt template, before the chat template
    prefill: str = ""  # the start of the reply, which ends `text`; a think block that the template opens too
    label: str | None = None
    level: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row
    answers: tuple[Answer, ...] = ()  # one for each sequence of SFT; for a reward model the chosen and the rejected
    messages: Sequence[Message] = ()  # all that the chat template was given to generate from, if it was used
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # the row's own, such as its tools
    item: int | None = None  # its number in the training data, by which other ranks and checkpoints name it
    source: PromptSource = PromptSource()

    def without_own_limit(self) -> "Prompt":
        return replace(self, source=replace(self.source, max_new_tokens=None))


@dataclass(frozen=True)
class Sampling:
    """How a completion is drawn and when it ends. The fields are those of the config's `rollout` section."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    keep_stop_string: bool = True
    greedy: bool = False  # the likeliest token; `temperature` then only scales the log-probabilities


@dataclass(frozen=True, eq=False)
class Completion:
    """What a generator added to the tokens that it was given. The fields mean what a sample's do."""

    token_ids: Ints
    logprobs: Floats
    finish: FinishReason
    text: str
    raw_text: str
    versions: Ints | None = None
    is_paused: bool = False  # it is to be continued, so `finish` and the texts mean nothing yet
    routes: Routes | None = None


@dataclass(frozen=True)
class Activity:
    """What an agent did in one episode, and what ended it."""

    ending: Ending
    turns: int
    tool_calls: int  # the malformed ones too
    malformed_calls: int
    tool_errors: int  # well-formed calls that the tool refused or raised on
    retries: int
    first_prompt_tokens: int
    added_tokens: int  # to the first prompt, in all branches


@dataclass(frozen=True)
class Dialogue:
    """An agent's episode as rewards and people read it. All of it can be written as JSON."""

    messages: list[Message]  # up to the last reply, and what answered that
    prompt_messages: int  # how many of them came before the first reply
    tools: list[dict[str, Any]]
    last_prompt: str  # the text from which the last reply was sampled
    prefill: str  # the end of that text which starts the reply
    side_conversations: list[list[Message]]  # a program's other calls, which `messages` does not go on from
    rewards: dict[str, dict[str, Any]]  # the fields of the environment's or the program's verdict, by that name
    error: str | None = None  # why the episode cannot be scored
    traceback: str = ""

    @property
    def before_last_reply(self) -> list[Message]:
        replies = [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self.messages[: replies[-1]] if replies else self.messages


@dataclass(frozen=True, eq=False)
class Sample:
    """One response, exactly as it was drawn.

    An agent's has the tokens of all its replies end to end, and the text of the last. Only `branches` has the rest.
    """

    prompt: Prompt
    group: int  # the prompt's place in the step, or under partial rollout among the groups that are open
    index: int  # which of the prompt's samples this is
    token_ids: Ints  # [length], with the stop token if one was drawn; empty only if an agent failed
    logprobs: Floats  # [length], under the softmax of logits ÷ temperature over the whole vocabulary
    finish: FinishReason
    train_mask: Bools  # [length], the tokens that the policy chose
    text: str = ""  # without the prefill and the stop token
    raw_text: str = ""  # all of `token_ids` decoded, special tokens too
    branches: Sequence[TokenPath] | None = None  # an agent's conversation, once more for each time that it forked
    activity: Activity | None = None
    dialogue: Dialogue | None = None
    environment: Any = None  # the user's instance, on the rank that played the episode
    versions: Ints | None = None  # [length], the step whose weights drew each token; None in a synchronous run
    routes: Routes | None = None  # of the prompt and the response but for its last token. Branches have their own

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def prefill(self) -> str:
        """What the reply in `text` was made to start with."""
        return self.dialogue.prefill if self.dialogue else self.prompt.prefill

    @property
    def asked(self) -> str | list[Message]:
        """What that reply answers, before the chat template."""
        return (self.dialogue and self.dialogue.before_last_reply) or self.prompt.content

    @property
    def paths(self) -> list[TokenPath]:
        """What the model is run on. Their trained tokens, end to end, are those of `train_mask`."""
        if self.branches is not None:
            return list(self.branches)
        return [TokenPath.of(self.prompt.token_ids, self.token_ids, self.train_mask, self.routes)]

    def spread(self, numbers: Floats) -> Floats:
        """[length] from one number for each trained token, with zeros at the others."""
        spread = np.zeros(len(self), numbers.dtype)
        spread[self.train_mask] = numbers
        return spread


@dataclass(frozen=True)
class Verdict:
    """What one reward says of one sample. With neither a value nor an error, the reward does not apply to it."""

    value: float | None = None
    error: str | None = None
    correct: bool | None = None
    well_formed: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    """All rewards together. `value` is None when the sample is unscored, and `error` then says why."""

    value: float | None  # the weighted sum with penalties, as it is logged
    training_value: float | None  # `value` after clipping and normalisation, as the algorithm sees it
    error: str | None = None
    parts: Mapping[str, float] = field(default_factory=dict)  # unweighted, by name
    correct: bool | None = None
    well_formed: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)  # of the parts that do not count 1; a penalty's size
    is_rewarded: bool = True  # false, with a value of 0, where only a teacher has a say


@dataclass(eq=False)
class Episode:
    """A scored sample, and the per-token numbers that a step's phases attach to it: [length], unless stated."""

    sample: Sample
    score: Score
    greedy_reward: float | None = None  # of the prompt's greedy response, for estimators that use one as baseline
    old_logprobs: Floats | None = None  # the trainer's, before the step's first update; None until that is made
    reference_logprobs: Floats | None = None
    values: Floats | None = None  # the critic's estimate before each token, at the time of the rollout
    advantages: Floats | None = None
    returns: Floats | None = None
    teacher_logprobs: Floats | None = None
    teacher_top_ids: Ints | None = None  # [trained tokens, k]
    teacher_top_logprobs: Floats | None = None  # [trained tokens, k]
    teacher_hidden: Floats | None = None  # [trained tokens, the teacher's hidden size]


@dataclass(eq=False)
class EpisodeSummary:
    """What every rank knows of an episode. Its tokens and per-token numbers are on one rank only."""

    prompt: Prompt
    group: int
    index: int
    length: int
    trained_tokens: int
    finish: FinishReason
    score: Score
    greedy_reward: float | None = None
    activity: Activity | None = None
    has_advantage: bool = False  # whether any of its advantages is not 0, once they are known
    mean_version: float | None = None
    oldest_version: int | None = None

    @staticmethod
    def of(episode: Episode) -> "EpisodeSummary":
        sample = episode.sample
        versions = sample.versions if len(sample) else None
        return EpisodeSummary(
            prompt=sample.prompt,
            group=sample.group,
            index=sample.index,
            length=len(sample),
            trained_tokens=int(np.count_nonzero(sample.train_mask)),
            finish=sample.finish,
            score=episode.score,
            greedy_reward=episode.greedy_reward,
            activity=sample.activity,
            mean_version=None if versions is None else float(versions.mean()),
            oldest_version=None if versions is None else int(versions.min()),
        )
