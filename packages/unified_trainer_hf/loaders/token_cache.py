"""The packed token cache: little-endian uint32 rows of `seq_length` + 1 without a header, and a sidecar."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from unified_trainer.data.order import shuffled_rows
from unified_trainer.utils.errors import InputError, RunError, write_failure
from unified_trainer.utils.files import atomic_file, sha256_of, write_atomically
from unified_trainer_hf.loaders.arguments import whole
from unified_trainer_hf.loaders.encoding import meaning_sha256
from unified_trainer_hf.loaders.sources import Load, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.windows import Arrays, Place, Windows

TOKEN_CACHE_VERSION = 1
_DTYPE, _AT_A_TIME = np.dtype("<u4"), 1024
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
    load_dataset_fn: Load = load_from_disk_fn,
    shuffle_seed: int | None = 444,
    source_datasets_to_discard: Iterable[str] | None = (),
    num_workers: int = 0,
) -> Path:
    """Write `path` and then `<path>.json`. Each document ends with EOS, and the data repeats to fill it."""
    path, num_samples = Path(path), whole("num_samples", num_samples)
    windows = Windows(
        tokenizer,
        open_split(dataset, dataset_name, content_field, load_dataset_fn),
        seq_length,
        content_field,
        infinite=True,
        seed=0,
        shuffle_seed=shuffle_seed,
        discard=source_datasets_to_discard,
        shuffle_windows=False,
        num_workers=num_workers,
    )
    sidecar = {
        "version": TOKEN_CACHE_VERSION,
        "status": "complete",
        "num_samples": num_samples,
        "seq_length": windows.length,
        "tokenizer_sha256": meaning_sha256(tokenizer),
    }
    digest = hashlib.sha256()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_of(path):
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                for window, _ in itertools.islice(windows.read(Place()), num_samples):
                    row = np.append(window["input_ids"], window["targets"][-1])
                    if row.max() > np.iinfo(_DTYPE).max:
                        raise InputError(f"The token {row.max()} does not fit 32 bits. Check `token_ids`.")
                    file.write(data := row.astype(_DTYPE).tobytes())
                    digest.update(data)
                _sidecar_of(path).unlink(missing_ok=True)
            sidecar["sha256"] = digest.hexdigest()
            write_atomically(_sidecar_of(path), json.dumps(sidecar, indent=2) + "\n")
    except OSError as error:
        raise write_failure(path, error) from error
    return path


def lock_of(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"))


def _sidecar_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


class TokenCache:
    """The first `block_size` + 1 tokens of each row. `read` is endless, with a new order in each pass."""

    shards_by_default = True

    def __init__(self, path: str | Path, block_size: int, tokenizer: Any, seed: int = 0) -> None:
        path = Path(path)
        for file in (path, _sidecar_of(path)):
            if not file.is_file():
                raise FileNotFoundError(f"The token cache's file {file} does not exist. {_REBUILD}")
        sidecar = _read_sidecar(_sidecar_of(path))
        rows, length = sidecar["num_samples"], sidecar["seq_length"]
        if (size := path.stat().st_size) != (expected := rows * (length + 1) * _DTYPE.itemsize):
            raise RunError(f"{path} has a size of {size} bytes, and its sidecar says {expected}. {_REBUILD}")
        if block_size > length:
            raise InputError(f"`block_size` is {block_size}, but {path} has rows of {length}. Lower it.")
        built_with = sidecar.get("tokenizer_sha256")
        if built_with and tokenizer is not None and built_with != meaning_sha256(tokenizer):
            raise InputError(f"{path} was built with another tokenizer. Use that one. Or: {_REBUILD}")
        if "sha256" in sidecar and sha256_of(path) != sidecar["sha256"]:
            raise RunError(f"{path} is damaged: its checksum is not that in its sidecar. {_REBUILD}")
        self.rows = np.asarray(np.memmap(path, _DTYPE, "r", shape=(rows, length + 1)))[:, : block_size + 1]
        self.seed = seed
        self.settings = {"token_cache": [rows, length, built_with], "seq_length": block_size, "seed": seed}
        self.counts: Counter[str] = Counter()

    def read(self, place: Place) -> Iterator[tuple[Arrays, Place]]:
        count = len(self.rows)
        for epoch in itertools.count(place.epoch):
            for first in range(place.row if epoch == place.epoch else 0, count, _AT_A_TIME):
                places = np.arange(first, min(first + _AT_A_TIME, count))
                for done, index in enumerate(shuffled_rows(places, count, self.seed, epoch), first + 1):
                    row = self.rows[index]
                    window = {"input_ids": row[:-1].astype(np.int64), "targets": row[1:].astype(np.int64)}
                    yield window, Place(epoch, done)


def _read_sidecar(path: Path) -> dict[str, Any]:
    """Return the checked sidecar. Other programs write it too, so `version` and the hashes are optional."""
    try:
        sidecar = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        sidecar = None
    if not isinstance(sidecar, dict):
        raise RunError(f"{path} is no JSON object. {_REBUILD}")
    if sidecar.get("version", TOKEN_CACHE_VERSION) != TOKEN_CACHE_VERSION:
        raise RunError(
            f"{path} has version {sidecar['version']!r}, and this release reads {TOKEN_CACHE_VERSION}. "
            "Upgrade unified-trainer."
        )
    if sidecar.get("status") != "complete":
        raise RunError(f"{path} has the `status` {sidecar.get('status')!r}, not 'complete'. {_REBUILD}")
    for key in ("num_samples", "seq_length"):
        if type(sidecar.get(key)) is not int or sidecar[key] < 1:
            raise RunError(f"{path} has {sidecar.get(key)!r} for `{key}`. {_REBUILD}")
    return sidecar
