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


def _reply_with_calls(count: int) -> list[Message]:
    function = {"name": "f", "arguments": {"x": _REPLY}}
    calls = [{"type": "function", "id": f"{index:09}", "function": function} for index in range(count)]
    return [_REPLIED[0], {"role": "assistant", "content": "", "tool_calls": calls}]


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
