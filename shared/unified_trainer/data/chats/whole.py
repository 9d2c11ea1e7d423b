"""Renders a conversation as plain text, for loaders in which every token is a target."""

from collections.abc import Callable, Sequence
from typing import Any

from unified_trainer.data.chats.guard import Part, Tagged, without_python_arguments
from unified_trainer.data.chats.messages import Conversation, Render, is_trained
from unified_trainer.data.chats.rewrites import Rewrite, keeping_reasoning, rewritten, ways_to_render
from unified_trainer.data.chats.turns import Unrenderable
from unified_trainer.utils.errors import InputError


def whole_texts(conversation: Conversation, template: str, renderer: Callable[[Any], Render]) -> list[str]:
    """Return texts that hold all of a conversation. `renderer` takes its tools. Raises `Unrenderable`.

    The last text is the whole conversation. If the template shortens a reply there, as Qwen3's does by
    removing earlier reasoning, a text that ends with that reply comes before it.
    """
    tagged, count = Tagged(conversation), len(conversation.messages)
    replies = [place for place, message in enumerate(conversation.messages) if is_trained(message)]

    def text_of(given: Conversation, end: int, way: Sequence[Rewrite]) -> str:
        messages, tools = rewritten(given._replace(messages=given.messages[:end]), way)
        text = keeping_reasoning(renderer(tools))(messages, False)
        return without_python_arguments(text, messages) if given is tagged.conversation else text

    def attempt(way: Sequence[Rewrite]) -> tuple[list[int], list[Part]]:
        """Return where each text ends, and what is lost."""
        whole = text_of(tagged.conversation, count, way)
        if not (lost := tagged.lost([(whole, replies)])):
            return [count], []
        shortened = {part.message for part in lost} - {count - 1}
        ends = [place + 1 for place in replies if place in shortened]
        texts = [(text_of(tagged.conversation, end, way), [end - 1]) for end in ends]
        others = [place for place in replies if place not in shortened]
        return [*ends, count], tagged.lost([*texts, (whole, others)])

    failure, fewest = None, list[Part]()
    for way in ways_to_render(conversation, template):
        try:
            ends, lost = attempt(way)
            if not lost:
                return [text_of(conversation, end, way) for end in ends]
        except InputError as error:
            failure = failure or error
            continue
        fewest = lost if not fewest or len(lost) < len(fewest) else fewest
    raise Unrenderable(f"The chat template leaves out {fewest[0].name}" if fewest else str(failure))
