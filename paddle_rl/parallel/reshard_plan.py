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

    place: Place
    of_experts: bool  # without, `place` is that of the first expert rank
    flat_slice: int | None  # None unless sharding stage 3 cuts the weights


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
        seat = self.layout.seat(receiver % self.layout.ranks, of_experts=holder.of_experts)
        own_slice = seat.sharding_rank if holder.flat_slice is None else holder.flat_slice
        return self.layout.rank_in_seat(holder.place, seat.data_rank, own_slice, of_experts=holder.of_experts)

    def exchanges(self, rank: int) -> list[Exchange]:
        targets = {other: place % self.rollout_tensor for place, other in enumerate(self.receivers)}
        served: defaultdict[tuple[Holder, int], list[int]] = defaultdict(list)  # by their rollout tensor rank too
        for holder in {holder for messages in self.rounds for holder, _ in messages}:
            for other, target in targets.items():
                if other != rank and self.sender(holder, other) == rank:
                    served[holder, target].append(other)
        exchanges = []
        for messages in self.rounds:
            exchange = Exchange()
            for (holder, target), transfers in messages.items():
                if (holder, target) in served:
                    exchange.sends.append((served[holder, target], transfers))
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
    # A round has one message between two ranks, so it keeps to one dtype and to one kind of holder.
    kinds: defaultdict[tuple[bool, bool], list[tuple[Holder, int, Transfer]]] = defaultdict(list)
    for holder, target, transfer in _transfers(layouts_at, layout, rollout_tensor, limit):
        kinds[holder.of_experts, transfer.source.is_float32].append((holder, target, transfer))
    for moves in kinds.values():
        for holder, target, transfer in moves:
            size = transfer.source.size
            if not load or max(load[holder], load[target]) + size > limit:
                rounds.append({})
                load.clear()
            rounds[-1].setdefault((holder, target), []).append(transfer)
            load[holder] += size
            load[target] += size
        load.clear()
    return ReshardPlan(layout, rollout_tensor, rounds, rollout_ranks)


def _transfers(
    layouts_at: LayoutsAt, layout: Layout, rollout_tensor: int, limit: int
) -> Iterator[tuple[Holder, int, Transfer]]:
    wanted: defaultdict[str, list[tuple[int, Piece]]] = defaultdict(list)
    for target in range(rollout_tensor):
        for parameter in layouts_at(Place(rollout_tensor, target)).values():
            for piece in parameter.pieces:
                wanted[piece.name].append((target, piece))
    all_places = list(dict.fromkeys(map(layout.place, range(layout.ranks))))
    for stage in range(layout.pipeline):
        by_place = {place: layouts_at(place) for place in all_places if place.stage == stage}
        # Parameter by parameter, so that a round keeps all of a stage's ranks busy.
        for key in (key for key, parameter in next(iter(by_place.values())).items() if parameter.trainable):
            for place, layouts in by_place.items():
                for holder, piece in _held_pieces(layouts[key], place, layout, limit):
                    for target, needed in wanted[piece.name]:
                        if source := piece.within(needed.rows, needed.columns):
                            arrival = needed.within(source.rows, source.columns)
                            assert arrival is not None
                            yield holder, target, Transfer(key, source, arrival)


def _held_pieces(
    parameter: ParameterLayout, place: Place, layout: Layout, limit: int
) -> Iterator[tuple[Holder, Piece]]:
    of_experts = parameter.of_experts and layout.expert > 1
    if place.expert_rank and not of_experts:
        return
    slices: dict[int | None, ParameterLayout] = {None: parameter}
    first = layout.seat(0, of_experts=of_experts)
    if first.sharding_stage == 3:
        seats = (first._replace(sharding_rank=index) for index in range(first.sharding))
        slices = {seat.sharding_rank: parameter.flattened(seat.flat_range(parameter.size)) for seat in seats}
    for flat_slice, stored in slices.items():
        for piece in stored.pieces:
            if piece.counted:
                yield from ((Holder(place, of_experts, flat_slice), part) for part in piece.split(limit))
