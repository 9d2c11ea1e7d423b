"""Builds a trial's module, with the arguments that its constructor names."""

import inspect
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.utils.errors import InputError, quoted, suggest
from unified_trainer_lightning.experiments import registry
from unified_trainer_lightning.experiments.fit_inputs import Subset, TargetScale
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.neural.loading import TableDataModule
from unified_trainer_lightning.experiments.neural.mlp import Mlp
from unified_trainer_lightning.experiments.sampling import class_weights
from unified_trainer_lightning.experiments.trainers import TrainerDL

OFFERED = ("n_features", "n_outputs", "loss", "class_weights", "learning_rate", "target_mean", "target_std")


def task_loss(weights: Tensor | None, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy with class weights, or the mean squared error."""
    if targets.is_floating_point():
        return F.mse_loss(outputs.float().reshape(targets.shape), targets.float())
    weights = None if weights is None else weights.to(outputs.device)
    return F.cross_entropy(as_logits(outputs.float()), targets, weights)


def as_logits(outputs: Tensor) -> Tensor:
    """Return a logit for each class. A single output is the positive class's."""
    outputs = outputs.reshape(len(outputs), -1)
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def find_module(name: str) -> type[LightningModule]:
    return Mlp if name == "mlp" else registry.find_class(registry.MODELS, name, "type", LightningModule)


def find_datamodule(name: str | None) -> Any:
    if not name:
        return TableDataModule
    return registry.find_class(registry.DATAMODULES, name, "data.datamodule", LightningDataModule)


def check_methods(cls: type[LightningModule], data_class: type[LightningDataModule]) -> None:
    """Refuse classes that lack a method which would first be missed after training."""
    if cls.forward is LightningModule.forward and cls.predict_step is LightningModule.predict_step:
        raise InputError(f"`{cls.__name__}` gives no scores. Add `forward` or `predict_step`.")
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if getattr(data_class, name) is getattr(LightningDataModule, name):
            raise InputError(f"`{data_class.__name__}` has no `{name}`. Add it.")


def takes(cls: type, name: str) -> bool:
    return name in inspect.signature(cls).parameters


def module_arguments(model: ModelDL, trainer: TrainerDL, train: Subset, classes: int) -> dict[str, Any]:
    """Return the values that are fitted on the training rows, and the settings, as JSON holds them."""
    weights = class_weights(train.y, classes).tolist() if classes and model.use_class_weighted_loss else None
    scale = TargetScale() if classes else TargetScale.fit(train.y)
    values = train.x.shape[1], classes or 1, None, weights, trainer.learning_rate, *scale
    return {"offered": dict(zip(OFFERED, values, strict=True)), "settings": _user_settings(model)}


def _user_settings(model: ModelDL) -> dict[str, Any]:
    """Return `params`, and the fields that a subclass of the config has added."""
    added = {name: value for name, value in model.to_dict().items() if name not in ModelDL.field_names()}
    return added | model.params


def check_settings(cls: type, model: ModelDL) -> None:
    signature, settings = inspect.signature(cls), _user_settings(model)
    for name, value in settings.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            fix = "Give finite numbers, texts, lists or mappings."
            raise model.input_error(f"`{name}` is {value!r}, which cannot be saved with it. {fix}") from None
    try:
        signature.bind(**{name: None for name in OFFERED if takes(cls, name)} | settings)
    except TypeError as error:
        settable = [name for name in signature.parameters if name not in OFFERED]
        unknown = [name for name in settings if name not in signature.parameters]
        fix = f"Set it, or take one of {quoted(OFFERED)}."
        if unknown:
            fix = suggest(unknown[0], settable + model.field_names())
        raise InputError(f"In the model `{model.label}`: {cls.__name__} {error}. {fix}") from None


def build_module(cls: type[LightningModule], arguments: Mapping[str, Any]) -> LightningModule:
    offered = dict(arguments["offered"])
    weights = offered["class_weights"] and torch.tensor(offered["class_weights"])
    offered |= {"class_weights": weights, "loss": partial(task_loss, weights)}
    taken = {name: value for name, value in offered.items() if takes(cls, name)}
    try:
        return cls(**taken | arguments["settings"])
    except (ValueError, TypeError) as error:
        if cls is not Mlp:
            raise
        raise InputError(f"In the model `mlp`: {error}. Correct it.") from None
