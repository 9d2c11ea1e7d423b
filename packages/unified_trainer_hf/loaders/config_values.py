"""Reads and checks the values in `args`, the mapping or object that the `prepare_*` functions take."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import Flag, StrictCount
from unified_trainer.utils.errors import InputError, check_choice, first_line
from unified_trainer_hf.loaders.arguments import check_local_or_hub, get_setting

PADDED, PACKED = "padded_varlen", "packed_varlen"
ExampleLength = Annotated[StrictCount, Field(ge=2)]
"""A number of tokens that leaves room for an input and a target."""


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
    batch_size = read_setting(args, StrictCount, "micro_batch_size", default=1)
    block_size = read_setting(args, StrictCount, "block_size", default=4096)
    return batch_size, block_size, read_setting(args, StrictCount | None, "eval_samples")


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
