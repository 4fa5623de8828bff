"""A long-lived engine over a paged KV cache, on the model's own weights: add a request, step, get what ended."""

import logging
from collections.abc import Callable, Collection

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_rl.config.rollout import USUAL_SEQUENCES
from paddle_rl.device import current_device
from paddle_rl.engine.blocks import BlockPool
from paddle_rl.engine.graphs import StepGraphs
from paddle_rl.engine.noise import NoiseAhead, race_noise
from paddle_rl.engine.routes import RouteCache
from paddle_rl.engine.runner import Runner
from paddle_rl.engine.sampler import draw_tokens, logit_copies, plan_draws
from paddle_rl.engine.scheduler import Request, Scheduler
from paddle_rl.engine.states import StatePool
from paddle_rl.engine.stopping import Detokenizer, take_finished
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.parts import MixtureOfExperts
from paddle_rl.models.parts.delta_net import state_slots
from paddle_rl.records import Completion, Ints, Sampling
from paddle_rl.tensors import Upload, to_tensor

logger = logging.getLogger(__name__)

# Of the free memory. The rest is for activations.
CACHE_SHARE = 0.6
SEQUENCES_SHARE = 0.3  # for what a sequence needs beside the cache
FEWEST_SEQUENCES, MOST_SEQUENCES = 16, 1024


