"""What torch holds in memory besides a run's state."""

from dataclasses import replace

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint, suits_rwkv7_kernels
from unified_trainer_torch.cpu_matmul import has_own_products

_CUDA_CONTEXT = 768 * MIB
"""CUDA's context and the workspaces of cuBLAS, which the allocator does not count."""


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    # The loss sums a head's gradient, adds each chunk's, and scales the sum.
    common = Footprint(overhead=25 * MIB, imports_torch=True, head_copies=2)
    is_library = config.model.type == "transformers"
    recomputes_inputs = not is_library and config.model.lora and not config.model.lora.dropout  # Adapters do.
    if device.kind == "cpu":
        if suits_rwkv7_kernels(config) and config.training.jit_compile is not True:
            return replace(common, is_fused=True, passing=0.2, reuses_activations=0.5)
        if not is_library and config.training.resolved_precision == "fp32" and has_own_products():
            return replace(common, inputs=0 if recomputes_inputs else 1)  # `buffers.empty` leaves no holes.
        # glibc cannot put an aligned tensor into the hole of an equal one, so much of what is freed stays.
        inputs = 0.6 if recomputes_inputs else 1
        return replace(common, inputs=inputs, passing=0.55, reuses_activations=0.5, recomputed=0.25)
    # Transformers' layers are plain autograd, unless they are compiled.
    common = replace(common, inputs=0 if recomputes_inputs else 1, passing=0.5 if is_library else 0)
    if device.kind == "cuda":
        return replace(common, overhead=_CUDA_CONTEXT)
    # MPS attends in blocks of 512 queries, with three arrays of scores, and has no kernel for a recurrence.
    return replace(common, score_rows=3 * 512, differentiates_recurrence=True)
