"""Opens the MODEL that a user names. Nothing here writes."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from safetensors.numpy import load_file

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, Base
from unified_trainer.data.readers.files import is_hub_name
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS, Array
from unified_trainer.model_io.rwkv_file import RWKVFile
from unified_trainer.model_io.rwkv_state import RWKVState, are_states
from unified_trainer.model_io.saved_model import SavedModel, Tensors
from unified_trainer.model_io.tensor_file import TensorFile
from unified_trainer.models import TextModelConfig
from unified_trainer.models.source_files import UNUSED_TENSORS, model_part
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError

_WEIGHTS_OF_A_FOLDER = ("model.safetensors", "adapter_model.safetensors", "adapters.safetensors")
_SIGNS_OF_TRANSFORMERS = ("config.json", "adapter_config.json", "model.safetensors.index.json")
_PARTS_OF_A_FOLDER = ("*.json", "model-*-of-*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class LoadOptions:
    """The options with which a model is opened."""

    revision: str | None = None
    base: Path | None = None
    """Where an adapter's base lies now."""
    in_transformers: bool | None = None
    """True has Transformers build a model of its format. None does so only if no built-in model can."""
    trust_code: bool = False


class HubModelsPlugin(Protocol):
    def open_model(self, path: Path, options: LoadOptions) -> SavedModel:
        """Open a Hub name, or a folder of Transformers or PEFT."""


class GgufModelsPlugin(Protocol):
    def open_gguf(self, path: Path, options: LoadOptions) -> SavedModel:
        """Open a GGUF file, here or on the Hub."""


HF_MODELS = Plugin[HubModelsPlugin]("models", extra="hf")
GGUF_MODELS = Plugin[GgufModelsPlugin]("gguf", extra="hf")


class CheckpointModel(SavedModel):
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions | None = None) -> None:
        self.checkpoint, self._options, manifest = checkpoint, options or LoadOptions(), checkpoint.manifest
        self.path, self.run, self.hub_name = checkpoint.path, manifest.config, manifest.hub_name
        self.is_custom = self.run is None or self.run.model.type == "custom"
        self.is_adapter = manifest.base is not None
        self.tokenizer = self.run.data.tokenizer if self.run else None

    @property
    def config(self) -> TextModelConfig:
        if self.run is None or self.run.model.type == "custom":
            raise InputError(
                f"{self.path} holds a user's own model, but this needs a built-in one. Build the model in "
                "Python, and give it the weights with `load_into`."
            )
        model = self.run.model
        # That its maker trusted the code says nothing about whoever opens it.
        if model.type == "transformers":
            return model.model_copy(update={"trust_code": self._options.trust_code})
        return model

    @cached_property
    def base(self) -> SavedModel | None:
        if (record := self.checkpoint.manifest.base) is None:
            return None
        options = replace(self._options, in_transformers=self.config.type == "transformers")
        return open_base(record, self.path, options, "`model.pretrained` as its run goes on")

    @property
    def original_dtype(self) -> str:
        return self.checkpoint.manifest.original_dtype

    def stored_specs(self) -> dict[str, TensorSpec]:
        return self.checkpoint.specs(WEIGHTS) | self.checkpoint.specs(BUFFERS)

    def stored_tensors(self, *, ema: bool = False) -> Tensors:
        if ema and EMA not in self.checkpoint.manifest.tensors:
            field = "`training.ema_decay`" if self.run else "`ema_decay`"
            raise InputError(
                f"{self.path} has no averaged weights, because its run did not set {field}. Leave out "
                f"`--ema`."
            )
        self.checkpoint.verify_groups(*(groups := (EMA if ema else WEIGHTS, BUFFERS)))
        return itertools.chain.from_iterable(map(self.checkpoint.tensors, groups))

    def texts(self) -> dict[str, str]:
        return self.checkpoint.other_texts()

    def source_files(self) -> dict[str, bytes]:
        """Return those that it keeps. Without them, an adapter's base or its own settings stand in."""
        kept = self.checkpoint.source_files()
        if model_part(kept):
            return kept
        if self.base and (base_files := model_part(self.base.source_files())):
            return kept | base_files
        texts = self.texts() if self.config.type == "transformers" else {}
        return kept | {name: text.encode() for name, text in texts.items()}

    def unused_tensors(self) -> dict[str, Array]:
        if UNUSED_TENSORS not in self.checkpoint.manifest.files:
            return super().unused_tensors()
        self.checkpoint.verify([UNUSED_TENSORS])
        numpy_dtype("bfloat16")  # This makes the type known to safetensors.
        return load_file(self.path / UNUSED_TENSORS)


