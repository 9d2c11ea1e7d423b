"""What the core knows of the device on which a backend computes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    """One device. A run's devices are taken to be alike."""

    kind: str = "cpu"
    """`cpu`, `cuda`, `mps`, `metal` or `tpu`."""
    memory: int | None = None
    """The bytes that the framework may use on it. A CPU has none of its own."""
    has_bf16: bool = False
    """True for an accelerator that computes in bf16 without emulating it."""

    @property
    def shares_host_memory(self) -> bool:
        return self.kind in ("cpu", "mps", "metal")
