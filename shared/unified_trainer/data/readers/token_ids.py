"""Reads token ids that a user has made: a file of them, or a record's column with its labels and masks."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.chats.messages import parse_json
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.readers.files import TOKEN_FILES
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.utils.errors import InputError

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_CHUNK_TOKENS = 1 << 19


def read_token_file(file: Path, dtype: str | None, vocab_size: int) -> Iterator[NDArray[Any]]:
    """Yield the ids of a headerless little-endian file in chunks."""
    size = file.stat().st_size
    dtype = dtype or TOKEN_FILES[file.suffix.lower()]
    if dtype is None:
        # Two uint16 ids, read as one uint32, exceed any vocabulary unless the second is 0 to 3.
        fits = size % 4 == 0 and np.fromfile(file, "<u4", _CHUNK_TOKENS).max(initial=0) < vocab_size
        dtype = "uint32" if fits else "uint16"
    if size % np.dtype(dtype).itemsize:
        raise InputError(f"{file} has {size:,} bytes, which are no whole number of {dtype}. Check `dtype`.")
    with file.open("rb") as opened:
        for start in itertools.count(0, _CHUNK_TOKENS):
            tokens = np.fromfile(opened, np.dtype(dtype).newbyteorder("<"), _CHUNK_TOKENS)
            if not len(tokens):
                return
            if tokens.max() >= vocab_size:
                index = int(np.argmax(tokens >= vocab_size))
                raise InputError(
                    f"{file}, token {start + index + 1}: as {dtype} it is {tokens[index]}, but the "
                    f"tokenizer has {vocab_size:,} ids. Check `data.tokenizer` and the "
                    "source's `dtype`, or set `data.encoding=raw` to take the file's bytes as they are."
                )
            yield tokens


def read_token_column(
    given: list[Any], name: str, columns: Mapping[str, Any], vocab_size: int
) -> tuple[Segment, list[str]]:
    """Return the ids of the column `name` under the record's labels and masks, and the names of those."""
    if not all(type(token) is int and 0 <= token < vocab_size for token in given):
        raise InputError(f"`{name}` holds more than ids below {vocab_size:,}. Check `data.tokenizer`.")
    ids = np.array(given, np.uint32)
    found = {}
    for column in (*MASKS, "labels", "attention_mask"):
        if (values := _per_token(columns.get(column), column, len(ids), name)) is not None:
            found[column] = values
    masks = [found[column] != 0 for column in MASKS if column in found]
    if (labels := found.get("labels")) is not None:
        wrong = np.flatnonzero((labels != NO_TARGET) & (labels != ids))
        if wrong.size:
            raise InputError(
                f"label {wrong[0] + 1} is {labels[wrong[0]]}, but its token is {ids[wrong[0]]}. Give "
                f"each token itself as its label, unshifted, or {NO_TARGET}."
            )
        masks.append(labels != NO_TARGET)
    kept = found["attention_mask"] != 0 if "attention_mask" in found else slice(None)
    return Segment(ids[kept], np.logical_and.reduce(masks)[kept] if masks else None), list(found)


def _per_token(value: Any, name: str, count: int, ids_column: str) -> NDArray[np.int64] | None:
    """Return a column that has a number for each token, or None for another kind, such as a class's label."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value, name)
    if not isinstance(value, list) or not value:
        return None
    are_integers = all(
        isinstance(item, int | float) and abs(item) < 2**32 and item % 1 == 0 for item in value
    )
    if len(value) != count or not are_integers:
        found = f"{len(value):,}" if are_integers else "other"
        raise InputError(
            f"`{name}` needs a whole number for each of the {count:,} in `{ids_column}`, but has {found} "
            "values. Correct it, or rename it if it means something else."
        )
    return np.array(value, np.int64)
