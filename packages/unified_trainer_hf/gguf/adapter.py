"""`export --format gguf --adapter`: an adapter alone, for llama.cpp's `--lora`."""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.models.adapter import DOWN, ROWS, UP, AdapterPlan
from unified_trainer.models.family import DecoderConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.export_files import model_files
from unified_trainer_hf.gguf.architecture import EMBEDDING
from unified_trainer_hf.gguf.layout import Layout
from unified_trainer_hf.gguf.model import GgufModel
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata
from unified_trainer_hf.gguf.writer import FLOAT_TYPES, TensorEntry, write_file

log = logging.getLogger("unified_trainer.hf")

_NEVER_ADAPTED = ".per_layer_model_projection"
_CHAT_KEYS = ("tokenizer.chat_template", *(f"tokenizer.ggml.{x}_token_id" for x in ("eos", "eot", "eom")))


def write_adapter(path: Path, job: Export, layout: Layout, tokenizer: Mapping[str, Any]) -> str:
    """Write the adapter, and return the name of its base's file for a Modelfile."""
    saved, model = job.saved, job.saved.config
    assert isinstance(model, DecoderConfig)
    plan = model.adapter_plan()
    assert saved.base and plan
    base_files = model_files(saved.base, "float32")
    of_base = tokenizer_metadata(base_files, saved.base.config.vocab_size, tokenizer_of(saved.base))
    frozen = FrozenBase(saved.base, saved.config)
    if problem := _problem(plan, frozen, tokenizer, of_base):
        raise InputError(
            f"`--adapter` is set, but {saved.path} {problem}. Leave the flag out, for the merged model, or "
            "train without that."
        )
    present = saved.base.file.tensors if isinstance(saved.base, GgufModel) else ()
    placements = layout.architecture.placements(layout.model, present)
    alpha = next((layer.scale * layer.rank for layer in plan.layers.values()), 1.0)
    tensors: dict[str, Array] = {}
    for layer, down, up in _updates(plan, dict(saved.stored_tensors(ema=job.ema)), frozen):
        # llama.cpp scales each update by one alpha over its rank.
        up = up * np.float32(_scale(plan, layer) * down.shape[-2] / alpha)
        for name, (a, b) in placements[f"{layer}.weight"].factors(down, up).items():
            tensors |= {f"{name}.lora_a": a.T if name == EMBEDDING else a, f"{name}.lora_b": b}
    metadata = {
        "general.architecture": layout.architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    entries = {name: TensorEntry(tensor.shape, FLOAT_TYPES[job.dtype]) for name, tensor in tensors.items()}
    write_file(path, job, metadata, entries, iter(tensors.items()))
    if any(tokenizer.get(key) != of_base.get(key) for key in _CHAT_KEYS):
        log.warning(
            "llama.cpp takes the chat template and the stop tokens from the base, but %s has others. Give "
            "it `--chat-template-file`, or export the merged model, which has them.",
            saved.path,
        )
    return _name_of_base(job, frozen)


def _problem(plan: AdapterPlan, frozen: FrozenBase, *tokenizers: Mapping[str, Any]) -> str | None:
    """Return why no adapter of llama.cpp can hold this one."""
    assert frozen.model.lora is not None
    if frozen.model.lora.variant == "dora":
        return "has `model.lora.variant: dora`, which llama.cpp lacks"
    if plan.whole:
        return f"trains `{plan.whole[0]}` whole (`model.lora.also_train`), which llama.cpp's adapters cannot"
    if layer := next((layer for layer in plan.layers if layer.endswith(_NEVER_ADAPTED)), None):
        return f"adapts `{layer}` (`model.lora.targets`), for which llama.cpp ignores an adapter"
    own, theirs = (one.get("tokenizer.ggml.tokens") for one in tokenizers)
    if own != theirs:
        return "has tokens that its base lacks (`model.add_tokens`), and llama.cpp takes the base's"
    if field := frozen.changed_field():
        return f"has another `model.{field}` than its base, from which llama.cpp takes all settings"
    outline = plan.outline
    takes_rows = () if outline.is_tied else (outline.embeddings[0], outline.head)
    if table := next((table for table in plan.rows if table not in takes_rows), None):
        kind = "that is tied to the head" if outline.is_tied else "for each block"
        return (
            f"trains rows of `{table}` (`model.lora.train_tokens`), and llama.cpp cannot adapt an embedding "
            f"{kind}"
        )
    return None


def _scale(plan: AdapterPlan, layer: str) -> float:
    return plan.layers[layer].scale if layer in plan.layers else 1.0


def _updates(
    plan: AdapterPlan, trained: Mapping[str, Array], frozen: FrozenBase
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each layer with its two factors. New rows are an update with a rank for each token."""
    for layer in plan.layers:
        yield layer, trained[layer + DOWN].astype(np.float32), trained[layer + UP].astype(np.float32)
    for name, matrix in frozen.dense_tensors() if plan.rows else ():
        if ids := list(plan.rows.get(table := name.removesuffix(".weight"), ())):
            changes = trained[table + ROWS].astype(np.float32) - matrix[ids].astype(np.float32)
            choice = np.equal.outer(np.arange(len(matrix)), ids).astype(np.float32)
            # An embedding maps tokens to the width, and the head the width to tokens.
            yield (table, changes, choice) if table == plan.outline.head else (table, choice.T, changes.T)


def _name_of_base(job: Export, frozen: FrozenBase) -> str:
    base, model = frozen.saved, frozen.model
    if model.quantization or frozen.is_narrowed:
        log.warning(
            "%s was trained on its base as `model.%s` rounds it, which llama.cpp will not do. Only the "
            "merged model computes just what was trained.",
            job.saved.path,
            "quantization" if model.quantization else "frozen_dtype",
        )
    if isinstance(base, GgufModel):
        log.info("The adapter's base is %s.", base.file.path)
        return base.file.path.absolute().as_posix()
    file = job.out.with_name(f"{job.out.stem}-base.gguf")
    command = shlex.join(["unified-trainer", "export", os.fspath(base.path), os.fspath(file)])
    name = f"{base.path} at the commit {base.commit}" if base.commit else base.path
    log.info("The adapter needs its base, %s, as a GGUF file. Make that with `%s`.", name, command)
    return f"./{file.name}"
