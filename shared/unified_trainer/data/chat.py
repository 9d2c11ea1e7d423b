"""From a conversation to texts in which the replies are marked, through any chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from unified_trainer.dataflow.trees import describe
from unified_trainer.errors import InputError

Message = dict[str, Any]
Span = tuple[int, int]
Render = Callable[[Sequence[Message], bool], str]
"""Of messages, and of whether to end with the prompt for a reply."""

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_ROLES |= {
    "ai": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "function_call": "assistant",
}
_PROBE = "\ue000"
"""A character that starts no real reply."""


class Marked(NamedTuple):
    text: str
    spans: list[Span]
    """The characters of each reply, with what ends its turn."""


def from_json(value: Any, name: str) -> Any:
    """Tables keep nested values as JSON in a text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value or None
    except (ValueError, RecursionError):
        raise InputError(f"`{name}` is a text that is not JSON. Give a list or an object.") from None


def messages_of(value: Any) -> list[Message]:
    """In Transformers' form, from that, OpenAI's or ShareGPT's. Content that is all text becomes one text."""
    if not isinstance(value, list | tuple):
        raise InputError(f"A conversation is {describe(value)}. Give a list of messages.")
    return [_message(message, number) for number, message in enumerate(value, 1)]


def _message(given: Any, number: int) -> Message:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {str(key).lower(): value for key, value in fields if value is not None}
    role, content = (
        message.pop("role", message.pop("from", None)),
        message.pop("content", message.pop("value", None)),
    )
    if not isinstance(role, str) or (content is None and not message.get("tool_calls")):
        raise InputError(
            f"Message {number} is {describe(given)}. Give it `role` and `content`, or `from` and `value`."
        )
    if (role := role.strip().lower()) == "function_call":
        message["tool_calls"], content = content, None
    if calls := from_json(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = [
            _call(call, number) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return {"role": _ROLES.get(role, role), "content": _content(content, number), **message}


def _content(content: Any, number: int) -> Any:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, Mapping) for part in parts):
        raise InputError(f"The content of message {number} is {describe(content)}. Give a text.")
    return (
        "".join(part["text"] for part in parts)
        if all(isinstance(part.get("text"), str) for part in parts)
        else parts
    )


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(
            f"A tool call in message {number} is {describe(call)}. Give it a `name` and `arguments`."
        )
    function = {**function, "arguments": from_json(function.get("arguments"), "arguments") or {}}
    return {"type": "function", **(call if "function" in call else {}), "function": function}


def marked_replies(messages: Sequence[Message], render: Render) -> list[Marked]:
    """One text for the conversation or, if the template rewrites earlier turns, one for each reply.

    Each reply then follows exactly what the model will see when it is asked for it. Empty replies are left
    out.
    """
    replies = [
        _reply(messages[:index], message, render)
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
        and (message["content"] or message.get("tool_calls"))
        and message.get("weight") != 0
    ]
    if not replies:
        return []
    whole = render(messages, False)
    for at, message in enumerate(messages):
        if (
            message["role"] == "tool"
            and message["content"]
            and render([*messages[:at], *messages[at + 1 :]], False) == whole
        ):
            raise InputError(
                f"The chat template leaves out message {at + 1}, a tool's. Give another in `chat_template`."
            )
    for text in (whole, replies[-1].text):
        if all(text.startswith(reply.text) for reply in replies):
            return [Marked(text, [reply.spans[0] for reply in replies])]
    return replies


def _reply(before: Sequence[Message], reply: Message, render: Render) -> Marked:
    text, prompt = render([*before, reply], False), render(before, True) if before else ""
    if not (prompt and text.startswith(prompt)) or prompt == render(before, False):
        # The template has no prompt for a reply, or another than the one that it shows before one.
        probe = render([*before, {"role": "assistant", "content": _PROBE}], False)
        prompt = commonprefix([text, probe])  # noqa: RUF071
    if len(prompt) == len(text):
        raise InputError("The chat template leaves a reply out. Give one that shows it in `chat_template`.")
    for call in reply.get("tool_calls", ()):
        if call["function"]["name"] not in text[len(prompt) :]:
            raise InputError(
                f"The chat template leaves out the call of `{call['function']['name']}`. Give one that shows "
                "`tool_calls` in `chat_template`."
            )
    return Marked(text, [(len(prompt), len(text))])
