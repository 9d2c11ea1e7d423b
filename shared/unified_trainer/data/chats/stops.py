"""Finds the token that stops a reply under a chat template, and what to append where it has none."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from unified_trainer.data.chats.messages import Message
from unified_trainer.data.tokenizing.tokenizer import Tokenizer

_REPLY, _NEXT = "\ue000", "\ue001"
_REPLIED = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
_MARKUP = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class Stop(NamedTuple):
    token: int | None
    """None if only a text ends the reply, as with the byte tokenizer."""
    endings: tuple[str, ...]
    """A reply that ends with one of these, but for white space, has its stop."""
    text: str
    """What any other reply gets appended."""
    spelling: str = ""
    """The token's text."""


class Stops:
    """`probe` returns the text of a short conversation that shows a wanted text, or else an empty one."""

    def __init__(self, tokenizer: Tokenizer, probe: Callable[[list[Message], str], str]) -> None:
        self._tokenizer, self._probe = tokenizer, probe
        self._eos = tokenizer.special_tokens.get("eos_token", "")

    @cached_property
    def end(self) -> int | str:
        """The token that closes a reply, or else the text there, which may be empty.

        If nothing closes a reply, what opens the next turn ends it.
        """
        closing, opening = self._around_reply
        token = self._closing_token if closing.strip() else next(iter(self._tokens_in(opening)), None)
        return closing.strip() or opening.strip() if token is None else token

    @cached_property
    def of_reply(self) -> Stop:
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
    def of_call(self) -> Stop:
        """A reply with calls may end with a token of its own, or with what opens the tool's turn."""
        plain, one_call = self.of_reply, self._probe(_calls(1), _REPLY)
        after = (self._probe(_calls(2), _REPLY) or one_call).partition(_REPLY)[2].rstrip()
        if after.endswith(plain.endings):
            return plain
        tokens = [one for one in self._tokenizer.encode_chat(after) if one in self._tokenizer.special_ids]
        # What ends each of two calls does not end the reply.
        if tokens and tokens.count(tokens[-1]) == 1 and after.endswith(own := self._spelling(tokens[-1])):
            return Stop(tokens[-1], (own, *plain.endings), plain.text, own)
        result = {"role": "tool", "name": "f", "tool_call_id": "0" * 9, "content": _NEXT}
        answered = self._probe([*_calls(1), result], _NEXT)
        if one_call and answered.startswith(one_call) and not self._around_reply[0].strip():
            opening = answered.removeprefix(one_call).partition(_NEXT)[0]
            for token in self._tokens_in(opening)[:1]:
                own = self._spelling(token)
                return Stop(token, plain.endings, "".join(opening.partition(own)[:2]), own)
        return plain

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """What closes a last reply, and what then opens the user's turn."""
        closing = self._probe(_REPLIED, _REPLY).rpartition(_REPLY)[2]
        return closing, self._between_turns.removeprefix(closing)

    @cached_property
    def _between_turns(self) -> str:
        text = self._probe([*_REPLIED, {"role": "user", "content": _NEXT}], _NEXT)
        return text.rpartition(_REPLY)[2].partition(_NEXT)[0]

    @cached_property
    def _closing_token(self) -> int | None:
        """Of several tokens after a reply, the last that also comes before another turn.

        An earlier one may only end a part of the reply, and a later one the whole conversation.
        """
        tokens = self._tokens_in(self._around_reply[0])
        both = commonprefix([tokens, self._tokens_in(self._between_turns)]) or tokens  # noqa: RUF071
        if self._tokenizer.end_of_document in both:
            return self._tokenizer.end_of_document
        return both[-1] if both else None

    def _tokens_in(self, text: str) -> list[int]:
        """Return the special tokens of a text, or else its markup that is one token, such as `<|end|>`."""
        special = [one for one in self._tokenizer.encode_chat(text) if one in self._tokenizer.special_ids]
        return special or [
            one for one in map(self._tokenizer.id_of, _MARKUP.findall(text)) if one is not None
        ]

    def _spelling(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip() or self._eos


def _calls(count: int) -> list[Message]:
    function = {"name": "f", "arguments": {"x": _REPLY}}
    calls = [{"type": "function", "id": f"{at:09}", "function": function} for at in range(count)]
    return [_REPLIED[0], {"role": "assistant", "content": "", "tool_calls": calls}]


def stop_ids(generation_config: str | None, *more: object) -> list[int]:
    """Return the stop tokens of a `generation_config.json`, and then those of `more` that are ids."""
    own: Any = json.loads(generation_config or "{}").get("eos_token_id")
    return list(
        dict.fromkeys(one for one in [*(own if isinstance(own, list) else [own]), *more] if type(one) is int)
    )


def with_stop_ids(generation_config: str | None, *more: object) -> str:
    settings, ids = json.loads(generation_config or "{}"), stop_ids(generation_config, *more)
    settings.pop("_from_model_config", None)  # With it, Transformers may prefer the ids of config.json.
    return json.dumps(settings | {"eos_token_id": ids[0] if len(ids) == 1 else ids or None}, indent=2)
