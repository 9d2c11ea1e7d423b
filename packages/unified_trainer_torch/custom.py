"""The engine for a user's model in a config's run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import Array, Batch, LossOutput, Step
from unified_trainer.utils.trees import map_leaves
from unified_trainer_torch.device import to_host, true_fp32
from unified_trainer_torch.distributed import mean_metrics, take_from_first
from unified_trainer_torch.driver import Driver, Sums
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.rng import seeded
from unified_trainer_torch.tensors import as_input, layout_of, model_tensors


class TorchCustomEngine(TorchEngine):
    """Trains the module that a user's function builds, on the user's loss."""

    has_unused_weights = True

    def __init__(self, custom_model: CustomModel) -> None:
        torch.manual_seed(custom_model.seed)
        model = custom_model.build_model(nn.Module)
        tensors = model_tensors(model)
        layout = custom_model.layout(layout_of(tensors))
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        super().__init__(model, custom_model.loss, custom_model.recipe(layout, trained), layout)
        if self.assignment.devices > 1:  # The model's function may draw from a generator that has no seed.
            take_from_first(model_tensors(model).values())
            for layer in model.modules():
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.sparse = False  # The update takes dense gradients anyway.

    def _accumulate_over_ranks(self, step: Step, driver: Driver) -> Sums:
        sums = super()._accumulate_over_ranks(step, driver)
        take_from_first(self._buffers().values())
        return sums

    def _mean_over_ranks(self, sums: Sums) -> Sums:
        """Exchange the metrics by name, since a user's loss may report other ones on each rank."""
        metrics = mean_metrics(sums.metrics, self.device)
        return super()._mean_over_ranks(sums._replace(metrics={}))._replace(metrics=metrics)

    def evaluate(self, batch: Batch) -> LossOutput:
        """Score all rows in each process, since a user's `reduce` may need every batch."""
        return self._evaluate_locally(batch)

    def loss_and_gradients(self, batch: Batch, seed: int) -> tuple[float, Callable[[str], Array] | None]:
        with (
            self._preserving_model(),
            seeded(self.device, seed),
            torch.compiler.set_stance("force_eager"),
            true_fp32(),
        ):
            mean = self.loss_module(self._on_device(batch)).mean
            try:
                gradients = torch.autograd.grad(mean, list(self._parameters.values()), materialize_grads=True)
            except RuntimeError:  # As with reentrant activation checkpoints
                return float(mean.detach()), None
        by_name = dict(zip(self._parameters, gradients, strict=True))
        return float(mean.detach()), lambda name: to_host(by_name[name].to_dense())

    @contextmanager
    def _preserving_model(self) -> Iterator[None]:
        """Put the model in evaluation mode, and afterwards undo what a forward pass has changed in it."""
        layers = list(self.model.modules())
        attributes: list[tuple[Any, Any]] = [
            (held, dict(held)) for layer in layers for held in (vars(layer), layer._buffers)
        ]
        tables = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        changing = [*self._buffers().values(), *(table.weight for table in tables if table.max_norm)]
        values = [(tensor.detach(), tensor.detach().clone()) for tensor in changing]
        self.model.eval()
        for layer in layers:
            if isinstance(layer, nn.RNNBase):  # cuDNN differentiates them only in training mode.
                layer.training, layer.dropout = True, 0.0
        try:
            yield
        finally:
            for held, before in attributes:
                held.clear()
                held.update(before)
            for tensor, value in values:
                tensor.copy_(value)

    def _on_device(self, batch: Batch) -> Any:
        return map_leaves(lambda leaf: as_input(leaf, self.device), batch)

    def _should_accumulate(self, output: LossOutput) -> bool:
        """Skip a batch of weight zero, whose mean is often NaN. Reading its weight may sync the device."""
        return bool(output.weight != 0)
