"""A model's settings in a GGUF file: the keys of the metadata that start with its architecture's name."""

import math
import reprlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from unified_trainer.utils.errors import InputError
from unified_trainer_hf.gguf.container import GgufFile

_NEEDED: Any = object()
_UNLIMITED = ("context_length", "attention.sliding_window", "rope.scaling.original_context_length")
"""Whole numbers that are the size of no tensor."""


class Unwritable(Exception):
    """A field of the model with which llama.cpp would compute something else."""

    def __init__(self, field: str, instead: str) -> None:
        self.field, self.instead = field, instead


class Settings:
    """Gives checked values, and notes which were asked for, so that no other one is ignored."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        own = ((key, value) for key, value in file.metadata.items() if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): value for key, value in own}
        self._read: set[str] = set()
        self._largest = max((size for one in file.tensors.values() for size in one.shape), default=0)

    def has(self, key: str) -> bool:
        return key in self._values

    def raw(self, key: str, default: Any = _NEEDED) -> Any:
        self._read.add(key)
        if (value := self._values.get(key, default)) is _NEEDED:
            raise InputError(f"{self.file.path} is damaged: it lacks `{self._prefix}{key}`. Fetch it again.")
        return value

    def number(self, key: str, default: float = _NEEDED) -> float:
        if type(value := self.raw(key, default)) not in (int, float) or not 0 <= value < 1e38:
            raise self.damaged(key)
        return float(value)

    def size(self, key: str, default: int = _NEEDED) -> int:
        """Return a whole number, which may be repeated for each block."""
        if isinstance(value := self.raw(key, default), list) and value:
            if any(other != value[0] for other in value):
                raise self.not_computed(key)
            value = value[0]
        return self._checked_size(key, value)

    def sizes(self, key: str, count: int, default: int = _NEEDED) -> list[int]:
        """Return a whole number for each of `count` blocks. One number may stand for all."""
        if not isinstance(values := self.raw(key, default), list):
            values = [values] * count
        if len(values) != count:
            raise self.damaged(key)
        return [self._checked_size(key, value) for value in values]

    def _checked_size(self, key: str, value: Any) -> int:
        limit = len(self.file.tensors) if key == "block_count" else self._largest
        if not isinstance(value, int) or not 0 <= value <= (math.inf if key in _UNLIMITED else limit):
            raise self.damaged(key)
        return int(value)

    def expect(self, key: str, *values: Any) -> None:
        """Refuse the key if it is there with another value."""
        if self.raw(key, values[0]) not in values:
            raise self.not_computed(key)

    def check_all_read(self, harmless: Mapping[str, tuple[Any, ...] | None]) -> None:
        """Refuse a key that nothing asked for, unless it is zero or has a harmless value. None is any."""
        for key in sorted(self._values.keys() - self._read):
            values = next((harmless[pattern] for pattern in harmless if fnmatchcase(key, pattern)), (0,))
            if values is not None:
                self.expect(key, *values)

    def _shown(self, key: str) -> str:
        return f"`{self._prefix}{key}`: {reprlib.repr(self.raw(key, None))}"

    def damaged(self, key: str) -> InputError:
        return InputError(
            f"{self.file.path} is damaged: its tensors cannot go with {self._shown(key)}. Fetch it again."
        )

    def not_computed(self, key: str) -> InputError:
        return not_computed(self.file, self._shown(key))


def not_computed(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} has {what}, which the built-in models do not implement. Name the model that it was "
        "made from, in Transformers' format."
    )
