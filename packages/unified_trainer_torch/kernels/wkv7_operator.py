"""`wkv7`, the recurrence of RWKV-7, and the paths that each device has for it."""

import functools
import operator
from importlib.util import find_spec

import torch
from torch import Tensor

from unified_trainer.kernels.wkv7 import Choice, asked_path, choose, why_no_kernel
from unified_trainer.models.wkv7 import MAX_W
from unified_trainer.utils.installation import pip_command
from unified_trainer_torch.kernels.native import type_name
from unified_trainer_torch.kernels.wkv7_paths import reference_error, run_path

CHUNKED_PATHS = ("triton", "chunked")
"""The paths that hold only for w up to `MAX_W`."""


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    *,
    reset: Tensor | None = None,
    clamped: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute `S = S diag(exp(-exp(w))) + (S a) b^T + v k^T` and `y = S r` for each head and token.

    Returns y and the last state, both differentiable. The six inputs and y are [rows, tokens, heads, head
    size]. The state is [rows, heads, value channel, key channel], zero by default, and fp32 unless the
    inputs are float64. y has the dtype of r, k, v, a and b, or autocast's; w is never rounded down to it.

    `reset` is a boolean [rows, tokens], true at each token that starts from a zero state.

    `clamped` promises that w is at most -0.5, as in the model. Without it, a path that works in chunks first
    reads the largest w, which waits for the device and breaks a compiled graph.
    """
    _check(r, {"w": w, "k": k, "v": v, "a": a, "b": b}, state, reset)
    rows, _, heads, size = r.shape
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (r, k, v, a, b)])
    if torch.is_autocast_enabled(r.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(r.device.type)
    state_dtype = torch.promote_types(dtype, torch.float32)
    shape = (rows, heads, size, size)
    state = r.new_zeros(shape, dtype=state_dtype) if state is None else state.to(state_dtype)
    inputs = [r.to(dtype), w, k.to(dtype), v.to(dtype), a.to(dtype), b.to(dtype)]
    if r.numel() == 0:
        return inputs[0].clone(), state.clone()
    size = operator.index(size)  # To `torch.compile`, a constant from here on
    path = select_path_name(r.device, dtype, size)
    if path in CHUNKED_PATHS and not clamped and w.max() > MAX_W:
        path = select_path_name(r.device, dtype, size, True)
    return run_path(path, inputs, state, reset)


def _check(r: Tensor, others: dict[str, Tensor], state: Tensor | None, reset: Tensor | None) -> None:
    """Check shapes and devices. The kernels take bare pointers, so nothing may reach them unchecked."""
    if r.ndim != 4 or not r.is_floating_point():
        raise ValueError(
            f"wkv7: `r` is {r.dtype} {list(r.shape)}. Give floats as [rows, tokens, heads, head size]."
        )
    rows, tokens, heads, size = r.shape
    shapes = {"state": (rows, heads, size, size), "reset": (rows, tokens)}
    for name, x in {**others, "state": state, "reset": reset}.items():
        shape = shapes.get(name, r.shape)
        if x is not None and (x.shape != shape or x.device != r.device):
            raise ValueError(
                f"wkv7: `{name}` is {list(x.shape)} on {x.device}, but `r` needs {list(shape)} on {r.device}."
            )
    if reset is not None and reset.dtype != torch.bool:
        raise ValueError(
            f"wkv7: `reset` is {reset.dtype}. Give booleans, true at each document's first token."
        )


def select_path(device: torch.device, dtype: torch.dtype, head_size: int, steep: bool = False) -> Choice:
    """Return the fastest path that works here. `steep` is for a w above `MAX_W`."""
    return _choose(device, dtype, head_size, steep, asked_path())


@torch.compiler.assume_constant_result
def select_path_name(device: torch.device, dtype: torch.dtype, head_size: int, steep: bool = False) -> str:
    """Return the name of the path that `select_path` gives, and log the choice once."""
    return select_path(device, dtype, head_size, steep).announce(type_name(dtype), device)


def kernel_paths(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return a device's kernels, the fastest first. Triton's is fast only where it can use tensor cores."""
    if device.type == "cuda":
        return ["triton", "cuda"] if dtype == torch.bfloat16 else ["cuda", "triton"]
    return ["cpu"] if device.type == "cpu" else []


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, size: int, steep: bool, only: str | None) -> Choice:
    paths = [*kernel_paths(device, dtype), "chunked", "reference"]
    return choose(paths, lambda path: why_unavailable(path, device, dtype, size, steep), only, device)


def why_unavailable(
    path: str, device: torch.device, dtype: torch.dtype, size: int, steep: bool = False
) -> str | None:
    """Return why a path cannot run, or None. A kernel is built and checked against the reference."""
    if steep and path in CHUNKED_PATHS:
        return "w is too large for chunks"
    if path in ("chunked", "reference"):
        return None
    if path == "triton" and find_spec("triton") is None:
        return f"Triton is not installed. Run `{pip_command('install', 'triton')}`"
    if path == "triton" and device.type == "cuda" and size == 128 and dtype != torch.bfloat16:
        return f"at head size {size}, only bf16 fits its shared memory"
    return why_no_kernel(lambda: reference_error(path, device, dtype, size), type_name(dtype), size)
