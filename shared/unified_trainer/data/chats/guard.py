"""Finds what a chat template leaves out of a conversation.

A copy of the conversation gets a numbered tag at both ends of each of its parts, and is rendered as the real
one is. A tag that is missing from the text stands for a part that is lost, however the template quotes, trims
or rearranges the rest. Tags are digits, which no escaping changes.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from unified_trainer.data.chats.messages import (
    END_OF_REASONING,
    SYSTEM_ROLES,
    Arguments,
    Conversation,
    Message,
    is_trained,
)

_TAG = re.compile(r"7319(\d{8})9137")
_MARKUP = re.compile(r"(<[^<>\s]{1,40}>)")
"""Templates cut texts at such markup, as at `</think>`, so what lies between gets tags of its own."""


class Part(NamedTuple):
    message: int | None
    """Its place in the conversation. None for a tool's definition."""
    name: str
    """What to call it in an error."""
    kind: str | None = None
    """The value of `data.drop` that removes it."""


class Tagged:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[Part] = []
        self._of_message: dict[int, range] = {}
        self._optional: set[int] = set()
        messages, tools = conversation
        self.conversation = Conversation(
            [self._message(message, place) for place, message in enumerate(messages)],
            tools and [self._tool(tool) for tool in tools],
        )

    def lost(self, examples: Iterable[tuple[str, Iterable[int]]]) -> list[Part]:
        """Return the lost parts, given each example's text and the places of the replies that it trains."""
        shown, lost = set(self._optional), set[int]()
        for text, replies in examples:
            found = set(map(int, _TAG.findall(text)))
            shown |= found
            lost.update(tag for place in replies for tag in self._of_message[place] if tag not in found)
        lost |= set(range(len(self._parts))) - shown
        return list(dict.fromkeys(self._parts[tag] for tag in sorted(lost)))

    def _tag(self, part: Part) -> str:
        self._parts.append(part)
        return f"7319{len(self._parts) - 1:08}9137"

    def _text(self, text: str, part: Part) -> str:
        pieces = _MARKUP.split(text)
        for at in range(0, len(pieces), 2):
            if core := pieces[at].strip():
                pieces[at] = pieces[at].replace(core, f"{self._tag(part)} {core} {self._tag(part)}", 1)
        tagged = "".join(pieces)
        return tagged + self._tag(part) if tagged == text and text.strip() else tagged

    def _message(self, message: Message, place: int) -> Message:
        role, content, number = message["role"], message["content"], place + 1
        first, tagged, thoughts = len(self._parts), dict(message), ""
        reasoning = Part(place, f"the reasoning of message {number}", "reasoning")
        if "reasoning_content" in message:
            text = self._text(message["reasoning_content"], reasoning)
            tagged |= {"reasoning_content": text, "thinking": text}
        if isinstance(message.get("tool_plan"), str):
            tagged["tool_plan"] = self._text(message["tool_plan"], reasoning)
        if role == "assistant" and isinstance(content, str) and END_OF_REASONING in content:
            thoughts, end, content = content.rpartition(END_OF_REASONING)
            is_blank = not _MARKUP.sub("", thoughts).strip()
            thoughts = (thoughts if is_blank else self._text(thoughts, reasoning)) + end
        if not is_trained(message):  # A template may remove the reasoning of earlier turns.
            self._optional.update(range(first, len(self._parts)))
        part = _content_part(message, place)
        if isinstance(content, str):
            tagged["content"] = thoughts + self._text(content, part)
        else:
            tagged["content"] = [
                {**one, "text": self._text(one["text"], part)} if isinstance(one.get("text"), str) else one
                for one in content
            ]
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call, place) for call in message["tool_calls"]]
        self._of_message[place] = range(first, len(self._parts))
        return tagged

    def _call(self, call: Mapping[str, Any], place: int) -> dict[str, Any]:
        function = call["function"]
        which = f"the call of `{function['name']}` in message {place + 1}"
        name = function["name"] + self._tag(Part(place, which, "tool_calls"))
        arguments = self._value(function["arguments"], Part(place, f"an argument of {which}", "tool_calls"))
        if isinstance(function["arguments"], Arguments):
            arguments = Arguments(arguments)
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def _value(self, value: Any, part: Part) -> Any:
        if isinstance(value, Mapping):
            return {f"{key}{self._tag(part)}": self._value(item, part) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, part) for item in value]
        if isinstance(value, str):
            return self._text(value, part)
        return int(self._tag(part)) if type(value) in (int, float) else value

    def _tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        """Tag its name, its description and the names of its parameters. Templates respell the rest."""
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self._tool(tool["function"])}
        tagged, which = dict(tool), f"the tool `{tool.get('name')}`"
        if isinstance(tool.get("name"), str):
            tagged["name"] += self._tag(Part(None, which, "tools"))
        if isinstance(tool.get("description"), str):
            tagged["description"] = self._text(
                tool["description"], Part(None, f"the description of {which}", "tools")
            )
        schema = tool.get("parameters")
        if isinstance(schema, Mapping) and isinstance(schema.get("properties"), Mapping):
            properties = {
                f"{name}{self._tag(Part(None, f'the parameter `{name}` of {which}', 'tools'))}": value
                for name, value in schema["properties"].items()
            }
            tagged["parameters"] = {**schema, "properties": properties}
        return tagged


def without_python_arguments(text: str, messages: Iterable[Message]) -> str:
    """Remove the arguments that a template printed as a Python dict, so that they count as lost.

    A template that prints them as they come expects JSON text, if that was given.
    """
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        if isinstance(arguments, Arguments) and arguments and "{'" in text:
            text = text.replace(repr(arguments), "")
    return text


def _content_part(message: Message, place: int) -> Part:
    role, number = message["role"], place + 1
    if "tool_calls" in message:
        return Part(place, f"the text beside the call in message {number}", "text_beside_calls")
    kind = "system" if role in SYSTEM_ROLES else "tool_calls" if role == "tool" else None
    return Part(place, f"message {number}, whose role is `{role}`", kind)
