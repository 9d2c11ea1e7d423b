"""`export --format gguf`: one file for llama.cpp, with the weights, the tokenizer and the chat template."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType

from unified_trainer.jobs.export.types import exact_type
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.export import K_QUANTS, Export
from unified_trainer.model_io.prompting import system_prompt_of
from unified_trainer.model_io.saved_model import Tensors
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.files import scratch_path
from unified_trainer_hf.export_files import model_files
from unified_trainer_hf.gguf.adapter import write_adapter
from unified_trainer_hf.gguf.architecture import EMBEDDING, HEAD
from unified_trainer_hf.gguf.layout import Layout
from unified_trainer_hf.gguf.modelfile import modelfile
from unified_trainer_hf.gguf.placement import Placement
from unified_trainer_hf.gguf.programs import quantize
from unified_trainer_hf.gguf.rope import DIVISORS
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata
from unified_trainer_hf.gguf.writer import FLOAT_TYPES, TensorEntry, write_file
from unified_trainer_hf.json_files import read_json

log = logging.getLogger("unified_trainer.hf")

_F32 = GGMLQuantizationType.F32
_NEVER_IN_BLOCKS = ("per_layer_model_proj.weight",)
_POSITIONS = "position_embd.weight"


def write_gguf(scratch: Path, job: Export) -> str:
    """Write the file, and return the text of its Modelfile."""
    layout = Layout.of(job.saved)
    files = model_files(job.saved, "float32")
    tokenizer = tokenizer_metadata(files, layout.model.vocab_size, tokenizer_of(job.saved))
    system = system_prompt_of(job.saved)
    if job.adapter_only:
        base = write_adapter(scratch, job, layout, tokenizer)
        log.info("Ollama takes no adapter from version 0.34.1 on. For it, export without `--adapter`.")
        return modelfile(job.out.name, tokenizer, system=system, base=base)
    if read_json(files, "config.json").keys() & {"vision_config", "audio_config"}:
        log.info("The file has the text model of %s, without what encodes images or sound.", job.saved.path)
    metadata = layout.metadata() | tokenizer
    if job.dtype in K_QUANTS:
        _write_by_llama_quantize(scratch, job, layout, metadata)
    else:
        _write_model(scratch, job, layout, metadata)
    return modelfile(job.out.name, metadata, system=system)


def _write_model(path: Path, job: Export, layout: Layout, metadata: dict[str, Any]) -> None:
    kind = FLOAT_TYPES[job.dtype] if job.dtype in FLOAT_TYPES else GGMLQuantizationType[job.dtype.upper()]
    head = EMBEDDING if layout.model.outline().is_tied else HEAD
    entries = {
        name: TensorEntry(placement.shape, _type_of(placement, kind, is_head=name == head))
        for placement in layout.placements.values()
        for name in placement.names
    }
    if layout.rope.divisors is not None:
        entries[DIVISORS] = TensorEntry(layout.rope.divisors.shape, _F32)
    general = {
        "general.type": "model",
        "general.file_type": LlamaFileType["ALL_F32" if kind == _F32 else f"MOSTLY_{kind.name}"].value,
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    write_file(path, job, general | metadata, entries, _tensors(job, layout))


def _type_of(placement: Placement, kind: GGMLQuantizationType, *, is_head: bool) -> GGMLQuantizationType:
    """Return fp32 for all but the large matrices, as `llama-quantize` does. The head keeps 8 bits."""
    is_large = placement.parameter.role in ("linear", "embedding") and _POSITIONS not in placement.names
    if not is_large or placement.shape[-1] % GGML_QUANT_SIZES[kind][0]:
        return _F32
    if kind not in FLOAT_TYPES.values() and placement.names == _NEVER_IN_BLOCKS:
        return _F32
    return GGMLQuantizationType.Q8_0 if is_head and kind == GGMLQuantizationType.Q4_0 else kind


def _tensors(job: Export, layout: Layout) -> Tensors:
    own = job.saved.specs().keys()
    for name, tensor in layout.model.outline().fitted(job.saved.weights(ema=job.ema), own):
        placement = layout.placements[name]
        yield from placement.parts(tensor[: placement.parameter.shape[0]]).items()
    for name, placement in layout.placements.items():
        if name not in own and name.endswith(".bias"):  # llama.cpp insists on it.
            yield from placement.parts(np.zeros(placement.parameter.shape, np.float32)).items()
    if layout.rope.divisors is not None:
        yield DIVISORS, layout.rope.divisors


def _write_by_llama_quantize(path: Path, job: Export, layout: Layout, metadata: dict[str, Any]) -> None:
    """Have llama.cpp choose the mixture of types, and round a temporary file that is exact."""
    exact = scratch_path(job.out.resolve().with_suffix(".exact.gguf"))
    try:
        _write_model(exact, replace(job, dtype=exact_type(job.saved, "gguf")), layout, metadata)
        quantize(exact, path, job.dtype.upper())
    except RunError as error:
        raise RunError(f"{str(error).rstrip('.')}. Update llama.cpp, or use `--dtype q8_0`.") from None
    finally:
        exact.unlink(missing_ok=True)
