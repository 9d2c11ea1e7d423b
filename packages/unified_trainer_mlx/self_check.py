"""What `doctor --check` needs of MLX."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.kernels.wkv7_reference import Wkv7Path, Wkv7Problem
from unified_trainer.models.chunks import scan_by_loop
from unified_trainer.models.wkv7 import CHUNK, chunked_wkv7


@contextmanager
def only_cpu() -> Iterator[None]:
    mx.set_default_device(mx.Device(mx.cpu))
    yield


def reset() -> None:
    mx.clear_cache()
    mx.reset_peak_memory()


def wkv7_paths(precision: Precision) -> dict[str, Wkv7Path | str]:
    return {"chunked": _solve if precision == "fp32" else "it always computes in fp32"}


def _solve(problem: Wkv7Problem) -> list[Array]:
    def forward(*arrays: mx.array) -> tuple[mx.array, mx.array]:
        scan, resets = scan_by_loop(mx.stack, list), mx.array(problem.reset)
        return chunked_wkv7(mx, scan, mx.arange(CHUNK), arrays[:-1], arrays[-1], resets)

    inputs = [mx.array(x) for x in (*problem.inputs, problem.state)]
    outputs, gradients = mx.vjp(forward, inputs, [mx.array(problem.dy), mx.array(problem.d_state)])
    return [np.array(x) for x in (*outputs, *gradients)]
