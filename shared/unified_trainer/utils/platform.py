"""What this machine offers: a cache for what can be made again, a compiler, and fast matrix products."""

import logging
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger(__name__)

CACHE_ENV = "UNIFIED_TRAINER_CACHE"
FAST_MATMUL_ENV = "UNIFIED_TRAINER_FAST_MATMUL"
GET_A_COMPILER = "Install one, as with `apt install g++` or `xcode-select --install`, or name it in `CXX`"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_ENV) or user_cache_path("unified-trainer"))


def compile_cache_dir(framework: str) -> Path | None:
    """Return a folder for a framework's compilation cache, or None if it cannot be written."""
    folder = cache_folder() / "compiled" / framework
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    log.warning("Cannot keep compiled programs in %s. Set %s to another folder.", folder, CACHE_ENV)
    return None


def fast_matmul_allowed() -> bool:
    """Return whether a backend may replace its framework's CPU matrix product with a faster one."""
    return os.environ.get(FAST_MATMUL_ENV, "1").lower() not in ("0", "false", "no", "off")


def cxx_compiler() -> str | None:
    """Return the path of the C++ compiler, found as `torch.compile` finds it."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or default)


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def thread_count() -> int:
    """Return the number of threads for a kernel: `OMP_NUM_THREADS`, which launchers set, or all cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else core_count()
