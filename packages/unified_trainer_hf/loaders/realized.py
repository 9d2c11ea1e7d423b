"""Finished validation rows, and their cache: an `.npz` file of plain arrays."""

import hashlib
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.utils.errors import write_failure
from unified_trainer.utils.files import atomic_file
from unified_trainer_hf.loaders.encoding import behaviour_sha256, sha256_of_json, vocabulary
from unified_trainer_hf.loaders.token_cache import lock_of
from unified_trainer_hf.loaders.windows import Arrays, Buffer, Place, Windows

REALIZED_VERSION = 1
_ROWS = ("tokens", "starts")
"""[N, L + 1], and [N, L]: where a segment starts."""


class _Recorded:
    """Buffers, and a digest of those that have been taken."""

    def __init__(self, windows: Windows) -> None:
        self._buffers, self.digest, self.count = windows.buffers(Place()), hashlib.sha256(), 0
        self._encoder = windows.encoder

    def __iter__(self) -> Iterator[Buffer]:
        for buffer in self._buffers:
            for place, content in buffer.documents:
                is_text = isinstance(content, str)
                data = content.encode() if isinstance(content, str) else content.astype("<i8").tobytes()
                self.digest.update(f"{place} {is_text} {len(data)} ".encode() + data)
                if isinstance(content, str) and self._encoder.has_its_own_bos(content):
                    self.digest.update(b"one BOS")  # A file without this mark has two.
            self.digest.update(b"end" if buffer.ends_the_pass else b"more")
            self.count += 1
            yield buffer


def realize(windows: Windows, count: int | None) -> Arrays:
    """Up to `count` rows, with the digest of the `buffers` that they took."""
    recorded, tokens, starts = _Recorded(windows), [], []
    for window, _ in itertools.islice(windows.cut(recorded, Place()), count):
        tokens.append(np.append(window["input_ids"], window["targets"][-1]))
        starts.append(np.zeros(windows.length, bool))
        starts[-1][window.get("cu_seqlens", [0])[:-1]] = True
    return {
        "tokens": np.array(tokens, np.int64).reshape(-1, windows.length + 1),
        "starts": np.array(starts, bool).reshape(-1, windows.length),
        "buffers": recorded.count,
        "content_sha256": recorded.digest.hexdigest(),
    }


def realize_once(open_windows: Callable[[], Windows], count: int | None, folder: Path, source: str) -> Arrays:
    """The name stands for the path, the tokenizer and the options. A file counts only while the rows that
    went into it are the same, which takes reading them, but no tokenizing."""
    windows = open_windows()
    if not vocabulary(tokenizer := windows.reader.tokenizer):
        message = "The tokenizer has no `get_vocab` to tell it from another, so nothing is cached."
        warnings.warn(message, stacklevel=2)
        return realize(windows, count)
    options = windows.settings | {"rows": count, "boundaries": windows.boundaries, "cap": windows.cap}
    options["max_sample_length"] = 200_000  # A fixed part of the names of version 1
    path = folder / f"{sha256_of_json([REALIZED_VERSION, source, behaviour_sha256(tokenizer), options])}.npz"
    if (stored := _read(path)) is not None:
        recorded = _Recorded(windows)
        for _ in itertools.islice(recorded, stored["buffers"]):
            pass
        if recorded.digest.hexdigest() == stored["content_sha256"]:
            return stored
        windows = open_windows()
    rows = realize(windows, count)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock_of(path), atomic_file(path) as scratch, scratch.open("wb") as file:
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
            rows = {key: file[key] for key in _ROWS}
            return rows | {"buffers": int(file["buffers"]), "content_sha256": str(file["content_sha256"])}
    except Exception:  # Damage can make a ZIP file look encrypted, compressed or of a later version.
        warnings.warn(f"{path} is damaged, and is built again.", stacklevel=2)
        return None
