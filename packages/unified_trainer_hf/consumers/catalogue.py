"""Says which tools read each format, and which format an export on the disk has."""

from importlib.util import find_spec
from pathlib import Path

from gguf import GGMLQuantizationType, LlamaFileType
from safetensors import SafetensorError, safe_open

from unified_trainer.model_io.consumer import Consumer, Written
from unified_trainer.model_io.export import BLOCK_TYPES, K_QUANTS
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.consumers import in_llama_cpp, in_mlx_lm, in_transformers
from unified_trainer_hf.consumers.llama_cpp import missing_programs
from unified_trainer_hf.gguf.container import GgufFile

_FOLDERS = {"peft": "adapter_model.safetensors", "mlx": "adapters.safetensors", "hf": "model*.safetensors"}
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def consumers_of(format: str) -> list[Consumer]:
    def missing(*modules: str) -> list[str]:
        return [name for name in modules if not find_spec(name)]

    if format == "gguf":
        return [Consumer("llama.cpp", missing_programs(), in_llama_cpp.ask, widens=False)]
    if format == "peft":
        return [Consumer("PEFT", missing("torch", "peft"), in_transformers.ask_peft)]
    mlx_lm = Consumer("mlx-lm", missing("mlx", "mlx_lm"), in_mlx_lm.ask, widens=format == "hf")
    if format == "mlx":
        return [mlx_lm]
    return [Consumer("Transformers", missing("torch"), in_transformers.ask), mlx_lm]


def describe(out: Path) -> Written:
    if out.is_file():
        return _describe_gguf(GgufFile.open(out))
    for format, pattern in _FOLDERS.items():
        if files := sorted(out.glob(pattern)):
            return Written(
                format, _narrowest({kind for file in files for kind in _types_in(file)}), format != "hf"
            )
    raise InputError(f"{out} exists already, but holds no export to verify. Give a new name.")


def _describe_gguf(file: GgufFile) -> Written:
    kinds = {GGMLQuantizationType(tensor.type).name for tensor in file.tensors.values()}
    is_adapter = file.metadata.get("general.type") == "adapter"
    if kinds <= _FLOATS.keys():
        return Written("gguf", _narrowest(kinds), is_adapter)
    names = {kind.value: kind.name.removeprefix("MOSTLY_").lower() for kind in LlamaFileType}
    if (name := names.get(file.metadata.get("general.file_type", -1), "")) in BLOCK_TYPES | K_QUANTS:
        return Written("gguf", name, is_adapter)
    raise InputError(f"{file.path} is in a type that `export` does not write, so it cannot be verified.")


def _types_in(file: Path) -> set[str]:
    try:
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            return {tensors.get_slice(name).get_dtype() for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is damaged ({error}). Remove the export, and write it again.") from None


def _narrowest(kinds: set[str]) -> str:
    return next((name for kind, name in _FLOATS.items() if kind in kinds), "float32")
