"""Reads and checks what the loader functions are given."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator

from unified_trainer.schema.checking import check_value, is_marked
from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import (
    StrictCount,
    StrictInteger,
    StrictNonNegativeInt,
    StrictPositive,
    StrictRate,
)
from unified_trainer.utils.errors import InputError

TOKENS = "token_ids"


def _sort_names(names: Any) -> list[str]:
    return sorted([names] if isinstance(names, str) else names or ())


def get_setting(args: Any, *keys: str, default: Any = None) -> Any:
    """Return the first of `keys` that a mapping or an object has. A dot goes a level down; None is unset."""
    for key in keys:
        value = args
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if value is not None:
            return value
    return default


def warn_if_short(eval_samples: int | None, available: int, what: str) -> None:
    if eval_samples is not None and eval_samples > available:
        message = f"`eval_samples` is {eval_samples}, but the data gives {available} {what}. All are used."
        warnings.warn(message, stacklevel=2)


def check_local_or_hub(name: str, value: Any) -> str:
    """Refuse what can only be a mistyped path, so that the Hub is not asked for it."""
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


@dataclass(frozen=True)
class WindowOptions:
    """The options that decide the windows of joined documents, named as the loaders' arguments are."""

    content_field: Any
    seq_length: StrictCount
    infinite: Annotated[Any, FREE]
    seed: StrictInteger
    shuffle_seed: StrictInteger | None = None
    fim_rate: StrictRate = 0.0
    fim_spm_rate: StrictRate = 0.0
    bos_rate: StrictRate = 1.0
    source_datasets_to_discard: Annotated[Any, AfterValidator(_sort_names)] = ()
    num_of_sequences: StrictCount = 1024
    chars_per_token: StrictPositive = 3.6
    label_shift: Annotated[Any, AfterValidator(bool)] = True
    max_sample_length: StrictCount | None = None
    tokens_field: Annotated[Any, FREE] = TOKENS
    return_cu_seqlens: Annotated[Any, FREE] = False
    seqlen_cap: Annotated[StrictCount | None, FREE] = None
    shuffle_windows: Annotated[bool, FREE] = True
    num_workers: Annotated[StrictNonNegativeInt, FREE] = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **others: Any) -> Self:
        """Return the options among a loader's `arguments` and the `others`, checked and as plain values."""
        given = {**arguments, **others}
        types = {field.name: field.type for field in fields(cls) if field.name in given}
        return cls(**{name: check_value(name, given[name], annotation) for name, annotation in types.items()})

    def saved_settings(self) -> dict[str, Any]:
        """Return the options that a saved position depends on."""
        names = [field.name for field in fields(self) if not is_marked(field.type, FREE)]
        if self.max_sample_length is None:
            names.remove("max_sample_length")
        return {name: getattr(self, name) for name in names}
