"""Which devices one process has, and which rows of a global batch it reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceAssignment:
    """Of `devices` in all, the process has `own`, from number `first` on."""

    devices: int = 1
    first: int = 0
    local: int = 1
    sharded: bool = False
    """Whether each device holds only its slices of the state."""

    def micro_batches(self, rows: int, at_a_time: int) -> tuple[list[slice], int]:
        """Its micro-batches of so many rows, and the size to which each is filled up.

        All processes get equally many, of one size, so a batch need not divide by the devices.
        """
        each = min(at_a_time, -(-rows // self.devices))
        starts = (start + self.first * each for start in range(0, rows, self.devices * each))
        return [
            slice(min(start, rows), min(start + self.local * each, rows)) for start in starts
        ], self.local * each


SINGLE_DEVICE = DeviceAssignment()
