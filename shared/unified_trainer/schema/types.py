"""The types of settings, each with its range and the forms in which it may be written."""

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

MAX_LOSS_SCALE = 2.0**64
"""A limit that is far beyond what is useful, and well inside fp32."""


def is_number(value: Any) -> bool:
    """Return whether a value is a finite number. A bool is none, although Python counts it as an int."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def expecting(description: str) -> WrapValidator:
    """Return an annotation that words every error of its type as "should be `description`"."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {description}") from None

    return WrapValidator(validate)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _only_integer(value: Any) -> int:
    if not is_integer(value):
        raise ValueError("Input should be a whole number")
    return int(value)


def _bool_as_number(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


def _only_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError("Input should be a number")
    return float(value)


def _whole_as_integer(value: float) -> float:
    return int(value) if value == int(value) else value


def _only_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("Input should be a path")
    return value


def _path_text(value: Any) -> Any:
    if isinstance(value, Path):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("Input should be one path, as text")
    return value


def is_reference(text: str) -> bool:
    """Return whether a text has the form `module:function`."""
    module, _, function = text.partition(":")
    return all(name.isidentifier() for name in [*module.split("."), *function.split(".")])


def _check_reference(value: str) -> str:
    if not is_reference(value):
        raise ValueError("Input should be `module:function`, as in `my_project.models:build`")
    return value


def _parse_duration(value: Any) -> Any:
    """Return the seconds in a text such as `90s`, `1h30m`, `2d` or `01:30:00`."""
    if not isinstance(value, str):
        return value
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)
    units = re.fullmatch("".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms"), value)
    if not (match := clock or units):
        raise ValueError("Input should be seconds, or a time such as 90s, 1h30m or 01:30:00")
    counts = map(float, match.groups(default=0))
    return sum(count * seconds for count, seconds in zip(counts, (86400, 3600, 60, 1), strict=True))


def split_names(names: Any) -> Any:
    """Split a text at its commas. An override arrives as it was typed, with or without a list's brackets."""
    if not isinstance(names, str):
        return names
    stripped = (name.strip(" '\"") for name in names.strip("[]").split(","))
    return [name for name in stripped if name]


def as_user_path(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:  # `~name`, where no user has that name
        return path


# Values from files and overrides. A number may come as text, and a whole number as `1e3`.
NonNegativeInt = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_no_bool)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_no_bool)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_no_bool)]
Number = Annotated[FiniteFloat, BeforeValidator(_no_bool)]
NonNegative = Annotated[FiniteFloat, Field(ge=0), BeforeValidator(_no_bool)]
Positive = Annotated[FiniteFloat, Field(gt=0), BeforeValidator(_no_bool)]
LossScale = Annotated[FiniteFloat, Field(gt=0, le=MAX_LOSS_SCALE), BeforeValidator(_no_bool)]
Probability = Annotated[FiniteFloat, Field(ge=0, lt=1), BeforeValidator(_no_bool)]
Rate = Annotated[FiniteFloat, Field(ge=0, le=1), BeforeValidator(_no_bool)]
Fraction = Annotated[FiniteFloat, Field(gt=0, lt=1), BeforeValidator(_no_bool)]
Epochs = Annotated[
    Positive,
    Field(le=10**15),
    AfterValidator(_whole_as_integer),
    PlainSerializer(_whole_as_integer, return_type=int | float),
]
Duration = Annotated[Positive, BeforeValidator(_parse_duration, json_schema_input_type=float | str)]
Names = Annotated[tuple[str, ...], BeforeValidator(split_names, json_schema_input_type=list[str] | str)]
Period = Count | Literal["epoch"] | None
Reference = Annotated[str, AfterValidator(_check_reference)]
UserPath = Annotated[Path, BeforeValidator(_path_text), AfterValidator(as_user_path)]

# Arguments in Python. NumPy's numbers count. A text does not, nor 1.0 for 1, and a bool only as a rate.
StrictInteger = Annotated[int, BeforeValidator(_only_integer)]
StrictNonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_only_integer)]
StrictCount = Annotated[int, Field(ge=1), BeforeValidator(_only_integer)]
StrictNonNegative = Annotated[NonNegative, BeforeValidator(_only_number)]
StrictPositive = Annotated[Positive, BeforeValidator(_only_number)]
StrictLossScale = Annotated[LossScale, BeforeValidator(_only_number)]
StrictRate = Annotated[Rate, BeforeValidator(_only_number), BeforeValidator(_bool_as_number)]
StrictFraction = Annotated[Fraction, BeforeValidator(_only_number)]
StrictPath = Annotated[str | os.PathLike[str], PlainValidator(_only_path)]
Flag = Annotated[bool, Field(strict=True), expecting("True or False")]
