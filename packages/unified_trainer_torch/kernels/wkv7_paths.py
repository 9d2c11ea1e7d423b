"""The implementations of WKV7: two in plain torch, and the kernels as one registered operator.

Autograd and `torch.compile` know that operator. `reference_error` checks any path against the definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.kernels.wkv7 import saved_states
from unified_trainer.models.chunks import scan_by_loop
from unified_trainer.models.wkv7 import CHUNK, chunked_wkv7
from unified_trainer_torch.device import true_fp32
from unified_trainer_torch.kernels.native import Library, cpu_kernels, cuda_kernels

Outputs = tuple[Tensor, Tensor]
"""The output y, and the last state."""


def _triton_kernels(r: Tensor) -> Library:
    from unified_trainer_torch.kernels import wkv7_triton

    return wkv7_triton.call


KERNELS: dict[str, Callable[[Tensor], Library]] = {
    "cpu": lambda r: cpu_kernels(r.shape[-1], r.dtype),
    "cuda": lambda r: cuda_kernels(r.shape[-1], r.dtype, r.device),
    "triton": _triton_kernels,
}
"""Each path's function from an input r to its library. All take the arguments of `wkv7.h`."""


def run_path(path: str, inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> Outputs:
    with torch.autocast(state.device.type, enabled=False):
        if path == "reference":
            return reference(inputs, state, reset)
        if path == "chunked":
            return chunked(inputs, state, reset)
        return run_kernel(path, inputs, state, reset)


def reference(inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> Outputs:
    """Compute the recurrence by its definition, one token at a time."""
    outputs = []
    for t, (r, w, k, v, a, b) in enumerate(zip(*(x.to(state.dtype).unbind(1) for x in inputs), strict=True)):
        if reset is not None:
            state = state.masked_fill(reset[:, t, None, None, None], 0)
        decay = torch.exp(-torch.exp(w))
        removed = state @ a[..., None]
        state = state * decay[..., None, :] + removed * b[..., None, :] + v[..., None] * k[..., None, :]
        outputs.append((state @ r[..., None]).squeeze(-1))
    return torch.stack(outputs, 1).to(inputs[0].dtype), state


def chunked(inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> Outputs:
    """Compute the recurrence in chunks, for where no kernel can be built."""
    scan, steps = scan_by_loop(torch.stack, torch.unbind), torch.arange(CHUNK, device=state.device)
    y, state = chunked_wkv7(torch, scan, steps, [x.to(state.dtype) for x in inputs], state, reset)
    return y.to(inputs[0].dtype), state


def run_kernel(path: str, inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> Outputs:
    """Run a path's kernel. w goes in as fp32, since exp(-exp(w)) would magnify its rounding."""
    dtype = inputs[0].dtype
    inner = torch.float32 if path == "cpu" and dtype == torch.float16 else dtype
    r, w, k, v, a, b = (x.to(torch.float32 if index == 1 else inner) for index, x in enumerate(inputs))
    save = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, state))
    y, state, _ = _forward(r, w, k, v, a, b, reset, state, path, save)
    return y.to(dtype), state


def _empty_like(*tensors: Tensor) -> list[Tensor]:
    return [torch.empty_like(x, memory_format=torch.contiguous_format) for x in tensors]


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def _allocate_outputs(r: Tensor, state: Tensor, path: str, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    y, end_state = _empty_like(r, state)
    if save and path == "triton":
        from unified_trainer_torch.kernels import wkv7_triton

        return y, end_state, wkv7_triton.empty_saved(r)
    return y, end_state, state.new_empty(saved_states(*r.shape) if save else 0)


@torch.library.custom_op("unified_trainer::wkv7", mutates_args=())
def _forward(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, reset: Tensor | None,
    state: Tensor, path: str, save: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    y, end_state, saved = _allocate_outputs(r, state, path, save)
    inputs = _contiguous(r, w, k, v, a, b, reset, state)
    KERNELS[path](r)("wkv7_forward", *r.shape[:3], *inputs, y, end_state, saved if save else None)
    return y, end_state, saved


@torch.library.custom_op("unified_trainer::wkv7_backward", mutates_args=())
def _backward(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, reset: Tensor | None,
    saved: Tensor, dy: Tensor, d_end_state: Tensor, path: str,
) -> list[Tensor]:  # fmt: skip
    if not saved.numel():
        raise RuntimeError("wkv7 saved no states, since none of its inputs seemed to need a gradient.")
    gradients = _empty_like(r, w, k, v, a, b, d_end_state)
    inputs = _contiguous(r, w, k, v, a, b, reset, saved, dy, d_end_state)
    scratch = torch.empty_like(gradients[1]) if path == "cuda" else None
    KERNELS[path](r)("wkv7_backward", *r.shape[:3], *inputs, *gradients, scratch)
    return gradients


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, state, ctx.path, _ = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.state_shape = state.shape
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # Or autograd would fill a gradient for the saved states.


def _differentiate(ctx: Any, dy: Tensor | None, d_end_state: Tensor | None, _: None) -> tuple[Any, ...]:
    r, w, *_ = tensors = ctx.saved_tensors
    dy = torch.zeros_like(r) if dy is None else dy
    d_end_state = w.new_zeros(ctx.state_shape) if d_end_state is None else d_end_state
    *gradients, d_state = _backward(*tensors, dy, d_end_state, ctx.path)
    return *gradients, None, d_state, None, None


_forward.register_fake(lambda r, *rest: _allocate_outputs(r, *rest[-3:]))
_backward.register_fake(lambda *inputs: _empty_like(*inputs[:6], inputs[-2]))
_forward.register_autograd(_differentiate, setup_context=_setup_context)


def random_inputs(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Return r, w, k, v, a and b, in the ranges that the model gives them."""
    generator = torch.Generator(device).manual_seed(0)
    r, z, k, v, key, gate = (
        torch.randn(*shape, generator=generator, dtype=torch.float32, device=device) for _ in range(6)
    )
    unit = F.normalize(key, dim=-1)
    inputs = (r, F.logsigmoid(3 * z) - 0.5, k, v, -unit, unit * gate.sigmoid())
    return [x.to(dtype).requires_grad_() for x in inputs]


def reference_error(
    path: str, device: torch.device, dtype: torch.dtype, size: int, tokens: int = 37
) -> float:
    """Return the worst relative error of outputs and gradients, with and without resets and saved states."""
    errors = []
    with true_fp32():
        inputs = random_inputs((2, tokens, 2, size), dtype, device)
        state, d_state = random_inputs((2, 2, size, size), torch.float32, device)[2:4]
        for reset in (None, torch.arange(2 * tokens, device=device).view(2, -1) % 23 == 20):
            results = []
            for name in (path, "reference"):
                outputs = run_path(name, inputs, state, reset)
                upstream = (inputs[0].flip(1), d_state)
                gradients = torch.autograd.grad(outputs, [*inputs, state], upstream)
                with torch.no_grad():
                    results.append([*outputs, *gradients, *run_path(name, inputs, state, reset)])
            errors += [(x.float() - y).abs().max() / y.abs().max() for x, y in zip(*results, strict=True)]
        return torch.stack(errors).max().item()
