"""`export --format hf`: a folder for `from_pretrained`. For a built-in model, it needs no Transformers."""

import json
from pathlib import Path

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.checkpoint.model import Tensors
from unified_trainer.checkpoint.source_files import write_files
from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.export import Export
from unified_trainer.parts import load_part
from unified_trainer_hf.export_files import model_files
from unified_trainer_hf.model_card import model_card
from unified_trainer_hf.models.settings import is_turned

SHARD_BYTES = 2**32
"""No more than a shard is in memory at a time."""


def write_folder(folder: Path, job: Export) -> None:
    saved, model = job.saved, job.saved.config
    assert model.type != "rwkv7"
    files = model_files(saved, job.dtype)
    if model.type == "transformers":
        load_part("transformers", "torch,hf", "`model.type: transformers`").save_merged(folder, job)
    else:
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
    write_files(folder, {**files, "README.md": model_card(job, is_adapter=False)})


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
