"""OpenAI's routes. They run on a thread of their own, beside the engine's."""

import asyncio
import hmac
import json
import socket
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from paddle_rl.agents.openai_format import error_body, first_problem
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Completion
from paddle_rl.serving.answers import Answer, ChatAnswer, Json, TextAnswer
from paddle_rl.serving.batcher import Batcher, Job
from paddle_rl.serving.model import ServedModel
from paddle_rl.serving.requests import ServedChatRequest, TextRequest


@dataclass(frozen=True)
class Limits:
    max_context: int
    max_new_tokens: int  # unless a request asks for another length
    max_sequences: int  # that decode at once
    max_open_sequences: int  # with those that wait
    max_body_mb: float


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Generation:
    """A request's jobs, from when they are handed to the engine until they end or the client leaves."""

    def __init__(self, answer: Answer, batcher: Batcher, request: Request, on_close: Callable[[], None]) -> None:
        self._batcher, self._changed, self._on_close = batcher, asyncio.Event(), on_close
        self.jobs = [Job(one, self._changed, streams=bool(answer.asked.stream)) for one in answer.requests]
        for job in self.jobs:
            batcher.add(job)
        self._hang_up = asyncio.ensure_future(request.receive())  # after the body, nothing else can come
        self._hang_up.add_done_callback(self._close)

    def close(self) -> None:
        self._hang_up.cancel()

    def _close(self, _: object) -> None:
        for job in self.jobs:
            if job.completion is None:
                self._batcher.withdraw(job)
                job.failure = job.failure or "The client has left."
        self._changed.set()
        self._on_close()

    async def next_change(self) -> list[Completion] | None:
        """Waits for news. Returns the completions once all are there."""
        await self._changed.wait()
        self._changed.clear()
        if failure := next((job.failure for job in self.jobs if job.failure), None):
            raise _Refusal(500, failure)
        completions = [job.completion for job in self.jobs if job.completion]
        return completions if len(completions) == len(self.jobs) else None


class Server:
    def __init__(self, model: ServedModel, limits: Limits, token: str | None) -> None:
        self._model, self._limits, self._token = model, limits, token
        self._batcher, self._accepted_sequences = Batcher(model.engine), 0
        self._app = app = FastAPI(openapi_url=None, exception_handlers={_Refusal: _refuse})
        app.add_route("/v1/chat/completions", partial(self._complete, ServedChatRequest, ChatAnswer), methods=["POST"])
        app.add_route("/v1/completions", partial(self._complete, TextRequest, TextAnswer), methods=["POST"])
        app.add_route("/v1/models", self._list_models, methods=["GET"])
        app.add_route("/health", self._health, methods=["GET"])
        app.add_route("/{path:path}", _not_offered, methods=["GET", "POST"])

    def run(self, listener: socket.socket) -> None:
        """Until a signal. The engine stays on this thread, for which Paddle has been given the device."""
        settings = uvicorn.Config(
            self._app,
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
            ws="none",
        )
        server = uvicorn.Server(settings)
        routes = threading.Thread(target=server.run, args=([listener],), name="routes", daemon=True)
        routes.start()
        try:
            self._batcher.run(routes.is_alive)
        finally:
            server.should_exit = True
            self._batcher.fail_all("The server is stopping.")
            routes.join()

    def _authorise(self, request: Request) -> None:
        given = request.headers.get("Authorization", "").encode()
        if self._token is not None and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            raise _Refusal(401, "The bearer token is missing or wrong.")

    async def _list_models(self, request: Request) -> Response:
        self._authorise(request)
        model = {"id": self._model.name, "object": "model", "created": 0, "owned_by": ""}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": self._limits.max_context}]})

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "open_sequences": self._batcher.open_sequences, **asdict(self._limits)})

    async def _complete(self, form: Any, kind: Callable[..., Answer], request: Request) -> Response:
        self._authorise(request)
        try:
            asked = form.model_validate_json(await self._body(request))
            count = (asked.n or 1) * (len(asked.prompts) if isinstance(asked, TextRequest) else 1)
            if count > self._limits.max_open_sequences:
                raise RowError(f"The request is for more than {self._limits.max_open_sequences} sequences. Split it.")
            answer = await asyncio.to_thread(kind, self._model, asked)  # a long prompt must not hold up the streams
        except ValidationError as error:
            raise _Refusal(400, first_problem(error)) from None
        except (RowError, UserError) as error:
            raise _Refusal(400, str(error)) from None
        if self._accepted_sequences + count > self._limits.max_open_sequences:
            raise _Refusal(429, "The server has as many sequences open as it takes (--max-open-sequences). Try later.")
        self._accepted_sequences += count
        generation = _Generation(answer, self._batcher, request, partial(self._release, count))
        if asked.stream:
            return StreamingResponse(_events(answer, generation), media_type="text/event-stream")
        try:
            while (completions := await generation.next_change()) is None:
                pass
        finally:
            generation.close()
        return JSONResponse(answer.whole(completions))

    def _release(self, sequences: int) -> None:
        self._accepted_sequences -= sequences

    async def _body(self, request: Request) -> bytes:
        body, limit = bytearray(), self._limits.max_body_mb
        with suppress(ClientDisconnect):  # the torn body is then refused
            async for part in request.stream():
                body += part
                if len(body) > limit * 2**20:
                    raise _Refusal(413, f"The request is over {limit:g} MB (--max-body-mb). Shorten it.")
        return bytes(body)


async def _events(answer: Answer, generation: _Generation) -> AsyncIterator[str]:
    def chunks(choices: Sequence[Json | None]) -> str:
        return "".join(_event({**envelope, "choices": [choice]}) for choice in choices if choice)

    envelope = {**answer.envelope, "object": answer.chunk_object}
    try:
        yield chunks(answer.opening())
        while (completions := await generation.next_change()) is None:
            yield chunks([answer.so_far(index, job.so_far) for index, job in enumerate(generation.jobs)])
        yield chunks([last for choice in answer.whole(completions)["choices"] for last in answer.ending(choice)])
        if (answer.asked.stream_options or {}).get("include_usage"):
            yield _event({**envelope, "choices": [], "usage": answer.usage(completions)})
        yield "data: [DONE]\n\n"
    except _Refusal as refusal:
        yield _event(error_body(str(refusal), refusal.status))
    finally:
        generation.close()


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _not_offered(request: Request) -> Response:
    raise _Refusal(404, "The routes are POST /v1/chat/completions and /v1/completions, and GET /v1/models and /health.")


async def _refuse(request: Request, refusal: Any) -> Response:
    return JSONResponse(error_body(str(refusal), refusal.status), refusal.status)
