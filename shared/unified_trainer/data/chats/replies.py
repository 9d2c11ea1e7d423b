"""Finds where replies start and stop under a chat template, which needs no generation tags."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from unified_trainer.data.chats.messages import Message, Render
from unified_trainer.data.packing.bins import MarkedText
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError

_QUESTION = [{"role": "user", "content": "?"}]
_SHORT = 12
"""The number of messages up to which a reply is rendered after all that comes before it."""
_REPLY, _NEXT = "\ue000", "\ue001"
"""Characters that start no real message."""
_REPLIED = [*_QUESTION, {"role": "assistant", "content": _REPLY}]
_MARKUP = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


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
    probe = render([*before, {"role": "assistant", "content": _REPLY}], False)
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


class Stop(NamedTuple):
    """The end of a reply."""

    token: int | None
    """The stop token, or None if only a text ends the reply, as with the byte tokenizer."""
    endings: tuple[str, ...]
    """The texts that show a reply to have its stop, if it ends with one but for white space."""
    text: str
    """The text that is appended to any other reply."""
    spelling: str = ""
    """The token's text."""


class Stops:
    """The stops of one template.

    `probe` renders a short conversation so that it shows a wanted text, or else returns an empty text.
    """

    lead = ""
    """What a reply's first token has before its text."""

    def __init__(self, tokenizer: Tokenizer, probe: Callable[[list[Message], str], str]) -> None:
        self._tokenizer = tokenizer
        self._probe = probe
        self._eos = tokenizer.special_tokens.get("eos_token", "")

    @cached_property
    def end(self) -> int | str:
        """The token that closes a reply, or else the text there, which may be empty.

        If nothing closes a reply, what opens the next turn ends it.
        """
        closing, opening = self._around_reply
        token = self._closing_token if closing.strip() else next(iter(self._tokens_in(opening)), None)
        return token if token is not None else (closing.strip() or opening.strip())

    @cached_property
    def after_reply(self) -> Stop:
        closing, opening = self._around_reply
        eos = (self._eos,) if self._eos else ()
        if isinstance(self.end, int):
            spelling = self._spelling(self.end)
            text = "".join((closing if closing.strip() else opening).partition(spelling)[:2])
            return Stop(self.end, (closing.strip() or spelling, spelling, *eos), text, spelling)
        if self._eos:
            return Stop(self._tokenizer.end_of_document, eos, self._eos, self._eos)
        return Stop(None, (closing.strip(),), "") if closing.strip() else Stop(None, (), opening.rstrip())

    @cached_property
    def after_calls(self) -> Stop:
        """The stop of a reply with calls, which may be another token, or what opens the tool's turn."""
        plain = self.after_reply
        single_call = self._probe(_reply_with_calls(1), _REPLY)
        after = (self._probe(_reply_with_calls(2), _REPLY) or single_call).partition(_REPLY)[2].rstrip()
        if after.endswith(plain.endings):
            return plain
        tokens = self._special_tokens_in(after)
        if tokens and tokens.count(tokens[-1]) == 1:  # What ends each of two calls does not end the reply.
            spelling = self._spelling(tokens[-1])
            if after.endswith(spelling):
                return Stop(tokens[-1], (spelling, *plain.endings), plain.text, spelling)
        result = {"role": "tool", "name": "f", "tool_call_id": "0" * 9, "content": _NEXT}
        answered = self._probe([*_reply_with_calls(1), result], _NEXT)
        if single_call and answered.startswith(single_call) and not self._around_reply[0].strip():
            opening = answered.removeprefix(single_call).partition(_NEXT)[0]
            if tokens := self._tokens_in(opening):
                spelling = self._spelling(tokens[0])
                return Stop(tokens[0], plain.endings, "".join(opening.partition(spelling)[:2]), spelling)
        return plain

    def as_last(self, example: MarkedText) -> MarkedText:
        """Return an example with the stop that ends a whole conversation."""
        return example

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """The text that closes a last reply, and the text that then opens the user's turn."""
        closing = self._probe(_REPLIED, _REPLY).rpartition(_REPLY)[2]
        return closing, self._between_turns.removeprefix(closing)

    @cached_property
    def _between_turns(self) -> str:
        text = self._probe([*_REPLIED, {"role": "user", "content": _NEXT}], _NEXT)
        return text.rpartition(_REPLY)[2].partition(_NEXT)[0]

    @cached_property
    def _closing_token(self) -> int | None:
        """The last of the tokens after a reply that also comes before another turn.

        An earlier one may only end a part of the reply, and a later one the conversation.
        """
        tokens = self._tokens_in(self._around_reply[0])
        both = commonprefix([tokens, self._tokens_in(self._between_turns)]) or tokens  # noqa: RUF071
        if self._tokenizer.end_of_document in both:
            return self._tokenizer.end_of_document
        return both[-1] if both else None

    def _tokens_in(self, text: str) -> list[int]:
        """Return the special tokens of a text, or else its markup that is one token, such as `<|end|>`."""
        markup = map(self._tokenizer.id_of, _MARKUP.findall(text))
        return self._special_tokens_in(text) or [token for token in markup if token is not None]

    def _special_tokens_in(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.encode_chat(text) if token in self._tokenizer.special_ids]

    def _spelling(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip() or self._eos


class WorldStops(Stops):
    """The stops of RWKV's World format, in which no token closes a turn.

    The user's next turn ends a reply, and the end of the document ends the last, as in RWKV's own data.
    """

    lead, end = " ", "\n\nUser:"
    after_reply = after_calls = Stop(None, (), end)

    def as_last(self, example: MarkedText) -> MarkedText:
        if not self._eos:
            return example
        text, (*earlier, (start, _)) = example.text.removesuffix(self.end) + self._eos, example.spans
        return MarkedText(text, [*earlier, (start, len(text))])


def _reply_with_calls(count: int) -> list[Message]:
    function = {"name": "f", "arguments": {"x": _REPLY}}
    calls = [{"type": "function", "id": f"{index:09}", "function": function} for index in range(count)]
    return [*_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]


def stop_ids(generation_config: str | None, *more: object) -> list[int]:
    """Return the stop tokens of a `generation_config.json`, and then those of `more` that are ids."""
    listed: Any = json.loads(generation_config or "{}").get("eos_token_id")
    candidates = [*listed, *more] if isinstance(listed, list) else [listed, *more]
    return list(dict.fromkeys(token for token in candidates if type(token) is int))


def with_stop_ids(generation_config: str | None, *more: object) -> str:
    """Return a `generation_config.json` whose stop tokens include those of `more`."""
    settings = json.loads(generation_config or "{}")
    ids = stop_ids(generation_config, *more)
    settings.pop("_from_model_config", None)  # With it, Transformers may prefer the ids of config.json.
    return json.dumps(settings | {"eos_token_id": ids[0] if len(ids) == 1 else ids or None}, indent=2)
