"""An OpenEnv server as the environment. An episode is one session, on a WebSocket of its own."""

import asyncio
import json
import logging
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from paddle_rl.agents.environments.base import REWARD_NAME, Environment, EnvironmentSource
from paddle_rl.agents.replies import Schema
from paddle_rl.agents.tools.base import Result, Tool, malformed, schema_of, tool_error
from paddle_rl.agents.user_calls import GaveUp, read_reward, retried, within
from paddle_rl.config.agent import AgentConfig, OpenEnvConfig
from paddle_rl.errors import UserError
from paddle_rl.rewards.function_calls import Fields
from paddle_rl.rewards.http import read_token
from paddle_rl.rewards.pool import CallFailed

logger = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 16 * 2**20
_SEAT_POLL_SECONDS = 0.05
_ACTION_TOOL = "act"


class _Refused(CallFailed):
    def __init__(self, details: Mapping[str, Any]) -> None:
        self.code, self.message = details.get("code"), str(details.get("message"))[:300]
        super().__init__(f"the OpenEnv server answered {self.code}: {self.message}")


class OpenEnvSource(EnvironmentSource):
    """The model acts through the server's tools, or in text if an action is one text, or else through one tool."""

    def __init__(self, server: OpenEnvConfig, config: AgentConfig) -> None:
        self.config = config
        self.address = re.sub(r"(/ws)?/*$", "", re.sub(r"^ws", "http", server.openenv, flags=re.I), count=1)
        token = read_token(server.token_env, "agent.environment.token_env")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.tool_schemas: list[Schema] = []
        self.text_field: str | None = None
        self.has_own_tools = False
        self.sessions: set[Session] = set()  # that this rank has open
        self.last_busy = 0.0  # when one of them was last seen to run
        self.queue = asyncio.Lock()  # of those that wait for a full server

    async def open(self) -> list[str]:
        try:
            await retried(self._learn_actions, self.config)
        except GaveUp as failure:
            raise UserError(f"agent.environment: {failure}. Start the server, or mend the address.") from None
        if self.text_field:
            logger.info("Each reply goes to %s as the action's '%s'.", self.address, self.text_field)
        return [schema["function"]["name"] for schema in self.tool_schemas]

    async def _learn_actions(self) -> None:
        try:
            async with httpx.AsyncClient(headers=self.headers, timeout=self.config.timeout) as client:
                action = (await client.get(f"{self.address}/schema")).raise_for_status().json()["action"]
            fields = {name: one for name, one in action.get("properties", {}).items() if name != "metadata"}
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CallFailed(f"{self.address}/schema gave no schema of actions: {error!r:.200}") from None
        if "tool_name" in fields or not fields:
            await self._list_tools()
            return
        required = [name for name in action.get("required", []) if name in fields]
        needed = required or list(fields)
        if len(needed) == 1 and fields[needed[0]].get("type") == "string" and "enum" not in fields[needed[0]]:
            self.text_field = needed[0]
            return
        parameters = {"type": "object", "properties": fields, "required": required}
        parameters |= {"$defs": action["$defs"]} if "$defs" in action else {}
        self.tool_schemas = [schema_of(_ACTION_TOOL, action.get("description", "Takes an action."), parameters)]

    async def _list_tools(self) -> None:
        session = Session(self, 0)
        try:
            await session.reset()
            listed = (await session.ask("step", {"type": "list_tools"})).get("tools") or []
        finally:
            await session.close()
        if not listed:
            raise GaveUp(f"{self.address} has neither tools nor an action with fields")
        self.has_own_tools = True
        self.tool_schemas = [schema_of(one["name"], one["description"], one["input_schema"]) for one in listed]

    @property
    def gives_rewards(self) -> bool:
        return True

    def reads_column(self, name: str) -> bool:
        return name == "seed"

    def new(self, offered: Mapping[str, Any]) -> Environment:
        return Session(self, offered["seed"])


