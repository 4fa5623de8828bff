"""Who sends which rectangle of which weight to whom, as a pure function of the training and rollout layouts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_rl.parallel.layout import Layout, Place
from paddle_rl.parallel.pieces import ParameterLayout, Piece

LayoutsAt = Callable[[Place], Mapping[str, ParameterLayout]]


class Holder(NamedTuple):
    """A distinct part of the training weights. Every data-parallel replica has one of each."""

    stage: int
    flat_slice: int | None  # None unless sharding stage 3 cuts the weights
    tensor_rank: int


class Transfer(NamedTuple):
    key: str  # of the parameter, the same on both sides
    source: Piece
    target: Piece


# What moves together: by holder and rollout tensor rank, the rectangles of one message.
Round = dict[tuple[Holder, int], list[Transfer]]


@dataclass
class Exchange:
    """One rank's part in one round. A message that goes to several ranks is packed once."""

    sends: list[tuple[list[int], list[Transfer]]] = field(default_factory=list)
    receives: list[tuple[int, list[Transfer]]] = field(default_factory=list)
    copies: list[Transfer] = field(default_factory=list)


@dataclass(frozen=True)
class ReshardPlan:
    layout: Layout
    rollout_tensor: int
    rounds: list[Round]
    rollout_ranks: int = 0  # that come after the layout's and only receive. Without them, every rank does

    @property
    def receivers(self) -> range:
        trainers = self.layout.ranks
        return range(trainers, trainers + self.rollout_ranks) if self.rollout_ranks else range(trainers)

    def sender(self, holder: Holder, receiver: int) -> int:
        """The copy of `holder` in the receiver's own replica. Generating ranks are dealt out to the replicas."""
        data, _, sharding, _ = self.layout.coordinates(receiver % self.layout.ranks)
        own_slice = sharding if holder.flat_slice is None else holder.flat_slice
        return self.layout.rank_at(data, holder.stage, own_slice, holder.tensor_rank)

    def exchanges(self, rank: int) -> list[Exchange]:
        _, stage, sharding, tensor_rank = self.layout.coordinates(rank)
        own = Holder(stage, sharding if self.layout.sharding_stage == 3 else None, tensor_rank)
        served: defaultdict[int, list[int]] = defaultdict(list)  # by their rollout tensor rank
        targets = {other: place % self.rollout_tensor for place, other in enumerate(self.receivers)}
        for other, target in targets.items():
            if other != rank and self.sender(own, other) == rank:
                served[target].append(other)
        exchanges = []
        for messages in self.rounds:
            exchange = Exchange()
            for (holder, target), transfers in messages.items():
                if holder == own and served[target]:
                    exchange.sends.append((served[target], transfers))
                if target == targets.get(rank):
                    sender = self.sender(holder, rank)
                    if sender == rank:
                        exchange.copies += transfers
                    else:
                        exchange.receives.append((sender, transfers))
            exchanges.append(exchange)
        return exchanges


def plan_reshard(
    layouts_at: LayoutsAt, layout: Layout, rollout_tensor: int, bucket_elements: int, rollout_ranks: int = 0
) -> ReshardPlan:
    """Cuts the moves of the trainable weights into rounds. What a rank packs and receives in one fits in a bucket."""
    limit = max(1, bucket_elements // 2)
    rounds: list[Round] = []
    load: defaultdict[Holder | int, int] = defaultdict(int)
    for holder, target, transfer in _transfers(layouts_at, layout, rollout_tensor, limit):
        size = transfer.source.size
        if not rounds or max(load[holder], load[target]) + size > limit:
            rounds.append({})
            load.clear()
        rounds[-1].setdefault((holder, target), []).append(transfer)
        load[holder] += size
        load[target] += size
    return ReshardPlan(layout, rollout_tensor, rounds, rollout_ranks)


def _transfers(
    layouts_at: LayoutsAt, layout: Layout, rollout_tensor: int, limit: int
) -> Iterator[tuple[Holder, int, Transfer]]:
    wanted: defaultdict[str, list[tuple[int, Piece]]] = defaultdict(list)
    for target in range(rollout_tensor):
        for parameter in layouts_at(Place(rollout_tensor, target)).values():
            for piece in parameter.pieces:
                wanted[piece.name].append((target, piece))
    for stage in range(layout.pipeline):
        by_tensor_rank = [layouts_at(layout.place(layout.rank_at(0, stage, 0, rank))) for rank in range(layout.tensor)]
        # Parameter by parameter, so that a round keeps all of a stage's ranks busy.
        for key in (key for key, parameter in by_tensor_rank[0].items() if parameter.trainable):
            for tensor_rank, layouts in enumerate(by_tensor_rank):
                for flat_slice, piece in _held_pieces(layouts[key], layout, limit):
                    for target, needed in wanted[piece.name]:
                        if source := piece.within(needed.rows, needed.columns):
                            arrival = needed.within(source.rows, source.columns)
                            assert arrival is not None
                            yield Holder(stage, flat_slice, tensor_rank), target, Transfer(key, source, arrival)


def _held_pieces(parameter: ParameterLayout, layout: Layout, limit: int) -> Iterator[tuple[int | None, Piece]]:
    slices: dict[int | None, ParameterLayout] = {None: parameter}
    if layout.sharding_stage == 3:
        ranks = {index: layout.rank_at(0, 0, index, 0) for index in range(layout.sharding)}
        slices = {index: parameter.flattened(layout.flat_range(parameter.size, rank)) for index, rank in ranks.items()}
    for flat_slice, stored in slices.items():
        for piece in stored.pieces:
            if piece.counted:
                yield from ((flat_slice, part) for part in piece.split(limit))
