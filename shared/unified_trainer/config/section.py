"""The base of every section of the config, and the types of its fields."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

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
Reference = Annotated[str, AfterValidator(_reference)]
UserPath = Annotated[Path, BeforeValidator(_path_text), AfterValidator(as_user_path)]


class Section(BaseModel):
    """An immutable group of fields. The docstring under a field is its entry in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    reserved: ClassVar[Mapping[str, object]] = {}
    """Names kept for features that do not exist yet, each with the one value that is true today."""
    either: ClassVar[tuple[str, str] | None] = None
    """Two fields that exclude each other. An override of one clears the other."""

    @model_validator(mode="before")
    @classmethod
    def _drop_placeholders(cls, values: Any) -> Any:
        """Check the reserved names, and let null stand for an empty section or a derived value."""
        if not isinstance(values, Mapping):
            return values
        for name, only in cls.reserved.items():
            if values.get(name, only) != only:
                raise refuse(name, "is not supported by this version. Remove it.")
        derived = {name for name, field in cls.model_fields.items() if field.default_factory}
        return {
            name: value
            for name, value in values.items()
            if name not in cls.reserved and not (value is None and name in derived)
        }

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
