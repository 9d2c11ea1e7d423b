"""Named collates, schemas and profiles, how options inherit, and how a config file writes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from unified_trainer.config.data import DATAFLOW_OPTIONS, STAGE_OPTIONS
from unified_trainer.dataflow.split import BUILT_IN, Spec, SplitOptions, compile_spec
from unified_trainer.engine.user_loss import Loss
from unified_trainer.utils.errors import BatchOrigin, DataflowError, check_choice

UNSET: Any = object()
_ANY_LOSS = Loss(lambda *args, **kwargs: None)

Bases = str | Sequence[str] | None
Splits = dict[str, SplitOptions]


class Dataflow:
    """Named collates, schemas and profiles that hold on every backend. Setters return the instance.

    The MLX and torch trainers have all these methods themselves.
    """

    def __init__(self) -> None:
        self._collates: dict[str, Spec] = {}
        self._schemas: dict[str, Spec | None] = dict.fromkeys(STAGE_OPTIONS)
        self._profiles: dict[str, dict[str, Any]] = {}

    def register_collate(self, name: str, spec: Spec, extends: Bases = None) -> Self:
        """Name a spec. With `extends`, mappings are merged now, from left to right, and `spec` last."""
        _check_name(name, "collate")
        if name in BUILT_IN:
            raise DataflowError(f"The collate `{name}` is built in. Choose another name.")
        compile_spec(spec, f"the collate {name}")
        if bases := _bases(extends, self._collates, "collate"):
            merged: dict[str, Any] = {}
            for label, layer in [*((base, self._collates[base]) for base in bases), (name, spec)]:
                if not isinstance(layer, Mapping):
                    raise DataflowError(f"`extends` merges mappings, but the collate `{label}` is {layer!r}.")
                merged |= layer
            spec = merged
        self._collates[name] = _copy_spec(spec)
        return self

    def batch_schema(
        self, spec: Spec | None = UNSET, *, train: Spec | None = UNSET, validation: Spec | None = UNSET
    ) -> Any:
        """Set what `collate="auto"` does, for both splits or for each. With no argument, return a copy."""
        by_split = {"train": train, "validation": validation}
        given = {kind: schema for kind, schema in by_split.items() if schema is not UNSET}
        if spec is not UNSET:
            if given:
                raise DataflowError("`batch_schema` takes one spec, or `train` and `validation`, not both.")
            given = dict.fromkeys(STAGE_OPTIONS, spec)
        if not given:
            return _copy_spec(self._schemas)
        for schema in given.values():
            if schema is not None:
                compile_spec(schema, "batch_schema")
        self._schemas |= _copy_spec(given)
        return self

    def register_dataflow(
        self,
        name: str,
        train: Mapping[str, Any] | None = None,
        validation: Mapping[str, Any] | None = None,
        extends: Bases = None,
    ) -> Self:
        """Name a profile. Each split may have `collate`, `bind`, `transform`, `limit` and `reduce`."""
        _check_name(name, "dataflow")
        options: dict[str, Any] = {}
        for base in _bases(extends, self._profiles, "dataflow"):
            options |= self._profiles[base]
        self._profiles[name] = options | flatten_options({"train": train, "validation": validation})
        return self

    def use_dataflow(self, name: str, **overrides: Any) -> dict[str, Any]:
        """Return a profile as a trainer's options. Flat overrides win over `train=` and `validation=`.

        Registered names and schemas are filled in, so the options do not depend on this instance.
        """
        check_choice("dataflow", name, self._profiles, DataflowError)
        return self._resolve_names(self._profiles[name] | flatten_options(overrides))

    def prepare(
        self,
        batch: Any,
        *,
        kind: str = "train",
        epoch: int = 0,
        batch_index: int = 0,
        loss_fn: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Any:
        """Show what these options make of one batch. `bind="auto"` reads the names of `loss_fn`."""
        check_choice("`kind`", kind, STAGE_OPTIONS, DataflowError)
        splits = make_splits(self, flatten_options(options), Loss(loss_fn) if loss_fn else _ANY_LOSS, self)
        return splits[kind].prepare(batch, BatchOrigin(kind, epoch, batch_index))

    def _resolve_names(self, options: Mapping[str, Any]) -> dict[str, Any]:
        resolved = dict(options)
        for kind, names in STAGE_OPTIONS.items():
            for key in ("collate", "bind"):
                if isinstance(spec := options.get(names[key]), str) and (key, spec) != ("bind", "auto"):
                    resolved[names[key]] = self._look_up(spec, kind, names[key])
        if isinstance(inherited := options.get("collate"), str) and not _validation_has_spec(options):
            for_validation = self._look_up(inherited, "validation", "collate")
            if for_validation is not resolved["collate"]:
                resolved["validation_collate"] = for_validation
        return _copy_spec(resolved)

    def _look_up(self, name: str, kind: str, option: str) -> Spec:
        schema = self._schemas["train"] if self._schemas[kind] is None else self._schemas[kind]
        known = self._collates | ({} if schema is None else {"auto": schema})
        spec: Spec = name
        seen: list[str] = []
        while isinstance(spec, str) and spec in known:
            if spec in seen:
                cycle = " -> ".join([*seen, spec])
                raise DataflowError(
                    f"`{option}` leads in a circle: {cycle}. End it in a mapping or a function."
                )
            seen.append(spec)
            spec = known[spec]
        if isinstance(spec, str):
            check_choice(f"`{option}`", spec, [*BUILT_IN, *self._collates], DataflowError)
        return spec


def make_splits(flow: Dataflow, options: Mapping[str, Any], loss: Loss, trainer: Any) -> Splits:
    """Build the training and the validation split. Validation inherits a collate, a bind and `reduce`."""
    options = flow._resolve_names(options)
    if not _validation_has_spec(options):
        options |= {f"validation_{key}": options.get(key) for key in ("collate", "bind")}
    if options.get("validation_reduce") is None:
        options["validation_reduce"] = options.get("reduce")
    return {kind: SplitOptions(kind, options, loss, trainer) for kind in STAGE_OPTIONS}


def flatten_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return checked, flat options. Those under `train` and `validation` give way to flat ones."""
    options = {}
    for kind, names in STAGE_OPTIONS.items():
        split = given.get(kind)
        if not isinstance(split, Mapping | None):
            raise DataflowError(f"`{kind}` is {split!r}. Give a mapping, as in {{'collate': 'xy'}}.")
        for key, value in (split or {}).items():
            check_choice(f"`{kind}` key", key, names, DataflowError)
            options[names[key]] = value
    for option, value in given.items():
        if option not in STAGE_OPTIONS:
            check_choice("dataflow option", option, DATAFLOW_OPTIONS, DataflowError)
            options[option] = value
    for kind in STAGE_OPTIONS:
        SplitOptions(kind, options, _ANY_LOSS, None)  # This checks their values.
    return _copy_spec(options)


def _validation_has_spec(options: Mapping[str, Any]) -> bool:
    return "validation_collate" in options or "validation_bind" in options


def _check_name(name: Any, what: str) -> None:
    if not isinstance(name, str) or not name:
        raise DataflowError(f"The name of a {what} is a text, not {name!r}.")


def _bases(extends: Bases, known: Mapping[str, Any], what: str) -> list[str]:
    if extends is None:
        return []
    bases: Any = list(extends) if isinstance(extends, list | tuple) else [extends]
    for base in bases:
        check_choice(f"{what} in `extends`", base, known, DataflowError)
    return bases


def _copy_spec(value: Any) -> Any:
    """Copy mappings and lists deeply. Functions are not copied, even those that are mappings too."""
    if isinstance(value, Mapping) and not callable(value):
        return {key: _copy_spec(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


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
