"""The generator from which dropout draws on a device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.mps._get_default_mps_generator() if device.type == "mps" else torch.default_generator


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = default_generator(device)
    with _in_state(generator, generator.get_state()):
        generator.manual_seed(seed)
        yield


def checkpoint_options(device: torch.device) -> dict[str, Any]:
    """Return options with which `torch.utils.checkpoint` repeats dropout's masks. On MPS, it would not."""
    if device.type != "mps" or torch.compiler.is_compiling():
        return {"use_reentrant": False}
    return {"use_reentrant": False, "context_fn": partial(_replay_contexts, default_generator(device))}


def _replay_contexts(generator: torch.Generator) -> tuple[AbstractContextManager[None], ...]:
    return nullcontext(), _in_state(generator, generator.get_state())


@contextmanager
def _in_state(generator: torch.Generator, state: torch.Tensor) -> Iterator[None]:
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)
