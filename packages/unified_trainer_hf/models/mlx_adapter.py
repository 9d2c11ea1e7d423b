"""`export --format mlx`: an adapter as mlx-lm reads it.

mlx-lm has one rank and one scale for all layers. So smaller factors are filled up with zeros, and B takes in
the ratio of its layer's scale. The rows of tokens become an adapter of their table, whose A picks them.
"""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.saved_model import SavedModel, Tensors
from unified_trainer.models.adapter import DOWN, MAGNITUDE, ROWS, UP, AdapterPlan
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.outline import block_of
from unified_trainer.models.source_files import write_files
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_hf.export_files import adapter_files
from unified_trainer_hf.model_card import model_card
from unified_trainer_hf.models.adapter_folder import SETTINGS
from unified_trainer_hf.models.exported_base import check_same_settings, named_base
from unified_trainer_hf.models.mlx_folder import is_reshaped, mlx_obstacle, write_mlx_base
from unified_trainer_hf.models.mlx_names import MlxNames
from unified_trainer_hf.models.saved_mlx_adapter import MlxAdapter, names_in_mlx_lm

log = logging.getLogger("unified_trainer.hf")

MAX_ROWS = 256
"""The most rows of tokens that an adapter may bring. Every layer gets a rank as large as their number."""
_MERGE = "Use `--format hf`, which mlx-lm loads as a whole model."


def write_adapter(folder: Path, job: Export) -> None:
    saved, model = job.saved, job.saved.config
    if not isinstance(model, DecoderConfig):
        raise InputError(
            f"`--format mlx` is for built-in models, but Transformers builds {saved.path}. {_MERGE}"
        )
    plan, lora = model.adapter_plan(), model.lora
    assert saved.base is not None and plan is not None and lora is not None
    check_same_settings(model, saved.base, "mlx-lm")
    _check_can_take(job, model, plan)
    _warn_of_ignored_settings(model)
    base = named_base(folder, job, mlx_obstacle(saved, model), lambda copy: write_mlx_base(copy, job, model))
    names, scales = names_in_mlx_lm(base.saved), [layer.scale for layer in plan.layers.values()]
    rank = max([*(layer.rank for layer in plan.layers.values()), *map(len, plan.rows.values())])
    if any(layer.rank < rank for layer in plan.layers.values()):
        log.info("mlx-lm has one rank for all layers, so the smaller adapters are filled up to %s.", rank)
    scale, trained = max(scales, key=scales.count), dict(saved.stored_tensors(ema=job.ema))
    tensors = dict(job.converted(_layers(plan, trained, names, rank, scale)))
    tensors |= job.converted(_tables(plan, trained, names, rank, scale, base.saved))
    blocks, keys = _chosen({name.rpartition(".")[0] for name in tensors}, model.layers)
    settings: dict[str, Any] = {
        MlxAdapter.base_key: base.name,
        "revision": base.saved.commit,
        "fine_tune_type": "dora" if lora.variant == "dora" else "lora",
        "num_layers": blocks,
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": lora.dropout, "keys": keys},
    }
    texts = {SETTINGS: json.dumps(settings, indent=2), "README.md": model_card(job, adapter_for="mlx-lm")}
    write_files(folder, {**adapter_files(saved), **texts})
    save_tensors(folder / f"{MlxAdapter.stem}.safetensors", tensors, {"format": "mlx", **base.metadata})


