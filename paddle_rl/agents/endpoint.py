"""A server on loopback that gives each episode an OpenAI-compatible address of its own."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError

from paddle_rl.agents.openai_format import ChatRequest, as_events, error_body, first_problem
from paddle_rl.errors import RowError

MAX_REQUEST_BYTES = 16 * 2**20
KEEP_ALIVE_SECONDS = 2.0
_EVENTS = "text/event-stream"
Answer = Callable[[ChatRequest], Awaitable[dict[str, Any]]]  # raises RowError to refuse the request


class _Episode:
    """A client that runs out of patience hangs up and asks again. It gets the reply that was under way.

    A new one would make the samples depend on the clock, and the first would be trained though nobody read it.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._unread: dict[bytes, list[asyncio.Future[dict[str, Any]]]] = {}  # by the request's body

    async def reply(self, request: Request, body: bytes, asked: ChatRequest) -> dict[str, Any]:
        unread = self._unread.get(body)
        reply = unread.pop(0) if unread else asyncio.ensure_future(self._answer(asked))
        hang_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([reply, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if hang_up.done():
                self._unread.setdefault(body, []).append(reply)
                raise RowError("The client has hung up.")
            if reply.cancelled():
                raise RowError("The run is stopping.")
            return reply.result()
        finally:
            hang_up.cancel()


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}
        app = FastAPI(openapi_url=None)
        app.add_route("/{episode}/v1/chat/completions", self._complete, methods=["POST"])
        app.add_route("/{episode}/v1/models", _list_models, methods=["GET"])
        app.add_route("/{path:path}", _not_offered, methods=["GET", "POST"])
        # A kept connection that the server drops just as it is used again would make the client repeat a request.
        settings = uvicorn.Config(
            app, lifespan="off", log_config=None, log_level="error", timeout_keep_alive=3600, ws="none"
        )
        self._server = uvicorn.Server(settings)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an ACK
        self._serving = asyncio.create_task(self._server.serve([self._listener]))

    @contextmanager
    def address_of(self, answer: Answer) -> Iterator[str]:
        """The `base_url` of one episode. Other users of the machine cannot guess it."""
        episode = secrets.token_hex(16)
        self._episodes[episode] = _Episode(answer)
        try:
            yield f"http://127.0.0.1:{self._listener.getsockname()[1]}/{episode}/v1"
        finally:
            del self._episodes[episode]

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    async def _complete(self, request: Request) -> Response:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > MAX_REQUEST_BYTES:
                return _error(413, f"The request is larger than {MAX_REQUEST_BYTES // 2**20} MiB.")
        episode = self._episodes.get(request.path_params["episode"])
        if episode is None:
            return _error(404, "This episode has ended. Use the base_url that the program is given each time.")
        try:
            asked = ChatRequest.model_validate_json(body)
        except ValidationError as error:
            return _error(400, first_problem(error))
        response = asyncio.ensure_future(_response(episode, request, bytes(body), asked))
        await asyncio.wait([response], timeout=KEEP_ALIVE_SECONDS)
        if response.done():
            return response.result()
        return StreamingResponse(_kept_alive(response), media_type=_EVENTS if asked.stream else "application/json")


async def _response(episode: _Episode, request: Request, body: bytes, asked: ChatRequest) -> Response:
    try:
        whole = await episode.reply(request, body, asked)
    except RowError as error:
        return _error(400, str(error))
    return Response("".join(as_events(asked, whole)), media_type=_EVENTS) if asked.stream else JSONResponse(whole)


async def _kept_alive(response: "asyncio.Future[Response]") -> AsyncIterator[bytes]:
    """Blank lines, which JSON and event streams may start with. A time-out would select against long replies."""
    while not response.done():
        yield b"\n"
        await asyncio.wait([response], timeout=KEEP_ALIVE_SECONDS)
    yield bytes(response.result().body)


async def _list_models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": ""}]})


async def _not_offered(request: Request) -> Response:
    return _error(404, "Only chat completions are served. Set the program's client to use them.")


def _error(status: int, message: str) -> Response:
    return JSONResponse(error_body(message, status), status)
