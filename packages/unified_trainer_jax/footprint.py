"""What JAX holds in memory besides a run's state."""

from dataclasses import replace

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint, suits_rwkv7_kernels
from unified_trainer.utils.platform import fast_matmul_allowed
from unified_trainer_jax.layers.dispatch import DENSE_TOKENS


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    is_fusable = suits_rwkv7_kernels(config) and device.kind in ("cpu", "cuda")
    common = Footprint(
        passing=0.5,
        differentiates_recurrence=not is_fusable,
        dense_tokens=DENSE_TOKENS,
        gradient_copies=1,  # A call of its own adds a micro-batch's gradients to the sums.
        trims_rows=False,
    )
    if device.kind != "cpu":  # The size that it reports leaves out what the driver takes.
        return common
    # A CPU's compiler fuses little, and shares the memory with the run.
    common = replace(common, reuses_activations=0.5, overhead=150 * MIB)
    if is_fusable:  # The kernels leave it little to compile.
        return replace(common, is_fused=True, passing=0, overhead_per_tensor=MIB // 2)
    if (
        fast_matmul_allowed() and config.training.resolved_precision != "fp16"
    ):  # Norms and gates have kernels.
        return replace(common, passing=0.4, overhead_per_tensor=MIB)
    return replace(common, passing=1, overhead_per_tensor=2 * MIB)
