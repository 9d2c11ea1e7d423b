"""Brings messages and tools into Transformers' form, from that, OpenAI's or ShareGPT's."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe

Message = dict[str, Any]
Render = Callable[[Sequence[Message], bool], str]
"""A function that returns the text of some messages. Given True, it adds the prompt for a reply."""

END_OF_REASONING = "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")

_CALLERS = ("function_call", "tool_call")
"""Speakers whose content is a call."""
_ROLES = {
    **dict.fromkeys(("human", "input"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "output", *_CALLERS), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_NO_REPLIES = (*SYSTEM_ROLES, "user", "tool", "ipython")
_TRAINED_IF = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask"), True) | {"masked": False}
_FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Arguments(dict[str, Any]):
    """A call's arguments that were given as JSON text, which some templates want back as it was."""

    text: str | None = None


def parse_json(value: Any, name: str) -> Any:
    """Return the value that a JSON text holds, as tables keep nested ones. Any empty value gives None."""
    if not (isinstance(value, str) and value.strip()):
        return value or None
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"`{name}` is a text that is not JSON. Give a list or an object.") from None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def parse_tools(tools: Any, functions: Any = None) -> list[Any] | None:
    """Return a record's `tools` as a list, with OpenAI's earlier `functions` added to them."""
    found = [*_parse_objects(tools, "tools"), *map(as_tool, _parse_objects(functions, "functions"))]
    return found or None


def as_tool(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    return schema if "function" in schema else {"type": "function", "function": schema}


def _parse_objects(value: Any, name: str) -> list[Any]:
    value = parse_json(value, name) or []
    items = [parse_json(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, Mapping) for item in items):
        raise InputError(f"`{name}` is {describe(value)}. Give a list of objects.")
    return items


def parse_messages(value: Any) -> list[Message]:
    """Return messages with `role` and `content`, which is one text unless it holds more than text.

    Reasoning is in `reasoning_content`, and a reply that is only context has `weight: 0`.
    """
    if not isinstance(value, list | tuple):
        raise InputError(f"A conversation is {describe(value)}. Give a list of messages.")
    messages = [_parse_message(message, number) for number, message in enumerate(value, 1)]
    roles = [None, *(message["role"] for message in messages), "user"]
    for number, (before, role, after) in enumerate(zip(roles, roles[1:], roles[2:], strict=False), 1):
        if before == after == "user" and role not in ("assistant", *_NO_REPLIES):
            raise InputError(
                f"Message {number} is from `{role}`, where a reply belongs, and would not be trained. Name "
                "that speaker `assistant`."
            )
    return messages


def is_trained(message: Message) -> bool:
    says_something = message["content"] or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def check_is_text(conversation: Conversation) -> None:
    for message in conversation.messages:
        if not isinstance(message["content"], str):
            others = (part for part in message["content"] if not isinstance(part.get("text"), str))
            kinds = quoted(dict.fromkeys(str(part.get("type")) for part in others))
            raise InputError(
                f"a message holds more than text: parts of the type {kinds} have no `text`. Give calls in "
                "`tool_calls`. Images need `prepare_multimodal_validation_dataloader`."
            )


def _parse_message(given: Any, number: int) -> Message:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {str(key).lower(): value for key, value in fields if value is not None}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if isinstance(role, str):
        role = role.strip().lower()
    if role in _CALLERS:
        message["function_call"] = content
        content = None
    if role == "assistant" and not content:  # Null is an empty reply, unless the key is missing too.
        content = message.pop("refusal", "" if "content" in given else content)
    calls = _parse_objects(message.pop("tool_calls", None), "tool_calls")
    calls += _parse_objects(message.pop("function_call", None), "function_call")
    thoughts = [message.pop(name) for name in REASONING_FIELDS if name in message]
    if not isinstance(role, str) or (content is None and not calls and not thoughts):
        raise InputError(
            f"Message {number} is {describe(given)}. Give it `role` and `content`, or `from` and `value`."
        )
    role = _ROLES.get(role, role)
    if calls:
        message["tool_calls"] = [_parse_call(call, number) for call in calls]
    if not isinstance(content, str):
        content = _parse_content(content, role, number, thoughts)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError(f"The reasoning of message {number} is no text. Give a text.")
    if reasoning := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message["reasoning_content"] = message["thinking"] = reasoning  # Templates read either.
    marks = (name for name in _TRAINED_IF if name in message)
    flags = (_parse_flag(message, name, number) == _TRAINED_IF[name] for name in marks)
    if role == "assistant" and not all(flags):
        message["weight"] = 0
    return {"role": role, "content": content, **message}


def _parse_flag(message: Message, name: str, number: int) -> bool:
    if (value := _FLAG_VALUES.get(str(message[name]).strip().lower())) is None:
        raise InputError(
            f"`{name}` of message {number} is {message[name]!r}. A reply is trained or not: give 1 or 0."
        )
    return value


def _parse_content(content: Any, role: str, number: int, thoughts: list[Any]) -> Any:
    """Join the parts of a content if all are text. Parts of reasoning go to `thoughts`."""
    if content is None:
        return ""
    parts: list[Mapping[str, Any]] = []
    given = content if isinstance(content, list) else [content]
    for part in given:
        if role == "tool" and not (isinstance(part, Mapping) and _is_content_part(part)):
            return to_json(content)  # A tool's result may be any JSON value.
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        if not isinstance(part, Mapping):
            raise InputError(f"The content of message {number} is {describe(content)}. Give a text.")
        if (kind := part.get("type")) in REASONING_FIELDS:
            thoughts.append(part.get(kind) or part.get("text") or "")
        else:
            parts.append({"text": part.get("refusal")} if kind == "refusal" else part)
    if all(isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _is_content_part(value: Mapping[str, Any]) -> bool:
    """Tell a part of a content from a tool's result, which may have a `text` among other things."""
    is_text = "text" in value and value.keys() <= {"type", "text", "cache_control", "annotations"}
    return is_text or str(value.get("type")).startswith(("image", "audio", "video", "input_"))


def _parse_call(call: Mapping[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function", call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(
            f"A tool call in message {number} is {describe(call)}. Give it a `name` and `arguments`."
        )
    given = function.get("arguments", function.get("parameters", function.get("args")))
    arguments = parse_json(given, "arguments") or {}
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = Arguments(arguments)
        arguments.text = given if given.strip() else None
    outer = call if "function" in call else {name: call[name] for name in call.keys() & {"id"}}
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}
