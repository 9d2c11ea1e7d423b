"""The engine for a user's model in a config's run."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Batch, Outcome
from unified_trainer_mlx.engine import MlxEngine
from unified_trainer_mlx.parallel import from_first
from unified_trainer_mlx.tensors import assign, flat, layout_of, refuse_shared_arrays


class MlxCustomEngine(MlxEngine):
    def __init__(self, port: Port) -> None:
        port.refuse_mixed_precision()
        mx.random.seed(port.seed)
        model = port.build_model(nn.Module)
        mx.eval(model.state)
        refuse_shared_arrays(model)
        if port.share.devices > 1:  # The model's function may draw from a generator that has no seed.
            assign(model, from_first(flat(model.parameters())))
        trained = flat(model.trainable_parameters())
        layout = port.layout(layout_of(model, trained))
        super().__init__(model, port.loss, port.recipe(layout, trained), layout)

    def evaluate(self, batch: Batch) -> Outcome:
        """Each process scores all rows, since a user's `reduce` may need every batch."""
        return self._evaluate_here(batch)

    def _counted(self, parts: Any, share: mx.array) -> Any:
        """A user's mean over nothing is often NaN."""
        return tree_map(lambda part: mx.where(share == 0, 0, part), parts)
