"""An experiment's config, from a file, a mapping or Hydra."""

import importlib.util
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from unified_trainer.config.files import read_config
from unified_trainer.config.overrides import parse_value, split_override
from unified_trainer.engine.custom_model import import_module
from unified_trainer.schema.types import UserPath
from unified_trainer.utils.errors import InputError, check_choice, install_command, listed
from unified_trainer_lightning.experiments import registry
from unified_trainer_lightning.experiments.checked import (
    MISSING,
    Checked,
    MetricName,
    Text,
    as_list,
    many,
    setting,
)
from unified_trainer_lightning.experiments.data_config import DataConfig
from unified_trainer_lightning.experiments.enums import ConfigName, RunModes
from unified_trainer_lightning.experiments.model_config import STOPPING, ModelConfig, ModelDL, ModelML
from unified_trainer_lightning.experiments.trainers import (
    NEURAL_ONLY,
    WANDB_FIELDS,
    BaseTrainer,
    Seed,
    TrainerDL,
)

log = logging.getLogger("unified_trainer.experiments")

_AS_TYPED = {
    *("output_dir", "eval_path", "baseline", "trainer.wandb_notes", "trainer.wandb_project"),
    *(f"data.{name}" for name in ("path", "target", "id", "positive", "decimal", "sheet")),
}
_DATA_DEFAULTS = {"fold_index": None, "stratify": True}
_TRAINER_DEFAULTS = {"num_workers": 0}
"""For a section that is a mapping. The table lies in memory, where workers only slow it down."""


@dataclass
class Experiment(Checked):
    output_dir: Path = setting(MISSING, UserPath)
    data: DataConfig = setting(MISSING, Any)
    models: list[ModelConfig] = setting(MISSING, Annotated[many(Any), Field(min_length=1)])
    trainer: BaseTrainer = setting({}, Any)
    seeds: list[int] = setting([], many(Seed))
    baseline: str | None = setting(None, Text | None)
    metrics: list[str] = setting([], many(MetricName))
    refit: bool = setting(False, bool)
    loggers: list[str] = setting([], many(Literal["csv", "tensorboard", "wandb"]))
    imports: list[str] = setting([], many(Text))
    eval_path: Path | None = setting(None, UserPath | None)
    version: int = setting(1, Literal[1])

    def check(self) -> None:
        super().check()
        for name in self.imports:
            import_module(name, "imports")
        given = self.trainer if isinstance(self.trainer, Mapping) else {}
        if given.get("monitor") and given.get("optimize_for_loss"):
            raise self.refuse("trainer.monitor", "and `trainer.optimize_for_loss` are both set. Keep one.")
        self.data = _section(self.data, ConfigName.DATA, DataConfig, _DATA_DEFAULTS)
        self.trainer = _section(self.trainer, ConfigName.TRAINER, TrainerDL, _TRAINER_DEFAULTS, BaseTrainer)
        self.models = [_model(one) for one in self.models]
        self.seeds = list(dict.fromkeys(self.seeds or [self.trainer.seed]))
        self._check_models()
        if "wandb" not in self.loggers:
            self.trainer.refuse_unused(WANDB_FIELDS, "`loggers: [wandb]`")
        for name in set(self.loggers) - {"csv"}:
            if importlib.util.find_spec(name) is None:
                raise self.refuse(
                    "loggers", f"names {name}, which is not installed. Run {install_command(name)}."
                )
        if self.trainer.run_mode != RunModes.TEST:
            self.refuse_unused(["eval_path"], "`trainer.run_mode: test`")

    def _check_models(self) -> None:
        labels = [model.label for model in self.models]
        for label in labels:
            if [other.casefold() for other in labels].count(label.casefold()) > 1:
                raise self.refuse("models", f"has `{label}` twice. Give each a `name`, beside its `type`.")
        if self.baseline is not None:
            check_choice("`baseline`", self.baseline, labels)
        if not (neural := [model.label for model in self.models if isinstance(model, ModelDL)]):
            self.trainer.refuse_unused(NEURAL_ONLY, "a neural model")
            self.data.refuse_unused(["datamodule"], "a neural model")
            if self.trainer.num_workers:
                self.trainer.refuse_unused(["num_workers"], "a neural model")
        elif not isinstance(self.trainer, TrainerDL):
            raise self.refuse("trainer", f"is no `TrainerDL`, which {listed(neural)} needs. Choose one.")


def load_experiment(config: Any, *overrides: str) -> Experiment:
    if isinstance(config, str | os.PathLike):
        source, values = f"{config}{' with its overrides' * bool(overrides)}: ", read_config(Path(config))
    elif isinstance(config, Mapping):
        source, values = "", _composed(config) if isinstance(config, DictConfig) else dict(config)
    else:
        raise TypeError(f"An experiment is a path, a mapping or Hydra's config, not {type(config).__name__}.")
    try:
        if "model" in values and "models" not in values:
            values["models"] = [values.pop("model")]
        for name, text in sorted(map(split_override, overrides), key=lambda one: one[0] != "imports"):
            value = text if name in _AS_TYPED and text != "null" else parse_value(name, text)
            values = _overridden(values, name, value)
        return Experiment.of(values)
    except InputError as error:
        raise InputError(f"{source}{error}") from None


