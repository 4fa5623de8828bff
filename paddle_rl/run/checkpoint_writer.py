"""One rank's part of a checkpoint, written on a thread while training goes on."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from paddle_rl.weights.checkpoint import Entry, write_json, write_rank
from paddle_rl.weights.checksums import FileSums, read_object

POLL_SECONDS = 0.05


class Cancelled(Exception):
    """The other thread has given up."""


class CheckpointWriter:
    """The training thread copies tensors into a buffer of limited size, and this one's thread writes them out.

    No collective may run on that thread. So each rank leaves its checksums in the draft when it is done, and rank 0
    publishes the checkpoint once they are all there.
    """

    def __init__(self, draft: Path, rank: int, ranks: int, buffer_bytes: int) -> None:
        """The buffer takes one tensor, however small it is."""
        self._draft, self._rank, self._ranks, self._buffer_bytes = draft, rank, ranks, buffer_bytes
        self._changed = threading.Condition()
        self._copies: deque[np.ndarray] = deque()
        self._held = self._being_written = 0  # bytes. The first includes the second
        self._is_cancelled = False
        self._of_all_ranks: FileSums | None = None
        self.sums: FileSums | None = None  # of this rank's files, once they are written
        self.error: BaseException | None = None

    def start(self, entries: Mapping[str, Sequence[Entry]], publish: Callable[[FileSums], None]) -> None:
        """`entries` are by role, and must then be given to `copy` in this order. Only rank 0 calls `publish`."""
        self._thread = threading.Thread(target=self._run, args=(entries, publish), name="checkpoint", daemon=True)
        self._thread.start()

    def copy(self, entries: Iterable[Entry]) -> None:
        """Waits for the disk wherever the buffer is full."""
        for entry in filter(Entry.is_written, entries):
            size = 4 * math.prod(entry.layout.stored_shape)
            with self._changed:
                while self._held and self._held + size > self._buffer_bytes and not self.error:
                    self._changed.wait()
                if self.error:
                    return
            self._put(entry.read())

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def wait_until_written(self) -> None:
        """For this rank's own files, or its `error`."""
        with self._changed:
            self._changed.wait_for(lambda: self.sums is not None or self.error)

    def finish(self, of_all_ranks: FileSums) -> None:
        """Returns when the checkpoint is published. A network file system may show the others' checksums late."""
        with self._changed:
            self._of_all_ranks = of_all_ranks
            self._changed.notify_all()
        self._thread.join()

    def cancel(self) -> None:
        """Ends the thread. If it has begun to publish the checkpoint, it completes that."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        self._thread.join()

    def _put(self, values: np.ndarray) -> None:
        with self._changed:
            self._copies.append(values)
            self._held += values.nbytes
            self._changed.notify_all()

    def _take(self) -> np.ndarray:
        with self._changed:
            self._held -= self._being_written
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._copies or self._is_cancelled)
            if self._is_cancelled:
                raise Cancelled
            self._being_written = self._copies[0].nbytes
            return self._copies.popleft()

    def _run(self, entries: Mapping[str, Sequence[Entry]], publish: Callable[[FileSums], None]) -> None:
        try:
            sums: FileSums = {}
            for role, own in entries.items():
                sums |= write_rank(self._draft / role, self._rank, [entry._replace(read=self._take) for entry in own])
            if self._rank != 0:
                write_json(self._receipt(self._rank), sums)
            with self._changed:
                self.sums = sums
                self._changed.notify_all()
            if self._rank == 0:
                publish(sums | self._of_other_ranks())
        except BaseException as error:  # the training thread reports it
            with self._changed:
                self.error = error
                self._copies.clear()
                self._changed.notify_all()

    def _of_other_ranks(self) -> FileSums:
        receipts = [self._receipt(rank) for rank in range(1, self._ranks)]
        awaited, sums = list(receipts), FileSums()
        while awaited and self._of_all_ranks is None:
            if awaited[-1].exists():
                sums |= read_object(awaited.pop())
                continue
            with self._changed:
                if self._is_cancelled:
                    raise Cancelled
                self._changed.wait(POLL_SECONDS)
        for receipt in receipts:
            receipt.unlink(missing_ok=True)
        return self._of_all_ranks or sums

    def _receipt(self, rank: int) -> Path:
        return self._draft / f".written-by-{rank}.json"
