"""Recognises a record's layout, and reads it as a text, as tokens or as a conversation."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.record_fields import RecordFields, columns_in
from unified_trainer.data.chats.messages import (
    Conversation,
    Message,
    as_json,
    from_json,
    messages_of,
    tools_of,
)
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.readers.base import NAME_IT
from unified_trainer.data.readers.records import Record
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.trees import describe

CHATS = ("messages", "conversations", "conversation")
_IDS = ("token_ids", "input_ids")
_REPLIES = ("output", "response", "completion", "answer")
_PAIRS = (
    *(("instruction", "output"), ("instruction", "response")),
    *(("prompt", "completion"), ("prompt", "response")),
    *(("question", "answer"), ("input", "output")),
)
_MORE_OF_A_PROMPT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
OPTIONAL_COLUMNS = (*_MORE_OF_A_PROMPT, *_SYSTEM)
"""Records often leave these out where they are empty, so a template may name them though some lack them."""
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
CHAT_SIDE = (*_SYSTEM, "tools", "functions")
_SIDE = (*_MORE_OF_A_PROMPT, *CHAT_SIDE, "history", "label", "labels", "attention_mask", *_MASKS)
_LISTS = ("prompt", "completion")
"""The columns in which a table may keep a list of messages as JSON text."""
_MOST_COLUMNS = 200
"""How many are remembered for the report."""
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"')


class Pair(Conversation):
    """A conversation that was given as a prompt's text and a response's, so it needs no template."""


Content = str | Segment | Conversation


class Layouts:
    """Reads the records of one source, and notes in `findings` what they were."""

    def __init__(self, named: RecordFields, vocabulary: int, findings: Findings) -> None:
        self._named, self._vocabulary, self._findings = named, vocabulary, findings
        known = ["text", *CHATS, *_IDS, *(name for pair in _PAIRS for name in pair)]
        content = named.content_field
        own = known if content in (None, "text") else [content, *CHATS] if content in CHATS else [content]
        self.fields: list[str] = list(dict.fromkeys(named.pair_columns or own))
        """The columns of which a record needs one or more."""
        self.side_fields = [name for name in _SIDE if name not in self.fields]
        """Columns that add to those."""
        self._is_text = not named.pair_columns and content not in (*CHATS, *_IDS)
        self._values: Mapping[str, Any] = {}
        self._used: set[str] = set()
        self._known: set[tuple[Any, ...]] = set()

    def read(self, record: Record) -> Content:
        """Return what a record holds. An empty record gives an empty text."""
        values, first = record.values, self.fields[0]
        self._values, self._used = values, set()
        content: Content
        if len(values) == 1 and self._is_text and type(values.get(first)) is str:  # The usual case
            layout, content = "text", text_of(self._take(first), first)
        elif self._named.pair_columns:
            layout, content = self._named_pair(record)
        else:
            layout, content = self._recognised(record)
        self._findings.layouts[layout] += 1
        if (shape := (*record.keys, *self._used)) not in self._known:
            self._note_columns(record, shape)
        return content

    def _note_columns(self, record: Record, shape: tuple[Any, ...]) -> None:
        columns, used = self._findings.columns, {record.spelling(name) for name in self._used}
        if len(columns) < _MOST_COLUMNS and len(self._known) < 2**16:
            self._known.add(shape)
            columns.update({name: name in used or columns.get(name, False) for name in record.keys if name})

    def _take(self, name: str) -> Any:
        self._used.add(name)
        return self._values.get(name)

    def _has(self, *names: str) -> bool:
        return all(self._values.get(name) not in (None, "", []) for name in names)

    def _recognised(self, record: Record) -> tuple[str, Content]:
        present = [name for name in self.fields if name in self._values]
        named = self._named.content_field
        if named and self._values.get(named) is not None:
            return self._single(named)
        ids = [name for name in _IDS if name in present and self._has(name)]
        whole = [name for name in CHATS if name in present and is_chat(self._values[name])]
        whole += ids if any(map(self._has, ("labels", *_MASKS))) else []
        pairs = [pair for pair in _PAIRS if set(pair) <= set(present)]
        # A table has the columns of all its layouts, so the pair with the most values counts.
        pair = max(pairs, key=lambda pair: sum(map(self._has, pair)), default=None)
        if "text" in present and self._has("text"):
            if not whole and not (pair and any(map(self._has, pair))):
                return self._single("text")
            if not whole and pair:
                self._check_text_repeats(pair)
            self._findings.notes["with a `text` that is passed over, unless `content_field` names it"] += 1
        if whole:
            return self._single(whole[0])
        if pair and (self._has(*pair) or not ids):
            return self._pair(*pair)
        if singles := [name for name in present if name in (named, "text", *CHATS, *_IDS)]:
            return self._single(next(filter(self._has, singles), singles[0]))
        raise InputError(f"the record has no `{self.fields[0]}`, only {listed(record.keys)}. {NAME_IT}")

    def _check_text_repeats(self, pair: tuple[str, str]) -> None:
        """Refuse a `text` that is not the pair written out. It may be a passage, or what is to be learned."""
        text = " ".join(str(self._values["text"]).split())
        for side in map(self._side_of_a_pair, pair):
            if isinstance(side, str) and " ".join(side.split()) not in text:
                prompt, response = pair
                raise InputError(
                    f"the record has `{prompt}` and `{response}`, and a `text` that says something else. Say "
                    "which to train on: `data.content_field=text`, or "
                    f"`data.response_field={response}` with `data.prompt_field={prompt}` or with "
                    f"`data.prompt_template='{{text}}\\n\\n{{{prompt}}}'`."
                )

    def _single(self, name: str) -> tuple[str, Content]:
        value = self._take(name)
        if name in (*CHATS, *_IDS):
            value = from_json(value, name)
        if not isinstance(value, list) or not value:
            return "text", text_of(None if value == [] else value, name)
        if isinstance(value[0], int) and name not in CHATS:
            return self._tokens(value, name)
        messages = messages_of(value)
        if any(message["role"] == "assistant" and message.get("weight") == 0 for message in messages):
            self._findings.notes["with a reply that is marked as not trained"] += 1
        if messages[-1]["role"] != "assistant" and (column := next(filter(self._has, _REPLIES), None)):
            messages += _as_messages(self._side_of_a_pair(column), "assistant")
            self._findings.notes[f"with `{column}` as the last reply"] += 1
        self._findings.notes["with the role `function` as `tool`"] += any(
            one.get("role") == "function" for one in value
        )
        layout = "ShareGPT" if value[0].get("from") else "messages"
        return layout, self._conversation(messages, Conversation)

    def _tokens(self, values: list[Any], name: str) -> tuple[str, Segment]:
        if not all(type(one) is int and 0 <= one < self._vocabulary for one in values):
            raise InputError(
                f"`{name}` holds more than ids below {self._vocabulary:,}. Check `data.tokenizer`."
            )
        ids = np.array(values, np.uint32)
        masks = [
            mask != 0 for mask in (self._per_token(one, ids, name) for one in _MASKS) if mask is not None
        ]
        if (labels := self._per_token("labels", ids, name)) is not None:
            if (wrong := np.flatnonzero((labels != NO_TARGET) & (labels != ids))).size:
                raise InputError(
                    f"label {wrong[0] + 1} is {labels[wrong[0]]}, but its token is {ids[wrong[0]]}. Give "
                    f"each token itself as its label, unshifted, or {NO_TARGET}."
                )
            masks.append(labels != NO_TARGET)
        attended = self._per_token("attention_mask", ids, name)
        kept = slice(None) if attended is None else attended != 0
        trained = np.logical_and.reduce(masks)[kept] if masks else None
        if len(ids[kept]) < len(ids) or (trained is not None and not trained.all()):
            self._findings.notes["with labels or masks that leave tokens out"] += 1
        return "token ids" if trained is None else "token ids with labels", Segment(ids[kept], trained)

    def _per_token(self, name: str, ids: NDArray[Any], of: str) -> Any:
        """Return a column that has a number for each token. A class's label is none, and stays unused."""
        value = self._values.get(name)
        value = from_json(value, name) if isinstance(value, str) and value.lstrip().startswith("[") else value
        if not isinstance(value, list) or not value:
            return None
        is_whole = all(isinstance(one, int | float) and abs(one) < 2**32 and one % 1 == 0 for one in value)
        if len(value) != len(ids) or not is_whole:
            raise InputError(
                f"`{name}` needs a whole number for each of the {len(ids):,} in `{of}`, but has "
                f"{f'{len(value):,}' if is_whole else 'other'} values. Correct it, or rename it if it means "
                "something else."
            )
        self._used.add(name)
        return np.array(value, np.int64)

    def _named_pair(self, record: Record) -> tuple[str, Content]:
        named = self._named
        for name in self.fields:
            is_optional = name in OPTIONAL_COLUMNS and name not in (named.prompt_field, named.response_field)
            if name not in self._values and not is_optional:
                raise InputError(f"the record has no `{name}`, only {listed(record.keys)}. {NAME_IT}")
        prompt: str | list[Message]
        if named.prompt_template:
            prompt = self._filled(named.prompt_template)
        else:
            assert named.prompt_field is not None
            is_alpaca = named.prompt_field.strip().lower() == "instruction"
            more = [name for name in _MORE_OF_A_PROMPT if is_alpaca and name not in self.fields]
            prompt = self._prompt(named.prompt_field, more)
        field, template = named.response_field, named.response_template
        response = self._side_of_a_pair(field) if field else self._filled(template or "")
        return "prompt and response", self._asked_and_answered(prompt, response)

    def _filled(self, template: str) -> str:
        """Return a template with its columns' values. If all of them are empty, so is the result."""
        parts = columns_in(template)
        values = {name: self._take(name) for _, name in parts if name}
        texts = {
            name: text_of(value, name) if value is None or isinstance(value, str) else as_json(value)
            for name, value in values.items()
        }
        if texts and not any(texts.values()):
            return ""
        return "".join(literal + texts.get(name, "") for literal, name in parts)

    def _pair(self, prompt: str, response: str) -> tuple[str, Content]:
        asked = self._prompt(prompt, [name for name in _MORE_OF_A_PROMPT if name != prompt])
        layout = "Alpaca" if prompt == "instruction" else f"{prompt} and {response}"
        return layout, self._asked_and_answered(asked, self._side_of_a_pair(response))

    def _prompt(self, name: str, more: Sequence[str]) -> str | list[Message]:
        prompt = self._side_of_a_pair(name)
        if isinstance(prompt, str):
            for other in more:
                if other in self._values and (text := text_of(self._take(other), other)):
                    prompt = f"{prompt}\n\n{text}" if prompt else text
                    self._findings.notes[f"with `{other}` joined to the prompt"] += 1
        return prompt

    def _side_of_a_pair(self, name: str) -> str | list[Message]:
        value = self._take(name)
        if isinstance(value, str) and _JSON_MESSAGES.match(value) and '"role"' in value and name in _LISTS:
            with suppress(ValueError, RecursionError):  # A reply may be any text.
                return messages_of(json.loads(value))
        is_list = isinstance(value, list) and (is_chat(value) or not value)
        return messages_of(value) if is_list else text_of(value, name)

    def _asked_and_answered(self, prompt: str | list[Message], response: str | list[Message]) -> Conversation:
        asked, answered = _as_messages(prompt, "user"), _as_messages(response, "assistant")
        if self._values.get("label") is False and "label" not in self.fields:  # As in KTO's data
            self._used.add("label")
            self._findings.notes["with a reply whose `label` is false"] += 1
            answered = [message | {"weight": 0} for message in answered]
        history = self._history()
        is_pair = isinstance(prompt, str) and isinstance(response, str) and not history
        messages = [*history, *(message | {"weight": 0} for message in asked), *answered]
        return self._conversation(messages, Pair if is_pair else Conversation)

    def _history(self) -> list[Message]:
        """Return the earlier turns of an Alpaca record. Any other kind of `history` stays unused."""
        value = self._values.get("history") if "history" in self.side_fields else None
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = from_json(value, "history")
        if not isinstance(value, list) or not all(isinstance(turn, list | Mapping) for turn in value):
            return []
        self._used.add("history")
        self._findings.notes["with earlier turns from `history`"] += bool(value)
        if all(isinstance(turn, Mapping) for turn in value):
            return messages_of(value)
        if any(len(turn) != 2 for turn in value):
            raise InputError("`history` holds more than pairs. Give a list of [prompt, response].")
        roles = ("user", "assistant")
        return messages_of([{"role": roles[at], "content": turn[at]} for turn in value for at in (0, 1)])

    def _conversation(self, messages: list[Message], kind: type[Conversation]) -> Conversation:
        """Add the columns that go with a conversation: its system prompt and its tools."""
        side = {
            name: self._take(name) for name in self._values if name in CHAT_SIDE and name not in self.fields
        }
        for name in _SYSTEM:
            if system := text_of(side.get(name), name):
                own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
                if own is None or not isinstance(own, str):
                    messages = [{"role": "system", "content": system}, *messages]
                elif system.strip() != own.strip():
                    messages = [messages[0] | {"content": f"{system}\n\n{own}".rstrip()}, *messages[1:]]
                else:
                    continue
                self._findings.notes[f"with the system prompt of `{name}`"] += 1
        self._findings.notes["with `functions` as tools"] += bool(side.get("functions"))
        return kind(messages, tools_of(side.get("tools"), side.get("functions")))


def _as_messages(side: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_JSON_MESSAGES.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def text_of(value: Any, name: str) -> str:
    """Return a value as a text. Null, NaN and white space are empty, and a whole number is its digits."""
    if value is None or (type(value) is float and math.isnan(value)):
        return ""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"`{name}` is {describe(value)}. Give a text, in quotes.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise InputError(
                f"`{name}` holds half of a surrogate pair, which is no character. Remove it."
            ) from None
    return "" if value.isspace() else value
