"""The token store: a source's documents, tokenized once and memory-mapped. This is a stored format."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from unified_trainer.data.findings import Findings
from unified_trainer.data.readers.base import format_location
from unified_trainer.data.readers.records import Record
from unified_trainer.data.tokenizing.documents import DocumentTokenizer, TokenBlock
from unified_trainer.utils.errors import InputError, quoted, write_failure
from unified_trainer.utils.files import atomic_folder, remove_folder, sha256_of

log = logging.getLogger(__name__)

VERSION = 1
DESCRIPTION = "arrays.json"

NamedArrays = dict[str, NDArray[Any]]


class DamagedStore(InputError):
    """A file of a store is missing, or is not what its description says."""


@dataclass(frozen=True)
class TokenStore:
    """The tokens of a source's documents, one after another."""

    tokens: NDArray[Any]
    ends: NDArray[Any]
    """The index in `tokens` after each document."""
    sha256: str
    """The hash of the tokens and, unless they are one plain document, of `ends` and `trained`."""
    trained: NDArray[Any] | None = None
    """A flag for each token that is a target. Plain text has none."""
    origins: NDArray[Any] | None = None
    """Each document's index in `files` and its line, if `trained` is given."""
    files: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    """The number of dropped records, by reason."""
    skipped: dict[str, int] = field(default_factory=dict)
    """The number of lines and files that held no record, by kind."""
    findings: Findings = field(default_factory=Findings)
    check: Callable[[], None] = lambda: None
    """A function that raises if the tokens lie in a user's file that has changed."""

    @classmethod
    def open(cls, folder: Path, *, verify: bool = False) -> "TokenStore":
        arrays, metadata = read_arrays(folder, verify=verify)
        digests = [metadata["sha256"][name] for name in ("tokens", "ends", "trained") if name in arrays]
        is_one_text = len(arrays["ends"]) == 1 and "trained" not in arrays
        sha256 = digests[0] if is_one_text else hashlib.sha256("".join(digests).encode()).hexdigest()
        known = {name: metadata[name] for name in ("files", "dropped", "skipped")}
        known["findings"] = Findings.from_json(metadata.get("findings", {}))
        origins = arrays["origins"].reshape(-1, 2) if "origins" in arrays else None
        return cls(arrays["tokens"], arrays["ends"], sha256, arrays.get("trained"), origins, **known)

    @classmethod
    def in_memory(cls, records: Sequence[Record], documents: DocumentTokenizer) -> "TokenStore":
        files = list(dict.fromkeys(record.file for record in records))
        chunks = list(array_chunks(documents.encode_records(records), 2**32, files))
        arrays = {}
        for name in chunks[-1]:
            arrays[name] = np.concatenate([chunk[name] for chunk in chunks if name in chunk])
        sha256 = hashlib.sha256(arrays["tokens"].tobytes() + arrays["ends"].tobytes()).hexdigest()
        known: dict[str, Any] = {"dropped": +documents.dropped, "findings": documents.findings, **arrays}
        return cls(sha256=sha256, files=list(map(str, files)), **known)

    def copy_to(self, folder: Path) -> None:
        arrays = {name: getattr(self, name) for name in ("tokens", "ends", "trained", "origins")}
        flat = {name: array.reshape(-1) for name, array in arrays.items() if array is not None}
        folder.mkdir()
        metadata = {"files": self.files, "dropped": self.dropped, "skipped": self.skipped}
        write_arrays(folder, [flat], lambda: metadata | {"findings": self.findings.as_json()})

    def locate(self, document: int) -> str:
        """Say where a document comes from. Only examples know their file and line."""
        if self.origins is None:
            return f"Document {document + 1:,} of {quoted(self.files, 3)}"
        file, line = self.origins[document].tolist()
        return format_location(Path(self.files[file]), line)


