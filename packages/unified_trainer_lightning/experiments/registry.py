"""The registries of configs, which Hydra's ConfigStore gets too, and of a user's modules."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from hydra.core.config_store import ConfigStore

from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer.utils.user_code import import_function
from unified_trainer_lightning.experiments import sections
from unified_trainer_lightning.experiments.base_config import MISSING
from unified_trainer_lightning.experiments.enums import ConfigName

Class = TypeVar("Class", bound=type)

CONFIGS: dict[ConfigName, dict[str, Any]] = {group: {} for group in ConfigName}
MODELS: dict[str, type] = {}
DATAMODULES: dict[str, type] = {}


def register_config(group: ConfigName | str) -> Callable[[Class], Class]:
    """Return a decorator that files a dataclass in Hydra's ConfigStore by its name, and returns it."""
    check_choice("config group", str(group).lower(), ConfigName)

    def register(cls: Class) -> Class:
        if not dataclasses.is_dataclass(cls) or "__dataclass_fields__" not in vars(cls):
            raise InputError(f"`{cls.__name__}` is no dataclass. Put `@dataclass` below the registration.")
        _store(ConfigName(group), cls.__name__, cls)
        return cls

    return register


register_trainer = register_config(ConfigName.TRAINER)
register_model_config = register_config(ConfigName.MODEL)
register_data = register_config(ConfigName.DATA)


def register_model(cls: Class) -> Class:
    """Let `models` name a `LightningModule` by its class's name."""
    if cls.__name__ in ("mlp", *sections.CLASSICAL):
        raise InputError(f"`{cls.__name__}` is a built-in model. Give your class another name.")
    return _add(MODELS, "model", cls.__name__, cls)


def register_datamodule(cls: Class) -> Class:
    """Let `data.datamodule` name a `LightningDataModule` by its class's name."""
    return _add(DATAMODULES, "data module", cls.__name__, cls)


def class_reference(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(registered: dict[str, type], name: str, field: str, base: type) -> Any:
    """Return the subclass of `base` that a registered name, or `module:Class`, stands for."""
    if ":" not in name:
        check_choice(f"`{field}`", name, registered)
    found = registered.get(name) or import_function(name, field)
    if not isinstance(found, type):
        raise InputError(f"`{field}` is {name}, which is no class. Name one.")
    if not issubclass(found, base):
        raise InputError(f"`{found.__name__}` is no `{base.__name__}`. Derive it from that.")
    return found


def _add(registered: dict[str, Any], kind: str, name: str, value: Any) -> Any:
    """Register a value. A class that is defined again, as in a notebook, replaces its earlier self."""
    earlier = registered.get(name)
    is_other_class = isinstance(earlier, type) and earlier is not value
    is_redefined = is_other_class and class_reference(registered[name]) == class_reference(value)
    if earlier is not None and not is_redefined:
        raise InputError(f"The {kind} `{name}` is registered already. Give one of the two another name.")
    registered[name] = value
    return value


def _store(group: ConfigName, name: str, node: Any) -> None:
    _add(CONFIGS[group], f"{group} config", name, node)
    ConfigStore.instance().store(name, node, group=group.value)


def _store_built_ins() -> None:
    for trainer in (sections.BaseTrainer, sections.TrainerDL, sections.TrainerML, sections.SamplingTrainerDL):
        register_trainer(trainer)
    register_data(sections.DataConfig)
    register_model_config(sections.ModelDL)
    register_model_config(sections.ModelML)
    _store(ConfigName.MODEL, "mlp", sections.ModelDL.from_dict({"type": "mlp", **sections.STOPPING}))
    for name in sections.CLASSICAL:
        _store(ConfigName.MODEL, name, sections.ModelML(name))
    folder = "${hydra.job.override_dirname}/fold_index=${data.fold_index}"
    hydra = {  # Without overrides `folder` starts with a slash, so it never stands alone.
        "run": {"dir": f"outputs/{folder}"},
        "sweep": {"dir": "cross_validation_runs", "subdir": f"./{folder}"},
        "job": {"config": {"override_dirname": {"exclude_keys": ["data.fold_index", "trainer.devices"]}}},
    }
    root = dict.fromkeys(map(str, ConfigName), MISSING) | dict.fromkeys(("eval_path", "output_dir", "seeds"))
    root |= {"metrics": [], "refit": False, "loggers": [], "hydra": hydra}
    ConfigStore.instance().store("unified_trainer", root)


_store_built_ins()
