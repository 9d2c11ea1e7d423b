"""Reads a record as two conversations that share a prompt: the chosen one and the rejected one."""

import re
import string
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.messages import Conversation, Message, parse_json, parse_messages
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import (
    CHAT_SIDE,
    CHATS,
    CONTEXT,
    LayoutReader,
    Pair,
    as_messages,
    as_text,
    is_chat,
)
from unified_trainer.data.readers.records import Record
from unified_trainer.utils.errors import InputError, prefix_errors, quoted

Side = str | list[Message]

_PROMPTS = ("prompt", "question", "instruction", "input")
_IMAGES = ("image", "images")
_OPENS_AN_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|function_call)["']"""
)
_WORD_CHARACTERS = string.ascii_letters + string.digits
_CONVERSATIONS, _WHOLE_TEXTS = "pairs of conversations", "pairs of whole texts, without a template"
_NAME_THE_PROMPT = "Name its column in `data.prompt_field`."


class WholeText(Pair):
    """A prompt and a reply that were given as one text, which no template may wrap."""


class PairLayoutReader(LayoutReader):
    """Reads the pairs of one source. `replies` are the columns of the chosen and of the rejected reply."""

    missing_field_fix = (
        "A pair has a chosen and a rejected reply. Name their columns in `data.chosen_field` and "
        "`data.rejected_field`."
    )

    def __init__(self, named: RecordFields, replies: Sequence[str], findings: Findings) -> None:
        super().__init__(named, 0, findings)
        self._replies = replies
        self.fields = list(dict.fromkeys([*replies, *named.pair_columns]))
        prompts = () if named.pair_columns else (*_PROMPTS, *CHATS)
        beside = dict.fromkeys((*prompts, *CONTEXT, *CHAT_SIDE, "history", *_IMAGES))
        self.side_fields = [name for name in beside if name not in self.fields]
        self._has_whole_texts: bool | None = None

    def read_pair(self, record: Record) -> list[Conversation]:
        """Return the chosen and the rejected conversation, in which only what follows the prompt is trained.

        A record whose prompt is empty gives none.
        """
        self._values, self._used = record.values, set()
        self._check_columns(record)
        sides = [self._read_side(name) for name in self._replies]
        if any(isinstance(side, list) and not _is_reply(side[0]) for side in sides):
            self._values = {name: value for name, value in record.values.items() if name != "history"}
            layout, (prompt, replies) = _CONVERSATIONS, self._split_conversations(sides)
        elif column := self._prompt_column(CHATS[::-1]):
            layout, prompt, replies = f"pairs after `{column}`", self._read_asked(column, sides[0]), sides
        else:
            are_texts = all(isinstance(side, str) for side in sides)
            layout, (prompt, replies) = _WHOLE_TEXTS, _split_texts(sides) if are_texts else ("", sides)
            if not prompt and all(sides):
                raise InputError(
                    f"the record has no prompt, only {quoted(record.keys)}, and its replies do not start "
                    f"with the same one. {_NAME_THE_PROMPT}"
                )
        if all(sides):
            self._check_one_kind(layout == _WHOLE_TEXTS)
        conversations = self._join_both(prompt, replies) if prompt or not all(sides) else []
        self._findings.layouts[layout] += 1
        if (shape := (*record.keys, *self._used)) not in self._seen_shapes:
            self._note_columns(record, shape)
        return [WholeText(*one) for one in conversations] if layout == _WHOLE_TEXTS else conversations

    def _check_columns(self, record: Record) -> None:
        for name in self._replies:
            if name not in self._values:
                fix = self.missing_field_fix
                raise InputError(f"the record has no `{name}`, only {quoted(record.keys)}. {fix}")
        if missing := self._missing_named_column():
            raise InputError(f"the record has no `{missing}`, only {quoted(record.keys)}. {_NAME_THE_PROMPT}")
        if images := next(filter(self._has, _IMAGES), None):
            raise InputError(f"the record has `{images}`, but pairs take no images. Give pairs of text.")

    def _check_one_kind(self, is_whole_text: bool) -> None:
        """Refuse whole texts among other pairs, since they are most likely replies that lack their prompt."""
        if self._has_whole_texts not in (None, is_whole_text):
            which = (
                "has no prompt, but earlier ones do"
                if is_whole_text
                else "has a prompt, but earlier ones do not"
            )
            raise InputError(f"the record {which}. Give each a prompt, or list the two kinds as two sources.")
        self._has_whole_texts = is_whole_text

    def _prompt_column(self, chats: Sequence[str] = ()) -> str | None:
        """Return the column that holds the prompt apart from the replies. It may be one of `chats`."""
        if named := self._named.pair_columns:
            return named[0]
        present = [name for name in _PROMPTS if name in self._values]
        present += [name for name in chats if is_chat(self._values.get(name))]
        return next(filter(self._has, present), next(iter(present), None))

    def _read_asked(self, column: str, chosen: Side) -> Side:
        """Return the prompt for two replies. A column of messages may end with the chosen one."""
        prompt = self._read_named_prompt() if self._named.pair_columns else self._read_usual_prompt(column)
        if column not in CHATS or isinstance(prompt, str) or not _is_reply(prompt[-1]):
            return prompt
        if chosen and not _shared_length(prompt[-1:], as_messages(chosen, "assistant")):
            raise InputError(
                f"`{column}` ends with a reply that is not `{self._replies[0]}`. End it with what is asked."
            )
        return prompt[:-1]

    def _read_side(self, name: str) -> Side:
        """Return a prompt or a reply, as a text or as messages. One message may stand without its list."""
        value = self._take(name)
        if isinstance(value, str) and _OPENS_AN_OBJECT.match(value) and _SPEAKER.search(value):
            value = parse_json(value, name)
        if isinstance(value, Mapping):
            value = [value]
        if isinstance(value, list) and is_chat(value):
            with prefix_errors(f"`{name}`"):
                return parse_messages(value)
        if isinstance(value, list) and value:
            raise InputError(f"`{name}` is a list, but not of messages. Give one text, or messages.")
        return as_text(None if value == [] else value, name)

    def _split_conversations(self, sides: list[Side]) -> tuple[Side, list[Side]]:
        """Return the prompt and the replies of two conversations that each hold their prompt."""
        if not all(sides):
            return [], ["", ""]
        chosen, rejected = (as_messages(side, "assistant") for side in sides)
        size = _shared_length(chosen, rejected)
        if size == len(chosen) == len(rejected) and _is_reply(chosen[-1]):
            size -= 1
        if any(rest and not _is_reply(rest[0]) for rest in (chosen[size:], rejected[size:])):
            raise InputError(
                f"{quoted(self._replies)} have different prompts: they differ in message {size + 1}, "
                "where no reply starts. Give both the same messages up to their replies."
            )
        return self._with_prompt_column(chosen[:size]), [chosen[size:], rejected[size:]]

    def _with_prompt_column(self, shared: list[Message]) -> list[Message]:
        """Put before the messages that both sides share what the prompt's column has, and they lack."""
        if not (column := self._prompt_column()):
            return shared
        prompt = self._read_named_prompt() if self._named.pair_columns else self._read_side(column)
        asked = as_messages(prompt, "user") if prompt else []
        if all(any(_repeats(message, one) for message in shared) for one in asked):
            return shared
        sizes = range(len(asked), 0, -1)
        overlap = next((size for size in sizes if _shared_length(asked[-size:], shared) == size), 0)
        if not overlap and asked[-1]["role"] == "user":
            raise InputError(
                f"{quoted(self._replies)} start with another prompt than `{column}`. Give the same in all "
                "three, or only replies in those two."
            )
        return [*asked, *shared[overlap:]]

    def _join_both(self, prompt: Side, replies: list[Side]) -> list[Conversation]:
        chosen = self._join_pair(prompt, replies[0])
        with self._findings.without_notes():
            return [chosen, self._join_pair(prompt, replies[1])]

    def _read_history(self) -> list[Message]:
        return [message | {"weight": 0} for message in super()._read_history()]


def _is_reply(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _shared_length(first: list[Message], second: list[Message]) -> int:
    """Return the number of leading messages that say the same in both. Ids and scores may differ."""
    names = ("role", "content", "reasoning_content", "tool_calls")
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if any(one.get(name) != other.get(name) for name in names):
            return index
    return min(len(first), len(second))


def _repeats(message: Message, part: Message) -> bool:
    text, wanted = (" ".join(str(one["content"]).split()) for one in (message, part))
    return bool(message["role"] == part["role"] and wanted in text)


def _split_texts(texts: list[Any]) -> tuple[Side, list[Side]]:
    """Return the common start of two texts and their rests, which begin with a whole word and its space."""
    start = commonprefix(texts)  # noqa: RUF071
    rests = [text[len(start) :] for text in texts]
    if not all(map(str.strip, rests)) and not start.rstrip().endswith(":"):
        start = re.sub(r"\S{1,20}\Z", "", start.rstrip())  # One stops where the other goes on.
    elif any(rest[:1].isalnum() for rest in rests):
        start = start.rstrip(_WORD_CHARACTERS)
    start = start.rstrip()
    return start, [text[len(start) :] for text in texts]
