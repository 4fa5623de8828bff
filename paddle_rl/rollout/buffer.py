"""What has been generated and not yet trained on. It is a part of the checkpoint; docs/runs.md has the format."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.parallel.transfer import Arrays, by_prefix, prefixed, to_bytes
from paddle_rl.parallel.world import World
from paddle_rl.records import EpisodeSummary, Prompt, Sample
from paddle_rl.rollout.encoding import sample_arrays, sample_from, summary_fields, summary_from
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.weights.checkpoint import write_json
from paddle_rl.weights.settings_file import read_json
from paddle_rl.weights.tensor_files import open_tensors, write_blocks

FORMAT_VERSION = 1
FOLDER, OLDER_WEIGHTS = "buffer", "sampler"  # in a checkpoint
_INDEX = "buffer.json"

PromptOf = Callable[[int, str | None], Prompt]  # from an item of the data and its level


@dataclass(frozen=True)
class Round:
    """The scored episodes of the groups that ended in one round. Training works on a copy, so this can be saved."""

    number: int
    drawn: Sequence[EpisodeSummary]
    kept: Sequence[int]  # places in `drawn` of those that go on to training
    samples: Mapping[int, Sample]  # this rank's share, by their place
    metrics: Mapping[str, float]

    @staticmethod
    def of(
        number: int,
        drawn: Sequence[EpisodeSummary],
        kept: Sequence[EpisodeSummary],
        exchange: EpisodeExchange,
        metrics: Mapping[str, float],
    ) -> "Round":
        places = {summary: place for place, summary in enumerate(drawn)}
        samples = {places[one]: episode.sample for one, episode in exchange.held.items() if one in places}
        return Round(number, drawn, [places[one] for one in kept], samples, metrics)

    def into(self, exchange: EpisodeExchange) -> list[EpisodeSummary]:
        """Collective. Copies of `drawn`, whose episodes `exchange` then knows."""
        drawn = [replace(summary) for summary in self.drawn]
        exchange.adopt(drawn, self.samples)
        return drawn

    def stamped(self, version: int) -> "Round":
        """With all tokens marked as drawn by the weights of that step."""
        drawn = [
            replace(one, mean_version=version, oldest_version=version) if one.length else one for one in self.drawn
        ]
        samples = {place: replace(one, versions=np.full(len(one), version)) for place, one in self.samples.items()}
        return replace(self, drawn=drawn, samples=samples)

    def to_json(self) -> dict[str, Any]:
        drawn = [summary_fields(one) | {"prompt": [one.prompt.item, one.prompt.level]} for one in self.drawn]
        return {"number": self.number, "drawn": drawn, "kept": self.kept, "metrics": self.metrics}

    def to_arrays(self) -> Arrays:
        shares = (prefixed(place, sample_arrays(one, with_text=True)) for place, one in self.samples.items())
        return {name: array for share in shares for name, array in share.items()}

    @staticmethod
    def decode(
        described: Mapping[str, Any], arrays: Arrays, prompt_of: Callable[[Mapping[str, Any]], Prompt]
    ) -> "Round":
        drawn = [summary_from(fields, prompt_of(fields)) for fields in described["drawn"]]
        samples = {int(place): sample_from(own, drawn[int(place)]) for place, own in by_prefix(arrays).items()}
        return Round(described["number"], drawn, described["kept"], samples, described["metrics"])


class OpenGroup(NamedTuple):
    group: int
    round: int  # in which it was admitted, and its place among that round's new prompts: they decide its randomness
    place: int
    item: int
    level: str | None


@dataclass(frozen=True)
class OpenWork:
    """What partial rollout carries from one round into the next."""

    groups: Sequence[OpenGroup] = ()
    replacements: int = 0  # further prompts that the next round admits, for groups without a signal
    turns: Arrays = field(default_factory=dict)  # this rank's share, named "<group>/<index>/…"

    def __bool__(self) -> bool:
        return bool(self.groups or self.replacements)


class OlderWeights(NamedTuple):
    """The weights of an earlier step, kept because the rounds that they were to draw have not ended."""

    version: int
    last_round: int
    folder: Path


@dataclass(frozen=True)
class Buffer:
    rounds: Sequence[Round] = ()
    open_work: OpenWork = field(default_factory=OpenWork)
    older_weights: OlderWeights | None = None

    def __bool__(self) -> bool:
        return bool(self.rounds or self.open_work or self.older_weights)

    def to_json(self) -> dict[str, Any]:
        """The same on every rank."""
        older = self.older_weights
        return {
            "format_version": FORMAT_VERSION,
            "rounds": [one.to_json() for one in self.rounds],
            "open_groups": [group._asdict() for group in self.open_work.groups],
            "replacements": self.open_work.replacements,
            "older_weights": older and {"version": older.version, "last_round": older.last_round},
        }

    def to_arrays(self) -> Arrays:
        """This rank's share."""
        arrays = prefixed("open", self.open_work.turns)
        for one in self.rounds:
            arrays |= prefixed(f"round {one.number}", one.to_arrays())
        return arrays

    @staticmethod
    def decode(described: Mapping[str, Any], arrays: Arrays, prompt_of: PromptOf) -> "Buffer":
        shares, rendered = by_prefix(arrays), cache(prompt_of)
        rounds = [
            Round.decode(one, shares[f"round {one['number']}"], lambda fields: rendered(*fields["prompt"]))
            for one in described["rounds"]
        ]
        return Buffer(rounds, _open_work(described, shares["open"]))


