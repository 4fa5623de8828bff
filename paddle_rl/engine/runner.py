"""The forward passes that the scheduler asks for."""

from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.engine.routes import RouteCache
from paddle_rl.engine.scheduler import Prefill, Scheduler
from paddle_rl.kernels import (
    DecodingRecurrence,
    KVCache,
    PagedAttention,
    PagedBatch,
    PrefillRecurrence,
    Recurrence,
    StateCache,
)
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.routing import Routing
from paddle_rl.records import NO_ROUTE, Ints, Routes
from paddle_rl.tensors import to_tensor

PREFILL_ROWS = 2048  # in one forward pass; a longer prompt runs alone
PREFILL_CONTEXT = 32768  # the same with their cached prefixes, which fused attention copies out of the cache


class Runner:
    def __init__(self, model: Decoder, routes: RouteCache | None) -> None:
        self._model, self._block_size = model, model.cache_shape.block_size
        self.cache, self.states, self._routes = KVCache(model.cache_shape), StateCache(model.state_shapes), routes
        self._last_rows: dict[Prefill, Tensor] = {}  # each [1, hidden]

    def next_logits(self, scheduler: Scheduler, between_passes: Callable[[], None]) -> Tensor:
        """[running sequences, vocabulary], after preempting and admitting."""
        scheduler.make_room()
        hidden = [self._decode(scheduler)] if len(scheduler.running) else []
        if snapshots := scheduler.take_snapshots():
            self.states.copy(snapshots)
        admission = scheduler.admit()
        for number, prefills in enumerate(_within_budget(admission.prefills)):
            if number > 0:
                between_passes()
            self._prefill(prefills)
        if admission.copies:
            self.cache.copy_blocks(admission.copies)
            if self._routes is not None:
                self._routes.copy_blocks(admission.copies)
        if admission.state_copies:
            self.states.copy(admission.state_copies)
        hidden += [self._last_rows[start] for start in admission.starts]
        self._last_rows = {start: row for start, row in self._last_rows.items() if start is scheduler.open_prompt}
        return self._model.logits(paddle.concat(hidden))

    def _decode(self, scheduler: Scheduler) -> Tensor:
        running = scheduler.running
        lengths = scheduler.lengths[running]
        tables = scheduler.tables[running, : -(-lengths.max() // self._block_size)]
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), self._block_size, is_decoding=True)
        recur = DecodingRecurrence(self.states, scheduler.state_slots[running]) if self.states.layers else None
        return self._forward(scheduler.tokens[running, lengths - 1], batch, recur, None)

    def _prefill(self, prefills: list[Prefill]) -> None:
        tables = np.zeros((len(prefills), max(len(prefill.blocks) for prefill in prefills)), np.int64)
        for table, prefill in zip(tables, prefills, strict=True):
            table[: len(prefill.blocks)] = prefill.blocks
        new_tokens = [prefill.tokens[prefill.cached :] for prefill in prefills]
        lengths = np.array([len(prefill.tokens) for prefill in prefills])
        new_rows = np.array([len(tokens) for tokens in new_tokens])
        batch, recur = PagedBatch(tables, lengths, new_rows, self._block_size), None
        if self.states.layers:
            targets = [{tokens - one.cached: slot for tokens, slot in one.states.items()} for one in prefills]
            recur = PrefillRecurrence(self.states, [prefill.first_state for prefill in prefills], targets)
        hidden = self._forward(np.concatenate(new_tokens), batch, recur, _replayed(prefills, new_rows))
        last_rows = paddle.gather(hidden, to_tensor(np.cumsum(new_rows) - 1))
        self._last_rows.update((prefill, last_rows[row : row + 1]) for row, prefill in enumerate(prefills))

    def _forward(self, tokens: Ints, batch: PagedBatch, recur: Recurrence | None, replayed: Routes | None) -> Tensor:
        routing = Routing(replayed)
        hidden = self._model.hidden_states(tokens, batch.positions, PagedAttention(self.cache, batch), recur, routing)
        if self._routes is not None:
            self._routes.write(batch, routing.routes())
        return hidden


def _replayed(prefills: list[Prefill], new_rows: Ints) -> Routes | None:
    """A token that is computed again goes to the experts with which its successors were sampled."""
    replayed = None
    for prefill, start in zip(prefills, np.cumsum(new_rows) - new_rows, strict=True):
        if prefill.routes is not None:
            known = prefill.routes[prefill.cached :]
            if replayed is None:
                replayed = np.full((new_rows.sum(), *known.shape[1:]), NO_ROUTE, np.int16)
            replayed[start : start + len(known)] = known
    return replayed


def _within_budget(prefills: list[Prefill]) -> Iterator[list[Prefill]]:
    batch: list[Prefill] = []
    rows = context = 0
    for prefill in prefills:
        length = len(prefill.tokens)
        is_full = rows + length - prefill.cached > PREFILL_ROWS or context + length > PREFILL_CONTEXT
        awaits_state = bool(prefill.states) and any(prefill.first_state in one.states.values() for one in batch)
        if batch and (is_full or awaits_state):
            yield batch
            batch, rows, context = [], 0, 0
        batch.append(prefill)
        rows, context = rows + length - prefill.cached, context + length
    if batch:
        yield batch