def _check_can_take(job: Export, model: DecoderConfig, plan: AdapterPlan) -> None:
    assert model.lora is not None and job.saved.base is not None
    if model.hf_type == "gpt2" and not plan.outline.is_tied:
        raise InputError("`model.tie_embeddings` is false, but mlx-lm's GPT-2 is tied. Use `--format peft`.")
    problem, count = None, max(map(len, plan.rows.values()), default=0)
    if plan.whole:
        problem = f"`model.lora.also_train` has {quoted(model.lora.also_train)}, but"
        problem += " an adapter for mlx-lm holds no whole tensors."
    elif count and model.lora.variant == "dora":
        problem = "`model.lora.train_tokens` has rows, which mlx-lm cannot take together with DoRA."
    elif count > MAX_ROWS:
        problem = f"`model.lora.train_tokens` has {count:,} rows, but {MAX_ROWS} at most go to mlx-lm."
    if problem:
        raise InputError(f"{problem} {_MERGE}")
    if job.adapter_only and is_reshaped(model, job.saved.base):
        raise InputError(
            f"`--adapter` is set, but the adapter has tokens or a head that {job.saved.base.path} lacks, "
            "which mlx-lm takes only from a base. Leave it out."
        )


def _warn_of_ignored_settings(model: DecoderConfig) -> None:
    settings = model.model_dump()
    ignored = {
        "sliding_window": model.hf_type == "mistral" and settings["sliding_window"],
        "swiglu_limit": settings.get("swiglu_limit", 7) != 7,
        "rope_scaling.truncate": (settings.get("rope_scaling") or {}).get("truncate") is False,
    }
    for field in filter(ignored.get, ignored):
        log.warning("mlx-lm ignores `model.%s`, so its outputs differ from the run's.", field)


def _layers(
    plan: AdapterPlan, trained: Mapping[str, Array], names: MlxNames, rank: int, scale: float
) -> Tensors:
    for name, layer in plan.layers.items():
        place = names.stored[f"{name}.weight"]
        down = _filled(trained[name + DOWN], rank, axis=-2)
        up = _filled(trained[name + UP], rank, axis=-1) * np.float32(layer.scale / scale)
        for matrix, own in place.parts(up):  # The gate and the up projection get the same A.
            yield from _factors(matrix, down, own)
        if layer.is_dora:
            for matrix, lengths in place.parts(trained[name + MAGNITUDE][:, None]):
                yield matrix.removesuffix("weight") + "m", lengths[:, 0]


def _tables(
    plan: AdapterPlan,
    trained: Mapping[str, Array],
    names: MlxNames,
    rank: int,
    scale: float,
    base: SavedModel,
) -> Tensors:
    for table, ids in plan.rows.items():
        matrix = base.stored_tensor(name := f"{table}.weight")
        picks = np.zeros((len(matrix), rank), np.float32)
        picks[list(ids), range(len(ids))] = 1
        changes = trained[table + ROWS].astype(np.float32) - matrix[list(ids)].astype(np.float32)
        changes = _filled(changes / np.float32(scale), rank, axis=0)
        factors = (changes, picks) if table == plan.outline.head else (picks.T, changes.T)
        yield from _factors(names.stored[name].names[0], *factors)


def _factors(matrix: str, down: Array, up: Array) -> Iterator[tuple[str, Array]]:
    """Yield A and B, which mlx-lm keeps transposed except for experts."""
    for leaf, factor in (("lora_a", down), ("lora_b", up)):
        yield matrix.removesuffix("weight") + leaf, factor.T if factor.ndim == 2 else factor


def _filled(factor: Array, rank: int, *, axis: int) -> Array:
    widths = [(0, 0)] * factor.ndim
    widths[axis] = 0, rank - factor.shape[axis]
    return np.pad(factor.astype(np.float32), widths)


def _chosen(modules: Collection[str], layers: int) -> tuple[int, list[str]]:
    """Return `num_layers` and `keys`. These are names within a block if the last blocks all have the same."""
    by_block: dict[int | None, set[str]] = {}
    for module in modules:
        block = block_of(module)
        inner = module.removeprefix(f"{block[0]}.{block[1]}.") if block else module
        by_block.setdefault(block[1] if block else None, set()).add(inner)
    count = len(by_block)
    if all(by_block.get(index) == by_block.get(layers - 1, ()) for index in range(layers - count, layers)):
        return count, sorted(by_block[layers - 1])
    return layers, sorted(modules)
