"""Run a role over a step's episodes: each replica gets its share of them, and keeps what it computes."""

from collections.abc import Sequence

from paddle_rl.parallel.balance import ItemSize
from paddle_rl.records import Episode, EpisodeSummary, Floats
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.role import Role, TokenOutput


def own_episodes(role: Role, exchange: EpisodeExchange, episodes: Sequence[EpisodeSummary]) -> list[Episode]:
    """Collective. Divide the episodes among the role's replicas, and return those of this rank's."""
    return exchange.move(episodes, role.assign(list(map(_size, episodes))))


def _size(episode: EpisodeSummary) -> ItemSize:
    """A response's last token predicts nothing, so it gets no row."""
    if episode.activity:
        return ItemSize(episode.group, episode.activity.first_prompt_tokens, episode.activity.added_tokens - 1)
    return ItemSize(episode.group, len(episode.prompt.token_ids), episode.length - 1)


def token_outputs(
    role: Role,
    exchange: EpisodeExchange,
    episodes: Sequence[EpisodeSummary],
    output: TokenOutput,
    temperature: float = 1.0,
) -> dict[Episode, Floats]:
    """Collective. The role's output at each token, [length], for the episodes that this rank then holds."""
    own = own_episodes(role, exchange, episodes)
    outputs = role.per_token([episode.sample.paths for episode in own], output, temperature)
    if not role.reports:
        return {}
    return {episode: episode.sample.spread(outputs[member]) for member, episode in enumerate(own)}
