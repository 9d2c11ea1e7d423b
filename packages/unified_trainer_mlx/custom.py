"""The engine for a user's model in a config's run."""

from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LossOutput
from unified_trainer_mlx.compiling import put_back, snapshot, start_computing
from unified_trainer_mlx.distributed import from_first
from unified_trainer_mlx.engine import MlxEngine, to_host
from unified_trainer_mlx.tensors import Tensors, assign, flat, layout_of, refuse_shared_arrays


class MlxCustomEngine(MlxEngine):
    """Trains the module that a user's function builds, on the user's loss."""

    def __init__(self, custom_model: CustomModel) -> None:
        custom_model.refuse_mixed_precision()
        mx.random.seed(custom_model.seed)
        model = custom_model.build_model(nn.Module)
        mx.eval(model.state)
        refuse_shared_arrays(model)
        if custom_model.assignment.devices > 1:  # The model may have drawn from a generator without a seed.
            assign(model, from_first(flat(model.parameters())))
        trained = flat(model.trainable_parameters())
        layout = custom_model.layout(layout_of(model, trained))
        names = [name for name in trained if name in layout.native]  # A layer that is used twice counts once.
        recipe, doubled_rows = custom_model.recipe(layout, names), custom_model.doubled_rows(layout, names)
        super().__init__(model, custom_model.loss, recipe, layout, doubled_rows)

    def evaluate(self, batch: Batch) -> LossOutput:
        """Score all rows in each process, since a user's `reduce` may need every batch."""
        return self._evaluate_locally(batch)

    def loss_and_gradients(self, batch: Batch, seed: int) -> tuple[float, Callable[[str], Array]]:
        def mean(weights: Tensors) -> mx.array:
            with self._module(weights | self._buffers) as model:
                return self._loss(model, self._on_device(batch)).mean

        state = snapshot(self._model.state)
        high, low = np.array(cast(Any, mx.random.state)[0]).tolist()
        mx.random.seed(seed)
        try:
            loss, gradients = mx.value_and_grad(mean)(self._tensors[WEIGHTS])
            start_computing(loss, gradients)
        finally:
            put_back(self._model.state, state)
            mx.random.seed(high << 32 | low)  # A seed's two halves become the generator's state.
        return float(loss), lambda name: to_host(gradients[name])

    def _mask_empty(self, parts: Any, fraction: mx.array) -> Any:
        """Leave out a batch of weight zero, since a user's mean over nothing is often NaN."""
        return tree_map(lambda part: mx.where(fraction == 0, 0, part), parts)
