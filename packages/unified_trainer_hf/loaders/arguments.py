"""Reads and checks what the loader functions are given."""

import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from unified_trainer.utils.errors import InputError, check_choice

PADDED, PACKED = "padded_varlen", "packed_varlen"


def setting(args: Any, *keys: str, default: Any = None) -> Any:
    """The first of `keys` that a mapping or an object has. A dot leads one level down, and None is unset."""
    for key in keys:
        value = args
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if value is not None:
            return value
    return default


def required(args: Any, *keys: str) -> Any:
    value = setting(args, *keys)
    if value is None or (isinstance(value, str) and not value):
        raise InputError(f"`args` has no {' or '.join(f'`{key}`' for key in keys)}. Set one.")
    return value


def whole(name: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise InputError(f"`{name}` is {value!r}. Give a whole number{bound}.")
    return int(value)


def optional_whole(name: str, value: Any, least: int | None = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def share(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise InputError(f"`{name}` is {value!r}. Give a number from 0 to 1.")
    return float(value)


def layout_of(data_layout: Any, choices: Sequence[str]) -> str:
    """From a text or a member of an enum."""
    layout = getattr(data_layout, "value", data_layout)
    check_choice("`data_layout`", layout, choices)
    return layout


def sizes(args: Any) -> tuple[int, int, int | None]:
    return (
        whole("micro_batch_size", setting(args, "micro_batch_size", default=1)),
        whole("block_size", setting(args, "block_size", default=4096)),
        optional_whole("eval_samples", setting(args, "eval_samples")),
    )


def warn_if_short(eval_samples: int | None, available: int, what: str) -> None:
    if eval_samples is not None and eval_samples > available:
        message = f"`eval_samples` is {eval_samples}, but the data gives {available} {what}. All are used."
        warnings.warn(message, stacklevel=2)


def local_or_hub(name: str, value: Any) -> str:
    """Refuses what can only be a mistyped path, so that the Hub is not asked for it."""
    if not isinstance(value, str | Path):
        raise InputError(f"`{name}` is a {type(value).__name__}. Give a path, or a name on the Hub.")
    path = Path(value)
    on_the_hub = (
        isinstance(value, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value)
        and not re.search(r"\.(jsonl?|parquet|[ct]sv|gz|zst)$", value)
        and not (path.parent.name and path.parent.is_dir())
    )
    if not (path.exists() or on_the_hub):
        raise InputError(
            f"`{name}` is {value}, which does not exist. Check the path; it starts at {Path.cwd()}."
        )
    return str(value)


def pretrained(kind: Any, name: str, value: Any, args: Any) -> Any:
    """A tokenizer or a processor. Remote code runs only if `args` says so."""
    source, trusted = local_or_hub(name, value), setting(args, "trust_remote_code", default=False)
    if not isinstance(trusted, bool):
        raise InputError(f"`trust_remote_code` is {trusted!r}. Give True or False.")
    try:
        return kind.from_pretrained(source, trust_remote_code=trusted)
    except Exception as error:  # The libraries below raise many kinds.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"`{name}` is {source}, which cannot be loaded: {reason}. Name a folder that `save_pretrained` "
            "wrote, or a model on the Hub."
        ) from error
