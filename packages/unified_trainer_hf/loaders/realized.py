"""A validation set's rows as arrays, and the `.npz` files that cache them. This is a stored format."""

import hashlib
import itertools
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.data.packing.constant_length import DocumentBuffer, WindowPosition
from unified_trainer.data.store import sha256_of_json
from unified_trainer.utils.files import atomic_file
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.token_cache import locked_for_writing
from unified_trainer_hf.loaders.windows import DatasetWindows, tokenizer_sha256, vocabulary

REALIZED_VERSION = 1


def _hashed_buffers(windows: DatasetWindows, digests: list[str]) -> Iterator[DocumentBuffer]:
    """Yield the buffers of a data set. For each, add the digest of all so far to `digests`."""
    digest = hashlib.sha256()
    for buffer in windows.buffers(WindowPosition()):
        for row, content in buffer.documents:
            data = content.encode() if isinstance(content, str) else content.astype("<i8").tobytes()
            digest.update(f"{row} {isinstance(content, str)} {len(data)} ".encode() + data)
            if isinstance(content, str) and windows.encoder.would_double_bos(content):
                digest.update(b"one BOS")  # A file without this mark has two.
        digest.update(b"end" if buffer.ends_epoch else b"more")
        digests.append(digest.hexdigest())
        yield buffer


def realize(windows: DatasetWindows, count: int | None) -> Arrays:
    """Return up to `count` rows, with the number and the digest of the buffers that they took.

    `tokens` is [N, L + 1], and `starts` [N, L] flags where a document starts.
    """
    digests: list[str] = []
    buffers = _hashed_buffers(windows, digests)
    length = windows.options.seq_length
    tokens, starts = [], []
    for window, _ in itertools.islice(windows.cut(buffers, WindowPosition()), count):
        tokens.append(np.append(window["input_ids"], window["targets"][-1]))
        starts.append(np.zeros(length, bool))
        starts[-1][window.get("cu_seqlens", [0])[:-1]] = True
    return {
        "tokens": np.array(tokens, np.int64).reshape(-1, length + 1),
        "starts": np.array(starts, bool).reshape(-1, length),
        "buffers": len(digests),
        "content_sha256": digests[-1],
    }


def realize_cached(
    open_windows: Callable[[], DatasetWindows], count: int | None, folder: Path, source: str
) -> Arrays:
    """Return `realize` through an `.npz` file whose name stands for the source, tokenizer and options.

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
    if path.is_file() and (stored := _read_cache(path)):
        digests: list[str] = []
        deque(itertools.islice(_hashed_buffers(windows, digests), stored["buffers"]), maxlen=0)
        if digests[-1:] == [stored["content_sha256"]]:
            return stored
        windows = open_windows()
    rows = realize(windows, count)
    with locked_for_writing(path), atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, version=REALIZED_VERSION, **rows)
    return rows


def _read_cache(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as opened, np.load(opened, allow_pickle=False) as file:
            if damaged := file.zip.testzip():  # NumPy may stop reading before a checksum is reached.
                raise zipfile.BadZipFile(damaged)
            rows = {key: file[key] for key in ("tokens", "starts")}
            return rows | {"buffers": int(file["buffers"]), "content_sha256": str(file["content_sha256"])}
    except Exception:  # Damage can make a ZIP file look encrypted, compressed or of a later version.
        warnings.warn(f"{path} is damaged, and is built again.", stacklevel=2)
        return None
