"""Generation for models that run in PaddleNLP's classes: the engine's draws and stops, on that library's cache."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from paddle_rl.engine.blocks import BlockPool
from paddle_rl.engine.sampler import draw_tokens, plan_draws
from paddle_rl.engine.scheduler import Request, Scheduler
from paddle_rl.engine.stopping import Detokenizer, take_finished
from paddle_rl.errors import UserError
from paddle_rl.records import Completion, Ints
from paddle_rl.tensors import Upload, to_tensor

logger = logging.getLogger(__name__)

PROMPT_ROWS = 4096  # in one wave: each gets a whole row of logits


class PaddleNLPEngine:
    """Has the methods of `Engine`, but runs waves of equally long prompts and reuses no prefix.

    Families differ in how they treat padding and lay out their caches, so a wave can neither be padded nor joined.
    """

    def __init__(
        self, model: Any, tokenizer: Detokenizer, max_sequences: int, kv_cache_tokens: int | None = None
    ) -> None:
        self.model, self._tokenizer = model, tokenizer
        self._max_sequences, self._kv_cache_tokens = max_sequences, kv_cache_tokens
        self._waiting: dict[int, list[Request]] = {}  # by the length of the prompt and the response so far
        self._wave: Scheduler | None = None
        self._cache: Any = None
        self.max_positions: int | None = model.architecture.max_positions or None

    @property
    def idle(self) -> bool:
        return self._wave is None and not self._waiting

    def add(self, request: Request) -> None:
        longest = len(request.token_ids) + request.sampling.max_new_tokens
        limit = self.max_positions
        if limit and longest > limit:
            raise UserError(
                f"A prompt and its response may have {longest} tokens, but the model has only {limit} positions. "
                "Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )
        self._waiting.setdefault(len(request.token_ids) + len(request.response), []).append(request)

    def cancel(self, request: Request) -> None:
        others = {length: [one for one in own if one is not request] for length, own in self._waiting.items()}
        self._waiting = {length: own for length, own in others.items() if own}
        if self._wave:
            self._wave.cancel(request)
            if self._wave.idle:
                self._wave, self._cache = None, None

    def responses(self) -> dict[Request, Ints]:
        return self._wave.responses() if self._wave else {}

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """Nothing is kept between turns."""

    def step(self, on_tokens: Callable[[int], None] = lambda count: None) -> dict[Request, Completion]:
        """A sequence that has ended stays in the model's batch, and its logits are ignored."""
        if self.idle:
            return {}
        wave = self._wave = self._wave or self._next_wave()
        so_far = wave.tokens[:, : wave.lengths.max()]
        with paddle.no_grad():
            logits, self._cache = self.model.next_logits(so_far, self._cache, cached=self._cache_works)
            of_running = paddle.gather(logits, to_tensor(wave.running))
            draws = plan_draws(wave, self._tokenizer.stop_token_ids, logits.shape[1], Upload())
            tokens, logprobs = draw_tokens(of_running, draws)
        wave.append(tokens, logprobs)
        on_tokens(len(tokens))
        completions = take_finished(wave, self._tokenizer)
        if wave.idle:
            self._wave, self._cache = None, None
        return completions

    def release(self) -> None:
        self._waiting, self._wave, self._cache = {}, None, None

    def _next_wave(self) -> Scheduler:
        length, waiting = next(iter(self._waiting.items()))
        longest = length + max(request.sampling.max_new_tokens for request in waiting)
        size = min(self._max_sequences, PROMPT_ROWS // length, len(waiting))
        if self._kv_cache_tokens:
            size = min(size, self._kv_cache_tokens // longest)
        size = max(1, size)
        # The scheduler only keeps the books here, so each sequence gets one block, with plenty to spare.
        wave = Scheduler(BlockPool(3 * size, longest), size)
        for request in waiting[:size]:
            wave.add(request)
        del waiting[:size]
        if not waiting:
            del self._waiting[length]
        wave.admit()
        return wave

    @cached_property
    def _cache_works(self) -> bool:
        """PaddleNLP's families are not all kept up with Paddle, so this one is tried on a few tokens."""
        model, cache = self.model, None
        name, ids = model.spec.outline.class_name, np.arange(3, 13).reshape(2, 5) % model.architecture.vocab_size
        expected = model.next_logits(ids, None, cached=False)[0].numpy()
        try:
            for length in 3, 4, 5:
                logits, cache = model.next_logits(ids[:, :length], cache, cached=True)
        except UserError as error:
            problem = f"fails ({type(error.__cause__).__name__})"
        else:
            tolerance = 1e-3 if model.dtype_name == "float32" else 0.1
            if np.abs(logits.numpy() - expected).max() <= tolerance * np.abs(expected).max():
                return True
            problem = "changes the logits"
        logger.warning("The KV cache of PaddleNLP's %s %s, so generation runs without it, slowly.", name, problem)
        return False
