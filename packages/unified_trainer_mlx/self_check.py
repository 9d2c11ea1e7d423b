"""What `doctor --check` needs of MLX."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from unified_trainer.config.schema import Precision
from unified_trainer.kernels.wkv7 import paths_to_check
from unified_trainer.kernels.wkv7_reference import Wkv7Path
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer_mlx.kernels import wkv7


@contextmanager
def only_cpu() -> Iterator[None]:
    mx.set_default_device(mx.Device(mx.cpu))
    yield


def reset() -> None:
    mx.clear_cache()
    mx.reset_peak_memory()


def wkv7_paths(precision: Precision) -> dict[str, Wkv7Path | str]:
    dtype = PRECISIONS[precision]
    fp32_only = {} if precision == "fp32" else {"chunked": "it always computes in fp32"}
    why_not = partial(wkv7.why_unavailable, dtype=dtype, size=64)
    return paths_to_check(wkv7.paths_here(), why_not, partial(wkv7.solve, dtype)) | fp32_only
