"""The engine for a user's model in a config's run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.dataflow.trees import map_leaves
from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Batch, Outcome, Step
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

    def _add_up_gradients(self, step: Step, backward: Callable[[Tensor], object]) -> Any:
        """An unused weight gets zeros, so that it decays as on the other backends."""
        sums = super()._add_up_gradients(step, backward)
        for weight in self._parameters.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        return sums

    def _counts(self, outcome: Outcome) -> bool:
        """A user's mean over nothing is often NaN. Only a weight from the loss makes the host wait."""
        return bool(outcome.weight != 0)
