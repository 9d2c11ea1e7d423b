"""Builds a trial's module with the arguments that its constructor names, and scores rows with it."""

import inspect
import itertools
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import RandomSampler

from unified_trainer.utils.errors import InputError, quoted, suggest
from unified_trainer.utils.modes import module_mode
from unified_trainer_lightning.experiments import Floats, registry
from unified_trainer_lightning.experiments.neural.loading import TableDataModule
from unified_trainer_lightning.experiments.neural.mlp import Mlp
from unified_trainer_lightning.experiments.sections import ModelDL, TrainerDL
from unified_trainer_lightning.experiments.trial import Subset, TargetScale

_OFFERED = ("n_features", "n_outputs", "loss", "class_weights", "learning_rate", "target_mean", "target_std")


def _task_loss(weights: Tensor | None, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy with class weights, or the mean squared error."""
    if targets.is_floating_point():
        return F.mse_loss(outputs.float().reshape(targets.shape), targets.float())
    weights = None if weights is None else weights.to(outputs.device)
    return F.cross_entropy(_as_logits(outputs.float()), targets, weights)


def _as_logits(outputs: Tensor) -> Tensor:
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
    weights = train.class_weights(classes).tolist() if classes and model.use_class_weighted_loss else None
    scale = TargetScale() if classes else TargetScale.fit(train.y)
    values = train.x.shape[1], classes or 1, None, weights, trainer.learning_rate, *scale
    return {"offered": dict(zip(_OFFERED, values, strict=True)), "settings": _user_settings(model)}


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
        signature.bind(**{name: None for name in _OFFERED if takes(cls, name)} | settings)
    except TypeError as error:
        settable = [name for name in signature.parameters if name not in _OFFERED]
        unknown = [name for name in settings if name not in signature.parameters]
        fix = f"Set it, or take one of {quoted(_OFFERED)}."
        if unknown:
            fix = suggest(unknown[0], settable + model.field_names())
        raise InputError(f"In the model `{model.label}`: {cls.__name__} {error}. {fix}") from None


def build_module(cls: type[LightningModule], arguments: Mapping[str, Any]) -> LightningModule:
    offered = dict(arguments["offered"])
    weights = offered["class_weights"] and torch.tensor(offered["class_weights"])
    offered |= {"class_weights": weights, "loss": partial(_task_loss, weights)}
    taken = {name: value for name, value in offered.items() if takes(cls, name)}
    try:
        return cls(**taken | arguments["settings"])
    except (ValueError, TypeError) as error:
        if cls is not Mlp:
            raise
        raise InputError(f"In the model `mlp`: {error}. Correct it.") from None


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
    with module_mode(module, training=False), torch.no_grad():
        batches = (_on_device(module, data, convert(batch)) for batch in itertools.islice(loader, limit))
        chunks = [_outputs(module, batch, index) for index, batch in enumerate(batches)]
    if not all(isinstance(chunk, torch.Tensor) and chunk.is_floating_point() for chunk in chunks):
        problem = "should give a tensor of logits or values, in `predict_step` or `forward`"
        raise InputError(f"`{name}` {problem}.")
    width = next((chunk.shape[1:] for chunk in chunks[:1] if chunk.ndim), ())  # `squeeze` may spoil the last.
    outputs = torch.cat([chunk.reshape(-1, *width) for chunk in chunks]).cpu().double()
    outputs = _as_logits(outputs) if classes else outputs.reshape(len(outputs), -1)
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
