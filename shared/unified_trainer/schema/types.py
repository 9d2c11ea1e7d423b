"""The types of settings, each with its range and the forms in which it may be written."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

MAX_LOSS_SCALE = 2.0**64
"""Far beyond what is useful, and well inside fp32."""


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


def as_user_path(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:  # `~name`, where no user has that name
        return path


NonNegativeInt = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_no_bool)]


Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_no_bool)]


Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_no_bool)]


NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_bool)]


Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_bool)]


LossScale = Annotated[float, Field(gt=0, le=MAX_LOSS_SCALE), BeforeValidator(_no_bool)]


Probability = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_bool)]


Rate = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_bool)]


Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_no_bool)]


Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]


Names = Annotated[tuple[str, ...], BeforeValidator(split_names, json_schema_input_type=list[str] | str)]


Reference = Annotated[str, AfterValidator(_reference)]


UserPath = Annotated[Path, BeforeValidator(_path_text), AfterValidator(as_user_path)]
