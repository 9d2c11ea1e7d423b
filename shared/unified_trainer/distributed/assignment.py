"""Which devices one process has, and which rows of a global batch it reads."""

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

    def micro_batches(self, rows: int, rows_per_device: int) -> tuple[list[slice], int]:
        """Return this process's slices of a global batch, and the size to which each is padded.

        All processes get equally many, of one size, so a batch need not divide by the devices.
        """
        per_device = min(rows_per_device, -(-rows // self.devices))
        size = self.local * per_device
        starts = (start + self.first * per_device for start in range(0, rows, self.devices * per_device))
        return [slice(min(start, rows), min(start + size, rows)) for start in starts], size


SINGLE_DEVICE = DeviceAssignment()
