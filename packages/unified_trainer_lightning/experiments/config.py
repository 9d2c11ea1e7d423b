"""An experiment's config, from a file, a mapping or Hydra."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from unified_trainer.config.files import read_config
from unified_trainer.config.overrides import parse_value, split_override
from unified_trainer.loggers.factory import check_installed
from unified_trainer.schema.types import UserPath
from unified_trainer.utils.errors import InputError, check_choice, quoted
from unified_trainer.utils.user_code import import_module
from unified_trainer_lightning.experiments import log, registry, sections
from unified_trainer_lightning.experiments.base_config import (
    MISSING,
    BaseConfig,
    MetricName,
    OneOrMany,
    Seed32,
    Text,
    as_list,
    validated_as,
)
from unified_trainer_lightning.experiments.enums import ConfigName, RunModes

_Models = Annotated[list[sections.BaseModelConfig], validated_as(OneOrMany[Any])]
_AS_TYPED = {
    *("output_dir", "eval_path", "baseline", "trainer.wandb_notes", "trainer.wandb_project"),
    *(f"data.{name}" for name in ("path", "target", "id", "positive", "decimal", "sheet")),
}
_DATA_DEFAULTS = {"fold_index": None, "stratify": True}
_TRAINER_DEFAULTS = {"num_workers": 0}
"""The defaults of sections that are mappings. The table lies in memory, where workers only slow it down."""


@dataclass
class ExperimentConfig(BaseConfig):
    """The settings of an experiment. `check` turns the names and mappings in its sections into configs."""

    output_dir: UserPath = MISSING
    data: Annotated[sections.DataConfig, validated_as(Any)] = MISSING
    models: Annotated[_Models, Field(min_length=1)] = MISSING
    trainer: Annotated[sections.BaseTrainer, validated_as(Any)] = field(default_factory=cast(Any, dict))
    seeds: OneOrMany[Seed32] = field(default_factory=list)
    baseline: Text | None = None
    metrics: OneOrMany[MetricName] = field(default_factory=list)
    refit: bool = False
    loggers: OneOrMany[Literal["csv", "tensorboard", "wandb"]] = field(default_factory=list)
    imports: OneOrMany[Text] = field(default_factory=list)
    eval_path: UserPath | None = None
    version: Literal[1] = 1

    def check(self) -> None:
        super().check()
        for name in self.imports:
            import_module(name, "imports")
        given = self.trainer if isinstance(self.trainer, Mapping) else {}
        if given.get("monitor") and given.get("optimize_for_loss"):
            raise self.refuse("trainer.monitor", "and `trainer.optimize_for_loss` are both set. Keep one.")
        self.data = _build_section(self.data, ConfigName.DATA, sections.DataConfig, _DATA_DEFAULTS)
        self.trainer = _build_section(self.trainer, ConfigName.TRAINER, sections.TrainerDL, _TRAINER_DEFAULTS)
        self.models = [_build_model(model) for model in self.models]
        self.seeds = list(dict.fromkeys(self.seeds or [self.trainer.seed]))
        self._check_models()
        if "wandb" not in self.loggers:
            self.trainer.refuse_unused(sections.WANDB_FIELDS, "`loggers: [wandb]`")
        check_installed(self.loggers)
        if self.trainer.run_mode != RunModes.TEST:
            self.refuse_unused(["eval_path"], "`trainer.run_mode: test`")

    def _check_models(self) -> None:
        labels = [model.label for model in self.models]
        for label in labels:
            if [other.casefold() for other in labels].count(label.casefold()) > 1:
                raise self.refuse("models", f"has `{label}` twice. Give each a `name`, beside its `type`.")
        if self.baseline is not None:
            check_choice("`baseline`", self.baseline, labels)
        if not (neural := [model.label for model in self.models if isinstance(model, sections.ModelDL)]):
            self.trainer.refuse_unused(sections.NEURAL_ONLY, "a neural model")
            self.data.refuse_unused(["datamodule"], "a neural model")
            if self.trainer.num_workers:
                self.trainer.refuse_unused(["num_workers"], "a neural model")
        elif not isinstance(self.trainer, sections.TrainerDL):
            raise self.refuse("trainer", f"is no `TrainerDL`, which {quoted(neural)} needs. Choose one.")


def load_experiment(config: Any, *overrides: str) -> ExperimentConfig:
    """Return the checked config of a file, a mapping or Hydra, with `key=value` overrides applied."""
    if isinstance(config, str | os.PathLike):
        source = f"{config} with its overrides: " if overrides else f"{config}: "
        values = read_config(Path(config))
    elif isinstance(config, Mapping):
        source = ""
        values = _from_hydra(config) if isinstance(config, DictConfig) else dict(config)
    else:
        raise TypeError(f"An experiment is a path, a mapping or Hydra's config, not {type(config).__name__}.")
    try:
        if "model" in values and "models" not in values:
            values["models"] = [values.pop("model")]
        for name, text in sorted(map(split_override, overrides), key=lambda pair: pair[0] != "imports"):
            value = text if name in _AS_TYPED and text != "null" else parse_value(name, text)
            values = _apply_override(values, name, value)
        return ExperimentConfig.from_dict(values)
    except InputError as error:
        raise InputError(f"{source}{error}") from None


def _from_hydra(config: DictConfig) -> dict[str, Any]:
    """Return the values that Hydra has composed. Its folder is one fold's, inside the experiment's."""
    try:
        values: Any = OmegaConf.to_object(config)
    except OmegaConfBaseException as error:
        name = str(error.full_key)
        fix = f" Select one, as in `+{name}=NAME`." if name in list(ConfigName) else ""
        raise InputError(f"`{name}`: {str(error).splitlines()[0]}.{fix}") from None
    values = dict(values if isinstance(values, dict) else vars(values))
    if not values.get("output_dir") and HydraConfig.initialized():
        folder = Path(HydraConfig.get().runtime.output_dir)
        values["output_dir"] = folder.parent if folder.name.startswith("fold_index=") else folder
    return {name: value for name, value in values.items() if value is not None and name != "hydra"}


def _apply_override(values: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Return the values with one override. It finds a model by its label, and expands a registered name."""
    section, *keys = name.split(".")
    given = values.get(section)
    if keys or isinstance(value, Mapping):
        for module in as_list(values.get("imports")):
            import_module(str(module), "imports")
        if section in (ConfigName.DATA, ConfigName.TRAINER) and isinstance(given, str):
            given = _registered(ConfigName(section), given)
    if section == "models" and keys:
        named = {model.label: model for model in map(_build_model, as_list(given))}
        check_choice("model", keys[0], named)
        if not isinstance(change := _set(None, keys[1:], value), Mapping):
            raise InputError(f"Name a setting of `{keys[0]}`, as in `models.{keys[0]}.SETTING=VALUE`.")
        named[keys[0]] = with_settings(named[keys[0]], change)
        return values | {section: list(named.values())}
    return values | {section: _set(given, keys, value)}


