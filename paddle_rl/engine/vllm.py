"""The routes of a vLLM server that generation needs. Every reply is checked before anything is trained on it."""

import asyncio
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.rollout import ServerConfig
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.records import Sampling
from paddle_rl.rewards.http import read_token

HOW_TO_START = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs"
_CONNECT_SECONDS = 30.0
_NO_LOGPROB = -9999.0  # vLLM's stand-in for minus infinity


class ServerFailed(RunStopped):
    """The server cannot be reached, refuses a request or gives a reply that cannot be right."""


class Drawn(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    finish: str  # stop, length or abort


class VLLMServer:
    """Connects when it is made. The async methods run on `loop`."""

    def __init__(self, config: ServerConfig, vocab_size: int) -> None:
        self._config, self._vocab_size = config, vocab_size
        self.url = config.url.rstrip("/").removesuffix("/v1")
        self._token = read_token(config.token_env, "rollout.server.token_env")
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
        )
        self.loop = BackgroundLoop("server", self._client.aclose)
        try:
            self._model, self.max_positions = self.loop.submit(self._served_model()).result()
        except ServerFailed as failure:
            self.close()
            raise UserError(f"rollout.server: {failure}") from None

    def close(self) -> None:
        self.loop.close()

    async def _served_model(self) -> tuple[str, int | None]:
        reply = await self._request("GET", "/v1/models", None, min(self._config.timeout, _CONNECT_SECONDS))
        try:
            model = reply.json()["data"][0]
            return model["id"], model.get("max_model_len")
        except (ValueError, LookupError, TypeError):
            raise self.failure("names no model at /v1/models") from None

    def load(self, folder: Path) -> None:
        """Replace the server's weights by those in `folder`, and drop all that the old ones computed."""

        async def load() -> None:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
            await self._request("POST", "/collective_rpc", call, self._config.timeout)
            await self._request("POST", "/reset_prefix_cache", None, self._config.timeout)

        self.loop.submit(load()).result()

    async def draw(
        self, prompt: list[int], sampling: Sampling, at_most: int, seed: int, stop_token_ids: Collection[int]
    ) -> Drawn:
        """Every setting is stated, or the server would take it from the model's generation_config.json."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "n": 1,
            "seed": seed,
            "max_tokens": at_most,
            "min_tokens": 0,
            "temperature": 0.0 if sampling.greedy else sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": list(sampling.stop),
            "stop_token_ids": sorted(stop_token_ids),
            "ignore_eos": True,  # the run's stop tokens hold, and not the server's
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            "stream": False,
        }
        reply = await self._request("POST", "/v1/completions", body, self._config.timeout)
        try:
            (choice,) = reply.json()["choices"]
            logprobs = choice["logprobs"]["token_logprobs"] if choice["token_ids"] else []
            drawn = Drawn(list(choice["token_ids"]), list(logprobs), choice["finish_reason"])
        except (ValueError, LookupError, TypeError):
            raise self.failure("sent a completion without token ids or log-probabilities") from None
        if choice.get("prompt_token_ids") not in (None, prompt):
            raise self.failure("changed the prompt's token ids")
        self._check(drawn, at_most)
        return drawn

    def _check(self, drawn: Drawn, at_most: int) -> None:
        count = len(drawn.token_ids)
        if drawn.finish not in ("stop", "length", "abort"):
            raise self.failure(f"ended a completion with the reason {drawn.finish!r:.40}")
        if len(drawn.logprobs) != count:
            raise self.failure(f"sent {count} tokens with {len(drawn.logprobs)} log-probabilities")
        if count > at_most or (drawn.finish == "length" and count < at_most):
            raise self.failure(f"cut a completion off at {count} tokens, where {at_most} were asked for")
        if not all(type(token) is int and 0 <= token < self._vocab_size for token in drawn.token_ids):
            raise self.failure(f"sent a token id outside the model's {self._vocab_size}")
        for logprob in drawn.logprobs:
            if type(logprob) not in (int, float) or not (math.isfinite(logprob) and _NO_LOGPROB < logprob <= 1e-4):
                raise self.failure(f"sent {logprob!r:.40} as a log-probability")

    async def _request(self, method: str, route: str, body: Mapping[str, Any] | None, seconds: float) -> httpx.Response:
        async def send() -> httpx.Response:
            try:
                return await self._client.request(method, self.url + route, json=body)
            except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):  # it closed an idle connection
                return await self._client.request(method, self.url + route, json=body)

        try:
            reply = await asyncio.wait_for(send(), seconds)
        except asyncio.TimeoutError:
            raise self.failure(f"did not answer {route} in {seconds:g} s (rollout.server.timeout)") from None
        except httpx.HTTPError as error:
            raise self.failure(f"cannot be reached for {route}: {error!r:.200}") from None
        if reply.status_code != 200:
            text = reply.text.replace(self._token, "…") if self._token else reply.text
            remedy = f". {HOW_TO_START}" if reply.status_code == 404 else ""
            raise self.failure(f"answered {route} with status {reply.status_code}: {text.strip():.500}{remedy}")
        return reply

    def failure(self, what: str) -> ServerFailed:
        return ServerFailed(f"The vLLM server at {self.url} {what}. Mend the server, then run the same command.")
