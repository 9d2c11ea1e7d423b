"""From the settings of LoRA to the layers and tensors that they choose in a model, and back."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from unified_trainer.models.adapter import AdapterPlan, LayerAdapter
from unified_trainer.models.lora import ALL_LINEAR, LoraConfig, matching_keys
from unified_trainer.models.outline import Outline, block_of
from unified_trainer.utils.errors import InputError, quoted

Number = TypeVar("Number", int, float)

_GATE_AND_UP = "gate_proj", "up_proj"
"""Together, these targets also name the one matrix that stacked experts have for both."""


def plan_adapter(lora: LoraConfig, outline: Outline) -> AdapterPlan:
    """Return what trains. Every error starts with the name of its field."""
    whole = whole_tensors(lora.also_train, outline)
    names = [name for name in _targeted(lora, outline) if outline.matrix_of(name) not in whole]
    if not names:
        raise InputError(
            "`model.lora.also_train` has every layer to be adapted. Name less, or remove `model.lora`."
        )
    ranks = _by_pattern("rank_pattern", lora.rank_pattern, lora.rank, names)
    alphas = _by_pattern("alpha_pattern", lora.alpha_pattern, lora.alpha, names)
    layers = {}
    for name in names:
        rank, alpha = ranks[name], alphas[name]
        scale, is_dora = lora.plain_alpha(alpha, rank) / rank, lora.variant == "dora"
        layers[name] = LayerAdapter(outline.layers[name], rank, alpha, scale, lora.dropout, is_dora)
    rows = {table: ids for table, ids in _token_rows(lora, outline).items() if f"{table}.weight" not in whole}
    return AdapterPlan(outline, layers, tuple(whole), rows)


def _targeted(lora: LoraConfig, outline: Outline) -> list[str]:
    """Return the layers that `targets` and `layers` choose. An optional one needs a name of its own."""
    layers = outline.layers
    stacked = {name for name, shape in layers.items() if len(shape) == 3}
    lacking = stacked if lora.variant == "dora" else set()  # PEFT has no DoRA for stacked experts.
    if lora.targets in (None, (ALL_LINEAR,)):
        named = layers.keys() - (outline.optional - stacked if lora.targets else outline.optional) - lacking
    else:
        named, by_end = set(), _by_end(layers)
        both = by_end.get("gate_up_proj", set()) & (stacked - outline.optional)
        if both and set(_GATE_AND_UP) <= set(lora.targets or ()):
            by_end = by_end | {end: by_end.get(end, set()) | both for end in _GATE_AND_UP}
        for target in lora.targets or ():
            if not (found := by_end.get(target)):
                ends = dict.fromkeys(name.rpartition(".")[2] for name in layers)
                raise InputError(
                    f"`model.lora.targets` has `{target}`, which is no linear layer that can be adapted. "
                    f"Choose from: {quoted(ends)}. `model.lora.also_train` takes other modules."
                )
            if found <= lacking:
                raise InputError(
                    f"`model.lora.targets` has `{target}`, but stacked experts take no DoRA. Remove it, or "
                    "set `model.lora.variant` to lora."
                )
            named |= (found - outline.optional or found) - lacking
    if lora.layers is None:
        return [name for name in layers if name in named]
    blocks = [block for name in layers if (block := block_of(name))]
    stack = list(dict.fromkeys(block for block in blocks if block[0] == blocks[-1][0]))
    chosen = [name for name in layers if name in named and block_of(name) in stack[-lora.layers :]]
    if lora.layers > len(stack) or not chosen:
        raise InputError(
            f"`model.lora.layers` is {lora.layers}, but the model has {len(stack)} blocks"
            f"{'' if chosen else ', and the last have none of the targets'}. Change it, or remove it."
        )
    return chosen


def whole_tensors(also_train: Collection[str], outline: Outline) -> dict[str, None]:
    """Return the tensors that are named, or lie in a module that is. A tied head names the embedding."""
    if not also_train:
        return {}
    tensors = {name: name for name, parameter in outline.parameters.items() if parameter.trains}
    tensors.setdefault(f"{outline.head}.weight", f"{outline.head_table}.weight")
    found = set()
    for given in also_train:
        if not (named := {tensor for name, tensor in tensors.items() if lies_in(name, given)}):
            modules = dict.fromkeys(name.split(".")[-2:][0] for name in tensors)
            raise InputError(
                f"`model.lora.also_train` has `{given}`, which is no module or tensor of the model. Choose "
                f"from: {quoted((name for name in modules if not name.isdigit()), 40)}."
            )
        found |= named
    return dict.fromkeys(name for name in outline.parameters if name in found)


def lies_in(tensor: str, end: str) -> bool:
    """Return whether the name of a tensor, or of a module around it, has this dotted ending."""
    return f".{end}." in f".{tensor}."


def _token_rows(lora: LoraConfig, outline: Outline) -> dict[str, tuple[int, ...]]:
    if not (tokens := lora.train_tokens):
        return {}
    if isinstance(tokens, dict):
        by_end = _by_end(outline.tables)
        if other := [key for key in tokens if key not in by_end]:
            raise InputError(
                f"`model.lora.train_tokens` has `{other[0]}`, which has no rows of its own for tokens. "
                f"Choose from: {quoted(outline.tables)}."
            )
        rows = {table: ids for table in outline.tables for key, ids in tokens.items() if table in by_end[key]}
    elif {outline.embeddings[0], outline.head_table} <= set(outline.tables):
        rows = dict.fromkeys(outline.tables, tokens)
    else:
        raise InputError("`model.lora.train_tokens` needs a plain embedding and head. Set it to [].")
    for table, ids in rows.items():
        if max(ids, default=0) >= (count := outline.parameters[f"{table}.weight"].shape[0]):
            raise InputError(
                f"`model.lora.train_tokens` has {max(ids):,}, but `{table}` has {count:,} rows. Remove it."
            )
    return {table: ids for table, ids in rows.items() if ids}


def _by_pattern(
    field: str, pattern: Mapping[str, Number], default: Number, layers: Iterable[str]
) -> dict[str, Number]:
    """Return each layer's value. No key may decide by its place, since stored mappings have no order."""
    values, used = {}, set()
    for layer in layers:
        keys = matching_keys(pattern, layer)
        if len({pattern[key] for key in keys}) > 1:
            raise InputError(f"`model.lora.{field}` has {quoted(keys)}, which all fit `{layer}`. Keep one.")
        values[layer] = pattern[keys[0]] if keys else default
        used.update(keys)
    if unused := [key for key in pattern if key not in used]:
        raise InputError(f"`model.lora.{field}` has `{unused[0]}`, which fits no adapted layer. Remove it.")
    return values


