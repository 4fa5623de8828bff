"""The reward model role: a sequence classifier with its own tokenizer and chat template."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.data.pairs import scored_text
from paddle_rl.device import select_device
from paddle_rl.parallel.balance import ItemSize
from paddle_rl.parallel.transfer import Route, transfer
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.records import Ints, Message, Sample, TokenPath
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.plan import plan_reward_model
from paddle_rl.training.role import Role, RoleContext
from paddle_rl.weights.reward_heads import scored_token

Content = str | list[Message]


class RewardModel:
    def __init__(self, role: Role) -> None:
        self.role, self.tokenizer = role, Tokenizer.load(role.plan.folder.path)
        self._scored_token = scored_token(role.plan.folder.settings)

    def score(self, prompts: Sequence[Content], responses: Sequence[str]) -> list[float]:
        """Collective. Each rank gives its own conversations, and gets their scores.

        A conversation that is empty, or longer than the model was made for, scores NaN.
        """
        limit = self.role.plan.spec.architecture.max_positions or math.inf
        skips_padding = self._scored_token == "last that is not padding"
        pad_token_id = self.role.plan.folder.text_settings.get("pad_token_id") if skips_padding else None
        by_prompt: dict[str, dict[int, Ints]] = {}
        for place, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            ids = self._encode(prompt, response)
            if 0 < len(ids) <= limit:
                by_prompt.setdefault(repr(prompt), {})[place] = up_to_scored_token(ids, pad_token_id)
        values = self._last_values([list(group.values()) for group in by_prompt.values()])
        places = [place for group in by_prompt.values() for place in group]
        scores = [math.nan] * len(responses)
        for place, value in zip(places, values, strict=True):
            scores[place] = value
        return scores

    def _last_values(self, groups: Sequence[Sequence[Ints]]) -> list[float]:
        """Collective. The value at the end of each of this rank's conversations, which go to whichever replica fits."""
        role, world = self.role, self.role.mesh.world
        own = [ids for group in groups for ids in group]
        described = [{"shared": _shared_length(group), "lengths": [len(ids) for ids in group]} for group in groups]
        sizes: list[ItemSize] = []
        senders: list[int] = []
        for rank, its_groups in enumerate(world.gather(described)):
            if rank == world.rank:
                first_own = len(sizes)
            for group in its_groups:
                number = len(sizes)
                sizes += [ItemSize(number, group["shared"], length - group["shared"]) for length in group["lengths"]]
                senders += [rank] * len(group["lengths"])

        replicas = role.assign(sizes)
        routes = [Route(sender, replica.ranks) for sender, replica in zip(senders, replicas, strict=True)]
        received = transfer(world, routes, lambda item: {"token_ids": own[item - first_own]})
        conversations = dict(enumerate(own, first_own)) | {item: one["token_ids"] for item, one in received.items()}
        assigned = [item for item, replica in enumerate(replicas) if replica is role.replica]
        outputs = role.per_token([[scored_path(conversations[item])] for item in assigned], "values")

        reported = [(assigned[member], one.item()) for member, one in outputs.items()] if role.reports else []
        values = {item: value for share in world.gather(reported) for item, value in share}
        return [values[item] for item in range(first_own, first_own + len(own))]

    def score_samples(self, samples: Sequence[Sample]) -> list[float]:
        """Collective."""
        return self.score([sample.asked for sample in samples], [sample.prefill + sample.text for sample in samples])

    def _encode(self, prompt: Content, response: str) -> Ints:
        text = scored_text(self.tokenizer, prompt, response)
        if self._scored_token == "eos":  # as OpenRLHF ends the texts that it trains on
            text, eos = text.rstrip("\n"), self.tokenizer.eos_token
            text = text if text.endswith(eos) else f"{text} {eos}"
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.has_chat_template)


def up_to_scored_token(token_ids: Ints, pad_token_id: int | None) -> Ints:
    """transformers reads the score at the last token that is not the pad token, and so models are trained."""
    last = max(np.flatnonzero(token_ids != pad_token_id), default=len(token_ids) - 1)
    return token_ids[: last + 1]


def scored_path(token_ids: Ints) -> TokenPath:
    """A path with one output: that for an appended token, which is the value at the conversation's last."""
    return TokenPath.of(token_ids, np.zeros(1, np.int64))


def _shared_length(sequences: Sequence[Ints]) -> int:
    shortest = min(map(len, sequences))
    differs = np.any([ids[:shortest] != sequences[0][:shortest] for ids in sequences], axis=0)
    return int(differs.argmax()) if differs.any() else shortest


def load_text_scorer(config: ModelRewardConfig) -> Callable[[Sequence[Content], Sequence[str]], list[float]]:
    """A whole reward model in this process, for the reward server."""
    plan = plan_reward_model(config)
    plan.starting_weights(0).check()
    dtype = select_device("auto").choose_dtype("auto")
    return RewardModel(Role(plan, RoleContext(Mesh(World()), dtype, micro_batch_tokens=4096))).score
