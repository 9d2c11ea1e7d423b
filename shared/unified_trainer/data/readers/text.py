"""A text file as memory-mapped UTF-8."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.readers.base import encoding_fix
from unified_trainer.utils.encoding import DecodedFile, is_encoding
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer.utils.files import sha256_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Text:
    tokens: NDArray[Any]
    sha256: str
    """Of the tokens, so it is the same however the file was saved and wherever it lies."""
    check: Callable[[], None] = lambda: None
    """Call before reading tokens. Raises `RunError` if they are no longer those that were hashed."""


def open_text(path: Path, encoding: str, *, field: str, encoding_field: str = "data.encoding") -> Text:
    """Map a file into memory. `field` and `encoding_field` are what the user set, for messages."""
    try:
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty. Name a file that holds text.")
        if encoding == "raw":
            return _map(path, sha256_of(path), field)
        return _open_decoded(path, encoding, field, encoding_field)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _map(path: Path, sha256: str, field: str) -> Text:
    """A mapping follows its file, and reading past a shortened file's end would kill the process."""
    tokens, seen = np.memmap(path, np.uint8, mode="r"), path.stat()
    whole_path = path.resolve()

    def check() -> None:
        nonlocal seen
        try:
            now = whole_path.stat()
        except OSError:
            return  # The mapping outlives a file that is removed or replaced.
        if now.st_ino != seen.st_ino or (now.st_size, now.st_mtime_ns) == (seen.st_size, seen.st_mtime_ns):
            return
        if now.st_size < len(tokens) or hashlib.sha256(tokens.data).hexdigest() != sha256:
            raise RunError(
                f"`{field}`: {path} was changed while it was being read. Checkpoints are untouched. Restore "
                "its text, then run the same command again."
            )
        seen = now

    return Text(tokens, sha256, check)


def _open_decoded(path: Path, encoding: str, field: str, encoding_field: str) -> Text:
    if not is_encoding(encoding):
        raise InputError(f"`{encoding_field}` is {encoding!r}. Give `raw` or an encoding, such as cp1252.")
    fix = f"{encoding_fix(encoding_field)}, or set `{encoding_field}=raw` to take its bytes as they are."
    decoded = DecodedFile(path, encoding=encoding, fix=fix)
    digest, blank = hashlib.sha256(), True
    for chunk in decoded:
        digest.update(chunk.encode())
        blank = blank and not chunk.strip()
    if blank:
        raise InputError(f"{path} is empty but for white space. Name a file that holds text.")
    if not decoded.changes:
        return _map(path, digest.hexdigest(), field)
    log.info("Reading %s: %s. `%s=raw` keeps its bytes.", path, ", ".join(decoded.changes), encoding_field)
    with tempfile.TemporaryFile() as clean:  # The mapping outlives the file, and nothing is left behind.
        clean.writelines(chunk.encode() for chunk in decoded)
        clean.flush()
        return Text(np.memmap(clean, np.uint8, mode="r"), digest.hexdigest())
