"""Pack token paths into micro-batches. Each is a prefix tree, so that what paths share at their start is run once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from paddle_rl.records import NO_ROUTE, Ints, Routes, TokenPath

# Paths that one loss looks at together, and that therefore stay in one micro-batch: an episode's, or a pair's.
Item = Sequence[TokenPath]


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Prefix trees in depth-first order, with a row for each token that a trained token comes after."""

    token_ids: Ints  # [rows]
    positions: Ints  # [rows], the depth in the tree
    visible_until: Ints  # [rows], the end of the row's subtree: the first row that may no longer see it
    members: tuple[int, ...]  # which items these are, in the order of `targets`
    target_rows: Ints  # [targets], the row that predicts each trained token
    targets: Ints  # [targets], the trained tokens of all members' paths, end to end
    routes: Routes | None = None  # [rows, mixtures, choices], to be replayed; NO_ROUTE in rows that have none

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def trees(self) -> list[range]:
        """The rows of each tree. No row sees one of another tree."""
        roots = np.flatnonzero(self.positions == 0).tolist()
        return [range(start, end) for start, end in pairwise([*roots, len(self)])]


def pack(
    items: Sequence[Item], budget: int, *, window: int | None = None, row_multiple: int = 1, replay: bool = False
) -> list[PackedBatch]:
    """Micro-batches of at most `budget` rows and targets, cut where the items share least.

    An item above the budget runs alone. Masked filler rounds each batch up to `row_multiple` rows. The largest comes
    first, so that the others fit into the memory that it frees. To `replay` the paths' routes, rows are shared
    only where those agree too.
    """
    branches = [[_Branch(path, window, replay) for path in item] for item in items]
    batches = [_build(branches, sorted(members), row_multiple) for members in _cut(branches, budget)]
    return sorted(batches, key=len, reverse=True)


def filler_batch(rows: int) -> PackedBatch:
    """A batch without members, for a rank that must enter as many collectives as the others."""
    return _build([], [], rows)


def routed_keys(token_ids: Ints, routes: Routes) -> Ints:
    """A number for each token, equal only where the ids and the experts are. `routes` may cover only the first tokens.

    It is a random linear hash, so two different choices collide with a chance of about 2⁻⁶⁰.
    """
    flat = routes.reshape(len(routes), routes.shape[1] * routes.shape[2])
    keys = token_ids.astype(np.uint64)
    keys[: len(flat)] += np.einsum("tc,c->t", flat, _multipliers(flat.shape[1]), dtype=np.uint64, casting="unsafe")
    keys[: len(flat)] += np.uint64(1 << 62)
    return keys.view(np.int64)


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


class _Branch:
    """A path as the tree holds it."""

    def __init__(self, path: TokenPath, window: int | None, replay: bool) -> None:
        trained = np.flatnonzero(path.train_mask)
        if len(trained) == 0 or trained[0] == 0:
            raise ValueError("A path needs a trained token, and its first token cannot be one: nothing predicts it.")
        self.targets = path.token_ids[trained]
        self.predicting = trained - 1
        self.token_ids = path.token_ids[: trained[-1]]
        # A window counts positions, but a mask of one integer for each row can only count rows. The two agree in a
        # tree without branches, so a path that outgrows the window gets such a tree.
        self.is_alone = window is not None and len(self.token_ids) > window
        self.routes = path.routes[: trained[-1]] if replay and path.routes is not None else None
        self.keys = self.token_ids if self.routes is None else routed_keys(self.token_ids, self.routes)
        self.sort_key = self.is_alone, self.keys.astype(">u8").tobytes()

    def __lt__(self, other: "_Branch") -> bool:
        return self.sort_key < other.sort_key

    def rows_shared_with(self, other: "_Branch") -> int:
        if self.is_alone or other.is_alone:
            return 0
        length = min(len(self.token_ids), len(other.token_ids))
        differs = self.keys[:length] != other.keys[:length]
        first = int(differs.argmax())
        return first if differs[first] else length


