"""The packed token cache: little-endian uint32 rows of `seq_length` + 1 without a header, and a sidecar."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from unified_trainer.data.order import epoch_chunks
from unified_trainer.data.packing.constant_length import WindowPosition
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictCount
from unified_trainer.utils.errors import InputError, RunError, write_failure
from unified_trainer.utils.files import atomic_file, sha256_of, write_atomically
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.sources import LoadDataset, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.windows import DatasetWindows, WindowStream, vocabulary_sha256

TOKEN_CACHE_VERSION = 1
_DTYPE = np.dtype("<u4")
_REBUILD = "Build it again with `build_packed_token_cache`."


def build_packed_token_cache(
    path: str | Path,
    tokenizer: Any,
    dataset: Any,
    *,
    num_samples: int,
    seq_length: int,
    content_field: str = "messages",
    dataset_name: str = "train",
    load_dataset_fn: LoadDataset = load_from_disk_fn,
    shuffle_seed: int | None = 444,
    source_datasets_to_discard: Iterable[str] | None = (),
    num_workers: int = 0,
) -> Path:
    """Write `path` and then `<path>.json`. Each document ends with EOS, and the data repeats to fill it."""
    path = Path(path)
    num_samples = check_value("num_samples", num_samples, StrictCount)
    options = WindowOptions.from_arguments(locals(), infinite=True, seed=0, shuffle_windows=False)
    split = open_split(dataset, dataset_name, content_field, load_dataset_fn)
    windows = DatasetWindows(tokenizer, split, options)
    sidecar = {
        "version": TOKEN_CACHE_VERSION,
        "status": "complete",
        "num_samples": num_samples,
        "seq_length": options.seq_length,
        "tokenizer_sha256": vocabulary_sha256(tokenizer),
    }
    with locked_for_writing(path):
        with atomic_file(path) as scratch, scratch.open("wb") as file:
            for window, _ in itertools.islice(windows.read(WindowPosition()), num_samples):
                row = np.append(window["input_ids"], window["targets"][-1])
                if row.max() > np.iinfo(_DTYPE).max:
                    raise InputError(f"The token {row.max()} does not fit 32 bits. Check `token_ids`.")
                file.write(row.astype(_DTYPE).tobytes())
            _sidecar_path(path).unlink(missing_ok=True)
        sidecar["sha256"] = sha256_of(path)
        write_atomically(_sidecar_path(path), json.dumps(sidecar, indent=2) + "\n")
    return path


@contextmanager
def locked_for_writing(path: Path) -> Iterator[None]:
    """Make a cache's folder, keep other writers out of its file, and explain a write that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            yield
    except OSError as error:
        raise write_failure(path, error) from error


def _sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


class TokenCache:
    """The first `block_size` + 1 tokens of each row of a packed token cache."""

    shards_by_default = True

    def __init__(self, path: str | Path, block_size: int, tokenizer: Any, seed: int = 0) -> None:
        path = Path(path)
        for file in (path, _sidecar_path(path)):
            if not file.is_file():
                raise FileNotFoundError(f"The token cache's file {file} does not exist. {_REBUILD}")
        sidecar = _read_sidecar(_sidecar_path(path))
        rows, length = sidecar["num_samples"], sidecar["seq_length"]
        size = path.stat().st_size
        expected = rows * (length + 1) * _DTYPE.itemsize
        if size != expected:
            raise RunError(f"{path} has a size of {size} bytes, and its sidecar says {expected}. {_REBUILD}")
        if block_size > length:
            raise InputError(f"`block_size` is {block_size}, but {path} has rows of {length}. Lower it.")
        built_with = sidecar.get("tokenizer_sha256")
        if built_with and tokenizer is not None and built_with != vocabulary_sha256(tokenizer):
            raise InputError(f"{path} was built with another tokenizer. Use that one. Or: {_REBUILD}")
        if "sha256" in sidecar and sha256_of(path) != sidecar["sha256"]:
            raise RunError(f"{path} is damaged: its checksum is not that in its sidecar. {_REBUILD}")
        self.rows = np.asarray(np.memmap(path, _DTYPE, "r", shape=(rows, length + 1)))[:, : block_size + 1]
        self.seed = seed
        self.settings = {"token_cache": [rows, length, built_with], "seq_length": block_size, "seed": seed}
        self.counts: Counter[str] = Counter()

    def read(self, start: WindowPosition) -> WindowStream:
        """Yield windows for ever, in a new order in each epoch."""
        for epoch in itertools.count(start.epoch):
            first = start.row if epoch == start.epoch else 0
            order = itertools.chain.from_iterable(epoch_chunks(len(self.rows), self.seed, epoch, first))
            for done, index in enumerate(order, first + 1):
                row = self.rows[index]
                window = {"input_ids": row[:-1].astype(np.int64), "targets": row[1:].astype(np.int64)}
                yield window, WindowPosition(epoch, done)


def _read_sidecar(path: Path) -> dict[str, Any]:
    """Return the checked sidecar. Other programs write it too, so `version` and the hashes are optional."""
    try:
        sidecar = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        sidecar = None
    if not isinstance(sidecar, dict):
        raise RunError(f"{path} is no JSON object. {_REBUILD}")
    if sidecar.get("version", TOKEN_CACHE_VERSION) != TOKEN_CACHE_VERSION:
        problem = f"{path} has version {sidecar['version']!r}, and this release reads {TOKEN_CACHE_VERSION}"
        raise RunError(f"{problem}. Upgrade unified-trainer.")
    if sidecar.get("status") != "complete":
        raise RunError(f"{path} has the `status` {sidecar.get('status')!r}, not 'complete'. {_REBUILD}")
    for key in ("num_samples", "seq_length"):
        if type(sidecar.get(key)) is not int or sidecar[key] < 1:
            raise RunError(f"{path} has {sidecar.get(key)!r} for `{key}`. {_REBUILD}")
    return sidecar
