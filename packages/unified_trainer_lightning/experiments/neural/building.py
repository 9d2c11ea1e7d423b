"""Builds a trial's module, with the arguments that its constructor names."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.utils.errors import InputError, quoted, suggest
from unified_trainer_lightning.experiments import registry
from unified_trainer_lightning.experiments.fit_inputs import Subset
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.neural.loading import TableDataModule
from unified_trainer_lightning.experiments.neural.mlp import Mlp
from unified_trainer_lightning.experiments.sampling import class_weights
from unified_trainer_lightning.experiments.trainers import TrainerDL

OFFERED = ("n_features", "n_outputs", "loss", "class_weights", "learning_rate", "target_mean", "target_std")


class TaskLoss:
    """The mean cross-entropy with class weights, or the mean squared error."""

    def __init__(self, weights: Tensor | None) -> None:
        self._weights = weights

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return F.mse_loss(outputs.float().reshape(targets.shape), targets.float())
        weights = None if self._weights is None else self._weights.to(outputs.device)
        return F.cross_entropy(as_logits(outputs.float()), targets, weights)


def as_logits(outputs: Tensor) -> Tensor:
    """Return a logit for each class. A single output is the positive class's."""
    outputs = outputs.reshape(len(outputs), -1)
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def module_class(name: str) -> type[LightningModule]:
    found = Mlp if name == "mlp" else registry.find_class(registry.MODELS, name, "type")
    return _subclass(found, LightningModule)


def datamodule_class(name: str | None) -> Any:
    found = registry.find_class(registry.DATAMODULES, name, "data.datamodule") if name else TableDataModule
    return _subclass(found, LightningDataModule)


def _subclass(found: type, base: Any) -> Any:
    if not issubclass(found, base):
        raise InputError(f"`{found.__name__}` is no `{base.__name__}`. Derive it from that.")
    return found


def check_methods(kind: type[LightningModule], data_kind: type[LightningDataModule]) -> None:
    """Refuse classes that lack a method which would first be missed after training."""
    if kind.forward is LightningModule.forward and kind.predict_step is LightningModule.predict_step:
        raise InputError(f"`{kind.__name__}` gives no scores. Add `forward` or `predict_step`.")
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if getattr(data_kind, name) is getattr(LightningDataModule, name):
            raise InputError(f"`{data_kind.__name__}` has no `{name}`. Add it.")


def takes(kind: type, name: str) -> bool:
    return name in inspect.signature(kind).parameters


def arguments_of(model: ModelDL, trainer: TrainerDL, train: Subset, classes: int) -> dict[str, Any]:
    """Return the values that are fitted on the training rows, and the settings, as JSON holds them."""
    weights = class_weights(train.y, classes).tolist() if classes and model.use_class_weighted_loss else None
    mean_and_std = (0.0, 1.0) if classes else (float(np.mean(train.y)), float(np.std(train.y)) or 1.0)
    values = train.x.shape[1], classes or 1, None, weights, trainer.learning_rate, *mean_and_std
    return {"offered": dict(zip(OFFERED, values, strict=True)), "settings": settings_of(model)}


def settings_of(model: ModelDL) -> dict[str, Any]:
    """Return `params`, and the fields that a subclass of the config has added."""
    added = {name: value for name, value in model.to_dict().items() if name not in ModelDL.field_names()}
    return added | model.params


def check_settings(kind: type, model: ModelDL) -> None:
    signature, settings = inspect.signature(kind), settings_of(model)
    for name, value in settings.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise InputError(
                f"In the model `{model.label}`, `{name}` is {value!r}, which cannot be saved with it. Give "
                "finite numbers, texts, lists or mappings."
            ) from None
    try:
        signature.bind(**{name: None for name in OFFERED if takes(kind, name)} | settings)
    except TypeError as error:
        settable = [name for name in signature.parameters if name not in OFFERED]
        unknown = [name for name in settings if name not in signature.parameters]
        fix = f"Set it, or take one of {quoted(OFFERED)}."
        if unknown:
            fix = suggest(unknown[0], settable + model.field_names())
        raise InputError(f"In the model `{model.label}`: {kind.__name__} {error}. {fix}") from None


def build_module(kind: type[LightningModule], arguments: Mapping[str, Any]) -> LightningModule:
    offered = dict(arguments["offered"])
    weights = offered["class_weights"] and torch.tensor(offered["class_weights"])
    offered |= {"class_weights": weights, "loss": TaskLoss(weights)}
    taken = {name: value for name, value in offered.items() if takes(kind, name)}
    try:
        return kind(**taken | arguments["settings"])
    except (ValueError, TypeError) as error:
        if kind is not Mlp:
            raise
        raise InputError(f"In the model `mlp`: {error}. Correct it.") from None
