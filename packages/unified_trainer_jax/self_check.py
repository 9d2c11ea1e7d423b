"""What `doctor --check` needs of JAX."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax

from unified_trainer.config.schema import Precision
from unified_trainer.kernels.wkv7 import paths_to_check
from unified_trainer.kernels.wkv7_reference import Wkv7Path
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer_jax.device import device_info
from unified_trainer_jax.kernels import wkv7


@contextmanager
def only_cpu() -> Iterator[None]:
    """Start no other platform. Unlike `jax.default_device`, this also decides `jax.default_backend`."""
    jax.config.update("jax_platforms", "cpu")
    yield


def reset() -> None:
    """Do nothing: JAX cannot reset its peak, and has no limit on programs."""


def wkv7_paths(precision: Precision) -> dict[str, Wkv7Path | str]:
    dtype = PRECISIONS[precision]
    fp32_only = {} if precision == "fp32" else {"chunked": "it always computes in fp32"}
    paths, why_not = wkv7.paths_on(device_info().kind), partial(wkv7.why_unavailable, dtype=dtype, size=64)
    return paths_to_check(paths, why_not, partial(wkv7.solve, dtype)) | fp32_only
