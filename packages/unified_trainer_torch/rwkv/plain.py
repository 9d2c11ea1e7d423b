"""WKV7 in plain torch: the reference, and the chunked form for where no kernel can be built."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unified_trainer.models.wkv7 import CHUNK, chunked_wkv7, scan_by_loop


def reference(inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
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


def chunked(inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    scan, steps = scan_by_loop(torch.stack, torch.unbind), torch.arange(CHUNK, device=state.device)
    y, state = chunked_wkv7(torch, scan, steps, [x.to(state.dtype) for x in inputs], state, reset)
    return y.to(inputs[0].dtype), state