def _rows_shared_with_previous(branches: Sequence[_Branch]) -> list[int]:
    """In sorted order, no earlier branch shares more with a branch than the one just before it."""
    shared = [later.rows_shared_with(earlier) for earlier, later in pairwise(branches)]
    return [0, *shared] if branches else []


@dataclass
class _Bin:
    members: list[int]
    rows: int  # at most
    targets: int


def _cut(items: Sequence[Sequence[_Branch]], budget: int) -> list[list[int]]:
    """The members of each micro-batch.

    Each item starts in a bin of its own. Subtrees are then joined from the leaves to the root, so the bins that share
    most get the first chance to merge.
    """
    if not items:
        return []
    order = sorted(range(len(items)), key=lambda member: min(items[member]))
    shared = _rows_shared_with_previous([min(items[member]) for member in order])
    # A subtree is a run of places in `order`. Its bins are kept under its first place.
    bins = {place: [_bin_of(member, items[member])] for place, member in enumerate(order)}
    first_of, last_of = list(range(len(order))), list(range(len(order)))
    for place in sorted(range(1, len(order)), key=lambda place: -shared[place]):
        first, last = first_of[place - 1], last_of[place]
        for incoming in bins.pop(place):
            _put_in_first_fit(bins[first], incoming, shared[place], budget)
        first_of[last], last_of[first] = first, last
    return [one.members for one in bins[0]]


def _bin_of(member: int, branches: Sequence[_Branch]) -> _Bin:
    rows = sum(len(branch.token_ids) for branch in branches) - sum(_rows_shared_with_previous(sorted(branches)))
    return _Bin([member], rows, sum(len(branch.targets) for branch in branches))


def _put_in_first_fit(bins: list[_Bin], incoming: _Bin, shared_rows: int, budget: int) -> None:
    for one in bins:
        rows, targets = one.rows + incoming.rows - shared_rows, one.targets + incoming.targets
        if rows <= budget and targets <= budget:  # equal replies share their rows, but not the head's work
            one.members += incoming.members
            one.rows, one.targets = rows, targets
            return
    bins.append(incoming)


def _build(items: Sequence[Sequence[_Branch]], members: list[int], row_multiple: int) -> PackedBatch:
    branches = [branch for member in members for branch in items[member]]
    depth_first = sorted(branches)
    shared = _rows_shared_with_previous(depth_first)
    tree_rows = sum(len(branch.token_ids) for branch in branches) - sum(shared)
    rows = max(1, -(-tree_rows // row_multiple)) * row_multiple

    token_ids, positions = np.zeros(rows, np.int64), np.zeros(rows, np.int64)
    visible_until = np.full(rows, rows, np.int64)
    positions[tree_rows:] = np.arange(rows - tree_rows)
    row_at_depth = np.zeros(max((len(branch.token_ids) for branch in branches), default=0), np.int64)
    target_rows: dict[_Branch, Ints] = {}
    shapes = {branch.routes.shape[1:] for branch in branches if branch.routes is not None}
    routes = np.full((rows, *shapes.pop()), NO_ROUTE, np.int16) if shapes else None
    start = 0
    for branch, inherited in zip(depth_first, shared, strict=True):
        depth = len(branch.token_ids)
        end = start + depth - inherited
        token_ids[start:end] = branch.token_ids[inherited:]
        if routes is not None and branch.routes is not None:
            routes[start:end] = branch.routes[inherited:]
        positions[start:end] = np.arange(inherited, depth)
        row_at_depth[inherited:depth] = np.arange(start, end)
        visible_until[row_at_depth[:depth]] = end
        target_rows[branch] = row_at_depth[branch.predicting]
        start = end

    nothing = np.zeros(0, np.int64)
    return PackedBatch(
        token_ids=token_ids,
        positions=positions,
        visible_until=visible_until,
        members=tuple(members),
        target_rows=np.concatenate([nothing, *(target_rows[branch] for branch in branches)]),
        targets=np.concatenate([nothing, *(branch.targets for branch in branches)]),
        routes=routes,
    )
