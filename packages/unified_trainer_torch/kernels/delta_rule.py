"""The gated delta rule, as a case of RWKV-7's recurrence where that has a kernel, and else in chunks."""

import logging

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.kernels.compilers import HEAD_SIZES
from unified_trainer.kernels.wkv7 import PATHS, asked_path, log_once
from unified_trainer.models.chunks import scan_by_loop
from unified_trainer.models.delta_net import CHUNK, chunked_delta_rule
from unified_trainer_torch.kernels.wkv7_operator import CHUNKED_PATHS, select_path
from unified_trainer_torch.kernels.wkv7_paths import run_path

_SMALLEST_DECAY = 1e-30
"""The least -g, of which the kernels take the logarithm."""


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, rate: Tensor, state: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return y and the last state, from fp32 inputs. `models.delta_net` has the formulas and the shapes."""
    (rows, _, heads, key_size), value_size = k.shape, v.shape[-1]
    if state is None:
        state = q.new_zeros(rows, heads, value_size, key_size)
    size = next((size for size in HEAD_SIZES if size >= max(key_size, value_size)), key_size)
    with torch.autocast(q.device.type, enabled=False):
        if (path := kernel_path(q.device, size)) is None:
            scan, steps = scan_by_loop(torch.stack, torch.unbind), torch.arange(CHUNK, device=q.device)
            return chunked_delta_rule(torch, scan, steps, (q, k, v, g, rate), state, reset)
        if (key_size, value_size) != (size, size):
            q, k, v = (F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
            state = F.pad(state, (0, size - key_size, 0, size - value_size))
        g, rate = g[..., None], rate[..., None]
        w = (-g).clamp(min=_SMALLEST_DECAY).log().expand_as(k)
        y, state = run_path(path, [q, w, k, v * rate, k * -g.exp(), k * rate], state, reset)
    return y[..., :value_size], state[..., :value_size, :key_size]


@torch.compiler.assume_constant_result
def kernel_path(device: torch.device, size: int) -> str | None:
    """Return a kernel that goes token by token, or None. WKV7's chunks cannot take a strong decay."""
    asked = asked_path()
    choice = None if asked in CHUNKED_PATHS else select_path(device, torch.float32, size, steep=True)
    if choice and choice.path != "reference":
        log_once(logging.INFO, f"The gated delta rule on {device} runs {PATHS[choice.path]} of WKV7.")
        return choice.path
    reasons = [why for path, why in choice.passed_over.items() if path not in CHUNKED_PATHS] if choice else []
    because = "".join(f"; no kernel, since {why}" for why in reasons)
    level = logging.WARNING if reasons and not asked else logging.INFO
    log_once(level, f"The gated delta rule on {device} runs {PATHS['chunked']}{because}.")
    return None