def _open_work(described: Mapping[str, Any], turns: Arrays) -> OpenWork:
    return OpenWork([OpenGroup(**one) for one in described["open_groups"]], described["replacements"], turns)


def write_buffer(checkpoint: Path, buffer: Buffer, rank: int) -> None:
    """Every rank writes its share. An empty buffer leaves nothing."""
    if not buffer:
        return
    (checkpoint / FOLDER).mkdir(exist_ok=True)
    if arrays := buffer.to_arrays():
        write_blocks(checkpoint / FOLDER / f"part-{rank}.safetensors", [memoryview(to_bytes(arrays))])
    if rank == 0:
        write_json(checkpoint / FOLDER / _INDEX, buffer.to_json())
        if buffer.older_weights:
            shutil.copytree(buffer.older_weights.folder, checkpoint / OLDER_WEIGHTS)


def read_index(checkpoint: Path) -> dict[str, Any] | None:
    path = checkpoint / FOLDER / _INDEX
    if not path.exists():
        return None
    described = read_json(path)
    if described["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer release. Upgrade Paddle RL.")
    return described


def read_buffer(checkpoint: Path, world: World, prompt_of: PromptOf) -> Buffer:
    """The ranks divide the parts among them, however many wrote those."""
    described = read_index(checkpoint)
    if described is None:
        return Buffer()
    arrays = _read_parts(_parts(checkpoint)[world.rank :: world.ranks], lambda name: True)
    older = described["older_weights"] and OlderWeights(**described["older_weights"], folder=checkpoint / OLDER_WEIGHTS)
    return replace(Buffer.decode(described, arrays, prompt_of), older_weights=older)


def read_open_work(checkpoint: Path, plays: Callable[[int], bool]) -> OpenWork:
    """With the turns of the groups that this rank `plays`."""
    described = read_index(checkpoint)
    if described is None:
        return OpenWork()
    arrays = _read_parts(_parts(checkpoint), lambda name: name.startswith("open/") and plays(int(name.split("/")[1])))
    return _open_work(described, by_prefix(arrays)["open"])


def _parts(checkpoint: Path) -> list[Path]:
    return sorted((checkpoint / FOLDER).glob("part-*.safetensors"))


def _read_parts(paths: Sequence[Path], is_wanted: Callable[[str], bool]) -> Arrays:
    arrays: Arrays = {}
    for path in paths:
        with open_tensors(path) as file:
            arrays |= {name: file.get_tensor(name) for name in filter(is_wanted, file.keys())}
    return arrays
