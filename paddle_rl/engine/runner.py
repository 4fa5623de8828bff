"""The forward passes that the scheduler asks for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.engine.graphs import StepGraphs, padded
from paddle_rl.engine.noise import Words
from paddle_rl.engine.routes import RouteCache
from paddle_rl.engine.scheduler import Admission, Prefill, Scheduler, prefix_fingerprints
from paddle_rl.kernels import (
    DecodingRecurrence,
    KVCache,
    PagedAttention,
    PagedBatch,
    PrefillRecurrence,
    Recurrence,
    Repeats,
    StateCache,
    StepShape,
)
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.decoding_step import DecodingStep
from paddle_rl.models.routing import Routing
from paddle_rl.records import NO_ROUTE, Ints, Routes
from paddle_rl.tensors import Upload, to_tensor

PREFILL_ROWS = 2048  # in one forward pass; a longer prompt runs alone
ACCELERATOR_PREFILL_ROWS = 8192
PREFILL_CONTEXT = 32768  # the same with their cached prefixes, which fused attention copies out of the cache
FEWEST_REPEATS = 2  # of rows, to be worth the copies in and out of attention
LEAST_POSITIONS = 4096  # in a decoding step's rotary tables


class Rows(NamedTuple):
    hidden: Tensor  # [computed rows, hidden]
    places: Ints | None  # of each row among those. None if all were computed

    def all_places(self) -> Ints:
        return np.arange(self.hidden.shape[0]) if self.places is None else self.places


class Step(NamedTuple):
    """The device's work for one token of every running sequence, in this order."""

    decode: Callable[[], Rows] | None  # of the sequences that were running
    snapshots: dict[int, int]
    admission: Admission
    open_prompt: Prefill | None


