"""fla-core's chunked torch operator behind the signature of `wkv7`."""

import runpy
from importlib.metadata import distribution

from torch import Tensor

# By its path, since importing the package needs Triton and a GPU.
_FILE = distribution("fla-core").locate_file("fla/ops/generalized_delta_rule/dplr/naive.py")
_chunkwise = runpy.run_path(str(_FILE))["dplr_chunkwise"]


def fla_chunked(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """It wants heads before tokens and the log of the decay, and divides r by the root of the head size."""
    inputs = (x.transpose(1, 2) for x in (r * r.shape[-1] ** 0.5, k, v, a, b, -w.exp()))
    return _chunkwise(*inputs, chunk_size=16)[0].transpose(1, 2)
