"""What JAX holds in memory besides a run's state."""

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    return Footprint(overhead=100 * MIB, differentiates_recurrence=True)
