"""Finds this machine's accelerator without a framework, and without the network."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
"""The PCI ids of the TPUs. Google's network cards and disks have the same vendor."""
_OLDEST_CUDA = 12
"""The frameworks have no build for an earlier one."""


@dataclass(frozen=True)
class Accelerator:
    kind: Literal["NVIDIA GPU", "TPU", "Apple GPU"]
    cuda: int = 0
    """The newest major version of CUDA that an NVIDIA GPU's driver runs."""
    obstacle: str | None = None
    """Why no framework can use it, with the fix."""


@cache
def find_accelerator() -> Accelerator | None:
    if sys.platform == "darwin":
        return _apple_gpu(platform.machine(), platform.version())
    devices = _pci_devices()
    if any(vendor == _GOOGLE and device in _TPUS for vendor, device, _ in devices):
        return Accelerator("TPU")
    # WSL has one file for any maker's GPU, and Windows has none. There, only the driver tells.
    has_file = any(_ROOT.glob("dev/nvidia[0-9]*"))
    if (has_file or (_ROOT / "dev/dxg").exists() or os.name == "nt") and (cuda := _cuda_of_driver()):
        return Accelerator("NVIDIA GPU", cuda, _nvidia_obstacle(cuda))
    if has_file or any(vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS) for vendor, _, kind in devices):
        fix = "Install NVIDIA's driver, or start the container with `--gpus all`"
        return Accelerator("NVIDIA GPU", obstacle=f"no driver for it can be reached. {fix}")
    return None


def has_usable_cuda() -> bool:
    """Return whether this machine has an NVIDIA GPU with nothing in the way of using it."""
    accelerator = find_accelerator()
    return bool(accelerator and accelerator.cuda and not accelerator.obstacle)


def _apple_gpu(machine: str, kernel: str) -> Accelerator | None:
    """Return the GPU of Apple silicon. Under Rosetta, only the kernel's version names the real processor."""
    if machine == "arm64":
        return Accelerator("Apple GPU")
    if "ARM64" not in kernel:
        return None
    fix = "Make the environment again with a Python for arm64"
    return Accelerator("Apple GPU", obstacle=f"this Python is for x86, and runs under Rosetta. {fix}")


def _pci_devices() -> list[list[str]]:
    """Return the vendor, the id and the class of each PCI device that Linux lists."""
    devices = []
    for folder in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            devices.append([(folder / name).read_text().strip() for name in ("vendor", "device", "class")])
    return devices


def _cuda_of_driver() -> int:
    """Return the major version of CUDA that the driver's library reports, or 0. This starts no GPU."""
    number = ctypes.c_int()
    with suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000


def _nvidia_obstacle(cuda: int) -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not visible.strip().startswith(("GPU-", "MIG-", *"0123456789")):  # CUDA stops at the first bad entry.
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides it. Unset that"
    if cuda < _OLDEST_CUDA:
        return f"its driver runs only CUDA {cuda}. Update the driver"
    return None