def as_pattern(
    values: Mapping[str, Number], default: Number, like: Mapping[str, Number]
) -> dict[str, Number]:
    """Return a pattern for these layers' values: the keys of `like` if those do, or else their names."""
    pattern = {key: value for key, value in like.items() if any(matching_keys({key: 0}, x) for x in values)}
    with suppress(InputError):
        if _by_pattern("", pattern, default, values) == values:
            return pattern
    return {re.escape(layer): value for layer, value in values.items() if value != default}


def shortest_targets(lora: LoraConfig, adapted: Collection[str], outline: Outline) -> LoraConfig:
    """Return the settings with the shortest `targets` and `layers` that choose just `adapted`."""
    blocks = len({block_of(name) for name in adapted})
    for targets, count in itertools.product((None, _ends(adapted, 1), _ends(adapted, 2)), (None, blocks)):
        short = lora.model_copy(update={"targets": targets, "layers": count})
        with suppress(InputError):
            if set(_targeted(short, outline)) == set(adapted):
                return short
    return lora.model_copy(update={"targets": tuple(adapted), "layers": None})


def shortest_also_train(tensors: Collection[str], outline: Outline) -> tuple[str, ...]:
    """Return the shortest `also_train` that chooses just these tensors."""
    modules = [name.rpartition(".")[0] for name in tensors]
    choices = (_ends(modules, 1), _ends(modules, 2), _ends(tensors, 1), tuple(dict.fromkeys(modules)))
    fitting = (names for names in choices if whole_tensors(names, outline).keys() == set(tensors))
    return next(fitting, tuple(tensors))


def _ends(names: Iterable[str], parts: int) -> tuple[str, ...]:
    return tuple(dict.fromkeys(".".join(name.split(".")[-parts:]) for name in names))


def _by_end(names: Iterable[str]) -> dict[str, set[str]]:
    """Return the names under each of their dotted endings."""
    by_end: dict[str, set[str]] = {}
    for name in names:
        parts = name.split(".")
        for start in range(len(parts)):
            by_end.setdefault(".".join(parts[start:]), set()).add(name)
    return by_end
