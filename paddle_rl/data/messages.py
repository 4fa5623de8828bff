"""Chat messages as other toolkits spell them, read into OpenAI's form."""

import json
import re
from typing import Any

from paddle_rl.batch.records import Message
from paddle_rl.data.columns import Column, Content, RowError, fold

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt"), "assistant"),
    "developer": "system",
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
# OpenAI's, ms-swift's, verl's and slime's, and Axolotl's names for whether a turn is learnt.
_WEIGHT_NAMES = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_content(value: Any, column: Column, role: str = "prompt") -> Content:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        if value.startswith("[") and _MESSAGES_AS_TEXT.match(value):  # a CSV cell can hold messages only as text
            if isinstance(value := parsed(value), str):
                raise RowError(f"'{column}' looks like chat messages but is not valid JSON. Save it as JSON.")
        elif value and not value.isspace():
            return value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return as_messages(value, column)
    if value is None or value == [] or isinstance(value, str):
        raise RowError(f"the {role} ('{column}') is missing or empty. Fill it in, or remove the row.")
    kind = f"a list of {len(value)} items" if isinstance(value, list) else f"of type {type(value).__name__}"
    raise RowError(
        f"the {role} ('{column}') is {kind}. It must be text or a list of chat messages, with one {role} in each row."
    )


def parsed(value: Any) -> Any:
    """A list or object that a cell holds as JSON text. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def as_messages(given: list[Any], column: Column) -> list[Message]:
    messages: list[Message] = []
    for one in given:
        if (
            type(one) is dict
            and len(one) == 2
            and type(one.get("content")) is str
            and one.get("role") in ("user", "system")
        ):
            messages.append(one)
            continue
        message = _as_message(one, column)
        if message["role"] not in _CALL_ROLES:
            messages.append(message)
            continue
        # Calls that are messages of their own belong to the reply before them, or are a reply.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({**message, "role": "assistant", "content": ""})
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *_as_calls(message["content"], column)]
    return messages


def _as_message(given: Any, column: Column) -> Message:
    if not isinstance(given, dict):
        raise _not_a_message(column)
    message = {fold(key): value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    for name in "value", "parts", "text":
        if "content" not in message and name in message:
            message["content"] = message.pop(name)
    if not isinstance(message.get("role"), str):
        raise _not_a_message(column)
    role = message["role"].strip().lower()
    message["role"] = role = _ROLES.get(role, role)
    for name in "function_call", "tool_calls":
        if name in message and (calls := message.pop(name)) and (calls := _as_calls(calls, column)):
            message["tool_calls"] = calls
    content = message.get("content", "" if "tool_calls" in message else None)
    if role in ("tool", *_CALL_ROLES) and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        if not _are_parts(content):
            raise RowError(f"a message in '{column}' has a part that is not text. Only text is supported.")
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        if thinking := "".join(part.get("thinking") or "" for part in parts):
            message["reasoning_content"] = thinking
        content = "".join(part.get("text") or "" for part in parts)
    if not isinstance(content, str):
        raise _not_a_message(column)
    return {**message, "content": content}


def _are_parts(content: Any) -> bool:
    def is_text(part: Any) -> bool:
        texts = [part.get(name) for name in ("text", "thinking")] if isinstance(part, dict) else [part]
        return texts != [None, None] and all(isinstance(text, str | None) for text in texts) and part is not None

    return isinstance(content, list) and all(map(is_text, content))


def _not_a_message(column: Column) -> RowError:
    return RowError(f"each message in '{column}' needs a 'role' and a text 'content' (or 'from' and 'value').")


def _as_calls(given: Any, column: Column) -> list[Message]:
    given, calls = parsed(given), []
    for call in given if isinstance(given, list) else [given]:
        call = parsed(call)
        if isinstance(call, dict) and "function" not in call:
            call = {"function": call} | ({"id": call["id"]} if call.get("id") else {})
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"a tool call in '{column}' has no name. Write it as JSON with 'name' and 'arguments'.")
        arguments = parsed(function.get("arguments", function.get("parameters"))) or {}
        calls.append({"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}})
    return calls


def weight_of(message: Message) -> float:
    """0 for a turn that the row excludes from training."""
    if as_weight(message.get("masked", False)):  # torchtune's
        return 0.0
    return min((as_weight(message[name]) for name in _WEIGHT_NAMES if name in message), default=1.0)


def as_weight(value: Any) -> float:
    text = str(value).strip().lower()
    try:
        weight = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        weight = -1.0
    if not weight >= 0:
        raise RowError(f"a turn's weight or mask is {value!r:.40}. Write 1 to learn the turn, or 0 to leave it out.")
    return weight
