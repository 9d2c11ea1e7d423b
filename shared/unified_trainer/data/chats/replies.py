"""Finds the replies in the text of a conversation. The template needs no generation tags."""

import itertools
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

from unified_trainer.data.chats.messages import Message, Render
from unified_trainer.data.packing.bins import MarkedText
from unified_trainer.utils.errors import InputError

_PROBE = "\ue000"
"""A character that starts no real reply."""
_QUESTION = [{"role": "user", "content": "?"}]
_SHORT = 12
"""The number of messages up to which a reply is rendered after all that comes before it."""


class Reply(NamedTuple):
    """The text of a conversation that ends with a reply."""

    text: str
    start: int
    """The index in `text` at which the reply begins."""
    prompt: str
    """The template's prompt for this reply. The text need not start with it."""
    added_stop: bool = False


def asks_after_a_user(render: Render) -> bool:
    """Tell whether a template has a generation prompt, so that `last_reply` need not find out each time."""
    try:
        return render(_QUESTION, True) != render(_QUESTION, False)
    except InputError:
        return False


def last_reply(messages: Sequence[Message], render: Render, *, asks_after_a_user: bool) -> Reply:
    """Render a conversation, and find where its last message begins."""
    before = messages[:-1]
    text = render(messages, False)
    prompt = render(before, True) if before else ""
    asks = asks_after_a_user and bool(before) and before[-1]["role"] == "user"
    if prompt and text.startswith(prompt) and (asks or prompt != render(before, False)):
        return Reply(text, len(prompt), prompt)
    # The template has no prompt for a reply, or another than the one that it shows before this one.
    probe = render([*before, {"role": "assistant", "content": _PROBE}], False)
    return Reply(text, len(commonprefix([text, probe])), prompt)  # noqa: RUF071


def mark_replies(
    messages: Sequence[Message], indices: Sequence[int], render_reply: Callable[[list[Message]], Reply]
) -> tuple[list[MarkedText], dict[int, Reply]]:
    """Return one text with all the replies at `indices`, and by index those that were rendered in full.

    If the template rewrites earlier turns, there is a text for each reply instead. Either way a reply follows
    exactly what the model will see when it is asked for it.
    """
    opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
    in_full: dict[int, Reply] = {}
    spans: list[tuple[int, int]] = []

    def render_in_full(index: int) -> Reply:
        if index not in in_full:
            in_full[index] = render_reply(list(messages[: index + 1]))
        return in_full[index]

    last = render_in_full(indices[-1])

    def find_nearby(previous: int, index: int) -> tuple[int, int] | None:
        """Find a reply from the turns since the previous one alone, so that the cost stays linear."""
        before, reply = (render_reply([*opening, *messages[previous : end + 1]]) for end in (previous, index))
        moved = spans[-1][1] - len(before.text)
        follows = reply.text.startswith(before.text) and reply.start >= len(before.text)
        if follows and last.text.startswith(reply.text[len(before.text) :], spans[-1][1]):
            return reply.start + moved, len(reply.text) + moved
        return None

    for previous, index in zip([None, *indices], indices[:-1], strict=False):
        span = find_nearby(previous, index) if previous is not None and index > _SHORT else None
        if span is None:
            reply = render_in_full(index)
            if not last.text.startswith(reply.text):
                each = map(render_in_full, indices)
                return [MarkedText(reply.text, [(reply.start, len(reply.text))]) for reply in each], in_full
            span = reply.start, len(reply.text)
        spans.append(span)
    return [MarkedText(last.text, [*spans, (last.start, len(last.text))])], in_full
