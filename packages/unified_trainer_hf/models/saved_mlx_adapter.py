"""A LoRA or DoRA adapter that mlx-lm has saved. Its tensors tell which layers it adapts."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from unified_trainer.engine.layout import Shape, TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.adapter import DOWN, MAGNITUDE, ROWS, UP
from unified_trainer.models.adapter_choice import as_pattern, shortest_targets
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.lora import LoraConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.json_files import read_json
from unified_trainer_hf.models.adapter_folder import SETTINGS, AdapterFolder, Contents
from unified_trainer_hf.models.files import LazyTensor, ModelFiles
from unified_trainer_hf.models.mlx_names import MlxNames
from unified_trainer_hf.models.pretrained import BuiltInModel
from unified_trainer_hf.models.quantized.matrix import FLOATS
from unified_trainer_hf.models.settings import is_wrapped
from unified_trainer_hf.models.tensor_names import StoredParts

_Module = dict[str, Array]
"""The tensors of one of mlx-lm's modules: `lora_a`, `lora_b` and DoRA's `m`, in fp32 and in our layouts."""


def is_of_mlx_lm(settings: Mapping[str, Any]) -> bool:
    return "peft_type" not in settings and bool({"lora_parameters", "fine_tune_type"} & settings.keys())


def names_in_mlx_lm(base: SavedModel) -> MlxNames:
    """Return the names in the model that mlx-lm builds for a base, or for its export."""
    assert isinstance(base.config, DecoderConfig)
    if isinstance(base, BuiltInModel):
        return MlxNames.of(base.config, is_wrapped=base.is_wrapped)
    return MlxNames.of(base.config, is_wrapped=is_wrapped(read_json(base.source_files(), "config.json")))


class MlxAdapter(AdapterFolder):
    stem, base_key = "adapters", "model"

    def __init__(self, files: ModelFiles, options: LoadOptions) -> None:
        super().__init__(files, options)
        kind = self._settings.get("fine_tune_type") or ("dora" if self._settings.get("use_dora") else "lora")
        if kind not in ("lora", "dora"):
            raise InputError(
                f"{self.path / SETTINGS} has `fine_tune_type`: {kind!r}, but only LoRA and DoRA are read. "
                "Merge it with `mlx_lm.fuse`, and name the merged model."
            )
        try:
            own = self._settings["lora_parameters"]
            values = {"rank": own["rank"], "alpha": own["scale"], "dropout": own.get("dropout") or 0}
            given = LoraConfig.model_validate(values | {"variant": kind})
        except (KeyError, TypeError, ValidationError):
            raise self._unusable("`rank`, `scale` or `dropout` in `lora_parameters`") from None
        # It names its base from where it was trained, which is usually the folder above it.
        name = self._settings.get(self.base_key)
        if isinstance(name, str) and not Path(name).exists() and (files.folder.parent / name).is_dir():
            self._settings[self.base_key] = str(files.folder.parent / name)
        self._scale, self._lora = given.alpha, given.model_copy(update={"alpha": given.alpha * given.rank})

    @cached_property
    def _contents(self) -> Contents:
        model, lora = self.base.config, self._lora
        if not isinstance(model, DecoderConfig):
            raise InputError(
                f"{self.path} is an adapter of mlx-lm, which only the built-in models read, but Transformers "
                f"builds {self.base.path}. Merge it with `mlx_lm.fuse`, and name the merged model."
            )
        outline, names = model.outline(), names_in_mlx_lm(self.base)
        places = {name: names.stored[f"{name}.weight"] for name in (*outline.layers, *outline.tables)}
        modules, tensors, ranks, ids = self._modules(places, outline.embeddings), dict[str, Array](), {}, {}
        for name, place in places.items():
            if not any(parts := [modules.get(matrix) for matrix in place.names]):
                continue
            if name in outline.layers:
                tensors |= {name + suffix: x for suffix, x in self._joined(name, place, parts).items()}
                ranks[name] = tensors[name + UP].shape[-1]
            else:
                ids[name], tensors[name + ROWS] = self._rows(name, modules[place.names[0]])
        if not ranks:
            raise InputError(f"{self.path} adapts no linear layer in a block. Merge it with `mlx_lm.fuse`.")
        alphas = {name: self._scale * rank for name, rank in ranks.items()}
        ids = {table: own for table, own in ids.items() if own}
        are_alike = ids.keys() == set(outline.tables) and len(set(ids.values())) == 1
        update = {
            "rank_pattern": as_pattern(ranks, lora.rank, {}),
            "alpha_pattern": as_pattern(alphas, lora.alpha, {}),
            "train_tokens": next(iter(ids.values())) if are_alike else ids or (),
        }
        lora = shortest_targets(lora.model_copy(update=update), ranks, outline)
        lazy = {
            name: LazyTensor(TensorSpec(x.shape, "float32"), x.copy) for name, x in tensors.items() if x.size
        }
        return self._checked(lora, outline, lazy, {})

    def _modules(self, places: Mapping[str, StoredParts], embeddings: tuple[str, ...]) -> dict[str, _Module]:
        """Return the adapted modules by the names of their matrices, once their shapes are checked."""
        stored, rank = self._files.tensors(self.stem), self._lora.rank
        adapted = {f"{name.rpartition('.')[0]}.weight" for name in stored}
        leaves: dict[str, tuple[str, str, Shape]] = {}
        for name, place in places.items():
            *experts, outputs, inputs = place.shape[::-1] if name in embeddings else place.shape
            shapes: dict[str, Shape] = {"lora_a": (inputs, rank), "lora_b": (rank, outputs)}
            if experts:
                shapes = {leaf: (*experts, *shape[::-1]) for leaf, shape in shapes.items()}
            if self._lora.variant == "dora":
                shapes["m"] = place.shape[:1]
            for matrix in adapted.intersection(place.names):
                leaves |= {
                    matrix.removesuffix("weight") + x: (matrix, x, shape) for x, shape in shapes.items()
                }
        expected = {name: TensorSpec(shape, "") for name, (_, _, shape) in leaves.items()}
        what = f"its base, {self.base.path}, and its {SETTINGS}"
        check_fit(
            expected, {name: x.spec for name, x in stored.items()}, self.path, what, fix="Name its own base."
        )
        modules: dict[str, _Module] = {}
        for name, (matrix, leaf, _) in leaves.items():
            if stored[name].spec.dtype not in FLOATS:
                raise InputError(
                    f"{self.path} is damaged: `{name}` is {stored[name].spec.dtype}. Fetch it again."
                )
            tensor = stored[name].read().astype(np.float32)
            modules.setdefault(matrix, {})[leaf] = tensor.T if tensor.ndim == 2 else tensor
        return modules

    def _joined(self, layer: str, place: StoredParts, parts: list[_Module | None]) -> dict[str, Array]:
        """Return one adapter for a layer that mlx-lm has in parts. Each A that differs adds to its rank."""
        rank, found = self._lora.rank, [part for part in parts if part]
        is_shared = all(np.array_equal(part["lora_a"], found[0]["lora_a"]) for part in found)
        down = np.concatenate([part["lora_a"] for part in (found[:1] if is_shared else found)], axis=-2)
        ups = np.zeros((len(parts), *place.shape[:-1], down.shape[-2]), np.float32)
        for index, part in enumerate(parts):
            if part:
                start = 0 if is_shared else index * rank
                ups[index, ..., start : start + rank] = part["lora_b"]
        rows = (*place.shape[:-2], len(parts) * place.shape[-2])
        tensors = {DOWN: down, UP: place.joined(list(ups), (*rows, down.shape[-2]))}
        if self._lora.variant != "dora":
            return tensors
        if len(found) < len(parts):
            raise InputError(
                f"{self.path} has DoRA on only a half of `{layer}`. Merge it with `mlx_lm.fuse`."
            )
        return tensors | {MAGNITUDE: np.concatenate([part["m"] for part in found])}

    def _rows(self, table: str, module: _Module) -> tuple[tuple[int, ...], Array]:
        """Return the ids whose rows an adapter of an embedding or the head changes, and the new rows."""
        if self._lora.variant == "dora":
            raise InputError(
                f"{self.path} has DoRA on `{table}`, which is not read. Merge it with `mlx_lm.fuse`."
            )
        by_token, by_rank = module["lora_b"], module["lora_a"]
        if table != "lm_head":
            by_token, by_rank = by_rank.T, by_token.T
        ids = np.flatnonzero(by_token.any(axis=1))
        rows = self.base.stored_tensor(f"{table}.weight")[ids].astype(np.float32)
        return tuple(ids.tolist()), rows + np.float32(self._scale) * (by_token[ids] @ by_rank)
