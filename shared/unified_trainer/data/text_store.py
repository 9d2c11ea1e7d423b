"""A text file as a token store whose tokens are its bytes: memory-mapped UTF-8."""

import hashlib
import logging
import tempfile
from pathlib import Path

import numpy as np

from unified_trainer.data.readers.base import DataFile, encoding_fix
from unified_trainer.data.store import TokenStore
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer.utils.files import sha256_of

log = logging.getLogger(__name__)


def open_text(path: Path, encoding: str, *, field: str, encoding_field: str = "data.encoding") -> TokenStore:
    """Map a file into memory. Its hash is the same however it was saved.

    `field` and `encoding_field` are what the user set, for messages.
    """
    try:
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty. Name a file that holds text.")
        if encoding == "raw":
            return _map(path, sha256_of(path), field)
        return _open_decoded(path, encoding, field, encoding_field)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _map(path: Path, sha256: str, field: str) -> TokenStore:
    """Map a file as it is, and watch it: reading past a shortened file's end would kill the process."""
    tokens = np.memmap(path, np.uint8, mode="r")
    seen = path.stat()
    resolved = path.resolve()

    def check() -> None:
        nonlocal seen
        try:
            now = resolved.stat()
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

    return TokenStore(tokens, np.array([len(tokens)]), sha256, check=check)


def _open_decoded(path: Path, encoding: str, field: str, encoding_field: str) -> TokenStore:
    """Map the file itself if it is UTF-8 with LF line ends, and else a temporary copy that is."""
    fix = f"{encoding_fix(encoding_field)}, or set `{encoding_field}=raw` to take its bytes as they are."
    file = DataFile(path, encoding, fix)
    digest = hashlib.sha256()
    is_blank = is_unchanged = True
    with path.open("rb") as stored:
        for chunk in file:
            encoded = chunk.encode()
            digest.update(encoded)
            is_blank = is_blank and not chunk.strip()
            is_unchanged = is_unchanged and stored.read(len(encoded)) == encoded
        is_unchanged = is_unchanged and not stored.read(1)
    if is_blank:
        raise InputError(f"{path} is empty but for white space. Name a file that holds text.")
    if is_unchanged:
        return _map(path, digest.hexdigest(), field)
    log.info("Converting %s to UTF-8 with LF line ends. `%s=raw` keeps its bytes.", path, encoding_field)
    with tempfile.TemporaryFile() as clean:  # The mapping outlives the file, and nothing is left behind.
        clean.writelines(chunk.encode() for chunk in file)
        clean.flush()
        return TokenStore(np.memmap(clean, np.uint8, mode="r"), np.array([clean.tell()]), digest.hexdigest())
