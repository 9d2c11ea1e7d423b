"""Walks the schema by dotted names."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from unified_trainer.config.schema import RunConfig
from unified_trainer.schema.section import FREE, Section


class Leaf(NamedTuple):
    """A field that holds a value, as opposed to a section."""

    name: str
    info: FieldInfo
    section: type[Section]
    free: bool


def types_in(annotation: Any) -> list[Any]:
    """Return the annotation and all that is nested in it."""
    return [annotation, *(inner for argument in get_args(annotation) for inner in types_in(argument))]


def leaves(section: type[Section] = RunConfig, prefix: str = "", free: bool = False) -> Iterator[Leaf]:
    """Yield every field that holds a value. One that several model families share comes once for each."""
    for name, info in section.model_fields.items():
        is_free = free or FREE in info.metadata
        models = [kind for kind in types_in(info.annotation) if type(kind) is type(Section)]
        is_list = get_origin(info.annotation) is tuple  # It counts as one value.
        nested = [model for model in models if issubclass(model, Section) and not is_list]
        for inner in nested:
            yield from leaves(inner, f"{prefix}{name}.", is_free)
        if not nested:
            yield Leaf(prefix + name, info, section, is_free)


def find_leaf(name: str) -> Leaf | None:
    return next((leaf for leaf in leaves() if leaf.name == name), None)


def is_section(name: str) -> bool:
    return any(leaf.name.startswith(f"{name}.") for leaf in leaves())


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values by their dotted names. A free-form mapping is one value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and not find_leaf(prefix + name):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
