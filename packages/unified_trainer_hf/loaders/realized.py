"""Finished validation rows, and their cache: an `.npz` file of plain arrays."""

import hashlib
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.data.packing.constant_length import DocumentBuffer, WindowPosition
from unified_trainer.utils.errors import write_failure
from unified_trainer.utils.files import atomic_file
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.encoding import sha256_of_json, tokenizer_sha256, vocabulary
from unified_trainer_hf.loaders.token_cache import file_lock
from unified_trainer_hf.loaders.windows import DatasetWindows

REALIZED_VERSION = 1


class _HashedBuffers:
    """The buffers of a data set, and a digest of those that have been taken."""

    def __init__(self, windows: DatasetWindows) -> None:
        self._buffers = windows.buffers(WindowPosition())
        self.digest = hashlib.sha256()
        self.count = 0
        self._encoder = windows.encoder

    def __iter__(self) -> Iterator[DocumentBuffer]:
        for buffer in self._buffers:
            for row, content in buffer.documents:
                is_text = isinstance(content, str)
                data = content.encode() if isinstance(content, str) else content.astype("<i8").tobytes()
                self.digest.update(f"{row} {is_text} {len(data)} ".encode() + data)
                if isinstance(content, str) and self._encoder.would_double_bos(content):
                    self.digest.update(b"one BOS")  # A file without this mark has two.
            self.digest.update(b"end" if buffer.ends_epoch else b"more")
            self.count += 1
            yield buffer


def realize(windows: DatasetWindows, count: int | None) -> Arrays:
    """Return up to `count` rows, with the number and the digest of the buffers that they took.

    `tokens` is [N, L + 1], and `starts` [N, L] flags where a document starts.
    """
    buffers = _HashedBuffers(windows)
    length = windows.options.seq_length
    tokens, starts = [], []
    for window, _ in itertools.islice(windows.cut(buffers, WindowPosition()), count):
        tokens.append(np.append(window["input_ids"], window["targets"][-1]))
        starts.append(np.zeros(length, bool))
        starts[-1][window.get("cu_seqlens", [0])[:-1]] = True
    return {
        "tokens": np.array(tokens, np.int64).reshape(-1, length + 1),
        "starts": np.array(starts, bool).reshape(-1, length),
        "buffers": buffers.count,
        "content_sha256": buffers.digest.hexdigest(),
    }


def realize_cached(
    open_windows: Callable[[], DatasetWindows], count: int | None, folder: Path, source: str
) -> Arrays:
    """Return `realize` through a file whose name stands for the source, the tokenizer and the options.

    A file counts only while the rows that went into it are the same, which takes reading them, but no
    tokenizing.
    """
    windows = open_windows()
    tokenizer = windows.encoder.tokenizer
    if not vocabulary(tokenizer):
        message = "The tokenizer has no `get_vocab` to tell it from another, so nothing is cached."
        warnings.warn(message, stacklevel=2)
        return realize(windows, count)
    options = windows.settings | {"rows": count}
    options |= {"boundaries": windows.options.return_cu_seqlens, "cap": windows.options.seqlen_cap}
    options["max_sample_length"] = 200_000  # A fixed part of the names of version 1
    path = folder / f"{sha256_of_json([REALIZED_VERSION, source, tokenizer_sha256(tokenizer), options])}.npz"
    if (stored := _read(path)) is not None:
        buffers = _HashedBuffers(windows)
        for _ in itertools.islice(buffers, stored["buffers"]):
            pass
        if buffers.digest.hexdigest() == stored["content_sha256"]:
            return stored
        windows = open_windows()
    rows = realize(windows, count)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with file_lock(path), atomic_file(path) as scratch, scratch.open("wb") as file:
            np.savez(file, version=REALIZED_VERSION, **rows)
    except OSError as error:
        raise write_failure(path, error) from error
    return rows


def _read(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        with path.open("rb") as opened, np.load(opened, allow_pickle=False) as file:
            if damaged := file.zip.testzip():  # NumPy may stop reading before a checksum is reached.
                raise zipfile.BadZipFile(damaged)
            rows = {key: file[key] for key in ("tokens", "starts")}
            return rows | {"buffers": int(file["buffers"]), "content_sha256": str(file["content_sha256"])}
    except Exception:  # Damage can make a ZIP file look encrypted, compressed or of a later version.
        warnings.warn(f"{path} is damaged, and is built again.", stacklevel=2)
        return None
