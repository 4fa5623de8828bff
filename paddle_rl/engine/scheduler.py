"""Which sequences run, wait or are preempted. It holds no tensors, and decides the same on every rank."""

import hashlib
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from paddle_rl.engine.blocks import BlockPool
from paddle_rl.engine.noise import Words, splitmix
from paddle_rl.engine.routes import RouteCache
from paddle_rl.engine.states import StatePool
from paddle_rl.kernels import EMPTY_STATE
from paddle_rl.packing import routed_keys
from paddle_rl.records import Floats, Ints, Routes, Sampling


def prefix_fingerprints(keys: Ints) -> Words:
    """A number for each token, equal only where all tokens up to it are, but for a chance of 2⁻⁶⁴."""
    return np.cumsum(splitmix(keys.astype(np.uint64), np.arange(len(keys))))


@dataclass(frozen=True, eq=False)
class Request:
    """For one completion. Its randomness depends on `key` alone, and not on what else is running."""

    token_ids: Ints
    sampling: Sampling
    key: tuple[int, ...]
    is_last: bool = False  # nothing will go on from its completion, whose blocks can therefore be reused at once
    episode: tuple[int, ...] | None = None  # for which its blocks are kept, up to that episode's next request
    response: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # to go on from; its log-probabilities are 0
    pause_at: int | None = None  # the length at which a response that has not ended is handed back
    routes: Routes | None = None  # that older weights chose for its first tokens, which are sent the same way again

    def cache_keys(self, tokens: Ints) -> Ints:
        """By which its blocks are found. No other request must find those that it computed with its own routes."""
        return tokens if self.routes is None else routed_keys(tokens, self.routes)

    @property
    def longest_response(self) -> int:
        return min(self.sampling.max_new_tokens, self.pause_at or self.sampling.max_new_tokens)

    @property
    def seed(self) -> int:
        spelled = ",".join(str(int(part)) for part in self.key)
        return int.from_bytes(hashlib.blake2b(spelled.encode(), digest_size=8).digest(), "little")


@dataclass(eq=False)
class Sequence:
    """A request's progress while it is not running: it has yet to start, was preempted or has finished."""

    request: Request
    tokens: Ints  # the prompt and the response so far
    logprobs: Floats  # of the response so far
    routes: Routes | None = None  # of the tokens that have been computed once
    snapshot: bytes | None = None  # the latest of its states that was saved while it decoded

    @property
    def cache_keys(self) -> Ints:
        return self.request.cache_keys(self.tokens)


@dataclass(eq=False)
class Prefill:
    """A context whose tokens from `cached` on must be computed. Its last row predicts a sequence's next token."""

    tokens: Ints
    keys: Ints  # by which its blocks are found
    blocks: list[int]
    cached: int
    routes: Routes | None = None  # to be replayed in its first tokens
    first_state: int = EMPTY_STATE  # the slot with the state after the cached tokens
    states: dict[int, int] = field(default_factory=dict)  # by a number of tokens, the slot for the state after them

    @property
    def last_state(self) -> int:
        return self.states.get(len(self.tokens), EMPTY_STATE)


@dataclass
class Admission:
    """Run `prefills` in order, then make the copies; the new sequences come last among the running, in this order."""

    prefills: list[Prefill] = field(default_factory=list)
    copies: dict[int, int] = field(default_factory=dict)  # for each block to be written, its source
    state_copies: dict[int, int] = field(default_factory=dict)  # the same for the slots of states
    starts: list[Prefill] = field(default_factory=list)  # for each new sequence; it may have been run earlier


