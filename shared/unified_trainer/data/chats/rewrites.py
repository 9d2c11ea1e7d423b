"""Other ways to hand a conversation to a template that fails on it or leaves a part out, and `data.drop`.

Each rewrite keeps all that the conversation says, and changes only where or in which form a part stands.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from unified_trainer.data.chats.messages import (
    END_OF_REASONING,
    REASONING_FIELDS,
    SYSTEM_ROLES,
    Conversation,
    Message,
    Render,
    as_tool,
    to_json,
)

_HIDDEN_END = "\ue002"
"""A stand-in for the end of reasoning while a template that cuts there renders a reply."""


def _for_each_message(change: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda conversation: conversation._replace(messages=list(map(change, conversation.messages)))


def _arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        text = getattr(arguments, "text", None) or to_json(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def _null_beside_calls(message: Message) -> Message:
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _wrapped_tools(conversation: Conversation) -> Conversation:
    return conversation._replace(tools=conversation.tools and list(map(as_tool, conversation.tools)))


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _without_reasoning_fields(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in (*REASONING_FIELDS, "tool_plan")}


def _reasoning_in_content(message: Message) -> Message:
    if "reasoning_content" not in message or not isinstance(message["content"], str):
        return message
    thoughts = f"<think>\n{message['reasoning_content'].strip()}\n{END_OF_REASONING}\n\n"
    return _without_reasoning_fields(message) | {"content": thoughts + message["content"]}


def _hide_end_of_reasoning(message: Message) -> Message:
    """Mark a reply for `protect_reasoning`."""
    has_reasoning = message["role"] == "assistant" and END_OF_REASONING in (message["content"] or "")
    return message | {_HIDDEN_END: True} if has_reasoning else message


def protect_reasoning(render: Render) -> Render:
    """Wrap `render`, so that it cannot cut the reasoning out of a marked reply that comes last."""

    def wrapped(messages: Sequence[Message], prompt: bool) -> str:
        if prompt or _HIDDEN_END not in messages[-1]:
            return render(messages, prompt)
        last = messages[-1]
        hidden = last | {"content": last["content"].replace(END_OF_REASONING, _HIDDEN_END)}
        return render([*messages[:-1], hidden], False).replace(_HIDDEN_END, END_OF_REASONING)

    return wrapped


def _join_system_messages(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for message in conversation.messages:
        follows_system = bool(messages) and messages[-1]["role"] == "system"
        if follows_system and message["role"] == "system" and _are_texts(message, messages[-1]):
            messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}\n\n{message['content']}"}
        else:
            messages.append(message)
    return conversation._replace(messages=messages)


def _system_in_user(conversation: Conversation, first: int) -> Conversation:
    """Move each system message from the index `first` on into the user's message that follows it."""
    messages: list[Message] = []
    for message in conversation.messages:
        while len(messages) > first and messages[-1]["role"] in SYSTEM_ROLES and message["role"] == "user":
            if not _are_texts(message, messages[-1]):
                break
            message = message | {"content": f"{messages.pop()['content']}\n\n{message['content']}"}
        messages.append(message)
    return conversation._replace(messages=messages)


def _are_texts(*messages: Message) -> bool:
    return all(isinstance(message["content"], str) for message in messages)


_REASONING_IN_CONTENT = "with reasoning between <think> tags"
_REWRITES: dict[str, Callable[[Conversation], Conversation]] = {
    "with arguments as JSON text": _for_each_message(_arguments_as_text),
    "with null content beside calls": _for_each_message(_null_beside_calls),
    "with tools in OpenAI's form": _wrapped_tools,
    "with `developer` as `system`": _for_each_message(_developer_as_system),
    _REASONING_IN_CONTENT: _for_each_message(_reasoning_in_content),
    "with reasoning that the template would cut": _for_each_message(_hide_end_of_reasoning),
    "with system messages joined": _join_system_messages,
    "with a later system message in the user's": lambda given: _system_in_user(given, 1),
    "with the system message in the user's": lambda given: _system_in_user(given, 0),
}
"""The rewrites by name. A name follows a number of conversations in the report of `data`."""


def rewrite_sets(conversation: Conversation, template: str) -> Iterator[tuple[str, ...]]:
    """Yield the sets of rewrites that would change a conversation, from none to all."""
    yield ()
    # A model that reasons in a form of its own must not be taught a second one.
    has_other_form = END_OF_REASONING not in template and re.search("think|thought|reason", template)
    useful = []
    for name, rewrite in _REWRITES.items():
        if not (has_other_form and name == _REASONING_IN_CONTENT):
            before, conversation = conversation, rewrite(conversation)
            if conversation != before:
                useful.append(name)
    for size in range(1, len(useful) + 1):
        yield from itertools.combinations(useful, size)


def apply_rewrites(conversation: Conversation, rewrites: Sequence[str]) -> Conversation:
    for name in rewrites:
        conversation = _REWRITES[name](conversation)
    return conversation


def drop_parts(kinds: Collection[str], conversation: Conversation) -> Conversation:
    """Return a conversation without the parts that `data.drop` names."""
    messages = []
    for message in conversation.messages:
        if "reasoning" in kinds and message["role"] == "assistant":
            message = _without_reasoning_fields(message)
            if END_OF_REASONING in message["content"]:
                message["content"] = message["content"].rpartition(END_OF_REASONING)[2].lstrip()
        if "text_beside_calls" in kinds and "tool_calls" in message:
            message = message | {"content": ""}
        if drop_kind(message) not in kinds:
            messages.append(message)
    return Conversation(messages, None if "tools" in kinds else conversation.tools)


def drop_kind(message: Message) -> str | None:
    """Return the value of `data.drop` that removes all of a message, if there is one."""
    if "tool_calls" in message or message["role"] == "tool":
        return "tool_calls"
    return "system" if message["role"] in SYSTEM_ROLES else None
