"""What `doctor --check` needs of torch."""

from functools import partial

import torch

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.kernels.wkv7 import paths_to_check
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
    device, dtype = best_device(), DTYPES[precision]
    paths, why_not = (
        [*kernel_paths(device, dtype), "chunked"],
        partial(why_unavailable, device=device, dtype=dtype, size=64),
    )
    return paths_to_check(paths, why_not, partial(_solve, dtype))


def _solve(dtype: torch.dtype, path: str, problem: Wkv7Problem) -> list[Array]:
    moved = partial(to_device, device=best_device())
    inputs = [moved(x).to(dtype).requires_grad_() for x in problem.inputs]
    state = moved(problem.state).requires_grad_()
    with true_fp32():
        outputs = run_path(path, inputs, state, moved(problem.reset))
        upstream = moved(problem.dy).to(dtype), moved(problem.d_state)
        gradients = torch.autograd.grad(outputs, [*inputs, state], upstream)
    return [to_host(x) for x in (*outputs, *gradients)]
