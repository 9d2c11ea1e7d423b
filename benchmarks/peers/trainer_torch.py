"""torch's `fit`, bare loops with and without `torch.compile`, and Lightning."""

import logging
import warnings
from collections.abc import Callable
from functools import partial

import lightning
import torch
from small_mlp import BATCHES, MAX_NORM, RATE, SIZES, race
from torch import Tensor, nn

from unified_trainer_torch import Trainer


def new_parts() -> tuple[nn.Module, torch.optim.Optimizer]:
    first, second, third = (nn.Linear(*size) for size in SIZES)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
    return model, torch.optim.Adam(model.parameters(), RATE, fused=True)


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def bare(loss: Callable[..., Tensor]) -> Callable[[], list[float]]:
    model, optimizer = new_parts()
    parameters = list(model.parameters())

    def epoch() -> list[float]:
        losses = []
        for x, y in BATCHES:
            optimizer.zero_grad()
            value = loss(model, torch.from_numpy(x), torch.from_numpy(y))
            value.backward()
            nn.utils.clip_grad_norm_(parameters, MAX_NORM)
            optimizer.step()
            losses.append(value.item())
        return losses

    return epoch


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self._optimizer = new_parts()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return loss(self.model, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer


def lightning_fit() -> Callable[[], None]:
    """With `barebones`, its fastest, and tensors that are made ahead."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    tensors = [tuple(map(torch.from_numpy, batch)) for batch in BATCHES]
    module, loader = Module(), torch.utils.data.DataLoader(tensors, batch_size=None, collate_fn=tuple)
    options = {"max_epochs": 1, "barebones": True, "accelerator": "cpu", "gradient_clip_val": MAX_NORM}
    return lambda: lightning.Trainer(**options).fit(module, loader)


race(
    {
        "ours": partial(Trainer(*new_parts(), loss, MAX_NORM).fit, BATCHES),
        "a bare loop": bare(loss),
        "ours beside a bare compiled loop": partial(Trainer(*new_parts(), loss, MAX_NORM, True).fit, BATCHES),
        "a bare compiled loop": bare(torch.compile(loss)),
        "Lightning's `fit`": lightning_fit(),
    }
)
