"""A recurrent layer's `Lookback`."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.tuned_state import carry_initial_state
from unified_trainer_mlx.layers.scan import SCAN


def build_lookback(context: BatchContext) -> Lookback:
    return Lookback.of(context, mx, _take, _carry_initial)


def own_lookback(lookback: Lookback, x: mx.array) -> Lookback:
    """Return a copy for the layer whose input is `x`.

    Otherwise all layers would derive the same masks, and `mx.compile` can fail as it merges those.
    """
    return replace(lookback, reset=_tied(lookback.reset, x), predecessors=_tied(lookback.predecessors, x))


def _tied(array: mx.array | None, x: mx.array) -> mx.array | None:
    return None if array is None else mx.depends(array, mx.stop_gradient(x))


def _carry_initial(
    inputs: Sequence[mx.array], initial: mx.array, reset: mx.array
) -> tuple[mx.array, mx.array]:
    own = _tied(reset, inputs[0])  # The recurrence derives the same masks too.
    y, state = carry_initial_state(mx, SCAN, [x.astype(mx.float32) for x in inputs], initial, own)
    return y.astype(inputs[0].dtype), state


def _take(x: mx.array, indices: mx.array) -> mx.array:
    return x[mx.arange(len(x))[:, None], mx.stop_gradient(indices)]