def _composed(config: DictConfig) -> dict[str, Any]:
    """Hydra has made the folder of one fold, and the experiment's is the one above."""
    try:
        values: Any = OmegaConf.to_object(config)
    except OmegaConfBaseException as error:
        name = str(error.full_key)
        fix = f" Select one, as in `+{name}=NAME`." if name in list(ConfigName) else ""
        raise InputError(f"`{name}`: {str(error).splitlines()[0]}.{fix}") from None
    values = dict(values if isinstance(values, dict) else vars(values))
    if not values.get("output_dir") and HydraConfig.initialized():
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        values["output_dir"] = folder.parent if folder.name.startswith("fold_index=") else folder
    return {name: value for name, value in values.items() if value is not None and name != "hydra"}


def _overridden(values: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """A registered config's name stands for its fields, and a model is found by its label."""
    section, *keys = name.split(".")
    given = values.get(section)
    if keys or isinstance(value, Mapping):
        for module in as_list(values.get("imports")):
            import_module(str(module), "imports")
        if section in (ConfigName.DATA, ConfigName.TRAINER) and isinstance(given, str):
            given = _registered(ConfigName(section), given)
    if section == "models" and keys:
        named = {model.label: model for model in map(_model, as_list(given))}
        check_choice("model", keys[0], named)
        if not isinstance(change := _set(None, keys[1:], value), Mapping):
            raise InputError(f"Name a setting of `{keys[0]}`, as in `models.{keys[0]}.SETTING=VALUE`.")
        named[keys[0]] = with_settings(named[keys[0]], change)
        return values | {section: list(named.values())}
    return values | {section: _set(given, keys, value)}


def _set(values: Any, keys: list[str], value: Any) -> Any:
    if not keys and isinstance(values, Checked) and isinstance(value, Mapping):
        return values.changed(value)
    if not keys:
        return {**values, **value} if isinstance(values, Mapping) and isinstance(value, Mapping) else value
    if isinstance(values, Checked):
        return values.changed({keys[0]: _set(getattr(values, keys[0], None), keys[1:], value)})
    if isinstance(values, list):
        raise InputError(f"An override names `{keys[0]}` inside a list. Give the whole list, as in `[a,b]`.")
    section = values if isinstance(values, Mapping) else {}
    return {**section, keys[0]: _set(section.get(keys[0]), keys[1:], value)}


def _section(
    given: Any,
    group: ConfigName,
    kind: type[Checked],
    defaults: Mapping[str, Any],
    base: type[Checked] | None = None,
) -> Any:
    """A config object, a registered one's name, or a mapping of fields."""
    if isinstance(given, base or kind):
        given.check()
        return given
    if isinstance(given, str):
        return _section(_registered(group, given), group, kind, defaults, base)
    if not isinstance(given, Mapping | None):
        raise InputError(f"`{group}` is {given!r}. Give it fields, or a subclass of `{kind.__name__}`.")
    return kind.of({**defaults, **(given or {})})


def _registered(group: ConfigName, name: str) -> Any:
    check_choice(f"`{group}`", name, registry.CONFIGS[group])
    return registry.CONFIGS[group][name]()


def _model(given: Any) -> ModelConfig:
    """A name, a config object, or a mapping whose other keys are settings."""
    if isinstance(given, ModelDL | ModelML):
        given.check()
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"type": given}
    if len(settings) == 1 and isinstance(inner := next(iter(settings.values())), Mapping | None):
        settings = {"type": next(iter(settings)), **(inner or {})}  # `- mlp: {width: 64}`
    kind = settings.pop("type", None) or (
        "pipeline" if "pipeline" in settings else settings.pop("name", None)
    )
    if not isinstance(kind, str):
        raise InputError(f"`models` has {given!r}. Give a model's name, or a mapping with its `type`.")
    if kind in registry.MODELS or ":" in kind:
        return with_settings(ModelDL.of({"type": kind, **STOPPING}), settings)
    if kind == "pipeline" or "." in kind:
        return with_settings(ModelML(kind, pipeline=settings.pop("pipeline", [])), settings)
    configs = {name: one for name, one in registry.CONFIGS[ConfigName.MODEL].items() if one not in _BASES}
    check_choice("model", kind, [*configs, *registry.MODELS])
    config = configs[kind]
    return with_settings(config() if isinstance(config, type) else config, {"name": kind} | settings)


_BASES = (ModelDL, ModelML)


def with_settings(model: ModelConfig, settings: Mapping[str, Any]) -> ModelConfig:
    """A name that the config lacks is the trainer's, or else a parameter of the estimator or module."""
    values: dict[str, Any] = {"params": dict(model.params), "trainer": dict(model.trainer)}
    for key, value in settings.items():
        section, _, name = str(key).partition(".")
        if section in ("params", "trainer") and (name or isinstance(value, Mapping)):
            values[section] |= {name: value} if name else value
        elif key in model.names():
            values[key] = value
        elif key in ("learning_rate", "gradient_clip_val") and isinstance(model, ModelDL):
            values["trainer"][key] = value
        else:
            values["params"][str(key)] = value
    if model.type == "dummy" and settings.get("use_class_weighted_loss"):
        log.warning("`dummy` is never weighted. For equally likely classes, set `strategy: uniform`.")
    try:
        return model.changed(values)
    except InputError as error:
        raise InputError(f"In the model `{model.label}`, {error}") from None
