"""Atomic writes: a file or a folder appears complete or not at all, also after a power cut."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    is_windows = sys.platform == "win32"  # It flushes only handles that are open for writing, and no folders.
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There `fsync` leaves the data in the drive's own cache.
            import fcntl

            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def scratch_path(path: Path) -> Path:
    """Return the name that `path` has while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def replaced_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def restore_replaced_folder(path: Path) -> None:
    """Put the earlier folder back if a kill came between the two moves of `atomic_folder`."""
    if path.name and not path.exists() and replaced_path(path).is_dir():
        replaced_path(path).rename(path)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield an empty file to fill, and give it the name `path` once all of it is on the disk."""
    scratch = scratch_path(path)
    try:
        scratch.write_bytes(b"")
        mode = scratch.stat().st_mode
        yield scratch
        if scratch.stat().st_mode & 0o066 != mode & 0o066:  # safetensors makes its files private.
            scratch.chmod(mode)
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def atomic_folder(path: Path, *, replace: bool = False, keep: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, and give it the name `path` once all of it is on the disk.

    Folders cannot be swapped in one move, so one that is replaced lies at `replaced_path` for a moment.
    What it holds under the names in `keep` is in the new one too.
    """
    scratch = scratch_path(path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        # safetensors makes its files private, whatever the umask says; the new folder shows the umask.
        file_mode = scratch.stat().st_mode & 0o666
        for file in scratch.rglob("*"):
            if file.is_file():
                file.chmod(file_mode)
            sync(file)
        if keep:
            skip = {os.fspath(path): [entry.name for entry in path.iterdir() if entry.name not in keep]}
            shutil.copytree(
                path, scratch, True, lambda folder, _: skip.get(folder, ()), link_or_copy, dirs_exist_ok=True
            )
        sync(scratch)
        if replace and path.is_dir():
            shutil.rmtree(replaced_path(path), ignore_errors=True)
            path.rename(replaced_path(path))
        scratch.rename(path)
        sync(path.parent)
        if replace:
            shutil.rmtree(replaced_path(path), ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: str, target: str) -> None:
    """Hard-link a file if possible, so that whoever has it open goes on writing to the one that stays."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def remove_folder(path: Path) -> None:
    """Remove a folder so that a kill half-way leaves nothing under its name."""
    scratch = path.rename(scratch_path(path))
    if scratch.is_symlink():
        scratch.unlink()
    else:
        shutil.rmtree(scratch)
