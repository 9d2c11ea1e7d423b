"""Dataflow options as a config file writes them."""

from collections.abc import Callable, Mapping
from typing import Any

from unified_trainer.dataflow.profiles import Dataflow, Splits, flatten_options, make_splits
from unified_trainer.engine.user_loss import Loss
from unified_trainer.utils.errors import DataflowError


def splits_from_config(
    values: Mapping[str, Any], loss: Loss, function_named: Callable[[str], Callable[..., Any]]
) -> Splits:
    """Build the splits from a trainer's options, with `collates` and `batch_schema` for the registries.

    A string with a colon names a function, except as a selector, where it is a key.
    """

    def with_functions(options: Any) -> Any:
        if not isinstance(options, Mapping):
            return options
        for key, value in options.items():
            if key.endswith("limit") and isinstance(value, str):
                raise DataflowError(f"`{key}` is {value!r}, but in a config a limit is a number of batches.")
        named = {key: value for key, value in options.items() if isinstance(value, str) and ":" in value}
        return {**options, **{key: function_named(value) for key, value in named.items()}}

    options, flow = with_functions(values), Dataflow()
    collates, schema = options.pop("collates", None) or {}, options.pop("batch_schema", None)
    if not isinstance(collates, Mapping):
        raise DataflowError(f"`collates` is {collates!r}. Give a mapping from names to specs.")
    for name, spec in collates.items():
        extends = None
        if isinstance(spec, Mapping):
            spec = dict(spec)
            extends = spec.pop("extends", None)
        elif isinstance(spec, str) and ":" in spec:
            spec = function_named(spec)
        flow.register_collate(name, spec, extends)
    if isinstance(schema, Mapping) and schema and schema.keys() <= {"train", "validation"}:
        flow.batch_schema(**schema)
    else:
        flow.batch_schema(schema)
    options |= {kind: with_functions(options.get(kind)) for kind in ("train", "validation")}
    return make_splits(flow, flatten_options(options), loss, None)
