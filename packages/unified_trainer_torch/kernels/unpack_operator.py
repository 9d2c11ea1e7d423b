"""`unpack`, which decodes the rows of a packed matrix, and the choice of its path."""

import functools
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from unified_trainer.kernels.trial import why_not_trusted
from unified_trainer.utils.installation import pip_command
from unified_trainer_torch.kernels.unpack_paths import PATHS, Packing, format_of, is_exact

_warn_once = functools.cache(logging.getLogger("unified_trainer.torch").warning)

KERNELS = {"cuda": "triton", "cpu": "cpu"}
"""The path of each kind of device that has a kernel."""
_NAMES = {"triton": "the Triton kernel", "cpu": "the C++ kernel", "reference": "torch's own operators"}


def unpack(rows: Tensor, packing: Packing, out: Tensor) -> Tensor:
    """Decode [rows, bytes] into `out`, which is [rows, columns] in fp32, bf16 or fp16, and return that."""
    columns = format_of(packing).columns(rows.shape[1])
    # The kernels take bare pointers, so nothing may reach them unchecked.
    assert rows.dtype == torch.uint8 and rows.device == out.device
    assert out.shape == (len(rows), columns) and out.is_contiguous()
    if len(rows):
        PATHS[select_path(rows.device, packing)](rows.contiguous(), packing, out)
    return out


class Choice(NamedTuple):
    path: str
    reason: str | None = None
    """Why it is not the device's kernel."""

    def __str__(self) -> str:
        return f"{_NAMES[self.path]}, since {self.reason}" if self.reason else _NAMES[self.path]


def select_path(device: torch.device, packing: Packing) -> str:
    """Return the name of the path that `choose` gives, and warn once if it is the slow one."""
    choice = choose(device, packing)
    if choice.reason:
        _warn_once(f"Packed weights are decoded by {choice}. That is slower.")
    return choice.path


@functools.cache
def choose(device: torch.device, packing: Packing) -> Choice:
    """Return the device's kernel if it builds and decodes this format exactly, or else the reference."""
    path = KERNELS.get(device.type)
    if path is None:
        return Choice("reference", f"there is no kernel for {device.type}")
    return after_trial(path, lambda: is_exact(path, packing, device))


def after_trial(path: str, trial: Callable[[], bool]) -> Choice:
    """Return a kernel's path if its trial runs and returns true, or else the reference with the reason."""
    reason = _why_unavailable(path, trial)
    return Choice("reference", reason) if reason else Choice(path)


def _why_unavailable(path: str, trial: Callable[[], bool]) -> str | None:
    if path == "triton" and find_spec("triton") is None:
        return f"Triton is not installed. Run `{pip_command('install', 'triton')}`"
    return why_not_trusted(_NAMES[path], lambda: None if trial() else "it gives other numbers")
