"""Who holds which slot of the delta nets' state cache.

A state sums up a whole context, so cached blocks can be reused only up to a point at which it was saved. Such a
snapshot is taken at the end of a block, and is found by that block's digest.
"""

from collections.abc import Sequence

from paddle_rl.kernels import EMPTY_STATE


class StatePool:
    """A snapshot lasts until its room is needed."""

    def __init__(self) -> None:
        self.slots = EMPTY_STATE + 1
        self._free: list[int] = []
        self._snapshots: dict[bytes, int] = {}  # the longest unused first

    def grow(self, slots: int) -> None:
        self._free += range(self.slots, slots)
        self.slots = slots

    def allocate(self) -> int:
        return self._free.pop() if self._free else self._snapshots.pop(next(iter(self._snapshots)))

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def reach(self, digests: Sequence[bytes]) -> int:
        """How many of these blocks the furthest snapshot covers."""
        return max((count for count, digest in enumerate(digests, 1) if digest in self._snapshots), default=0)

    def use(self, digest: bytes) -> int:
        """The slot of a snapshot."""
        self._snapshots[digest] = self._snapshots.pop(digest)
        return self._snapshots[digest]

    def add(self, digest: bytes) -> int:
        """The slot into which the caller must write this snapshot."""
        if digest not in self._snapshots:
            self._snapshots[digest] = self.allocate()
        return self.use(digest)

    def forget(self, digest: bytes | None) -> None:
        if digest in self._snapshots:
            self.release(self._snapshots.pop(digest))
