"""Compiles a kernel on first use, and keeps it for later processes."""

import ctypes
import hashlib
import logging
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from unified_trainer.utils.files import atomic_file, sha256_of, write_atomically
from unified_trainer.utils.platform import CACHE_ENV, cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("csrc")


class Unavailable(Exception):
    """A kernel cannot be used. The message says why, and reads on from "since"."""


def load_library(command: Sequence[str], sources: Sequence[Path]) -> ctypes.CDLL:
    """Load the shared library that a compiler's command makes of the sources, building it if need be."""
    # The name hashes all that the library depends on, since machines may share a home folder.
    facts = [*command, _run([command[0], "--version"]), platform.machine(), *platform.libc_ver()]
    facts += [path.read_text(encoding="utf-8") for path in [*sources, *sorted(SOURCES.glob("*.h"))]]
    digest = hashlib.sha256("\0".join(facts).encode()).hexdigest()
    name = f"{sources[0].stem}-{digest[:20]}.so"
    cache = cache_folder() / "kernels"
    try:
        return _load_or_build(cache / name, command, sources)
    except OSError as error:
        log.warning("Cannot keep kernels in %s: %s. Set %s to another folder.", cache, error, CACHE_ENV)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _load_or_build(Path(folder, name), command, sources)
    except OSError as error:
        raise Unavailable(f"its library does not load: {error}") from error


def _load_or_build(path: Path, command: Sequence[str], sources: Sequence[Path]) -> ctypes.CDLL:
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # The system frees the lock of a process that dies.
            if not _is_intact(path):
                log.info("Compiling %s, once.", " and ".join(source.name for source in sources))
                with atomic_file(path) as scratch:
                    _run([*command, f"-I{SOURCES}", *map(str, sources), "-o", str(scratch)])
                write_atomically(path.with_suffix(".sha256"), sha256_of(path))
    return ctypes.CDLL(str(path))


def _is_intact(path: Path) -> bool:
    """Return whether a library matches its checksum. Loading a damaged one can kill the process."""
    checksum = path.with_suffix(".sha256")
    return path.is_file() and checksum.is_file() and checksum.read_bytes() == sha256_of(path).encode()


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=600,
            start_new_session=True,  # A signal to our process group is for the loop, which needs the kernel.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{command[0]} does not run: {error}") from error
    if done.returncode:
        log.debug("%s\n%s", " ".join(command), done.stderr)
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        raise Unavailable(f"{command[0]} failed: {reason}")
    return done.stdout
