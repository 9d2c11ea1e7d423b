"""The token store: a source's documents, tokenized once and memory-mapped. This is a stored format."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from unified_trainer.data.findings import Findings
from unified_trainer.data.readers.base import place_of
from unified_trainer.data.tokenizing.documents import Block, Documents
from unified_trainer.utils.errors import InputError, listed, write_failure
from unified_trainer.utils.files import atomic_folder, remove_folder, sha256_of

log = logging.getLogger(__name__)

VERSION = 1
DESCRIPTION = "arrays.json"


class DamagedStore(InputError):
    pass


@dataclass(frozen=True)
class TokenStore:
    tokens: NDArray[Any]
    ends: NDArray[Any]
    """Of each document, in `tokens`."""
    sha256: str
    """Of the tokens alone if they are one plain document, and else also of where they end and which train."""
    trained: NDArray[Any] | None = None
    origins: NDArray[Any] | None = None
    """With `trained`, for each document its file's place in `files`, and its line."""
    files: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    """Records, by reason."""
    skipped: dict[str, int] = field(default_factory=dict)
    """What was no record."""
    findings: Findings = field(default_factory=Findings)
    check: Callable[[], None] = lambda: None
    """Raises if the tokens lie in a user's file that has changed."""

    @classmethod
    def open(cls, folder: Path, *, verify: bool = False) -> "TokenStore":
        arrays, facts = read_arrays(folder, verify=verify)
        digests = [facts["sha256"][name] for name in ("tokens", "ends", "trained") if name in arrays]
        is_one_text = len(arrays["ends"]) == 1 and "trained" not in arrays
        sha256 = digests[0] if is_one_text else hashlib.sha256("".join(digests).encode()).hexdigest()
        known = {name: facts[name] for name in ("files", "dropped", "skipped")}
        known["findings"] = Findings.from_json(facts.get("findings", {}))
        origins = arrays["origins"].reshape(-1, 2) if "origins" in arrays else None
        return cls(arrays["tokens"], arrays["ends"], sha256, arrays.get("trained"), origins, **known)

    @classmethod
    def in_memory(cls, blocks: Iterable[Block], files: list[Path], documents: Documents) -> "TokenStore":
        parts = list(_parts(blocks, "<u4", files))
        arrays = {name: np.concatenate([part[name] for part in parts if name in part]) for name in parts[-1]}
        sha256 = hashlib.sha256(arrays["tokens"].tobytes() + arrays["ends"].tobytes()).hexdigest()
        names, trained, origins = list(map(str, files)), arrays.get("trained"), arrays.get("origins")
        origins = origins if origins is None else origins.reshape(-1, 2)
        tokens, ends, dropped = arrays["tokens"], arrays["ends"], +documents.dropped
        return cls(tokens, ends, sha256, trained, origins, names, dropped, {}, documents.findings)

    def copy_to(self, folder: Path) -> None:
        arrays = {name: getattr(self, name) for name in ("tokens", "ends", "trained", "origins")}
        flat = {name: array.reshape(-1) for name, array in arrays.items() if array is not None}
        parts = (
            {name: array[at : at + 2**24]}
            for name, array in flat.items()
            for at in range(0, len(array), 2**24)
        )
        folder.mkdir()
        facts = {"files": self.files, "dropped": self.dropped, "skipped": self.skipped}
        write_arrays(folder, parts, lambda: facts | {"findings": self.findings.as_json()})

    def place_of(self, document: int) -> str:
        """Say where a document comes from. Only examples know their file and line."""
        if self.origins is None:
            return f"Document {document + 1:,} of {listed(self.files, 3)}"
        file, line = self.origins[document].tolist()
        return place_of(Path(self.files[file]), line)

    def named(self, files: list[Path]) -> "TokenStore":
        """The same content may lie elsewhere now."""
        return replace(self, files=list(map(str, files)))


