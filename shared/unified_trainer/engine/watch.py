"""Records what the layers of a user's model put out, so that `parity` can name the first that differs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.utils.trees import is_array, leaves

LOSS = "the loss"


@contextmanager
def watching(layers: Mapping[str, Any], weights: TensorLayout) -> Iterator[dict[str, Any]]:
    """Yields a dict that fills with the first output of each layer that has weights, by its stored name.

    `layers` are by their own names. For the while, each gets a subclass, as works in every framework.
    """
    outputs: dict[str, Any] = {}
    stored = {
        own.rpartition(".")[0]: form.name.rpartition(".")[0]
        for own, form in weights.forms.items()
        if form.part is None
    }
    watched = {id(layers[own]): (layers[own], name) for own, name in stored.items() if name and own in layers}
    classes = [(layer, type(layer), name) for layer, name in watched.values() if callable(layer)]
    for layer, kind, name in classes:
        object.__setattr__(layer, "__class__", _recording(kind, name, outputs))
    try:
        yield outputs
    finally:
        for layer, kind, _ in classes:
            object.__setattr__(layer, "__class__", kind)


def _recording(kind: Any, name: str, outputs: dict[str, Any]) -> type:
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = kind.__call__(layer, *args, **kwargs)
        if (first := next(filter(is_array, leaves(result)), None)) is not None:
            outputs.setdefault(name, first * 1)  # A copy, since an activation may work in place.
        return result

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