class Runner:
    def __init__(self, model: Decoder, routes: RouteCache | None, graphs: StepGraphs) -> None:
        self._model, self._block_size, self._graphs = model, model.cache_shape.block_size, graphs
        self.cache, self.states, self._routes = KVCache(model.cache_shape), StateCache(model.state_shapes), routes
        self._on_accelerator = current_device().is_accelerator
        self._last_rows: dict[Prefill, Tensor] = {}  # each [1, hidden]
        self._decoding: DecodingStep | None = None
        self._fits = False  # the model, into a `DecodingStep`

    def grow_cache(self, blocks: int) -> None:
        self._forget_addresses()
        self.cache.grow(blocks)
        self._fits = self._on_accelerator and bool(self.cache.layers) and DecodingStep.fits(self._model, self.cache)

    def release(self) -> None:
        self._forget_addresses()
        self.states.release()
        self.cache.release()

    def _forget_addresses(self) -> None:
        self._graphs.clear()
        self._decoding = None

    def plan(self, scheduler: Scheduler, upload: Upload) -> Step:
        """Preempts and admits. A decoding step's integers are added to `upload`."""
        scheduler.make_room()
        decode = self._plan_decoding(scheduler, upload) if len(scheduler.running) else None
        return Step(decode, scheduler.take_snapshots(), scheduler.admit(), scheduler.open_prompt)

    def logits(self, step: Step, between_passes: Callable[[], None]) -> Tensor:
        """[running sequences, vocabulary]"""
        admission, decoded = step.admission, step.decode() if step.decode else None
        if step.snapshots:
            self.states.copy(step.snapshots)
        for number, prefills in enumerate(_within_budget(admission.prefills, self._on_accelerator)):
            if number > 0:
                between_passes()
            self._prefill(prefills)
        if admission.copies:
            self.cache.copy_blocks(admission.copies)
            if self._routes is not None:
                self._routes.copy_blocks(admission.copies)
        if admission.state_copies:
            self.states.copy(admission.state_copies)
        rows = decoded if decoded and not admission.starts else self._with_first_rows(decoded, admission.starts)
        self._last_rows = {start: row for start, row in self._last_rows.items() if start is step.open_prompt}
        logits = self._model.logits(rows.hidden)
        return logits if rows.places is None else paddle.gather(logits, to_tensor(rows.places))

    def _with_first_rows(self, decoded: Rows | None, starts: list[Prefill]) -> Rows:
        """The samples of a prompt all draw their first token from its last row."""
        hidden, places = ([decoded.hidden], decoded.all_places().tolist()) if decoded else ([], [])
        before = decoded.hidden.shape[0] if decoded else 0
        place_of = {start: before + number for number, start in enumerate(dict.fromkeys(starts))}
        joined = paddle.concat(hidden + [self._last_rows[start] for start in place_of])
        return Rows(joined, np.array(places + [place_of[start] for start in starts]))

    def _plan_decoding(self, scheduler: Scheduler, upload: Upload) -> Callable[[], Rows]:
        running = scheduler.running
        lengths = scheduler.lengths[running]
        tokens, longest = scheduler.tokens[running, lengths - 1], int(lengths.max())
        tables = scheduler.tables[running, : -(-longest // self._block_size)]
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), self._block_size, is_decoding=True)
        if self._fits:
            step = self._decoding_step(longest)
            as_graph = self._graphs.can_run(step)
            shape, integers = step.layout.write(tokens, batch, padded) if as_graph else step.layout.write(tokens, batch)
            if step.layout.fits(shape):
                return partial(self._run_step, step, shape, upload.add(integers), batch, as_graph)
        recur = DecodingRecurrence(self.states, scheduler.state_slots[running]) if self.states.layers else None
        return partial(self._forward, tokens, scheduler.fingerprints[running], batch, recur, None)

    def _decoding_step(self, longest: int) -> DecodingStep:
        if self._decoding is None or self._decoding.longest < longest:
            self._forget_addresses()
            self._decoding = DecodingStep(self._model, self.cache, max(LEAST_POSITIONS, 2 * longest))
        return self._decoding

    def _run_step(
        self, step: DecodingStep, shape: StepShape, integers: Callable[[], Tensor], batch: PagedBatch, as_graph: bool
    ) -> Rows:
        if as_graph:
            return Rows(self._graphs.run(step, shape, integers())[: len(batch.lengths)], None)
        routing = Routing()
        hidden = step(shape, integers(), routing)
        if self._routes is not None:
            self._routes.write(batch, routing.routes())
        return Rows(hidden, None)

    def _prefill(self, prefills: list[Prefill]) -> None:
        tables = np.zeros((len(prefills), max(len(prefill.blocks) for prefill in prefills)), np.int64)
        for table, prefill in zip(tables, prefills, strict=True):
            table[: len(prefill.blocks)] = prefill.blocks
        new_tokens = [prefill.tokens[prefill.cached :] for prefill in prefills]
        fingerprints = np.concatenate([prefix_fingerprints(prefill.keys)[prefill.cached :] for prefill in prefills])
        lengths = np.array([len(prefill.tokens) for prefill in prefills])
        new_rows = np.array([len(tokens) for tokens in new_tokens])
        batch, recur = PagedBatch(tables, lengths, new_rows, self._block_size), None
        if self.states.layers:
            targets = [{tokens - one.cached: slot for tokens, slot in one.states.items()} for one in prefills]
            recur = PrefillRecurrence(self.states, [prefill.first_state for prefill in prefills], targets)
        rows = self._forward(np.concatenate(new_tokens), fingerprints, batch, recur, _replayed(prefills, new_rows))
        last_rows = paddle.gather(rows.hidden, to_tensor(rows.all_places()[np.cumsum(new_rows) - 1]))
        self._last_rows.update((prefill, last_rows[row : row + 1]) for row, prefill in enumerate(prefills))

    def _forward(
        self, tokens: Ints, fingerprints: Words, batch: PagedBatch, recur: Recurrence | None, replayed: Routes | None
    ) -> Rows:
        """On a CPU, where every row costs, those with the same context are computed once."""
        computed, places, repeats = np.arange(len(tokens)), None, None
        if recur is None and not self._on_accelerator:
            _, distinct, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
            if len(tokens) - len(distinct) >= FEWEST_REPEATS:
                computed, places, repeats = distinct, inverse, Repeats(to_tensor(distinct), to_tensor(inverse))
        attend = PagedAttention(self.cache, batch, repeats)
        routing = Routing(None if replayed is None else replayed[computed])
        hidden = self._model.hidden_states(tokens[computed], batch.positions[computed], attend, recur, routing)
        rows = Rows(hidden, places)
        if self._routes is not None:
            self._routes.write(batch, routing.routes()[rows.all_places()])
        return rows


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


def _within_budget(prefills: list[Prefill], on_accelerator: bool) -> Iterator[list[Prefill]]:
    most_rows = ACCELERATOR_PREFILL_ROWS if on_accelerator else PREFILL_ROWS
    batch: list[Prefill] = []
    rows = context = 0
    for prefill in prefills:
        length = len(prefill.tokens)
        is_full = rows + length - prefill.cached > most_rows or context + length > PREFILL_CONTEXT
        awaits_state = bool(prefill.states) and any(prefill.first_state in one.states.values() for one in batch)
        if batch and (is_full or awaits_state):
            yield batch
            batch, rows, context = [], 0, 0
        batch.append(prefill)
        rows, context = rows + length - prefill.cached, context + length
    if batch:
        yield batch
