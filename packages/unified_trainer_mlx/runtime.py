"""Settings that must be made before MLX is imported.

MLX's Linux wheel bundles the reference BLAS, which is some thirty times slower than OpenBLAS. A library
that is loaded first, with its symbols global, takes its place.
"""

import ctypes
import functools
import os
import sys
from typing import NamedTuple

from unified_trainer.machine import FAST_MATMUL_SWITCH, fast_matmul_allowed

_OPENBLAS = "libopenblas.so.0"


class Blas(NamedTuple):
    name: str
    advice: str | None = None
    """How to get a faster one, if this one is slow by accident."""


@functools.cache
def prepare_mlx() -> Blas:
    """Returns the BLAS that MLX will use on the CPU."""
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Or fp32 products would use fewer bits on newer GPUs.
    if sys.platform != "linux":
        return Blas("Accelerate")
    if not fast_matmul_allowed():
        return Blas(f"MLX's own, since {FAST_MATMUL_SWITCH} is off")
    if "mlx.core" in sys.modules:
        return Blas("MLX's own", f"MLX was imported first. Import it later, or set LD_PRELOAD={_OPENBLAS}.")
    try:
        ctypes.CDLL(_OPENBLAS, mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return Blas(
            "MLX's own", "Install OpenBLAS, as with `apt install libopenblas0` or `dnf install openblas`."
        )
    return Blas("OpenBLAS")
