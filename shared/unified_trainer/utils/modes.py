"""The training and eval modes of a torch or MLX model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def frozen_layers(model: Any) -> list[Any]:
    """Return the layers that a user has put in eval mode, in a model that trains."""
    return [layer for layer in model.modules() if not layer.training] if model.training else []


@contextmanager
def module_mode(model: Any, *, training: bool) -> Iterator[None]:
    """Set a torch or MLX model's mode for this block. If it trains already, frozen layers stay frozen."""
    before = [(layer, layer.training) for layer in model.modules()]
    if training and model.training:
        yield
        return
    model.train(training)
    try:
        yield
    finally:
        for layer, was_training in before:  # Parents come first.
            if layer.training != was_training:
                layer.train(was_training)
