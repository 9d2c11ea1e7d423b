"""A recurrent layer's `Lookback`."""

import mlx.core as mx

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback


def build_lookback(context: BatchContext) -> Lookback:
    return Lookback.of(context, mx, _take)


def _take(x: mx.array, indices: mx.array) -> mx.array:
    return x[mx.arange(len(x))[:, None], mx.stop_gradient(indices)]
