"""The global random generators of Python, NumPy and torch, which a user's loader may use unseeded.

An epoch records them as it starts, so that a resumed run can replay it with the same shuffle.
"""

import random
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from unified_trainer.dataflow.pipeline import loader_of


def _torch_generators(loader: Any) -> dict[str, Any]:
    """Return torch's and a `DataLoader`'s generators, on any backend. This never imports torch itself."""
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    loader = loader_of(loader)
    owners = {
        "loader": loader,
        "sampler": getattr(loader, "sampler", None),
        "batch_sampler": getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    }
    found = {"torch": torch.default_generator}
    found |= {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


def capture(loader: Any) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    if numpy["bit_generator"] == "MT19937":
        numpy["state"]["key"] = numpy["state"]["key"].astype("<u4").tobytes()
    states = {"python": (version, struct.pack(f"<{len(words)}I", *words), gauss), "numpy": numpy}
    for name, generator in _torch_generators(loader).items():
        states[name] = generator.get_state().numpy().tobytes()
    return states


def restore(states: Mapping[str, Any], loader: Any) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, struct.unpack(f"<{len(words) // 4}I", words), gauss))
    numpy = states["numpy"]
    if numpy["bit_generator"] == "MT19937":
        numpy = numpy | {"state": numpy["state"] | {"key": np.frombuffer(numpy["state"]["key"], "<u4")}}
    np.random.set_state(numpy)
    for name, generator in _torch_generators(loader).items():
        if name in states:
            torch = sys.modules["torch"]
            generator.set_state(torch.frombuffer(bytearray(states[name]), dtype=torch.uint8))


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    for generator in _torch_generators(None).values():
        generator.manual_seed(value)


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the generators afterwards, so that training gets the same random numbers as without this."""
    states = capture(None)
    try:
        yield
    finally:
        restore(states, None)


@contextmanager
def seeded(value: int) -> Iterator[None]:
    """Seed the generators for this block alone. Only the value's lowest 32 bits count, as NumPy needs."""
    with preserved():
        seed(value % 2**32)
        yield
