"""What JAX holds in memory besides a run's state."""

from dataclasses import replace

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint
from unified_trainer_jax.layers.dispatch import DENSE_TOKENS


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    common = Footprint(
        passing=0.5,
        differentiates_recurrence=True,
        dense_tokens=DENSE_TOKENS,
        gradient_copies=1,  # A call of its own adds a micro-batch's gradients to the sums.
        trims_rows=False,
    )
    if device.kind != "cpu":  # The size that it reports leaves out what the driver takes.
        return common
    # A CPU's compiler fuses little, and shares the memory with the run.
    return replace(common, passing=1, reuses_activations=0.5, overhead=150 * MIB, overhead_per_tensor=2 * MIB)
