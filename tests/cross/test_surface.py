"""What users rely on, against `surface.txt`. `python tests/cross/test_surface.py` prints it as it is now."""

import dataclasses
import importlib
import inspect
from enum import Enum
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel
from typer.main import get_command

from unified_trainer.cli import app
from unified_trainer.config.data import DATAFLOW_OPTIONS, STAGE_OPTIONS, SourceConfig
from unified_trainer.config.fields import leaves
from unified_trainer.fit.options import FitOptions
from unified_trainer_lightning.experiments.config import ExperimentConfig

FROZEN = Path(__file__).with_name("surface.txt")
PACKAGES = (
    "unified_trainer",
    "unified_trainer_hf",
    "unified_trainer_jax",
    "unified_trainer_lightning",
    "unified_trainer_mlx",
    "unified_trainer_torch",
    "unified_trainer_torch.rwkv",
)
INTERNAL = {
    *(
        "check",
        "from_dict",
        "label",
        "max_seconds",
        "field_names",
        "to_dict",
        "refuse",
        "refuse_unused",
        "roles",
    ),
    *("fold_columns", "with_values", "check_best_metric", "check_sampling", "input_error"),
    *("block_list", "body", "embeddings", "hidden_states", "last_output", "norm_and_head", "to_logits"),
}
"""Members of the configs, and of `RWKV7`, that are there for the project's other modules."""


def shown(parameter):
    """Without what differs between installations: annotations, and defaults that are objects."""
    default = parameter.default
    if isinstance(default, Enum):
        default = default.value
    elif default is not parameter.empty and not isinstance(default, str | int | float | None):
        default = ...
    return parameter.replace(annotation=parameter.empty, default=default)


def parameters(function):
    found = inspect.signature(function).parameters
    own = [shown(one) for name, one in found.items() if name != "self" and not name.startswith("_")]
    return str(inspect.Signature(own)).replace("=Ellipsis", "=...")


def class_lines(name, kind):
    if issubclass(kind, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield name + parameters(kind)
    elif issubclass(kind, BaseModel) or not inspect.isfunction(kind.__init__):
        yield name
    else:
        yield name + parameters(kind.__init__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("unified_trainer")]
    for member in {member for base in ours for member in vars(base) if not member.startswith("_")} - INTERNAL:
        value = inspect.getattr_static(kind, member)
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield f"{name}.{member}{parameters(getattr(kind, member))}"
        elif isinstance(value, property | cached_property):
            yield f"{name}.{member}"


def python_lines():
    for package in map(importlib.import_module, PACKAGES):
        for public in package.__all__:
            name, value = f"{package.__name__}.{public}", getattr(package, public)
            yield from class_lines(name, value) if inspect.isclass(value) else [name + parameters(value)]
    yield from (f"option of fit: {field.name}" for field in dataclasses.fields(FitOptions))
    yield from (f"option of the dataflow: {name}" for name in (*DATAFLOW_OPTIONS, *STAGE_OPTIONS))


def command_lines():
    for name, command in get_command(app).commands.items():
        arguments = [one.name.upper() for one in command.params if one.param_type_name == "argument"]
        yield " ".join(["command:", name, *arguments])
        for option in (one for one in command.params if one.param_type_name == "option"):
            yield from (f"command: {name} {flag}" for flag in (*option.opts, *option.secondary_opts))


def config_lines():
    for leaf in leaves():
        is_of_a_family = leaf.name.rpartition(".")[0] == "model"
        family = f" ({leaf.section.model_fields['type'].default})" if is_of_a_family else ""
        yield f"config: {leaf.name}{family}"
    yield from (f"config of a source: {name}" for name in SourceConfig.model_fields)
    yield from (f"config of an experiment: {name}" for name in ExperimentConfig.field_names())


def surface():
    return {*python_lines(), *command_lines(), *config_lines()}


def test_nothing_public_is_gone_and_all_that_is_new_is_listed():
    frozen, now = set(FROZEN.read_text().splitlines()), surface()
    changes = [f"- {line}" for line in frozen - now] + [f"+ {line}" for line in now - frozen]
    listed = "\n".join(sorted(changes, key=lambda change: change[2:]))
    assert not changes, f"Keep each `-` working for its users, and list each `+` in {FROZEN.name}:\n{listed}"


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
