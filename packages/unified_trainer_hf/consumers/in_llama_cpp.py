"""Runs an export in llama.cpp. An adapter gets its base as a GGUF file."""

import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.export.types import check_disk, exact_type
from unified_trainer.model_io.consumer import Answers, Questions
from unified_trainer.model_io.export import Export
from unified_trainer.utils.memory import in_units
from unified_trainer_hf.consumers import llama_cpp
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.export import write_gguf
from unified_trainer_hf.gguf.model import GgufModel
from unified_trainer_hf.gguf.programs import quantize
from unified_trainer_hf.gguf.tokenizer_stops import NOT_IN_UTF8, STOP_KEYS

_ARITHMETIC = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
"""llama.cpp rounds a product's input to the type of its matrix, or to 8 bits if that is quantized."""


def ask(job: Export, questions: Questions) -> Answers:
    if not (job.is_adapter and (base := job.saved.base)):
        return _answers(job.out, None, questions)
    if isinstance(base, GgufModel):
        return _answers(base.file.path, job.out, questions)
    with llama_cpp.temporary_folder() as folder:
        out, dtype = folder / "base.gguf", exact_type(base, "gguf")
        whole = replace(job, saved=base, out=out, dtype=dtype, ema=False, adapter_only=False)
        check_disk(whole, is_adapter=False)
        write_gguf(out, whole)
        return _answers(out, job.out, questions)


def _answers(model: Path, adapter: Path | None, questions: Questions) -> Answers:
    text_ids, logits = llama_cpp.text_logits(model, questions.text, adapter)
    arithmetic, notes = _arithmetic(model, adapter), []
    if text_ids == questions.text_ids and questions.are_exact(logits):  # A build with a BLAS mostly is.
        arithmetic = "fp32"
    elif _arithmetic(model) != "fp32":
        if obstacle := _obstacle_to_widening(model):
            notes.append(f"is held only to the wide limit of {arithmetic}, since {obstacle}")
        else:
            logits, arithmetic = _widened_logits(model, adapter, questions), _arithmetic(adapter)
    if questions.messages:
        ids = llama_cpp.chat_ids(model, questions.messages, questions.variables)
    else:
        ids = llama_cpp.tokenize(model, questions.untidy)
    stops, unavoidable = _stops(model, questions)
    if unavoidable:
        notes.append(f"also stops at {', '.join(map(repr, unavoidable))}, which no export can prevent")
    return Answers(ids, text_ids, logits, stops, arithmetic, notes)


def _stops(model: Path, questions: Questions) -> tuple[frozenset[int], list[str]]:
    """Return the stop tokens that the file names, and the texts of those that llama.cpp adds by itself."""
    metadata = GgufFile.open(model).metadata
    tokens, stops = metadata["tokenizer.ggml.tokens"], llama_cpp.stop_ids(model)
    if not questions.stops:
        stops = {stop for stop in stops if tokens[stop] != NOT_IN_UTF8}
    added = stops - set(map(metadata.get, STOP_KEYS)) - questions.stops
    return frozenset(stops - added), [tokens[stop] for stop in sorted(added)]


def _obstacle_to_widening(model: Path) -> str | None:
    if not shutil.which("llama-quantize"):
        return "`llama-quantize` is not installed"
    size = 4 * sum(math.prod(tensor.shape) for tensor in GgufFile.open(model).tensors.values())
    if 1.1 * size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        return f"{folder} (`TMPDIR`) has no room for a copy in fp32, of {in_units(size)}"
    return None


def _widened_logits(model: Path, adapter: Path | None, questions: Questions) -> Array:
    """Return the logits of a copy in fp32. The noise of narrow products would hide a wrong setting."""
    with llama_cpp.temporary_folder() as folder:
        quantize(model, copy := folder / "wide.gguf", "F32")
        return llama_cpp.text_logits(copy, questions.text, adapter)[1]


def _arithmetic(*files: Path | None) -> str:
    tensors = (tensor for file in files if file for tensor in GgufFile.open(file).tensors.values())
    used = {_ARITHMETIC.get(tensor.type.name, "int8") for tensor in tensors}
    return next((name for name in ("int8", "bf16", "fp16") if name in used), "fp32")
