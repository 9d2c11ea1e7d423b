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

    def why_not(path: str) -> str | None:
        if path == "chunked" and precision != "fp32":
            return "it always computes in fp32"
        return wkv7.why_unavailable(path, dtype, 64)

    return paths_to_check(wkv7.paths_on(device_info().kind), why_not, partial(wkv7.solve, dtype))