class Engine:
    """Reuses every whole block of tokens that it has computed, until `release`. Call that before the weights change.

    Ranks of a tensor-parallel group must make the same calls.
    """

    max_positions = None  # rotary positions go on past those that the model was trained on

    def __init__(
        self,
        model: Decoder,
        tokenizer: Detokenizer,
        max_sequences: int | None,
        kv_cache_tokens: int | None = None,
        reports_routes: bool = True,
    ) -> None:
        """Without `max_sequences`, an accelerator's free memory decides. A CPU's runs must repeat bit for bit."""
        if max_sequences is None and not current_device().is_accelerator:
            max_sequences = USUAL_SEQUENCES
        self._chosen_sequences = 0
        self._reports_routes = reports_routes
        self.model, self._tokenizer, self._shape = model, tokenizer, model.cache_shape
        self._max_sequences, self._kv_cache_tokens = max_sequences, kv_cache_tokens
        self._warned_of_small_cache = False
        self.graphs = StepGraphs()
        self._start_empty()

    def _start_empty(self) -> None:
        self._pool = BlockPool(0, self._shape.block_size)
        self._routes, self._states = self._route_cache(), StatePool() if self.model.state_shapes else None
        self._scheduler = Scheduler(self._pool, self._max_sequences or FEWEST_SEQUENCES, self._routes, self._states)
        self._has_limit = self._max_sequences is not None
        self._runner = Runner(self.model, self._routes, self.graphs)
        # On a CPU the noise is a small part of a step, and its thread would take a core from the products.
        self._noise = NoiseAhead() if current_device().is_accelerator else None
        self._has_new_requests = False

    def _route_cache(self) -> RouteCache | None:
        model = self.model.architecture
        if model.mixture is None or not self._reports_routes:
            return None
        mixtures = len(model.layers_with(MixtureOfExperts))
        return RouteCache(self._shape.block_size, mixtures, model.mixture.top_k, model.mixture.experts)

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def add(self, request: Request) -> None:
        self._scheduler.add(request)
        self._has_new_requests = True

    def cancel(self, request: Request) -> None:
        """It gets no completion, and its place and blocks are free at once."""
        self._scheduler.cancel(request)

    def responses(self) -> dict[Request, Ints]:
        return self._scheduler.responses()

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """Its blocks have been kept for its next turn, unless the cache ran out."""
        self._scheduler.end_episode(episode)

    def step(self, on_tokens: Callable[[int], None] = lambda count: None) -> dict[Request, Completion]:
        """Draw a token for every request that there is room for, and return those that ended.

        `on_tokens` gets the number drawn. It also gets 0 between the passes over many prompts, as a sign of progress.
        """
        if self.idle:
            return {}
        if self._has_new_requests:
            self._has_new_requests = False
            self._choose_sequences()
            self._grow_states()
            self._grow_cache()
        with paddle.no_grad():
            upload, vocabulary = Upload(), self.model.architecture.vocab_size
            step = self._runner.plan(self._scheduler, upload)
            stops = self._tokenizer.stop_token_ids
            draws = plan_draws(self._scheduler, stops, vocabulary, upload, self._noise or race_noise)
            tokens, logprobs = draw_tokens(self._runner.logits(step, lambda: on_tokens(0)), draws)
        self._scheduler.append(tokens, logprobs)
        on_tokens(len(tokens))
        return take_finished(self._scheduler, self._tokenizer)

    def release(self) -> None:
        """Drop all requests and free the cache. After an error in `step`, this makes the engine usable again."""
        self._runner.release()
        if self._noise:
            self._noise.close()
        self._start_empty()

    def _choose_sequences(self) -> None:
        """Once between releases. It is a power of two, so that a little more or less memory seldom changes a batch."""
        if self._has_limit or len(requests := self._scheduler.requests) <= FEWEST_SEQUENCES:
            return
        self._has_limit = True
        tokens = max(len(request.token_ids) + request.longest_response for request in requests)
        in_cache = -(-tokens // self._shape.block_size) * self._shape.block_bytes
        beside_cache = self._bytes_beside_cache({request.sampling for request in requests})
        gathered = 2 * in_cache // self._shape.layers  # one layer's context, in a graph and outside
        share = max(in_cache / CACHE_SHARE, (beside_cache + gathered) / SEQUENCES_SHARE)  # of free memory, for one
        free = self._free_bytes(int(MOST_SEQUENCES * share) + 1)
        cached = free * CACHE_SHARE / in_cache if self._kv_cache_tokens is None else self._kv_cache_tokens / tokens
        at_full_length = min(cached, free * SEQUENCES_SHARE / (beside_cache + gathered))
        # Most responses end early, so the usual number may run even if they would not all fit at full length.
        fitting = min(MOST_SEQUENCES, free * SEQUENCES_SHARE / beside_cache, max(USUAL_SEQUENCES, at_full_length))
        chosen = 1 << max(FEWEST_SEQUENCES, int(fitting + 1e-6)).bit_length() - 1
        if chosen != self._chosen_sequences:
            logger.info("Free memory allows %d sequences at once. rollout.max_sequences sets another number.", chosen)
        self._scheduler.max_sequences = self._chosen_sequences = chosen

    def _bytes_beside_cache(self, samplings: Collection[Sampling]) -> int:
        """Of a sequence: its logits and its states, with their copies."""
        architecture = self.model.architecture
        states = [state.bytes for state in architecture.states(self.model.place.tensor)]
        logits = 4 * architecture.vocab_size * max(map(logit_copies, samplings))
        return logits + 3 * sum(states) + 4 * max(states, default=0)

    def _grow_states(self) -> None:
        if self._states is None:
            return
        requests, most = self._scheduler.requests, self._scheduler.max_sequences
        continued = self._scheduler.kept_episodes + sum(not request.is_last for request in requests)
        enough = state_slots(min(most, len(requests)), min(most, continued))
        if enough > self._states.slots:
            slots = max(enough, min(2 * self._states.slots, state_slots(most, most if continued else 0)))
            self._runner.states.grow(slots)
            self._states.grow(slots)

    def _grow_cache(self) -> None:
        """To what the open requests can use, as far as memory or `kv_cache_tokens` allows."""
        fewest, enough = self._blocks_needed()
        present = self._pool.blocks
        if enough <= present:
            return
        wanted = max(enough, 2 * present)  # growing copies the cache, so it must be rare
        allowed = self._blocks_allowed(wanted)
        if allowed < fewest and not self._warned_of_small_cache:
            self._warned_of_small_cache = True
            logger.warning(
                "%s leaves room for a KV cache of %d tokens, but the longest sequence alone needs %d. The cache "
                "gets that size, and rollout will be slow.",
                "Free memory" if self._kv_cache_tokens is None else "rollout.kv_cache_tokens",
                allowed * self._shape.block_size,
                fewest * self._shape.block_size,
            )
        blocks = max(fewest, min(wanted, allowed, self._shape.most_blocks))
        if blocks > present:
            self._runner.grow_cache(blocks)
            self._pool.grow(blocks)
            if self._routes is not None:
                self._routes.grow(blocks)

    def _blocks_needed(self) -> tuple[int, int]:
        """For the longest request alone, and for the largest that could run together with a prompt waiting to join."""
        requests, size = self._scheduler.requests, self._shape.block_size
        prompt_blocks, tails = np.divmod([len(request.token_ids) for request in requests], size)
        new_tokens = np.array([request.longest_response for request in requests])
        own_blocks = -(-(tails + new_tokens) // size) + 1
        of_prompt = {id(request.token_ids): count for request, count in zip(requests, prompt_blocks, strict=True)}
        at_once = self._scheduler.max_sequences + 1
        enough = sum(sorted(of_prompt.values())[-at_once:]) + np.sort(own_blocks)[-at_once:].sum()
        enough += self._scheduler.kept_blocks
        return int((prompt_blocks + own_blocks).max()), int(enough)

    def _blocks_allowed(self, wanted: int) -> int:
        if self._kv_cache_tokens is not None:
            return -(-self._kv_cache_tokens // self._shape.block_size)
        block_bytes = self._shape.block_bytes
        free = self._free_bytes(at_most=(int(wanted / CACHE_SHARE) + 2) * block_bytes) // block_bytes
        return int((free + self._pool.blocks) * CACHE_SHARE)

    def _free_bytes(self, at_most: int) -> int:
        """On the fullest of the tensor ranks."""
        free = current_device().free_bytes(at_most)
        if self.model.tensor_group is None:
            return free
        least = to_tensor([free], "int64")
        dist.all_reduce(least, dist.ReduceOp.MIN, group=self.model.tensor_group)
        return int(least.item())
