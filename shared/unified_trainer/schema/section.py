"""The base class of every section of a config."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

FREE = "free on resume"
"""Marks a field, or a whole section, that may change when a run is continued. All others are fixed."""
RESOLVED = "resolved"
"""The validation context of settings that are complete: whatever follows from files has been filled in."""


def refuse(field: str, problem: str) -> PydanticCustomError:
    """Return an error about a field of the section being checked. `problem` follows the field's name."""
    return PydanticCustomError("refused", "`{field}` {problem}", {"field": field, "problem": problem})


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
        if unless:
            return
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise refuse(name, f"has no effect without {needs}. Set that, or remove this field.")


_AnySection = TypeVar("_AnySection", bound=Section)


def with_derived(section: _AnySection, **values: Any) -> _AnySection:
    """Return a copy with values that follow from others. Those fields still count as not set."""
    copy = section.model_copy(update=values)
    copy.model_fields_set.difference_update(values)
    return copy
