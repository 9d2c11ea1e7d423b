"""Reads and checks what the loader functions are given."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from unified_trainer.data.errors import first_line
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import (
    Flag,
    StrictCount,
    StrictInteger,
    StrictNonNegativeInt,
    StrictPositive,
    StrictRate,
)
from unified_trainer.utils.errors import InputError, check_choice

PADDED, PACKED = "padded_varlen", "packed_varlen"
TOKENS = "token_ids"

ExampleLength = Annotated[StrictCount, Field(ge=2)]
"""A number of tokens that leaves room for an input and a target."""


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


def require_setting(args: Any, *keys: str) -> Any:
    value = get_setting(args, *keys)
    if value is None or (isinstance(value, str) and not value):
        raise InputError(f"`args` has no {' or '.join(f'`{key}`' for key in keys)}. Set one.")
    return value


def read_setting(args: Any, annotation: Any, *keys: str, default: Any = None) -> Any:
    """Return `get_setting`, checked against a type. An error names the last of `keys`."""
    return check_value(keys[-1], get_setting(args, *keys, default=default), annotation)


def parse_layout(data_layout: Any, choices: Sequence[str]) -> str:
    """Return the name of a layout, which is given as a text or as a member of an enum."""
    layout = getattr(data_layout, "value", data_layout)
    check_choice("`data_layout`", layout, choices)
    return layout


def read_sizes(args: Any) -> tuple[int, int, int | None]:
    return (
        read_setting(args, StrictCount, "micro_batch_size", default=1),
        read_setting(args, StrictCount, "block_size", default=4096),
        read_setting(args, StrictCount | None, "eval_samples"),
    )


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


def load_pretrained(kind: Any, name: str, value: Any, args: Any) -> Any:
    """Load a tokenizer or a processor. Remote code runs only if `args` says so."""
    source = check_local_or_hub(name, value)
    trusted = read_setting(args, Flag, "trust_remote_code", default=False)
    try:
        return kind.from_pretrained(source, trust_remote_code=trusted)
    except Exception as error:  # The libraries below raise many kinds.
        raise InputError(
            f"`{name}` is {source}, which cannot be loaded: {first_line(error)}. Name a folder that "
            "`save_pretrained` wrote, or a model on the Hub."
        ) from error


@dataclass(frozen=True)
class WindowOptions:
    """The options that decide the windows of joined documents, named as the loaders' arguments are."""

    content_field: Any
    seq_length: StrictCount
    infinite: Any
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
    tokens_field: Any = TOKENS
    return_cu_seqlens: Any = False
    seqlen_cap: StrictCount | None = None
    shuffle_windows: bool = True
    num_workers: StrictNonNegativeInt = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **others: Any) -> Self:
        """Return the options among a loader's `arguments` and the `others`, checked and as plain values."""
        given = {**arguments, **others}
        types = {field.name: field.type for field in fields(cls) if field.name in given}
        return cls(**{name: check_value(name, given[name], annotation) for name, annotation in types.items()})