class Session(Environment):
    def __init__(self, source: OpenEnvSource, seed: Any) -> None:
        self._source, self._seed, self._timeout = source, seed, source.config.timeout
        self._socket: ClientConnection | None = None
        self._rewards: list[float] = []
        self.reads_text = source.text_field is not None
        self.tools = [Tool(one, partial(self._call, one["function"]["name"]), True) for one in source.tool_schemas]

    async def reset(self) -> str:
        opening = await self._start()
        if opening is None:
            async with self._source.queue:
                opening = await self._wait_for_seat()
        self._source.sessions.add(self)
        return _as_text(opening)

    async def _wait_for_seat(self) -> dict[str, Any]:
        """A server has room for few sessions, by default one. Waiting fails only if none of ours gets any."""
        source, began = self._source, time.monotonic()
        while (opening := await self._start()) is None:
            now = time.monotonic()
            if any(one.slot is None or one.slot.is_held for one in source.sessions):
                source.last_busy = now
            elif source.sessions and now > source.last_busy + self._timeout:
                raise GaveUp(
                    "the OpenEnv server is full of episodes that rollout.partial_tokens has paused. Allow it a "
                    "session for every open episode, or remove that key"
                )
            elif now > max(began, source.last_busy) + self._timeout:
                raise CallFailed(f"the OpenEnv server had no free session for agent.timeout ({self._timeout:g} s)")
            await asyncio.sleep(_SEAT_POLL_SECONDS)
        return opening

    async def _start(self) -> dict[str, Any] | None:
        """The first observation, or None if the server is full."""
        url = re.sub(r"^http", "ws", self._source.address, flags=re.I) + "/ws"
        try:
            self._socket = await connect(
                url,
                additional_headers=self._source.headers,
                open_timeout=self._timeout,
                close_timeout=1,
                ping_interval=None,  # a server that is busy with a step answers none
                max_size=_MAX_MESSAGE_BYTES,
            )
        except (OSError, asyncio.TimeoutError, WebSocketException) as error:
            raise CallFailed(f"the OpenEnv server at {url} cannot be reached: {error!r:.200}") from None
        try:
            return await self.ask("reset", {"seed": self._seed})
        except _Refused as refusal:
            if refusal.code != "CAPACITY_REACHED":
                raise
        await self._socket.close()
        return None

    async def step(self, text: str) -> str:
        try:
            return _as_text(await self.ask("step", {self._source.text_field: text}))
        except _Refused as refusal:
            return _invalid(refusal).text

    async def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        if self.is_done:  # an earlier call of the same reply has ended it
            return tool_error("the episode is over")
        is_own = self._source.has_own_tools
        try:
            action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if is_own else arguments
            observation = await self.ask("step", action)
        except _Refused as refusal:
            return _invalid(refusal)
        return _tool_result(name, observation) if is_own else Result(_as_text(observation))

    async def ask(self, kind: str, data: Mapping[Any, Any]) -> dict[str, Any]:
        """The observation that answers a message."""
        reply = await within(self._timeout, self._exchange({"type": kind, "data": data}), "the OpenEnv server")
        if reply["type"] == "error":
            raise _Refused(reply["data"])
        self._source.last_busy = time.monotonic()
        if kind == "step":
            self._rewards.append(read_reward(reply["data"].get("reward"), "the OpenEnv server").get("value", 0.0))
            self.is_done = bool(reply["data"].get("done"))
        return reply["data"].get("observation") or {}

    async def _exchange(self, message: Mapping[str, Any]) -> dict[str, Any]:
        assert self._socket is not None
        try:
            with suppress(ConnectionClosed):  # a full server says so and hangs up, without reading
                await self._socket.send(json.dumps(message))
            reply = json.loads(await self._socket.recv())
            return {"type": reply["type"], "data": dict(reply["data"])}
        except (WebSocketException, ValueError, LookupError, TypeError) as error:
            raise CallFailed(f"the OpenEnv server at {self._source.address} failed: {error!r:.200}") from None

    async def rewards(self) -> dict[str, Fields]:
        return {REWARD_NAME: {"value": math.fsum(self._rewards)}}

    async def close(self) -> None:
        self._source.sessions.discard(self)
        if self._socket is not None:
            with suppress(WebSocketException):
                await self._socket.send(json.dumps({"type": "close"}))
            await self._socket.close()


def _invalid(refusal: _Refused) -> Result:
    """An action that does not fit the schema is the model's fault. Any other refusal is a crash."""
    if refusal.code != "VALIDATION_ERROR":
        raise refusal
    return malformed(refusal.message)


def _tool_result(name: str, observation: Mapping[str, Any]) -> Result:
    if error := observation.get("error"):
        kind, message = error.get("error_type"), str(error.get("message"))
        if kind in ("timeout", "transport_error"):
            raise CallFailed(f"the OpenEnv server's tool '{name}' failed: {message[:300]}")
        return malformed(message) if kind in ("invalid_args", "tool_not_found") else tool_error(message)
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):  # as MCP gives it
        return Result("\n".join(str(part.get("text", "")) for part in result["content"]))
    return Result(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False))


def _as_text(observation: Mapping[str, Any]) -> str:
    """A single text as it is, and several fields as JSON. Metadata is for people."""
    fields = {name: value for name, value in observation.items() if name not in ("metadata", "reward", "done")}
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(fields, ensure_ascii=False) if fields else ""
