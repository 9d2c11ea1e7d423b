"""Checks settings with pydantic, and turns its findings into messages that name the field, value and fix.

A type from `schema.types` states what a setting takes:

    rows = check_value("micro_batch_size", micro_batch_size, StrictCount)
    seed = check_value("shuffle_seed", shuffle_seed, StrictInteger | None)

A dataclass states it in its annotations, and calls `check_fields` from `__post_init__`.
"""

import dataclasses
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from unified_trainer.schema.section import Section, refuse
from unified_trainer.schema.types import StrictPath, as_user_path
from unified_trainer.utils.errors import InputError, suggest

_Item = TypeVar("_Item", bound=Section)

TYPE_ERROR = "raises TypeError"
"""Marks a dataclass's field whose bad values raise `TypeError` rather than `InputError`."""

_adapter = lru_cache(512)(TypeAdapter)
_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2
_SHORT.maxstring = _SHORT.maxother = 80
short_repr = _SHORT.repr


def check_value(name: str, value: Any, annotation: Any, error: type[Exception] = InputError) -> Any:
    """Return `value` converted to the type `annotation`, or raise `error` with a message about `name`."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as failure:
        raise error(f"`{name}` {describe_problem(value, failure.errors())}") from None


def check_path(name: str, value: Any) -> Path:
    """Return the path in a Python argument, which is a text or a path object."""
    return as_user_path(Path(check_value(name, value, StrictPath)))


def check_fields(settings: Any, declared_by: Any) -> None:
    """Check a dataclass's values against the annotations of `declared_by`, and leave them as they are.

    The class is named so that the fields that a user's subclass adds or redeclares need no types of ours.
    """
    for field in dataclasses.fields(declared_by):
        error = TypeError if is_marked(field.type, TYPE_ERROR) else InputError
        check_value(field.name, getattr(settings, field.name), field.type, error)


def is_marked(annotation: Any, marker: str) -> bool:
    """Return whether an `Annotated` type carries a marker, such as `FREE`."""
    return marker in getattr(annotation, "__metadata__", ())


def describe_problem(value: object, findings: list[ErrorDetails]) -> str:
    """Return the rest of a sentence that starts with a field's name: its value, and what that should be."""
    wanted = dict.fromkeys(map(requirement, findings))
    return f"is {short_repr(value)}, but it should {', or '.join(wanted)}."


def requirement(finding: ErrorDetails) -> str:
    """Return what a finding asks for, in words that follow "should", such as "be greater than 0"."""
    message = finding["msg"].removeprefix("Value error, ").split(", unable to")[0]
    return message.split(" should ", 1)[-1]


def parse_item(section: type[_Item], given: Any, index: int | None, kind: str, form: str) -> _Item:
    """Check one section of a list. Messages call it a `kind`, and show `form` as the way to write it."""
    prefix = "" if index is None else f"{index}."
    if not isinstance(given, Mapping | section):
        raise refuse(prefix.rstrip("."), f"is {short_repr(given)}, which is no {kind}. Write it as {form}.")
    try:
        return section.model_validate(given)
    except ValidationError as error:
        finding = min(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    if finding["type"] == "refused":
        raise refuse(prefix + finding["ctx"]["field"], finding["ctx"]["problem"])
    name = str(finding["loc"][0])
    problems = {
        "extra_forbidden": f"is not a setting of a {kind}. {suggest(name, section.model_fields)}",
        "missing": f"is missing. Write a {kind} as {form}.",
    }
    raise refuse(prefix + name, problems.get(finding["type"], describe_problem(finding["input"], [finding])))
