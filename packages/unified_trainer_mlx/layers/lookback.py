"""A recurrent layer's `Lookback`."""

from collections.abc import Sequence

import mlx.core as mx

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.tuned_state import carry_initial_state
from unified_trainer.models.wkv7 import CHUNK
from unified_trainer_mlx.layers.scan import SCAN


def build_lookback(context: BatchContext) -> Lookback:
    return Lookback.of(context, mx, _take, _carry_initial)


def _carry_initial(
    inputs: Sequence[mx.array], initial: mx.array, reset: mx.array
) -> tuple[mx.array, mx.array]:
    # In the recurrence's own chunks the two would have terms in common, on which `mx.compile` fails.
    y, state = carry_initial_state(mx, SCAN, [x.astype(mx.float32) for x in inputs], initial, reset, CHUNK)
    return y.astype(inputs[0].dtype), state


def _take(x: mx.array, indices: mx.array) -> mx.array:
    return x[mx.arange(len(x))[:, None], mx.stop_gradient(indices)]