def open_model(
    model: str | os.PathLike[str], options: LoadOptions | None = None, *, hub: bool = True
) -> SavedModel:
    """Open a run, a checkpoint, a folder, a file or a Hub name. A local path comes before a Hub name."""
    path, options = Path(model), options or LoadOptions()
    if (
        path.name in _WEIGHTS_OF_A_FOLDER
        and path.is_file()
        and (path.with_name(MANIFEST).exists() or _is_of_transformers(path.parent))
    ):
        path = path.parent  # It has the settings that the shapes do not tell.
    is_gguf = is_gguf_file(path)
    is_on_hub = is_hub_name(Path(*path.parts[:-1][:2])) if is_gguf else is_hub_name(path, needs_owner=False)
    if not path.exists() and not (hub and is_on_hub):
        raise InputError(
            f"{path} does not exist. Name a run folder, one of its checkpoints, a model's folder or Hub "
            f"name, or a GGUF or RWKV-7 file."
        )
    if options.revision and path.exists() and not options.base:
        raise InputError(f"{path} is on this machine, where a `revision` means nothing. Remove that.")
    if is_gguf:
        return GGUF_MODELS.load(f"Reading {path}").open_gguf(path, options)
    if path.is_file():
        if any(map(path.match, _PARTS_OF_A_FOLDER)) and _is_of_transformers(path.parent):
            raise InputError(f"{path} is only a part of a model. Name its folder, {path.parent}.")
        return _open_rwkv_file(TensorFile.open(path), options)
    files = sorted(file.name for file in path.glob("*.gguf"))
    if files and not _has_checkpoints(path) and not any(path.glob("*.safetensors")):
        raise only_gguf_error(path, files)
    if path.is_dir() and not _is_of_transformers(path):
        return CheckpointModel(open_checkpoint(path), options)
    return HF_MODELS.load(f"Reading {path}").open_model(path, options)


def _open_rwkv_file(file: TensorFile, options: LoadOptions) -> SavedModel:
    if not are_states(file.specs):
        return RWKVFile(file)
    if options.base is None:
        raise InputError(
            f"{file.path} holds only tuned states, and does not name their model. Give that with `--base` in "
            "a command. In a config, name the model in `model.pretrained`, and this in `model.state_tuning`."
        )
    return RWKVState(file, open_model(options.base, hub=False))


def _is_of_transformers(folder: Path) -> bool:
    has_settings = any((folder / name).is_file() for name in _SIGNS_OF_TRANSFORMERS)
    return has_settings and not _has_checkpoints(folder)


def _has_checkpoints(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))


def is_gguf_file(path: Path) -> bool:
    """Tell by the name, or else by the first bytes, since Ollama names its files after their digests."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def only_gguf_error(place: Path, files: Sequence[str]) -> InputError:
    """Return the refusal of a folder or a Hub name whose weights are all in GGUF files."""
    models = [file for file in files if "mmproj" not in file] or files
    usual = next((file for file in models if "q4_k_m" in file.lower()), models[0])
    return InputError(f"{place} has its weights in GGUF files. Name one of them, such as {place / usual}.")


def open_base(record: Base, adapter: Path, options: LoadOptions, setting: str) -> SavedModel:
    """Open the model that an adapter was trained on, and no other. `setting` is where a user can name it."""
    fix = f"with {setting}, or with `--base` in a command"
    beside = record.from_run and Path(os.path.normpath(adapter.resolve().parent / record.from_run))
    path = options.base or (beside if beside and beside.exists() else Path(record.path))
    revision = (options.base and options.revision) or (
        record.revision if path.as_posix() == record.path else None
    )
    try:
        base_options = replace(options, base=None, revision=None if path.exists() else revision)
        base = open_model(path, base_options, hub=bool(options.base) or not record.from_run)
        if base.is_adapter and not options.base:
            raise InputError(f"{path} is an adapter itself.")
        base = base.base or base
        is_changed = record.sha256 is not None and not base.has_fingerprint(record.sha256)
    except InputError as error:
        raise InputError(
            f"{adapter} holds only an adapter, and its base cannot be opened: {error} If the base has moved, "
            f"name it {fix}."
        ) from None
    if is_changed:
        raise InputError(
            f"{adapter} is an adapter for another base model: the weights of {path} are not those that it "
            f"was trained on, which were in {record.path}. Name the unchanged model {fix}."
        )
    return base


def base_record(saved: SavedModel, run_folder: Path, *, brought_adapter: bool) -> Base:
    """Return the record that identifies `saved`, or its base, as the base of a new adapter."""
    base = saved.base or saved
    return Base(
        path=base.path.as_posix(),
        from_run=None
        if base.commit
        else Path(os.path.relpath(base.path.resolve(), run_folder.resolve())).as_posix(),
        revision=base.commit,
        sha256=base.fingerprint,
        brought_adapter=brought_adapter,
    )


def load_weights(model: str | os.PathLike[str], *, ema: bool = False) -> dict[str, Array]:
    """Return the weights of anything that `model.pretrained` takes, as NumPy arrays in torch's layouts.

    A built-in model has Transformers' names, or official RWKV's, and is in fp32, with any adapter merged in.
    A user's has the names of its torch port, buffers included, and none of its code is imported. A run gives
    its newest checkpoint, or its best if it set `load_best_model_at_end`. `ema` picks the averaged weights. A
    tied head has no entry of its own.
    """
    saved = open_model(model)
    if saved.is_custom or saved.config.type == "transformers":
        return dict(saved.weights(ema=ema))
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in saved.weights(ema=ema)}
