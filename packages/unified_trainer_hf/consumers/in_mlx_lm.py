"""Runs an export in mlx-lm, in fp32."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from unified_trainer.model_io.consumer import Answers, LacksFamily, Questions
from unified_trainer.model_io.export import Export
from unified_trainer.plugins.backends import find_backend
from unified_trainer_hf.consumers.in_transformers import encoded


def ask(job: Export, questions: Questions) -> Answers:
    find_backend("mlx").load()  # It chooses a fast BLAS.
    import mlx.core as mx
    import mlx_lm

    folder, adapter = job.out, None
    if job.is_adapter:
        folder, adapter = _base_of(job), str(job.out)
    kind = _check_family(folder, is_ours=not adapter)
    trust = {"trust_remote_code": job.trust_code}
    try:
        model, tokenizer, *_ = mlx_lm.load(str(folder), trust, adapter_path=adapter, lazy=True)
        model.set_dtype(mx.float32)
        logits = np.array(model(mx.array([questions.text_ids]))[0].astype(mx.float32))
        del model
    finally:
        mx.clear_cache()
    stops = frozenset(tokenizer.eos_token_ids)
    return Answers(encoded(tokenizer, questions), questions.text_ids, logits, stops, _arithmetic(job, kind))


def _arithmetic(job: Export, kind: str) -> str:
    if kind.startswith("gemma3"):  # Its factor on the embeddings is in bf16, whatever type the weights have.
        return "bf16"
    lora = job.saved.config.lora if job.is_adapter else None
    # Scales that differ, and the rows of tokens, are folded into the factors before those are rounded.
    is_folded = lora and (lora.rank_pattern or lora.alpha_pattern or lora.train_tokens)
    return job.type_name if is_folded else "fp32"


def _base_of(job: Export) -> Path:
    """Return the folder of the model that the adapter names. One on the Hub is the run's own copy."""
    name, base = json.loads((job.out / "adapter_config.json").read_bytes())["model"], job.saved.base
    return base.folder if base and base.commit and name == base.path.as_posix() else Path(name)


def _check_family(folder: Path, *, is_ours: bool) -> str:
    """Return the `model_type`, if mlx-lm has it."""
    from mlx_lm.utils import MODEL_REMAPPING

    settings = json.loads((folder / "config.json").read_bytes())
    kind = str(settings["model_type"])
    if not find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind)}"):
        raise LacksFamily(f"it has no `{kind}`")
    if kind == "gpt_oss" and is_ours:
        raise LacksFamily("it reads no dense gpt-oss in Transformers' layout")
    return kind
