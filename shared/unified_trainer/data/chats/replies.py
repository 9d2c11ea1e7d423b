"""Finds the replies in the text of a conversation. The template needs no generation tags."""

import itertools
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

from unified_trainer.data.chats.messages import Message, Render
from unified_trainer.data.packing.bins import Marked
from unified_trainer.utils.errors import InputError

_PROBE = "\ue000"
"""A character that starts no real reply."""
_QUESTION = [{"role": "user", "content": "?"}]
_SHORT = 12
"""Up to this many messages, a reply is rendered after all that comes before it."""


class Reply(NamedTuple):
    """The text of a conversation that ends with a reply."""

    text: str
    start: int
    """Where the reply begins."""
    prompt: str
    """What the template gives when it is asked for this reply. The text need not start with it."""
    added_stop: bool = False


def asks_after_a_user(render: Render) -> bool:
    """Tell whether a template has a generation prompt, so that `last_reply` need not find out each time."""
    try:
        return render(_QUESTION, True) != render(_QUESTION, False)
    except InputError:
        return False


def last_reply(messages: Sequence[Message], render: Render, *, asks_after_a_user: bool) -> Reply:
    before = messages[:-1]
    text, prompt = render(messages, False), render(before, True) if before else ""
    asks = asks_after_a_user and bool(before) and before[-1]["role"] == "user"
    if prompt and text.startswith(prompt) and (asks or prompt != render(before, False)):
        return Reply(text, len(prompt), prompt)
    # The template has no prompt for a reply, or another than the one that it shows before this one.
    probe = render([*before, {"role": "assistant", "content": _PROBE}], False)
    return Reply(text, len(commonprefix([text, probe])), prompt)  # noqa: RUF071


def mark_replies(
    messages: Sequence[Message], places: Sequence[int], reply_of: Callable[[list[Message]], Reply]
) -> tuple[list[Marked], dict[int, Reply]]:
    """Return one text with all the replies at `places`, and by place those that were rendered in full.

    If the template rewrites earlier turns, there is a text for each reply instead. Either way a reply follows
    exactly what the model will see when it is asked for it.
    """
    opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
    whole: dict[int, Reply] = {}
    spans: list[tuple[int, int]] = []

    def in_context(place: int) -> Reply:
        if place not in whole:
            whole[place] = reply_of(list(messages[: place + 1]))
        return whole[place]

    last = in_context(places[-1])

    def nearby(previous: int, place: int) -> tuple[int, int] | None:
        """Find a reply from the turns since the previous one alone, so that the cost stays linear."""
        before, reply = (reply_of([*opening, *messages[previous : end + 1]]) for end in (previous, place))
        moved = spans[-1][1] - len(before.text)
        follows = reply.text.startswith(before.text) and reply.start >= len(before.text)
        if follows and last.text.startswith(reply.text[len(before.text) :], spans[-1][1]):
            return reply.start + moved, len(reply.text) + moved
        return None

    for previous, place in zip([None, *places], places[:-1], strict=False):
        span = nearby(previous, place) if previous is not None and place > _SHORT else None
        if span is None:
            reply = in_context(place)
            if not last.text.startswith(reply.text):
                each = map(in_context, places)
                return [Marked(one.text, [(one.start, len(one.text))]) for one in each], whole
            span = reply.start, len(reply.text)
        spans.append(span)
    return [Marked(last.text, [*spans, (last.start, len(last.text))])], whole
