"""The state that a recurrent model carries from one chunk of a long row to the next."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unified_trainer.models.rwkv7_specs import ChannelMix, TimeMix
from unified_trainer.models.specs import Architecture
from unified_trainer.utils.trees import leaves

STATE, PREVIOUS_SEGMENT = "state", "previous_segment"
"""The fields of a chunk with its `ChunkState`, and with the segment id of the token before it, as [rows]."""

BlockState = dict[str, dict[str, Any]]
"""The fp32 arrays of each layer's `RecurrentState`, under `mixer` and `ffn`."""
State = list[BlockState]


class ChunkState:
    """The states around one chunk. It is a plain class, so that nothing which walks a batch copies it."""

    after: State
    """The model sets this as it runs."""

    def __init__(self, before: State, gradient: State | None = None) -> None:
        self.before = before
        self.gradient = gradient
        """The gradient of the later chunks' loss by `after`. A backward pass leaves that by `before` here."""

    def later_loss(self) -> Any:
        """Return a scalar that has the gradients of the later chunks' loss, though not its value."""
        assert self.gradient is not None
        return sum(leaves(map_states(lambda x, gradient: (x * gradient).sum(), self.after, self.gradient)))


def is_recurrent(model: Architecture) -> bool:
    """Return whether a state of a fixed size holds all that the model knows of a row's earlier tokens."""
    return all(isinstance(one.mixer, TimeMix) and isinstance(one.ffn, ChannelMix) for one in model.blocks)


def zero_state(model: Architecture, rows: int) -> State:
    """Return the state of rows that have seen nothing, as NumPy."""
    width = model.embedding.width

    def zeros(*shape: int) -> Any:
        return np.zeros((rows, *shape), np.float32)

    return [
        {
            "ffn": {"last_input": zeros(1, width)},
            "mixer": {"last_input": zeros(1, width), "matrix": zeros(width // size, size, size)},
        }
        for size in (block.mixer.head_size for block in model.blocks)
    ]


def map_states(function: Callable[..., Any], *states: State) -> State:
    """Return a function's result for the arrays of each name. A framework may have changed their order."""
    return [
        {
            layer: {name: function(*(block[layer][name] for block in blocks)) for name in arrays}
            for layer, arrays in blocks[0].items()
        }
        for blocks in zip(*states, strict=True)
    ]
