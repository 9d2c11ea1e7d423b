"""Reads the choices of a record and which is right, and splits a prompt's tokens from a choice's."""

import ast
import json
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from unified_trainer.generation.likelihood import Continuation
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe


class Choices(NamedTuple):
    """The choices of one record."""

    texts: list[str]
    labels: list[str] | None = None
    """The record's own names for them, in the place of A, B and so on."""

    def readings(self, answer: Any) -> dict[str, int]:
        """Return the index of the choice that an answer names, for each format in which it can be read."""
        text = _as_text(answer).strip()
        labels = self.labels or list(string.ascii_uppercase[: len(self.texts)])
        names = {
            "text": ([choice.strip() for choice in self.texts], text),
            "index": (list(map(str, range(len(self.texts)))), text),
            "letter": ([label.upper() for label in labels], text.strip("().").upper()),
        }
        found = {form: known.index(name) for form, (known, name) in names.items() if name in known}
        return {"letter": found["letter"]} if self.labels and "letter" in found else found

    def right_one(self, answer: Any, formats: Collection[str], option: str) -> int:
        """Return the index of the right choice. The answer is read in each of `formats` that fits it."""
        readings = {form: index for form, index in self.readings(answer).items() if form in formats}
        if not readings:
            ways = {"text": "its text", "index": "its index from 0", "letter": "its letter"}
            raise InputError(
                f"the right answer, {answer!r:.60}, names none of the choices {quoted(self.texts, 5)}. Give "
                f"{' or '.join(way for form, way in ways.items() if form in formats)}."
            )
        if len({self.texts[index] for index in readings.values()}) > 1:
            meanings = (f"{self.texts[index]!r} as its {form}" for form, index in readings.items())
            raise InputError(
                f"the right answer, {answer!r}, may name {' or '.join(meanings)}. Say which in `{option}`."
            )
        return min(readings.values())


def read_choices(value: Any, field: str) -> Choices:
    """Return the choices in a list, in `{text, label}` as ARC has them, under their letters, or in JSON."""
    value, labels = _parse_cell(value, field) if isinstance(value, str) else value, None
    if isinstance(value, list) and value and all(isinstance(one, Mapping) and "text" in one for one in value):
        value = {"text": [one["text"] for one in value], "label": [one.get("label") for one in value]}
    if isinstance(value, Mapping) and "text" in value:
        value, labels = value["text"], value.get("label")
    elif isinstance(value, Mapping):  # A table gives every record the letters of the longest.
        labels = [label for label, text in value.items() if text is not None]
        value = [value[label] for label in labels]
    if not isinstance(value, list) or len(value) < 2:
        got = f"a list of {len(value)}" if isinstance(value, list) else describe(value)
        raise InputError(f'`{field}` is {got}. Give a list of two or more, as in ["yes", "no"].')
    texts = list(map(_as_text, value))
    if not all(text.strip() for text in texts):
        raise InputError(f"`{field}` has a choice that is empty, or no text. Give each a text.")
    if not isinstance(labels, list) or None in labels:
        return Choices(texts)
    if len(labels) != len(texts):
        raise InputError(f"`{field}` has {len(texts)} texts and {len(labels)} labels. Give one for each.")
    return Choices(texts, [_as_text(label).strip() for label in labels])


def _parse_cell(text: str, field: str) -> Any:
    """Return the value that a table's cell spells in JSON, or in Python, as pandas writes a list."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text.strip()), list | dict):
                return value
    raise InputError(f'`{field}` is {text[:60]!r}, which is no list. Write it as JSON, as in ["yes", "no"].')


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else ""


def continuations(
    encode: Callable[[str], list[int]], prompt: str, texts: Sequence[str]
) -> list[Continuation]:
    """Tokenize each text together with the prompt, and split them where the prompt's tokens end.

    White space at the end of the prompt counts to the text, whose first token usually holds it. If a token
    still spans the border, all texts are scored from there on, so that their scores can be compared.
    """
    wholes = [encode(prompt + text) for text in texts]
    shared = commonprefix([encode(prompt.rstrip()), *(whole[:-1] for whole in wholes)])  # noqa: RUF071
    if not (length := len(shared)):
        raise InputError("the prompt and a choice make one token. End the prompt with a space or a newline.")
    return [Continuation(whole[:length], whole[length:]) for whole in wholes]
