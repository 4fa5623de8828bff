"""A server behind the methods of `Engine`."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from paddle_rl.engine.scheduler import Request
from paddle_rl.engine.stopping import Detokenizer, completion_of, first_stop
from paddle_rl.engine.vllm import VLLMServer
from paddle_rl.records import Completion, FinishReason

_POLL_SECONDS = 0.01
_EMPTY_REPLIES = 20  # in a row, as from a server that aborts every request
_SEED_STEP = 0x9E3779B97F4A7C15


class ServerEngine:
    """The server does the batching. Where a response ends is decided here, by the rules of our own engine."""

    def __init__(self, server: VLLMServer, tokenizer: Detokenizer, max_sequences: int) -> None:
        self._server, self._tokenizer = server, tokenizer
        self.max_positions = server.max_positions
        self._slots = asyncio.Semaphore(max_sequences)
        self._open: dict[Future[Completion], Request] = {}
        self._done: queue.SimpleQueue[Future[Completion]] = queue.SimpleQueue()

    @property
    def idle(self) -> bool:
        return not self._open

    def add(self, request: Request) -> None:
        future = self._server.loop.submit(self._complete(request))
        self._open[future] = request
        future.add_done_callback(self._done.put)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """The server's cache is its own affair."""

    def step(self, on_tokens: Callable[[int], None] = lambda count: None) -> dict[Request, Completion]:
        """Wait a little, and return what has ended."""
        if self.idle:
            return {}
        completions = {}
        try:
            future = self._done.get(timeout=_POLL_SECONDS)
            while True:
                completions[self._open.pop(future)] = future.result()
                future = self._done.get_nowait()
        except queue.Empty:
            on_tokens(sum(len(one.token_ids) - len(request.response) for request, one in completions.items()))
        return completions

    def release(self) -> None:
        """Drop all requests. The server ends one when its connection closes."""
        for future in self._open:
            future.cancel()
        self._open, self._done = {}, queue.SimpleQueue()

    async def _complete(self, request: Request) -> Completion:
        """What the server has aborted is asked for again from where it stopped."""
        tokens, logprobs = request.response.tolist(), [0.0] * len(request.response)
        finish: FinishReason = "length"
        empty_replies = 0
        async with self._slots:
            while finish == "length" and len(tokens) < request.longest_response:
                known = len(tokens)
                # The server's noise starts afresh with each request, and must not repeat that of the earlier tokens.
                seed = (request.seed + known * _SEED_STEP) % 2**63
                drawn = await self._server.draw(
                    request.token_ids.tolist() + tokens,
                    request.sampling,
                    request.longest_response - known,
                    seed,
                    self._tokenizer.stop_token_ids,
                )
                empty_replies = 0 if drawn.token_ids else empty_replies + 1
                if empty_replies == _EMPTY_REPLIES:
                    raise self._server.failure(f"ended a request {_EMPTY_REPLIES} times without a token")
                await asyncio.sleep(0.05 * empty_replies)
                length, finish = first_stop(
                    np.array(tokens + drawn.token_ids), known, request.sampling, self._tokenizer
                )
                tokens, logprobs = (tokens + drawn.token_ids)[:length], (logprobs + drawn.logprobs)[:length]
        response = np.array(tokens, np.int64)
        return completion_of(response, np.array(logprobs, np.float32), finish, request.sampling, self._tokenizer)
