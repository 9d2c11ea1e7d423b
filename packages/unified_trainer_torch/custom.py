"""The engine for a user's model in a config's run."""

from typing import Any

import torch
from torch import nn

from unified_trainer.dataflow.trees import map_leaves
from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Batch, Outcome, Step
from unified_trainer_torch.driver import Driver, Sums
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.parallel import mean_metrics, take_from_first
from unified_trainer_torch.tensors import as_input, layout_of, model_tensors


class TorchCustomEngine(TorchEngine):
    has_unused_weights = True

    def __init__(self, port: Port) -> None:
        torch.manual_seed(port.seed)
        model = port.build_model(nn.Module)
        tensors = model_tensors(model)
        layout = port.layout(layout_of(tensors))
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        super().__init__(model, port.loss, port.recipe(layout, trained), layout)
        if self.share.devices > 1:  # The model's function may draw from a generator that has no seed.
            take_from_first(model_tensors(model).values())
            for layer in model.modules():
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.sparse = False  # The update takes dense gradients anyway.

    def _add_up_with_others(self, step: Step, driver: Driver) -> Sums:
        sums = super()._add_up_with_others(step, driver)
        take_from_first(self._buffers().values())
        return sums._replace(metrics=mean_metrics(sums.metrics, self.device))

    def evaluate(self, batch: Batch) -> Outcome:
        """Each process scores all rows, since a user's `reduce` may need every batch."""
        return self._evaluate_here(batch)

    def _on_device(self, batch: Batch) -> Any:
        return map_leaves(lambda leaf: as_input(leaf, self.device), batch)

    def _counts(self, outcome: Outcome) -> bool:
        """A user's mean over nothing is often NaN. Only a weight from the loss makes the host wait."""
        return bool(outcome.weight != 0)
