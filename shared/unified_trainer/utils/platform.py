"""What this machine offers, and the one switch for machine-specific matrix products."""

import os
import shutil
import sys

FAST_MATMUL_ENV = "UNIFIED_TRAINER_FAST_MATMUL"
GET_A_COMPILER = "Install one, as with `apt install g++` or `xcode-select --install`, or name it in `CXX`"


def fast_matmul_allowed() -> bool:
    """Return whether a backend may replace its framework's CPU matrix product with a faster one."""
    return os.environ.get(FAST_MATMUL_ENV, "1").lower() not in ("0", "false", "no", "off")


def cxx_compiler() -> str | None:
    """Return the path of the C++ compiler, found as `torch.compile` finds it."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or default)