def write_store(
    folder: Path,
    blocks: Iterable[Block],
    vocabulary: int,
    files: list[Path],
    counts: Callable[[], dict[str, Any]],
) -> None:
    dtype = "<u1" if vocabulary <= 2**8 else "<u2" if vocabulary <= 2**16 else "<u4"
    write_arrays(
        folder, _parts(blocks, dtype, files), lambda: {"files": [file.name for file in files], **counts()}
    )


def _parts(blocks: Iterable[Block], dtype: str, files: list[Path]) -> Iterable[dict[str, NDArray[Any]]]:
    yield {"tokens": np.empty(0, dtype), "ends": np.empty(0, "<i8")}
    total, places = 0, {file: at for at, file in enumerate(files)}
    for tokens, ends, trained, origins in blocks:
        part = {"tokens": tokens.astype(dtype), "ends": (ends + total).astype("<i8")}
        if trained is not None:
            part["trained"] = trained.astype("<u1")
            part["origins"] = np.array([(places[file], line) for file, line in origins], "<i8")
        total += len(tokens)
        yield part


def write_arrays(
    folder: Path, parts: Iterable[Mapping[str, NDArray[Any]]], facts: Callable[[], dict[str, Any]]
) -> None:
    """Each array is the headerless file `<name>.bin`, which grows part by part."""
    files: dict[str, Any] = {}
    digests: dict[str, Any] = {}
    types: dict[str, str] = {}
    with ExitStack() as stack:
        for part in parts:
            for name, array in part.items():
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
                    digests[name], types[name] = hashlib.sha256(), array.dtype.name
                files[name].write(data := array.tobytes())
                digests[name].update(data)
        sizes = {name: file.tell() for name, file in files.items()}
    hashes = {name: digest.hexdigest() for name, digest in digests.items()}
    described = {"format_version": VERSION, "dtype": types, "bytes": sizes, "sha256": hashes, **facts()}
    (folder / DESCRIPTION).write_text(json.dumps(described, indent=1) + "\n", encoding="utf-8")


def read_versioned(file: Path) -> dict[str, Any]:
    try:
        facts = json.loads(file.read_bytes())
        version = facts["format_version"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise DamagedStore(f"{file} is missing or damaged. Copy the store again, or make it anew.") from None
    if version != VERSION:
        raise InputError(
            f"{file} has format version {version!r}, but this release reads {VERSION}. Upgrade "
            "unified-trainer."
        )
    return facts


def read_arrays(folder: Path, *, verify: bool = False) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    facts, arrays = read_versioned(folder / DESCRIPTION), {}
    for name, dtype in facts["dtype"].items():
        file = folder / f"{name}.bin"
        is_whole = name.isalpha() and dtype in ("uint8", "uint16", "uint32", "int64") and file.is_file()
        if not (is_whole and file.stat().st_size == facts["bytes"][name]) or (
            verify and sha256_of(file) != facts["sha256"][name]
        ):
            raise DamagedStore(f"{file} is missing or damaged. Copy the store again, or make it anew.")
        little = np.dtype(dtype).newbyteorder("<")
        # A plain view, since slicing a `memmap` is slow.
        arrays[name] = (
            np.asarray(np.memmap(file, little, "r")) if facts["bytes"][name] else np.empty(0, little)
        )
    return arrays, facts


def cached(cache: Path, key: Any, write: Callable[[Path], None]) -> Path:
    """The folder for a key. Of several processes one writes it, whole or not at all, and the others wait."""
    folder = cache / hashlib.sha256(json.dumps([VERSION, key], sort_keys=True).encode()).hexdigest()[:32]
    if _is_whole(folder):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                if folder.exists():
                    log.warning("%s is damaged, so it is made anew.", folder)
                    remove_folder(folder)
                with atomic_folder(folder) as scratch:
                    write(scratch)
    except OSError as error:
        failure = write_failure(cache, error)
        raise type(failure)(f"`data.cache_dir`: {failure}") from error
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        read_arrays(folder, verify=True)
    except (DamagedStore, KeyError, TypeError, AttributeError):
        return False
    return True
