"""Dataclasses that check their fields. Hydra composes dataclasses, so these are not pydantic's models."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from unified_trainer.schema.checking import describe_problem
from unified_trainer.utils.errors import InputError, suggest

MISSING: Any = "???"
"""What Hydra takes for a value that has to be given."""


def _as_text(value: Any) -> Any:
    """YAML makes a number of the column `2024`."""
    return str(value) if type(value) in (int, float, bool) or isinstance(value, Path) else value


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def many(kind: Any) -> Any:
    """A list, for which one item may stand alone."""
    return Annotated[list[kind], BeforeValidator(as_list)]


Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


def _as_reference(value: Any) -> Any:
    return f"{value.__module__}:{value.__qualname__}" if inspect.isfunction(value) else value


MetricName = Annotated[Text, BeforeValidator(_as_reference)]
"""In Python, a function may stand for its `module:function`."""


def setting(default: Any, kind: Any, *, free: bool = False) -> Any:
    """A field whose value must be a `kind`. A `free` one changes no result, so finished work stays valid."""
    metadata = {"kind": kind, "free": free}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass
class Checked:
    section: ClassVar[str] = ""
    """What precedes a field's name in a message."""

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Convert each field to its kind, or raise `InputError`."""
        cls: Any = type(self)
        for name in _declared(cls):
            if (value := getattr(self, name)) == MISSING:
                raise self.refuse(name, "is missing. Set it.")
            try:
                setattr(self, name, _adapter(cls, name).validate_python(value))
            except ValidationError as error:
                raise self.refuse(name, describe_problem(value, error.errors())) from None

    def refuse(self, name: str, problem: str) -> InputError:
        return InputError(f"`{self.section}{name}` {problem}")

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() - cls.names():
            raise InputError(f"`{cls.section}{name}` is not a setting. {suggest(str(name), cls.names())}")
        return cls(**values)

    def changed(self, values: Mapping[str, Any]) -> Self:
        return self.of({**{name: getattr(self, name) for name in self.names()}, **values})

    def plain(self, *, free: bool = True) -> dict[str, Any]:
        """As JSON holds it."""
        cls: Any = type(self)
        declared = _declared(cls)
        names = (name for name in self.names() if free or not declared.get(name, {}).get("free"))
        return {name: plain(getattr(self, name)) for name in names}

    def refuse_unused(self, names: Iterable[str], needs: str) -> None:
        """Refuse fields that were changed from their defaults but would have no effect."""
        for field in dataclasses.fields(self):
            default: Any = field.default_factory() if callable(field.default_factory) else field.default
            if field.name in names and getattr(self, field.name) != default:
                raise self.refuse(
                    field.name, f"has no effect without {needs}. Add that, or remove this field."
                )


def plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


@functools.cache
def _declared(cls: Any) -> dict[str, Mapping[str, Any]]:
    """A subclass that gives a field another default keeps its check."""
    bases = [base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)]
    fields = (field for base in bases for field in dataclasses.fields(base))
    return {field.name: field.metadata for field in fields if "kind" in field.metadata}


@functools.cache
def _adapter(cls: Any, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_declared(cls)[name]["kind"], config=ConfigDict(allow_inf_nan=False))
