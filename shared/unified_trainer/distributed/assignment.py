"""Which devices one process has, and which rows of a global batch it reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceAssignment:
    """The devices of one process: numbers `first` to `first + local - 1` of the run's `devices`."""

    devices: int = 1
    first: int = 0
    local: int = 1
    shard_size: int = 1
    """The number of consecutive devices that hold one copy of the state between them."""

    @property
    def sharded(self) -> bool:
        return self.shard_size > 1

    @property
    def groups(self) -> int:
        """The number of copies of the state."""
        return self.devices // self.shard_size

    @property
    def shards(self) -> range:
        """The shortest run of shards, numbered within a group, that has those of this process's devices."""
        own = [device % self.shard_size for device in range(self.first, self.first + self.local)]
        return range(min(own), max(own) + 1)

    def micro_batches(self, rows: int, rows_per_device: int) -> tuple[list[slice], int]:
        """Return this process's slices of a global batch, and the size to which each is padded.

        All processes get equally many, of one size, so a batch need not divide by the devices.
        """
        per_device = min(rows_per_device, -(-rows // self.devices))
        size = self.local * per_device
        starts = (start + self.first * per_device for start in range(0, rows, self.devices * per_device))
        return [slice(min(start, rows), min(start + size, rows)) for start in starts], size


SINGLE_DEVICE = DeviceAssignment()


def is_multiplied(shape: Sequence[int], width: int) -> bool:
    """Return whether a built-in block's tensor is a matrix, which may be gathered in the run's precision.

    One with no more elements than the model is wide is a vector, laid out by heads, and is used in fp32. So
    are a convolution's filters, [channels, 1, size], unlike the stacked matrices of experts.
    """
    return (len(shape) == 2 or (len(shape) == 3 and shape[1] > 1)) and math.prod(shape) > width
