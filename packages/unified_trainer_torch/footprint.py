"""What torch holds in memory besides a run's state."""

from dataclasses import replace

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint

_CUDA_CONTEXT = 768 * MIB
"""CUDA's context and the workspaces of cuBLAS, which the allocator does not count."""


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    # The loss sums a head's gradient, adds each chunk's, and scales the sum.
    common = Footprint(overhead=25 * MIB, imports_torch=True, head_copies=2)
    if device.kind == "cpu":
        # glibc cannot put an aligned tensor into the hole of an equal one, so much of what is freed stays.
        return replace(common, passing=0.6, reuses_activations=0.5, recomputed=0.2)
    if config.model.type == "transformers":  # Its layers are plain autograd, unless they are compiled.
        common = replace(common, passing=0.5)
    elif config.model.lora and not config.model.lora.dropout:  # An adapter computes its input again.
        common = replace(common, inputs=0)
    if device.kind == "cuda":
        return replace(common, overhead=_CUDA_CONTEXT)
    # MPS attends in blocks of 512 queries, with three arrays of scores, and has no kernel for a recurrence.
    return replace(common, score_rows=3 * 512, differentiates_recurrence=True)