def _set(values: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of a config or a mapping, with the value set under the nested `keys`."""
    if not keys and isinstance(values, BaseConfig) and isinstance(value, Mapping):
        return values.with_values(value)
    if not keys:
        return {**values, **value} if isinstance(values, Mapping) and isinstance(value, Mapping) else value
    if isinstance(values, BaseConfig):
        return values.with_values({keys[0]: _set(getattr(values, keys[0], None), keys[1:], value)})
    if isinstance(values, list):
        raise InputError(f"An override names `{keys[0]}` inside a list. Give the whole list, as in `[a,b]`.")
    section = values if isinstance(values, Mapping) else {}
    return {**section, keys[0]: _set(section.get(keys[0]), keys[1:], value)}


def _build_section(given: Any, group: ConfigName, cls: type[BaseConfig], defaults: Mapping[str, Any]) -> Any:
    """Return the config for a config object, a registered one's name, or a mapping of the fields of `cls`."""
    if isinstance(given, str):
        given = _registered(group, given)
    if isinstance(given, sections.BaseTrainer if group == ConfigName.TRAINER else cls):
        given.check()
        return given
    if not isinstance(given, Mapping | None):
        raise InputError(f"`{group}` is {given!r}. Give it fields, or a subclass of `{cls.__name__}`.")
    return cls.from_dict({**defaults, **(given or {})})


def _registered(group: ConfigName, name: str) -> Any:
    check_choice(f"`{group}`", name, registry.CONFIGS[group])
    return registry.CONFIGS[group][name]()


def _build_model(given: Any) -> sections.BaseModelConfig:
    """Return the config for a name, a config object, or a mapping whose other keys are settings."""
    if isinstance(given, sections.ModelDL | sections.ModelML):
        given.check()
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"type": given}
    if len(settings) == 1 and isinstance(inner := next(iter(settings.values())), Mapping | None):
        settings = {"type": next(iter(settings)), **(inner or {})}  # `- mlp: {width: 64}`
    if not (model_type := settings.pop("type", None)):
        model_type = "pipeline" if "pipeline" in settings else settings.pop("name", None)
    if not isinstance(model_type, str):
        raise InputError(f"`models` has {given!r}. Give a model's name, or a mapping with its `type`.")
    if model_type in registry.MODELS or ":" in model_type:
        return with_settings(sections.ModelDL.from_dict({"type": model_type, **sections.STOPPING}), settings)
    if model_type == "pipeline" or "." in model_type:
        return with_settings(sections.ModelML(model_type, pipeline=settings.pop("pipeline", [])), settings)
    configs = registry.CONFIGS[ConfigName.MODEL]
    names = [name for name, config in configs.items() if config not in (sections.ModelDL, sections.ModelML)]
    check_choice("model", model_type, [*names, *registry.MODELS])
    config = configs[model_type]
    return with_settings(config() if isinstance(config, type) else config, {"name": model_type} | settings)


def with_settings(model: sections.BaseModelConfig, settings: Mapping[str, Any]) -> sections.BaseModelConfig:
    """Return a changed copy. A name that is no field goes to the trainer, or else to the model's `params`."""
    values: dict[str, Any] = {"params": dict(model.params), "trainer": dict(model.trainer)}
    for key, value in settings.items():
        section, _, name = str(key).partition(".")
        if section in ("params", "trainer") and (name or isinstance(value, Mapping)):
            values[section] |= {name: value} if name else value
        elif key in model.field_names():
            values[key] = value
        elif key in ("learning_rate", "gradient_clip_val") and isinstance(model, sections.ModelDL):
            values["trainer"][key] = value
        else:
            values["params"][str(key)] = value
    if model.type == "dummy" and settings.get("use_class_weighted_loss"):
        log.warning("`dummy` is never weighted. For equally likely classes, set `strategy: uniform`.")
    try:
        return model.with_values(values)
    except InputError as error:
        raise model.input_error(error) from None
