"""Sorts the tensors in PEFT's file by what they adapt, under our names and in our layouts."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.models.adapter import DOWN, MAGNITUDE, ROWS, UP
from unified_trainer.models.parameter import has_dotted_suffix
from unified_trainer_hf.models.files import LazyTensor, StoredTensor
from unified_trainer_hf.models.peft_names import (
    PREFIX,
    ROWS_IN_PEFT,
    TEXT_BODY,
    TOKENS,
    WRAPPED,
    PeftNames,
    stacked_factor,
    stacked_shape,
)

_SUFFIXES = {DOWN: DOWN, UP: UP, MAGNITUDE: MAGNITUDE, f"{MAGNITUDE}.weight": MAGNITUDE, ROWS_IN_PEFT: ROWS}
_COPY = re.compile(r"\.(original_module|modules_to_save)\.|\.trainable_tokens_(original|delta\.)")
"""What PEFT saves besides, with the embeddings of a resized model."""
_BODIES = (TEXT_BODY, "language_model.model.", "model.")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj")


class Target(NamedTuple):
    """What a layer's rank and alpha follow from."""

    name: str
    """The name that PEFT's patterns are matched against."""
    parts: int = 1
    """The number of PEFT's adapters that make up ours, whose ranks add up."""


class PeftTensors:
    """An adapter's tensors. The names in `foreign` have no place in the base."""

    def __init__(
        self, stored: Mapping[str, StoredTensor], names: PeftNames, settings: Mapping[str, Any]
    ) -> None:
        self._names, self._outline = names, names.outline
        self.tensors: dict[str, LazyTensor] = {}
        self.targets: dict[str, Target] = {}
        self.whole: dict[str, str] = {}
        """The model's own tensors, each with its name in the file."""
        self.rows: dict[str, str] = {}
        """The embeddings or head that have rows, each with its name in the file."""
        self.foreign: list[str] = []
        self._modules = {name.rpartition(".")[0] for name in names.ours}
        wrappers: dict[str, dict[str, dict[str, StoredTensor]]] = {}
        for key, tensor in stored.items():
            key = key.removeprefix(PREFIX)
            if ending := next(filter(key.endswith, _SUFFIXES), None):
                path, suffix = key.removesuffix(ending), _SUFFIXES[ending]
                if suffix == ROWS:
                    self._add_rows(path, tensor)
                else:
                    wrappers.setdefault(path.replace(WRAPPED, ""), {}).setdefault(path, {})[suffix] = tensor
            elif not _COPY.search(key):
                self._add_whole(key.replace(TOKENS, "").replace(WRAPPED, ""), tensor)
        self._add_single_experts(wrappers)
        by_owner, named = names.by_owner(self._outline.layers), settings.get("target_parameters") or ()
        for owner, found in wrappers.items():
            layers = by_owner.get(self._module(owner), [])
            targets = {x: owner + names.target(x).removeprefix(names.owner(x)) for x in layers}
            if len(layers) > len(found):
                layers = [layer for layer in layers if has_dotted_suffix(targets[layer], named)]
            if len(layers) != len(found):
                self.foreign.append(owner)
                continue
            for layer, path in zip(layers, sorted(found), strict=True):
                self._add_layer(layer, Target(targets[layer]), found[path])

    def _module(self, path: str) -> str:
        """Return today's name of a module. Another class or release may have had the text model elsewhere."""
        body = self._outline.embeddings[0].rpartition(".")[0]
        moved = [f"{body}.{path.removeprefix(old)}" for old in _BODIES if path.startswith(old)]
        others = [path.removeprefix("language_model."), f"model.{path}"]
        others += [name.replace(".vision_model.", ".") for name in (path, f"model.{path}")]
        return next((name for name in (path, *moved, *others) if name in self._modules), path)

    def _add_layer(self, layer: str, target: Target, tensors: Mapping[str, StoredTensor]) -> None:
        self.targets[layer], experts = target, self._outline.layers[layer][:-2]
        for suffix, tensor in tensors.items():
            self.tensors[layer + suffix] = LazyTensor(tensor.spec, tensor.read)
            if experts:
                shape = stacked_shape(suffix, tensor.spec.shape, *experts)
                stack = partial(stacked_factor, suffix, experts=experts[0])
                self.tensors[layer + suffix] = LazyTensor.of([tensor], shape, stack)

    def _add_rows(self, path: str, tensor: StoredTensor) -> None:
        if (table := self._module(path)) not in (*self._outline.embeddings, self._outline.head):
            self.foreign.append(path)
            return
        self.rows[table], self.tensors[table + ROWS] = path, LazyTensor(tensor.spec, tensor.read)

    def _add_whole(self, key: str, tensor: StoredTensor) -> None:
        path, _, leaf = key.rpartition(".")
        if (name := self._names.ours.get(f"{self._module(path)}.{leaf}")) is None:
            self.foreign.append(key)
            return
        self.whole[name], self.tensors[name] = key, LazyTensor(tensor.spec, tensor.read)
        if self._names.tensor(name)[1] and len(shape := tensor.spec.shape) > 1:
            self.tensors[name] = LazyTensor.of(
                [tensor], (*shape[:-2], *shape[:-3:-1]), lambda x: x.swapaxes(-1, -2)
            )

    def _add_single_experts(self, wrappers: dict[str, dict[str, dict[str, StoredTensor]]]) -> None:
        """Take out the adapters that each expert had in Transformers 4, and stack them if none is missing."""
        owners = {found[1] for found in map(_ONE_EXPERT.fullmatch, wrappers) if found}
        for owner in sorted(owners):
            for leaf, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
                layer = f"{self._module(owner)}.{leaf}"
                count = self._outline.layers.get(layer, (0,))[0]
                paths = [f"{owner}.{index}.{part}" for index in range(count) for part in parts]
                pairs = [wrappers.get(path, {}).get(path, {}) for path in paths]
                shapes = {tuple((key, x.spec.shape) for key, x in sorted(pair.items())) for pair in pairs}
                if len(shapes) != 1 or pairs[0].keys() != {DOWN, UP}:
                    continue
                self.targets[layer] = Target(paths[0], len(parts))
                for suffix in (DOWN, UP):
                    factors = [pair[suffix] for pair in pairs]
                    rows, columns = factors[0].spec.shape
                    shape = count, rows * len(parts), columns * (len(parts) if suffix == UP else 1)
                    self.tensors[layer + suffix] = LazyTensor.of(
                        factors, shape, partial(_side_by_side, shape)
                    )
                for path in paths:
                    del wrappers[path]


def _side_by_side(shape: Shape, *factors: Array) -> Array:
    """Stack each expert's factors. Those of the gate and the up projection lie in blocks of their own."""
    stacked, (rows, columns) = np.zeros(shape, factors[0].dtype), factors[0].shape
    for index, factor in enumerate(factors):
        expert, part = divmod(index, len(factors) // shape[0])
        start = part * columns % shape[2]
        stacked[expert, part * rows : (part + 1) * rows, start : start + columns] = factor
    return stacked
