"""The engine for a user's model in a config's run."""

from typing import Any

import torch
from torch import nn

from unified_trainer.dataflow.trees import map_leaves
from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Batch, Outcome
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.tensors import as_input, layout_of, model_tensors


class TorchCustomEngine(TorchEngine):
    def __init__(self, port: Port) -> None:
        torch.manual_seed(port.seed)
        model = port.build_model(nn.Module)
        tensors = model_tensors(model)
        layout = port.layout(layout_of(tensors))
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        super().__init__(model, port.loss, port.recipe(layout, trained), layout)

    def _on_device(self, batch: Batch) -> Any:
        return map_leaves(lambda leaf: as_input(leaf, self.device), batch)

    def _counts(self, outcome: Outcome) -> bool:
        """A user's mean over nothing is often NaN. Only a weight from the loss makes the host wait."""
        return bool(outcome.weight != 0)