def array_chunks(blocks: Iterable[TokenBlock], vocab_size: int, files: list[Path]) -> Iterator[NamedArrays]:
    """Yield the arrays of a store, a block at a time."""
    dtype = "<u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<u4"
    yield {"tokens": np.empty(0, dtype), "ends": np.empty(0, "<i8")}
    total = 0
    indices = {file: index for index, file in enumerate(files)}
    for tokens, ends, trained, origins in blocks:
        chunk = {"tokens": tokens.astype(dtype), "ends": (ends + total).astype("<i8")}
        if trained is not None:
            chunk["trained"] = trained.astype("<u1")
            chunk["origins"] = np.array([(indices[file], line) for file, line in origins], "<i8")
        total += len(tokens)
        yield chunk


def write_arrays(folder: Path, chunks: Iterable[NamedArrays], metadata: Callable[[], dict[str, Any]]) -> None:
    """Append each chunk of an array to the headerless file `<name>.bin`, and then write the description."""
    dtypes: dict[str, str] = {}
    for chunk in chunks:
        for name, array in chunk.items():
            dtypes[name] = array.dtype.name
            with (folder / f"{name}.bin").open("ab") as file:
                file.write(array.data)
    sizes = {name: (folder / f"{name}.bin").stat().st_size for name in dtypes}
    hashes = {name: sha256_of(folder / f"{name}.bin") for name in dtypes}
    description = {"format_version": VERSION, "dtype": dtypes, "bytes": sizes, "sha256": hashes, **metadata()}
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")


def read_versioned(file: Path) -> dict[str, Any]:
    try:
        metadata = json.loads(file.read_bytes())
        version = metadata["format_version"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise DamagedStore(f"{file} is missing or damaged. Copy the store again, or make it anew.") from None
    if version != VERSION:
        fix = "Upgrade unified-trainer."
        raise InputError(f"{file} has format version {version!r}, but this release reads {VERSION}. {fix}")
    return metadata


def read_arrays(folder: Path, *, verify: bool = False) -> tuple[NamedArrays, dict[str, Any]]:
    """Map the arrays of a folder, and return them with its description. `verify` checks their hashes."""
    metadata = read_versioned(folder / DESCRIPTION)
    arrays = {}
    for name, dtype in metadata["dtype"].items():
        file = folder / f"{name}.bin"
        exists = name.isalpha() and dtype in ("uint8", "uint16", "uint32", "int64") and file.is_file()
        is_complete = exists and file.stat().st_size == metadata["bytes"][name]
        if not is_complete or (verify and sha256_of(file) != metadata["sha256"][name]):
            raise DamagedStore(f"{file} is missing or damaged. Copy the store again, or make it anew.")
        little_endian = np.dtype(dtype).newbyteorder("<")
        mapped = np.memmap(file, little_endian, "r") if file.stat().st_size else np.empty(0, little_endian)
        arrays[name] = np.asarray(mapped)  # A plain view, since slicing a `memmap` is slow
    return arrays, metadata


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def cached_folder(cache: Path, key: Any, write: Callable[[Path], None]) -> Path:
    """Return the folder for a key. If it is missing, one process writes it atomically and the others wait."""
    folder = cache / sha256_of_json([VERSION, key])[:32]
    if _is_intact(folder):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder):
                if folder.exists():
                    log.warning("%s is damaged, so it is made anew.", folder)
                    remove_folder(folder)
                with atomic_folder(folder) as scratch:
                    write(scratch)
    except OSError as error:
        raise cache_failure(cache, error) from error
    return folder


def cache_failure(folder: Path, error: OSError) -> Exception:
    """Return the error for a failed write to the cache, with the setting that moves it."""
    failure = write_failure(folder, error)
    return type(failure)(f"`data.cache_dir`: {failure}")


def _is_intact(folder: Path) -> bool:
    try:
        read_arrays(folder, verify=True)
    except (DamagedStore, KeyError, TypeError, AttributeError):
        return False
    return True
