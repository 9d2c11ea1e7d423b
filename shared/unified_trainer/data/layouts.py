"""Recognises a record's layout, and reads it as a text, as tokens or as a conversation."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from unified_trainer.config.record_fields import RecordFields, split_template
from unified_trainer.data.chats.messages import (
    Conversation,
    Message,
    parse_json,
    parse_messages,
    parse_tools,
    to_json,
)
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.readers.base import NAME_THE_FIELD, matching_names, with_hint_of_pairs
from unified_trainer.data.readers.records import Record
from unified_trainer.data.readers.token_ids import MASKS, read_token_column
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe

CHATS = ("messages", "conversations", "conversation")
_IDS = ("token_ids", "input_ids")
_REPLIES = ("output", "response", "completion", "answer")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)
CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
OPTIONAL_COLUMNS = (*CONTEXT, *_SYSTEM)
"""Columns that a template may name though some records lack them, as records often do if they are empty."""

CHAT_SIDE = (*_SYSTEM, "tools", "functions")
_SIDE = (*CONTEXT, *CHAT_SIDE, "history", "label", "labels", "attention_mask", *MASKS)
_LISTS = ("prompt", "completion")
"""The columns in which a table may keep a list of messages as JSON text."""
_MAX_COLUMNS = 200
"""The number of column names that are remembered for the report."""
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"')


class Pair(Conversation):
    """A conversation that was given as a prompt's text and a response's, so it needs no template."""


Content = str | Segment | Conversation


class LayoutReader:
    """Reads the records of one source, and notes in `findings` what they were."""

    missing_field_fix = NAME_THE_FIELD

    def __init__(self, named: RecordFields, vocab_size: int, findings: Findings) -> None:
        self._named = named
        self._vocab_size = vocab_size
        self._findings = findings
        content = named.content_field
        if content is None or content == "text":
            columns = ["text", *CHATS, *_IDS, *(name for pair in _PAIRS for name in pair)]
        else:
            columns = [content, *CHATS] if content in CHATS else [content]
        self.fields: list[str] = list(dict.fromkeys(named.pair_columns or columns))
        """The columns of which a record needs one or more."""
        self.side_fields = [name for name in _SIDE if name not in self.fields]
        """The columns that add to `fields`, such as a system prompt."""
        self._is_text = not named.pair_columns and content not in (*CHATS, *_IDS)
        self._values: Mapping[str, Any] = {}
        self._used: set[str] = set()
        self._seen_shapes: set[tuple[Any, ...]] = set()

    def read(self, record: Record) -> Content:
        """Return what a record holds. An empty record gives an empty text."""
        values = self._values = record.values
        self._used = set()
        first = self.fields[0]
        content: Content
        if len(values) == 1 and self._is_text and type(values.get(first)) is str:  # The usual case
            layout, content = "text", as_text(self._take(first), first)
        elif self._named.pair_columns:
            layout, content = self._read_named_pair(record)
        else:
            layout, content = self._recognise(record)
        self._findings.layouts[layout] += 1
        if (shape := (*record.keys, *self._used)) not in self._seen_shapes:
            self._note_columns(record, shape)
        return content

    def read_prompt(self, record: Record, column: str) -> Conversation:
        """Return what a record asks in a column, or by the prompt's template. It needs no response."""
        self._values, self._used = record.values, set()
        if column in CHATS and is_chat(record.values[column]):
            asked = self._add_side_columns(
                parse_messages(parse_json(self._take(column), column)), Conversation
            )
        elif self._named.pair_columns:
            asked = self._join_pair(self._read_named_prompt(), [])
        else:
            asked = self._join_pair(self._read_usual_prompt(column), [])
        self._note_columns(record, ())
        return asked

    def _note_columns(self, record: Record, shape: tuple[Any, ...]) -> None:
        columns = self._findings.columns
        used = matching_names(record.keys, list(self._used), "").values()
        if len(columns) < _MAX_COLUMNS and len(self._seen_shapes) < 2**16:
            self._seen_shapes.add(shape)
            columns.update({name: name in used or columns.get(name, False) for name in record.keys if name})

    def _take(self, name: str) -> Any:
        """Return the value of a column, and note that it was used."""
        self._used.add(name)
        return self._values.get(name)

    def _has(self, *names: str) -> bool:
        return all(self._values.get(name) not in (None, "", []) for name in names)

    def _recognise(self, record: Record) -> tuple[str, Content]:
        """Return the name of a record's layout, and its content."""
        present = [name for name in self.fields if name in self._values]
        named = self._named.content_field
        if named and self._values.get(named) is not None:
            return self._read_column(named)
        ids = [name for name in _IDS if name in present and self._has(name)]
        complete = [name for name in CHATS if name in present and is_chat(self._values[name])]
        if any(map(self._has, ("labels", *MASKS))):
            complete += ids
        pairs = [pair for pair in _PAIRS if set(pair) <= set(present)]
        # A table has the columns of all its layouts, so the pair with the most values counts.
        pair = max(pairs, key=lambda pair: sum(map(self._has, pair)), default=None)
        if "text" in present and self._has("text"):
            if not complete and not (pair and any(map(self._has, pair))):
                return self._read_column("text")
            if not complete and pair:
                self._check_text_repeats(pair)
            self._findings.notes["with a `text` that is passed over, unless `content_field` names it"] += 1
        if complete:
            return self._read_column(complete[0])
        if pair and (self._has(*pair) or not ids):
            return self._read_pair(*pair)
        if singles := [name for name in present if name in (named, "text", *CHATS, *_IDS)]:
            return self._read_column(next(filter(self._has, singles), singles[0]))
        fix = with_hint_of_pairs(NAME_THE_FIELD, record.keys)
        raise InputError(f"the record has no `{self.fields[0]}`, only {quoted(record.keys)}. {fix}")

    def _check_text_repeats(self, pair: tuple[str, str]) -> None:
        """Refuse a `text` that is not the pair written out. It may be a passage, or what is to be learned."""
        text = " ".join(str(self._values["text"]).split())
        for side in map(self._read_side, pair):
            if isinstance(side, str) and " ".join(side.split()) not in text:
                prompt, response = pair
                raise InputError(
                    f"the record has `{prompt}` and `{response}`, and a `text` that says something else. Say "
                    "which to train on: `data.content_field=text`, or "
                    f"`data.response_field={response}` with `data.prompt_field={prompt}` or with "
                    f"`data.prompt_template='{{text}}\\n\\n{{{prompt}}}'`."
                )

    def _read_column(self, name: str) -> tuple[str, Content]:
        value = self._take(name)
        if name in (*CHATS, *_IDS):
            value = parse_json(value, name)
        if not isinstance(value, list) or not value:
            return "text", as_text(None if value == [] else value, name)
        if isinstance(value[0], int) and name not in CHATS:
            return self._read_tokens(value, name)
        messages = parse_messages(value)
        if any(message["role"] == "assistant" and message.get("weight") == 0 for message in messages):
            self._findings.notes["with a reply that is marked as not trained"] += 1
        if messages[-1]["role"] != "assistant" and (column := next(filter(self._has, _REPLIES), None)):
            messages += as_messages(self._read_side(column), "assistant")
            self._findings.notes[f"with `{column}` as the last reply"] += 1
        has_function_role = any(message.get("role") == "function" for message in value)
        self._findings.notes["with the role `function` as `tool`"] += has_function_role
        layout = "ShareGPT" if value[0].get("from") else "messages"
        return layout, self._add_side_columns(messages, Conversation)

    def _read_tokens(self, ids: list[Any], name: str) -> tuple[str, Segment]:
        segment, masks = read_token_column(ids, name, self._values, self._vocab_size)
        self._used.update(masks)
        if len(segment.tokens) < len(ids) or (segment.trained is not None and not segment.trained.all()):
            self._findings.notes["with labels or masks that leave tokens out"] += 1
        return "token ids" if segment.trained is None else "token ids with labels", segment

    def _read_named_pair(self, record: Record) -> tuple[str, Content]:
        named = self._named
        if name := self._missing_named_column():
            raise InputError(f"the record has no `{name}`, only {quoted(record.keys)}. {NAME_THE_FIELD}")
        prompt, field = self._read_named_prompt(), named.response_field
        response = self._read_side(field) if field else self._fill_template(named.response_template or "")
        return "prompt and response", self._join_pair(prompt, response)

    def _missing_named_column(self) -> str | None:
        named = self._named
        for name in self.fields:
            is_optional = name in OPTIONAL_COLUMNS and name not in (named.prompt_field, named.response_field)
            if name not in self._values and not is_optional:
                return name
        return None

    def _read_named_prompt(self) -> str | list[Message]:
        named = self._named
        if named.prompt_template:
            return self._fill_template(named.prompt_template)
        assert named.prompt_field is not None
        is_alpaca = named.prompt_field.strip().lower() == "instruction"
        more = [name for name in CONTEXT if is_alpaca and name not in self.fields]
        return self._read_prompt(named.prompt_field, more)

    def _read_usual_prompt(self, column: str) -> str | list[Message]:
        return self._read_prompt(column, [name for name in CONTEXT if name != column])

    def _fill_template(self, template: str) -> str:
        """Return a template with its columns' values. If all of them are empty, so is the result."""
        parts = split_template(template)
        values = {name: self._take(name) for _, name in parts if name}
        texts = {
            name: as_text(value, name) if value is None or isinstance(value, str) else to_json(value)
            for name, value in values.items()
        }
        if texts and not any(texts.values()):
            return ""
        return "".join(literal + texts.get(name, "") for literal, name in parts)

    def _read_pair(self, prompt: str, response: str) -> tuple[str, Content]:
        asked = self._read_usual_prompt(prompt)
        layout = "Alpaca" if prompt == "instruction" else f"{prompt} and {response}"
        return layout, self._join_pair(asked, self._read_side(response))

    def _read_prompt(self, name: str, more: Sequence[str]) -> str | list[Message]:
        """Return a prompt, with the texts of the columns `more` after blank lines."""
        prompt = self._read_side(name)
        if isinstance(prompt, str):
            for other in more:
                if other in self._values and (text := as_text(self._take(other), other)):
                    prompt = f"{prompt}\n\n{text}" if prompt else text
                    self._findings.notes[f"with `{other}` joined to the prompt"] += 1
        return prompt

    def _read_side(self, name: str) -> str | list[Message]:
        """Return a prompt or a response, as a text or as messages."""
        value = self._take(name)
        if isinstance(value, str) and _JSON_MESSAGES.match(value) and '"role"' in value and name in _LISTS:
            with suppress(ValueError, RecursionError):  # A reply may be any text.
                return parse_messages(json.loads(value))
        is_list = isinstance(value, list) and (is_chat(value) or not value)
        return parse_messages(value) if is_list else as_text(value, name)

    def _join_pair(self, prompt: str | list[Message], response: str | list[Message]) -> Conversation:
        asked = as_messages(prompt, "user")
        answered = as_messages(response, "assistant")
        if self._values.get("label") is False and "label" not in self.fields:  # As in KTO's data
            self._used.add("label")
            self._findings.notes["with a reply whose `label` is false"] += 1
            answered = [message | {"weight": 0} for message in answered]
        history = self._read_history()
        is_pair = isinstance(prompt, str) and isinstance(response, str) and not history
        messages = [*history, *(message | {"weight": 0} for message in asked), *answered]
        return self._add_side_columns(messages, Pair if is_pair else Conversation)

    def _read_history(self) -> list[Message]:
        """Return the earlier turns of an Alpaca record. Any other kind of `history` stays unused."""
        value = self._values.get("history") if "history" in self.side_fields else None
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_json(value, "history")
        if not isinstance(value, list) or not all(isinstance(turn, list | Mapping) for turn in value):
            return []
        self._used.add("history")
        self._findings.notes["with earlier turns from `history`"] += bool(value)
        if all(isinstance(turn, Mapping) for turn in value):
            return parse_messages(value)
        if any(not isinstance(turn, list) or len(turn) != 2 for turn in value):
            raise InputError("`history` holds more than pairs. Give a list of [prompt, response].")
        messages = []
        for prompt, response in value:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return parse_messages(messages)

    def _add_side_columns(self, messages: list[Message], kind: type[Conversation]) -> Conversation:
        """Add the columns that go with a conversation: its system prompt and its tools."""
        present = [name for name in self._values if name in CHAT_SIDE and name not in self.fields]
        side = {name: self._take(name) for name in present}
        for name in _SYSTEM:
            if system := as_text(side.get(name), name):
                existing = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
                if not isinstance(existing, str):
                    messages = [{"role": "system", "content": system}, *messages]
                elif system.strip() != existing.strip():
                    messages = [messages[0] | {"content": f"{system}\n\n{existing}".rstrip()}, *messages[1:]]
                else:
                    continue
                self._findings.notes[f"with the system prompt of `{name}`"] += 1
        self._findings.notes["with `functions` as tools"] += bool(side.get("functions"))
        return kind(messages, parse_tools(side.get("tools"), side.get("functions")))


def as_messages(side: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_JSON_MESSAGES.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def as_text(value: Any, name: str) -> str:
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
