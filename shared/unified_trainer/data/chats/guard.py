"""Finds what a chat template leaves out of a conversation, and a way to render it that loses nothing.

A copy of the conversation gets a numbered tag at both ends of each of its elements, and is rendered as the
real one is. A tag that is missing from the text stands for an element that is lost, however the template
quotes, trims or rearranges the rest. Tags are digits, which no escaping changes.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from unified_trainer.data.chats.messages import (
    END_OF_REASONING,
    Arguments,
    Conversation,
    Message,
    Render,
    is_trained,
)
from unified_trainer.data.chats.rewrites import apply_rewrites, drop_kind, protect_reasoning, rewrite_sets
from unified_trainer.utils.errors import InputError

_TAG = re.compile(r"7319(\d{8})9137")
_MARKUP = re.compile(r"(<[^<>\s]{1,40}>)")
"""Markup at which templates cut texts, such as `</think>`. What lies between is tagged separately."""

T = TypeVar("T")


class Unrenderable(InputError):
    """A template fails on a conversation, or leaves a part of it out."""

    def __init__(self, problem: str, kind: str | None = None) -> None:
        self.problem = problem
        self.drop_fix = f"`data.drop={kind}` to drop such parts, or " if kind else ""
        super().__init__(
            f"{problem}. Give another `data.chat_template`, such as `chatml`. Or set {self.drop_fix}"
            "`data.drop=records` to drop such records."
        )


class Element(NamedTuple):
    """Something that a conversation says, such as a message's text or a call's argument."""

    message: int | None
    """The index of its message, or None for a tool's definition."""
    name: str
    """Its description in an error."""
    kind: str | None = None
    """The value of `data.drop` that removes it."""


def render_without_loss(
    conversation: Conversation, template: str, attempt: Callable[[Sequence[str]], tuple[T, list[Element]]]
) -> T:
    """Return the result of the first set of rewrites for which `attempt` finds no lost element."""
    failure = None
    fewest: list[Element] = []
    for rewrites in rewrite_sets(conversation, template):
        try:
            result, lost = attempt(rewrites)
        except InputError as error:
            failure = failure or error
            continue
        if not lost:
            return result
        fewest = min(fewest or lost, lost, key=len)
    if fewest:
        raise Unrenderable(f"The chat template leaves out {fewest[0].name}", fewest[0].kind)
    raise Unrenderable(str(failure))


