"""A module's scores for the rows of a loader."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import RandomSampler

from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments.neural.building import as_logits
from unified_trainer_lightning.experiments.scores import Floats


def compute_scores(
    module: LightningModule,
    data: LightningDataModule,
    loader: Any,
    shape: tuple[int, int],
    limit: int | None,
    convert: Callable[[Any], Any] = lambda batch: batch,
) -> Floats:
    """Return the probabilities or values for a loader's rows. `shape` is the rows and the classes."""
    name = type(module).__name__
    rows, classes = shape
    if isinstance(getattr(loader, "sampler", None), RandomSampler):
        raise InputError("A loader for validation or testing shuffles, but scores go to rows by their place.")
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    with torch.no_grad():
        batches = (_on_device(module, data, convert(batch)) for batch in itertools.islice(loader, limit))
        chunks = [_outputs(module, batch, index) for index, batch in enumerate(batches)]
    for layer, mode in modes:
        layer.training = mode
    if not all(isinstance(chunk, torch.Tensor) and chunk.is_floating_point() for chunk in chunks):
        raise InputError(
            f"`{name}` should give a tensor of logits or values, in `predict_step` or `forward`."
        )
    width = next((chunk.shape[1:] for chunk in chunks[:1] if chunk.ndim), ())  # `squeeze` may spoil the last.
    outputs = torch.cat([chunk.reshape(-1, *width) for chunk in chunks]).cpu().double()
    outputs = as_logits(outputs) if classes else outputs.reshape(len(outputs), -1)
    if outputs.shape[1] != (classes or 1) or (len(outputs) > rows if limit else len(outputs) != rows):
        raise InputError(
            f"`{name}` gave scores of the shape {tuple(outputs.shape)}, not ({rows}, {classes or 1}). Give "
            "it `n_outputs` outputs, and let its loader yield each row once, in order."
        )
    if classes and _ends_in_a_softmax(outputs):
        raise InputError(f"`{name}` gives probabilities, where logits are needed. Remove its softmax.")
    return (outputs.softmax(1) if classes else outputs[:, 0]).numpy()


def looks_squashed(scores: Floats) -> bool:
    """Return whether the probabilities of two classes are what a second sigmoid makes of probabilities."""
    is_testable = scores.shape[1:] == (2,) and len(scores) >= 20
    return is_testable and bool(((scores[:, 1] >= 0.5) & (scores[:, 1] < 0.7311)).all())


def _ends_in_a_softmax(outputs: torch.Tensor) -> bool:
    """Return whether enough distinct rows sum to 1, within bfloat16's rounding, to rule out chance."""
    is_normalised = (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 0.01).all()
    return bool(is_normalised and outputs[:, 0].any()) and len(outputs.unique(dim=0)) >= 5


def _outputs(module: LightningModule, batch: Any, index: int) -> Any:
    if type(module).predict_step is LightningModule.predict_step:
        return module(batch[0] if isinstance(batch, list | tuple) else batch)
    takes_index = is_param_in_hook_signature(module.predict_step, "batch_idx", min_args=2)
    return module.predict_step(batch, index) if takes_index else module.predict_step(batch)


def _on_device(module: LightningModule, data: LightningDataModule, batch: Any) -> Any:
    """Move a batch with Lightning's three hooks, each the data module's if it has one."""

    def hook(name: str) -> Any:
        is_overridden = getattr(type(data), name) is not getattr(LightningDataModule, name)
        return getattr(data if is_overridden else module, name)

    batch = hook("on_before_batch_transfer")(batch, 0)
    return hook("on_after_batch_transfer")(hook("transfer_batch_to_device")(batch, module.device, 0), 0)
