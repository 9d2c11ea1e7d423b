"""Records what the layers of a user's model put out, so that `parity` can name the first that differs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.utils.trees import is_array, leaves

LOSS = "the loss"


@contextmanager
def record_outputs(layers: Mapping[str, Any], weights: TensorLayout) -> Iterator[dict[str, Any]]:
    """Yield a dict that fills with the first output of each layer that has weights, by its stored name.

    `layers` are by their native names. Each gets a subclass meanwhile, which works in every framework.
    """
    outputs: dict[str, Any] = {}
    forms = {native: form for native, form in weights.forms.items() if form.part is None}
    stored_names = {native.rpartition(".")[0]: form.name.rpartition(".")[0] for native, form in forms.items()}
    named = [(layers.get(native), name) for native, name in stored_names.items() if name]
    watched = {id(layer): (layer, type(layer), name) for layer, name in named if callable(layer)}
    for layer, cls, name in watched.values():
        object.__setattr__(layer, "__class__", _recording_subclass(cls, name, outputs))
    try:
        yield outputs
    finally:
        for layer, cls, _ in watched.values():
            object.__setattr__(layer, "__class__", cls)


def _recording_subclass(cls: Any, name: str, outputs: dict[str, Any]) -> type:
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = cls.__call__(layer, *args, **kwargs)
        if (first := next(filter(is_array, leaves(result)), None)) is not None:
            outputs.setdefault(name, first * 1)  # A copy, since an activation may work in place.
        return result

    return type(cls)(cls.__name__, (cls,), {"__call__": call})