class TaggedConversation:
    """A copy of a conversation in which each element carries tags."""

    def __init__(self, conversation: Conversation) -> None:
        self._elements: list[Element] = []
        self._tags_of_message: dict[int, range] = {}
        self._optional: set[int] = set()
        messages = [self._tag_message(message, index) for index, message in enumerate(conversation.messages)]
        tools = conversation.tools and list(map(self._tag_tool, conversation.tools))
        self.conversation = Conversation(messages, tools)

    def lost(self, examples: Iterable[tuple[str, Iterable[int]]]) -> list[Element]:
        """Return the lost elements, given each example's text and the indices of its trained replies."""
        shown = set(self._optional)
        lost: set[int] = set()
        for text, replies in examples:
            found = set(map(int, _TAG.findall(text)))
            shown |= found
            lost.update(tag for index in replies for tag in self._tags_of_message[index] if tag not in found)
        lost |= set(range(len(self._elements))) - shown
        return list(dict.fromkeys(self._elements[tag] for tag in sorted(lost)))

    def _new_tag(self, element: Element) -> str:
        self._elements.append(element)
        return f"7319{len(self._elements) - 1:08}9137"

    def _tag_text(self, text: str, element: Element) -> str:
        texts = _MARKUP.split(text)
        for index in range(0, len(texts), 2):
            if core := texts[index].strip():
                first, last = self._new_tag(element), self._new_tag(element)
                texts[index] = texts[index].replace(core, f"{first} {core} {last}", 1)
        tagged = "".join(texts)
        return tagged + self._new_tag(element) if tagged == text and text.strip() else tagged

    def _tag_message(self, message: Message, index: int) -> Message:
        role, content = message["role"], message["content"]
        first = len(self._elements)
        tagged = dict(message)
        thoughts = ""
        reasoning = Element(index, f"the reasoning of message {index + 1}", "reasoning")
        if "reasoning_content" in message:
            text = self._tag_text(message["reasoning_content"], reasoning)
            tagged |= {"reasoning_content": text, "thinking": text}
        if isinstance(message.get("tool_plan"), str):
            tagged["tool_plan"] = self._tag_text(message["tool_plan"], reasoning)
        if role == "assistant" and isinstance(content, str) and END_OF_REASONING in content:
            thoughts, end, content = content.rpartition(END_OF_REASONING)
            is_blank = not _MARKUP.sub("", thoughts).strip()
            thoughts = (thoughts if is_blank else self._tag_text(thoughts, reasoning)) + end
        if not is_trained(message):  # A template may remove the reasoning of earlier turns.
            self._optional.update(range(first, len(self._elements)))
        element = Element(index, f"message {index + 1}, whose role is `{role}`", drop_kind(message))
        if "tool_calls" in message:
            element = Element(index, f"the text beside the call in message {index + 1}", "text_beside_calls")
        if isinstance(content, str):
            tagged["content"] = thoughts + self._tag_text(content, element)
        else:
            tagged["content"] = [dict(part) for part in content]
            for part in tagged["content"]:
                if isinstance(part.get("text"), str):
                    part["text"] = self._tag_text(part["text"], element)
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._tag_call(call, index) for call in message["tool_calls"]]
        self._tags_of_message[index] = range(first, len(self._elements))
        return tagged

    def _tag_call(self, call: Mapping[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        label = f"the call of `{function['name']}` in message {index + 1}"
        name = function["name"] + self._new_tag(Element(index, label, "tool_calls"))
        argument = Element(index, f"an argument of {label}", "tool_calls")
        arguments = self._tag_value(function["arguments"], argument)
        if isinstance(function["arguments"], Arguments):
            arguments = Arguments(arguments)
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def _tag_value(self, value: Any, element: Element) -> Any:
        if isinstance(value, Mapping):
            items = value.items()
            return {f"{key}{self._new_tag(element)}": self._tag_value(item, element) for key, item in items}
        if isinstance(value, list):
            return [self._tag_value(item, element) for item in value]
        if isinstance(value, str):
            return self._tag_text(value, element)
        return int(self._new_tag(element)) if type(value) in (int, float) else value

    def _tag_tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        """Tag a tool's name, its description and its parameters' names. Templates respell the rest."""
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self._tag_tool(tool["function"])}
        tagged = dict(tool)
        label = f"the tool `{tool.get('name')}`"
        if isinstance(tool.get("name"), str):
            tagged["name"] += self._new_tag(Element(None, label, "tools"))
        if isinstance(tool.get("description"), str):
            description = Element(None, f"the description of {label}", "tools")
            tagged["description"] = self._tag_text(tool["description"], description)
        schema = tool.get("parameters")
        if isinstance(schema, Mapping) and isinstance(schema.get("properties"), Mapping):
            properties = {}
            for name, value in schema["properties"].items():
                parameter = Element(None, f"the parameter `{name}` of {label}", "tools")
                properties[f"{name}{self._new_tag(parameter)}"] = value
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


def render_as_texts(
    conversation: Conversation, template: str, renderer: Callable[[Any], Render]
) -> list[str]:
    """Return plain texts that hold all of a conversation. `renderer` takes its tools. Raises `Unrenderable`.

    The last text is the full conversation. If the template shortens a reply there, as by removing earlier
    reasoning, a text that ends with that reply comes before it.
    """
    tagged = TaggedConversation(conversation)
    count = len(conversation.messages)
    replies = [index for index, message in enumerate(conversation.messages) if is_trained(message)]

    def attempt(rewrites: Sequence[str]) -> tuple[list[str], list[Element]]:
        def render(given: Conversation, end: int) -> str:
            messages, tools = apply_rewrites(given._replace(messages=given.messages[:end]), rewrites)
            text = protect_reasoning(renderer(tools))(messages, False)
            return without_python_arguments(text, messages) if given is tagged.conversation else text

        full_text = render(tagged.conversation, count)
        lost = tagged.lost([(full_text, replies)])
        shortened = {element.message for element in lost} - {count - 1}
        ends = [index + 1 for index in replies if index in shortened]
        if ends:
            texts = [(render(tagged.conversation, end), [end - 1]) for end in ends]
            lost = tagged.lost([*texts, (full_text, [index for index in replies if index not in shortened])])
        if lost:
            return [], lost
        return [render(conversation, end) for end in [*ends, count]], []

    return render_without_loss(conversation, template, attempt)
