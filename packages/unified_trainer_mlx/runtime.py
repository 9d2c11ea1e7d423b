"""Settings that must be made before MLX is imported.

MLX's Linux wheel bundles the reference BLAS, which is some thirty times slower than OpenBLAS. If the
system has OpenBLAS, MLX is linked to that as it loads.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import mlx  # Only the folder: `mlx.core` is what loads the library.

from unified_trainer.kernels.compilers import VECTOR_FLAGS, cpu_vector_flags
from unified_trainer.utils.platform import FAST_MATMUL_ENV, fast_matmul_allowed
from unified_trainer_mlx.linking import load_with

_OPENBLAS = "libopenblas.so.0"
_CORE_ENV = "OPENBLAS_CORETYPE"
_CORES_WITH_SMALL_KERNELS = (b"skylakex", b"cooperlake", b"sapphirerapids")


class Blas(NamedTuple):
    name: str
    advice: str | None = None
    """How to get a faster one, if this one is slow by accident."""


@functools.cache
def prepare_mlx() -> Blas:
    """Set MLX up, and return the BLAS that it will use on the CPU."""
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Or fp32 products would use fewer bits on newer GPUs.
    if sys.platform != "linux":
        return Blas("Accelerate")
    if not fast_matmul_allowed():
        return Blas(f"MLX's own, since {FAST_MATMUL_ENV} is off")
    if "mlx.core" in sys.modules:
        return Blas(
            "MLX's own",
            "MLX was imported first. Import `Trainer` from unified_trainer_mlx before it, or set "
            f"LD_PRELOAD={_OPENBLAS}.",
        )
    library = next((path for folder in mlx.__path__ for path in Path(folder).glob("lib/libmlx.so")), None)
    if library is None:
        return Blas("the one that MLX was built with")
    try:
        with _widest_openblas_kernels():
            load_with(library, _OPENBLAS)
    except OSError as error:
        fix = "Install it, as with `apt install libopenblas0` or `dnf install openblas`."
        return Blas("MLX's own", f"OpenBLAS did not load ({error}). {fix}")
    return Blas("OpenBLAS")


@contextmanager
def _widest_openblas_kernels() -> Iterator[None]:
    """Make OpenBLAS use AVX-512 where there is that. On a CPU newer than itself, it would not."""
    if _CORE_ENV in os.environ or cpu_vector_flags() != VECTOR_FLAGS["AVX512"]:
        yield
        return
    os.environ[_CORE_ENV] = "SkylakeX"
    try:
        yield
    finally:
        del os.environ[_CORE_ENV]


@functools.cache
def has_small_kernels() -> bool:
    """Return whether MLX's BLAS has its own kernels for small products, as OpenBLAS does with AVX-512."""
    if prepare_mlx().name != "OpenBLAS":
        return False
    core_name = ctypes.CDLL(_OPENBLAS).openblas_get_corename
    core_name.restype = ctypes.c_char_p
    return core_name().lower() in _CORES_WITH_SMALL_KERNELS
