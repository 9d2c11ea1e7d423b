"""What `doctor --check` needs of torch."""

from functools import partial

import torch

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.kernels.wkv7 import FAILED
from unified_trainer.kernels.wkv7_reference import Wkv7Path, Wkv7Problem
from unified_trainer_torch.device import DTYPES, best_device, to_device, to_host, true_fp32
from unified_trainer_torch.kernels.wkv7_operator import kernel_paths, why_unavailable
from unified_trainer_torch.kernels.wkv7_paths import run_path


def reset() -> None:
    torch.compiler.reset()  # After eight programs for one function, torch would run it uncompiled.
    if best_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif best_device().type == "mps":
        torch.mps.empty_cache()


def wkv7_paths(precision: Precision) -> dict[str, Wkv7Path | str]:
    """Return each path, also a kernel that has failed its trial, which training would pass over."""
    device, dtype = best_device(), DTYPES[precision]
    paths: dict[str, Wkv7Path | str] = {}
    for name in (*kernel_paths(device, dtype), "chunked"):
        reason = why_unavailable(name, device, dtype, 64)
        paths[name] = reason if reason and not reason.startswith(FAILED) else partial(_solve, name, dtype)
    return paths


def _solve(path: str, dtype: torch.dtype, problem: Wkv7Problem) -> list[Array]:
    moved = partial(to_device, device=best_device())
    inputs = [moved(x).to(dtype).requires_grad_() for x in problem.inputs]
    state = moved(problem.state).requires_grad_()
    with true_fp32():
        outputs = run_path(path, inputs, state, moved(problem.reset))
        upstream = moved(problem.dy).to(dtype), moved(problem.d_state)
        gradients = torch.autograd.grad(outputs, [*inputs, state], upstream)
    return [to_host(x) for x in (*outputs, *gradients)]