class Scheduler:
    """First come, first served. Running sequences live in rows of arrays, so a decoding step has no loop over them."""

    def __init__(
        self, pool: BlockPool, max_sequences: int, routes: RouteCache | None = None, states: StatePool | None = None
    ) -> None:
        """Only a mixture has `routes`, and only a model with delta nets `states`."""
        self.running = np.zeros(0, np.int64)  # slots, the oldest first
        self.tokens = np.zeros((0, 0), np.int64)  # [slots, longest]
        self.logprobs = np.zeros((0, 0), np.float32)  # [slots, longest]
        self.tables = np.zeros((0, 0), np.int64)  # [slots, most blocks]
        self.lengths = np.zeros(0, np.int64)  # the newest token is not in the cache yet
        self.prompt_lengths = np.zeros(0, np.int64)
        self.longest_responses = np.zeros(0, np.int64)
        self.seeds = np.zeros(0, np.uint64)
        self.fingerprints = np.zeros(0, np.uint64)  # of all of a sequence's tokens
        self.state_slots = np.zeros(0, np.int64)
        self.open_prompt: Prefill | None = None  # kept while some of its samples have started and others wait
        self._block_counts = np.zeros(0, np.int64)
        self._occupants: dict[int, Sequence] = {}
        self._samplings: Counter[Sampling] = Counter()  # of the running sequences
        self._free_slots: list[int] = []  # taken from the end
        self._kept: dict[tuple[int, ...], list[int]] = {}  # for episodes between their turns, the oldest first
        self._waiting: deque[Sequence] = deque()
        self._pool, self.max_sequences, self._longest = pool, max_sequences, 0
        self._routes, self._states = routes, states

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._occupants

    @property
    def requests(self) -> list[Request]:
        return [sequence.request for sequence in (*self._occupants.values(), *self._waiting)]

    def add(self, request: Request) -> None:
        if len(request.token_ids) == 0:
            raise ValueError("A prompt has no tokens, so nothing predicts its response.")
        tokens = np.concatenate([request.token_ids, request.response], dtype=np.int64)
        self._waiting.append(Sequence(request, tokens, np.zeros(len(request.response), np.float32), request.routes))
        self._longest = max(self._longest, len(request.token_ids) + request.longest_response)

    def cancel(self, request: Request) -> None:
        if self._waiting and self._waiting[0].request is request and self.open_prompt is not None:
            self._close_prompt()  # it was kept for this one, and the next may have another prompt
        self._waiting = deque(sequence for sequence in self._waiting if sequence.request is not request)
        for slot in [slot for slot, sequence in self._occupants.items() if sequence.request is request]:
            self.remove(slot)

    def responses(self) -> dict[Request, Ints]:
        """Those of the running sequences so far, as views that the next step changes."""
        return {
            sequence.request: self.tokens[slot, self.prompt_lengths[slot] : self.lengths[slot]]
            for slot, sequence in self._occupants.items()
        }

    @property
    def kept_blocks(self) -> int:
        return len({block for blocks in self._kept.values() for block in blocks})

    @property
    def kept_episodes(self) -> int:
        return len(self._kept)

    def end_episode(self, episode: tuple[int, ...] | None) -> None:
        if episode in self._kept:
            self._pool.release(self._kept.pop(episode))

    def by_sampling(self) -> dict[Sampling, Ints]:
        """For each way of sampling that is in use, the places in `running` of its sequences."""
        if len(self._samplings) == 1:
            return {sampling: np.arange(len(self.running)) for sampling in self._samplings}
        used = [self._occupants[slot].request.sampling for slot in self.running.tolist()]
        return {sampling: np.flatnonzero([own == sampling for own in used]) for sampling in self._samplings}

    def make_room(self) -> None:
        """Give each running sequence a place for its newest token, preempting the youngest when the cache is full."""
        room = self._block_counts[self.running] * self._pool.block_size
        for slot in self.running[self.lengths[self.running] > room].tolist():
            while not self._pool.available and slot in self._occupants:
                if self._kept:
                    self.end_episode(next(iter(self._kept)))
                elif self.open_prompt is not None:
                    self._close_prompt()
                else:
                    self._waiting.appendleft(self.remove(int(self.running[-1]), has_finished=False))
            if slot in self._occupants:
                self.tables[slot, self._block_counts[slot]] = self._pool.allocate()
                self._block_counts[slot] += 1

    def admit(self) -> Admission:
        admission = Admission()
        if self._waiting:
            self._grow_arrays()
        while self._waiting and self._free_slots:
            sequence = self._waiting[0]
            spare = len(self._occupants)  # a block each to grow into, or newcomers would be preempted at once
            start = self.open_prompt
            if start is None:
                if start := self._plan_prefill(sequence, spare + 1):
                    admission.prefills.append(start)
            elif self._pool.available <= spare:
                start = None
            if start is None:
                if not self._kept:
                    break
                self.end_episode(next(iter(self._kept)))  # it computes its context again when it comes back
                continue
            self._waiting.popleft()
            self.end_episode(sequence.request.episode)
            sibling_waits = bool(self._waiting) and np.array_equal(self._waiting[0].cache_keys, sequence.cache_keys)
            self.open_prompt = start if sibling_waits else None
            blocks, state = self._fork(start, admission) if sibling_waits else (start.blocks, start.last_state)
            self._seat(sequence, blocks, state)
            admission.starts.append(start)
        return admission

    def _plan_prefill(self, sequence: Sequence, spare: int) -> Prefill | None:
        """None if there is no room for it."""
        keys, size = sequence.cache_keys, self._pool.block_size
        if self._states is None:
            acquired = self._pool.acquire(keys, spare)
            return Prefill(sequence.tokens, keys, *acquired, sequence.routes) if acquired else None
        digests = self._pool.digests(keys[:-1])
        found = self._pool.count_found(digests)
        reused = self._states.reach(digests[:found])
        if not (acquired := self._pool.acquire(keys, spare, reused)):
            return None
        prefill = Prefill(sequence.tokens, keys, *acquired, sequence.routes)
        if reused:
            prefill.first_state = self._states.use(digests[reused - 1])
        # Where it parts from what is cached, others will too, and a later turn goes on from near its end.
        for blocks in sorted({found, len(digests)} - {reused}):
            prefill.states[blocks * size] = self._states.add(digests[blocks - 1])
        prefill.states[len(keys)] = self._states.allocate()
        return prefill

    def take_snapshots(self) -> dict[int, int]:
        """After decoding: the states to copy, of sequences that have filled a block and may be continued."""
        copies: dict[int, int] = {}
        if self._states is None:
            return copies
        for slot in self.running[self.lengths[self.running] % self._pool.block_size == 0].tolist():
            sequence = self._occupants[slot]
            if not sequence.request.is_last:
                self._states.forget(sequence.snapshot)
                keys = sequence.request.cache_keys(self.tokens[slot, : self.lengths[slot]])
                sequence.snapshot = self._pool.digests(keys)[-1]
                copies[self._states.add(sequence.snapshot)] = int(self.state_slots[slot])
        return copies

    def append(self, tokens: Ints, logprobs: Floats) -> None:
        """One more token for each running sequence."""
        place = self.running, self.lengths[self.running]
        self.tokens[place], self.logprobs[place] = tokens, logprobs
        self.fingerprints[self.running] += splitmix(tokens.astype(np.uint64), place[1])
        self.lengths[self.running] += 1

    def remove(self, slot: int, *, has_finished: bool = True) -> Sequence:
        sequence = self._occupants.pop(slot)
        sequence.tokens = self.tokens[slot, : self.lengths[slot]].copy()
        sequence.logprobs = self.logprobs[slot, self.prompt_lengths[slot] : self.lengths[slot]].copy()
        blocks = self.tables[slot, : self._block_counts[slot]].tolist()
        if self._routes is not None:
            sequence.routes = self._routes.read(blocks, len(sequence.tokens) - 1)
        if not (has_finished and sequence.request.is_last):
            self._pool.remember(sequence.cache_keys[:-1], blocks)
            if has_finished and (episode := sequence.request.episode) is not None:
                self.end_episode(episode)
                self._kept[episode] = self._pool.hold(sequence.cache_keys[:-1])
        self._release(blocks, int(self.state_slots[slot]))
        self._samplings -= Counter([sequence.request.sampling])
        self.running = self.running[self.running != slot]
        self._free_slots.append(slot)
        return sequence

    def _fork(self, prompt: Prefill, admission: Admission) -> tuple[list[int], int]:
        """Share the prompt's full blocks. Each sample writes on in the last one and the state, so it gets copies."""
        blocks = prompt.blocks[: len(prompt.tokens) // self._pool.block_size]
        self._pool.share(blocks)
        if len(blocks) < len(prompt.blocks):
            blocks.append(self._pool.allocate())
            admission.copies[blocks[-1]] = prompt.blocks[-1]
        if self._states is None:
            return blocks, EMPTY_STATE
        state = self._states.allocate()
        admission.state_copies[state] = prompt.last_state
        return blocks, state

    def _release(self, blocks: list[int], state: int) -> None:
        self._pool.release(blocks)
        if self._states is not None:
            self._states.release(state)

    def _close_prompt(self) -> None:
        assert self.open_prompt is not None
        self._release(self.open_prompt.blocks, self.open_prompt.last_state)
        self.open_prompt = None

    def _seat(self, sequence: Sequence, blocks: list[int], state: int) -> None:
        slot, length = self._free_slots.pop(), len(sequence.tokens)
        self._occupants[slot] = sequence
        self.running = np.append(self.running, slot)
        self.lengths[slot], self.prompt_lengths[slot] = length, length - len(sequence.logprobs)
        self.tokens[slot, :length] = sequence.tokens
        self.logprobs[slot, self.prompt_lengths[slot] : length] = sequence.logprobs
        self.tables[slot, : len(blocks)], self._block_counts[slot] = blocks, len(blocks)
        self.longest_responses[slot] = sequence.request.longest_response
        self.seeds[slot], self.state_slots[slot] = sequence.request.seed, state
        self.fingerprints[slot] = prefix_fingerprints(sequence.cache_keys)[-1]
        self._samplings[sequence.request.sampling] += 1

    def _grow_arrays(self) -> None:
        present, width = self.tokens.shape
        slots = max(present, min(self.max_sequences, len(self._occupants) + len(self._waiting)))
        if slots == present and self._longest == width:
            return
        self.tokens = _padded(self.tokens, slots, self._longest)
        self.logprobs = _padded(self.logprobs, slots, self._longest)
        self.tables = _padded(self.tables, slots, -(-self._longest // self._pool.block_size))
        self.lengths = _padded(self.lengths, slots)
        self.prompt_lengths = _padded(self.prompt_lengths, slots)
        self.longest_responses = _padded(self.longest_responses, slots)
        self.seeds = _padded(self.seeds, slots)
        self.fingerprints = _padded(self.fingerprints, slots)
        self.state_slots = _padded(self.state_slots, slots)
        self._block_counts = _padded(self._block_counts, slots)
        self._free_slots = [*reversed(range(present, slots)), *self._free_slots]


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, wanted - present) for wanted, present in zip(shape, array.shape, strict=True)])
