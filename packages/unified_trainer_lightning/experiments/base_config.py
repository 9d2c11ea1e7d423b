"""The base class of an experiment's configs, which are dataclasses because Hydra composes those.

OmegaConf reads the plain type inside a field's `Annotated`, and `check` validates the rest. A field that is
marked `FREE` changes no result, so finished trials stay valid.
"""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BeforeValidator, Field, GetPydanticSchema

from unified_trainer.schema.checking import check_value, is_marked
from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import NonNegativeInt
from unified_trainer.utils.errors import InputError, suggest

MISSING: Any = "???"
"""Hydra's placeholder for a value that has to be given."""


def validated_as(annotation: Any) -> GetPydanticSchema:
    """Return an annotation that checks a field as another type than the looser one that OmegaConf reads."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(annotation))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    """Spell out a number or a path. YAML makes a number of the column `2024`."""
    return str(value) if type(value) in (int, float, bool) or isinstance(value, Path) else value


def _as_reference(value: Any) -> Any:
    return f"{value.__module__}:{value.__qualname__}" if inspect.isfunction(value) else value


_Item = TypeVar("_Item")
OneOrMany = Annotated[list[_Item], BeforeValidator(as_list)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
MetricName = Annotated[Text, BeforeValidator(_as_reference)]
"""A metric's name or `module:function`. In Python, the function itself may stand for that."""
Seed32 = Annotated[NonNegativeInt, Field(lt=2**32)]


@dataclasses.dataclass
class BaseConfig:
    """A dataclass that checks its fields as it is built."""

    section: ClassVar[str] = ""
    """The prefix of a field's name in a message."""

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Convert each field to its type, or raise `InputError`."""
        for name, annotation in _annotations(type(self)).items():
            if (value := getattr(self, name)) == MISSING:
                raise self.refuse(name, "is missing. Set it.")
            setattr(self, name, check_value(self.section + name, value, annotation))

    def refuse(self, name: str, problem: str) -> InputError:
        return InputError(f"`{self.section}{name}` {problem}")

    def refuse_unused(self, names: Collection[str], needs: str) -> None:
        """Refuse fields that were changed from their defaults but would have no effect."""
        for field in dataclasses.fields(self):
            default: Any = field.default_factory() if callable(field.default_factory) else field.default
            if field.name in names and getattr(self, field.name) != default:
                problem = f"has no effect without {needs}. Add that, or remove this field."
                raise self.refuse(field.name, problem)

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.field_names():
                fix = suggest(str(name), cls.field_names())
                raise InputError(f"`{cls.section}{name}` is not a setting. {fix}")
        return cls(**values)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return self.from_dict({name: getattr(self, name) for name in self.field_names()} | dict(values))

    def to_dict(self, *, free: bool = True) -> dict[str, Any]:
        """Return the fields as JSON values, with or without the `FREE` ones."""
        annotations = _annotations(type(self))
        names = (name for name in self.field_names() if free or not is_marked(annotations.get(name), FREE))
        return {name: to_json(getattr(self, name)) for name in names}


def to_json(value: Any) -> Any:
    """Return a value in JSON's types. Stored trials are found by a digest of the result."""
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _annotations(cls: Any) -> dict[str, Any]:
    """Return the types of the built-in fields. A user's subclass that redeclares one keeps its check."""
    built_in = [base for base in reversed(cls.__mro__) if base.__module__.startswith(f"{__package__}.")]
    return {field.name: field.type for base in built_in for field in dataclasses.fields(base)}
