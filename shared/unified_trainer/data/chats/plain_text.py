"""Renders a conversation as plain text, for loaders in which every token is a target."""

from collections.abc import Callable, Sequence
from typing import Any

from unified_trainer.data.chats.guard import (
    Element,
    TaggedConversation,
    render_without_loss,
    without_python_arguments,
)
from unified_trainer.data.chats.messages import Conversation, Render, is_trained
from unified_trainer.data.chats.rewrites import Rewrite, apply_rewrites, protect_reasoning


def render_as_texts(
    conversation: Conversation, template: str, renderer: Callable[[Any], Render]
) -> list[str]:
    """Return texts that hold all of a conversation. `renderer` takes its tools. Raises `Unrenderable`.

    The last text is the full conversation. If the template shortens a reply there, as by removing earlier
    reasoning, a text that ends with that reply comes before it.
    """
    tagged = TaggedConversation(conversation)
    count = len(conversation.messages)
    replies = [index for index, message in enumerate(conversation.messages) if is_trained(message)]

    def attempt(rewrites: Sequence[Rewrite]) -> tuple[list[str], list[Element]]:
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
