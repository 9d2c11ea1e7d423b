"""`export --format hf`: a folder for `from_pretrained`. For a built-in model, it needs no Transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.checkpoint.model import GENERATION_CONFIG, Tensors
from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.export import Export
from unified_trainer.parts import load_part
from unified_trainer_hf.models.settings import is_turned, write_settings

SHARD_BYTES = 2**32
"""No more than a shard is in memory at a time."""


def write_folder(folder: Path, job: Export) -> None:
    saved, model, texts = job.saved, job.saved.config, job.texts()
    assert model.type != "rwkv7"
    if model.type == "transformers":
        load_part("transformers", "torch,hf", "`model.type: transformers`").save_merged(folder, job)
        settings = json.loads((folder / "config.json").read_bytes())
    else:
        settings = write_settings(model) | {"dtype": job.dtype} | _special_ids(texts)
        # mlx-lm reads a GPT-2 only under the names of the original's file, which Transformers reads too.
        is_original = model.type == "gpt2" and model.tie_embeddings and (model.pretrained or not saved.run)
        tensors = (
            (
                name.removeprefix("transformer." * bool(is_original)),
                tensor.T if is_turned(model, name) else tensor,
            )
            for name, tensor in job.converted(saved.weights(ema=job.ema))
        )
        _write_shards(folder, tensors)
    settings |= dict.fromkeys(("_name_or_path", "base_model"), saved.hub_name) if saved.hub_name else {}
    write_texts(
        folder, texts | {"config.json": json.dumps(settings, indent=2)}, saved.hub_name, "transformers"
    )


def write_texts(folder: Path, texts: Mapping[str, str], hub_name: str | None, library: str) -> None:
    """With a model card, by which the Hub links a model to its base."""
    card = f"---\nbase_model: {json.dumps(hub_name)}\nlibrary_name: {library}\n---\n"
    for name, text in {**texts, **({"README.md": card} if hub_name else {})}.items():
        (folder / name).write_text(text, encoding="utf-8")


def _write_shards(folder: Path, tensors: Tensors) -> None:
    shard: dict[str, Array] = {}
    written: list[list[str]] = []

    def flush() -> None:
        save_tensors(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(one.nbytes for one in shard.values()) > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(written):
        number = f"-{index + 1:05}-of-{len(written):05}" * (len(written) > 1)
        places |= dict.fromkeys(
            names, (folder / str(index)).rename(folder / f"model{number}.safetensors").name
        )
    if len(written) > 1:
        index_text = json.dumps({"metadata": {}, "weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index_text, encoding="utf-8")


def _special_ids(texts: Mapping[str, str]) -> dict[str, Any]:
    """Left out, they would default to ids that are ordinary tokens here, or outside the vocabulary."""
    names, tokenizer, generation = (
        json.loads(texts.get(name, "{}"))
        for name in ("tokenizer_config.json", "tokenizer.json", GENERATION_CONFIG)
    )
    ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return {
        f"{name}_id": generation.get(f"{name}_id", ids.get(str(names.get(name))))
        for name in ("bos_token", "eos_token", "pad_token")
    }
