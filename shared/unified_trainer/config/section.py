"""The base of every section of the config, and the types of its fields."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from unified_trainer.engine.update_rule import MAX_LOSS_SCALE

FREE = "free on resume"
"""Marks a field, or a whole section, that may change when a run is continued. All others are fixed."""


def refuse(field: str, problem: str) -> PydanticCustomError:
    """An error about a field of the section being checked. `problem` goes on from the field's name."""
    return PydanticCustomError("refused", "`{field}` {problem}", {"field": field, "problem": problem})


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _path_text(value: Any) -> Any:
    if isinstance(value, Path):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("Input should be one path, as text")
    return value


def _reference(value: str) -> str:
    module, _, function = value.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *function.split(".")]):
        raise ValueError("Input should be `module:function`, as in `my_project.models:build`")
    return value


def _seconds(value: Any) -> Any:
    """As in `90s`, `1h30m`, `2d` or `01:30:00`."""
    if not isinstance(value, str):
        return _no_bool(value)
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)
    units = re.fullmatch("".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms"), value)
    if not (found := clock or units):
        raise ValueError("Input should be seconds, or a time such as 90s, 1h30m or 01:30:00")
    return sum(
        float(part or 0) * each for part, each in zip(found.groups(), (86400, 3600, 60, 1), strict=True)
    )


def split_names(names: Any) -> Any:
    """An override of a text stays as typed, with or without a list's brackets."""
    if not isinstance(names, str):
        return names
    return [name for part in names.strip("[]").split(",") if (name := part.strip(" '\""))]


def is_named(name: str, ends: Iterable[str]) -> bool:
    """Whether a dotted name ends in one of these."""
    return any(f".{name}".endswith(f".{end}") for end in ends)


def as_user_path(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:  # `~name`, where no user has that name
        return path


Whole = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_no_bool)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_no_bool)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_no_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_bool)]
LossScale = Annotated[float, Field(gt=0, le=MAX_LOSS_SCALE), BeforeValidator(_no_bool)]
Probability = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_bool)]
Rate = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_bool)]
Share = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_no_bool)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]
Names = Annotated[tuple[str, ...], BeforeValidator(split_names, json_schema_input_type=list[str] | str)]
Reference = Annotated[str, AfterValidator(_reference)]
UserPath = Annotated[Path, BeforeValidator(_path_text), AfterValidator(as_user_path)]


class Section(BaseModel):
    """An immutable group of fields. The docstring under a field is its entry in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    either: ClassVar[tuple[str, str] | None] = None
    """Two fields that exclude each other. An override of one clears the other."""

    @model_validator(mode="before")
    @classmethod
    def _drop_placeholders(cls, values: Any) -> Any:
        """Let null stand for an empty section or a derived value."""
        if not isinstance(values, Mapping):
            return values
        derived = {name for name, field in cls.model_fields.items() if field.default_factory}
        return {name: value for name, value in values.items() if not (value is None and name in derived)}

    @model_validator(mode="after")
    def _check_either(self) -> "Section":
        if self.either and all(getattr(self, name) is not None for name in self.either):
            raise refuse(self.either[0], f"and `{self.either[1]}` are both set. Keep one of them.")
        return self

    def _refuse_unused(self, *names: str, unless: bool, needs: str) -> None:
        """Refuse fields that were changed from their defaults but would have no effect."""
        for name in () if unless else names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise refuse(name, f"has no effect without {needs}. Set that, or remove this field.")


_AnySection = TypeVar("_AnySection", bound=Section)


def with_derived(section: _AnySection, **values: Any) -> _AnySection:
    """Return a copy with values that follow from others. Those fields still count as not set."""
    copy = section.model_copy(update=values)
    copy.model_fields_set.difference_update(values)
    return copy
