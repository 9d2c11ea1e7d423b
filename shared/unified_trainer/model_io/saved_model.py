"""A saved model, wherever it lies. Nothing here writes."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import is_multiplied
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.models import TextModelConfig
from unified_trainer.models.packed import Packed, PackedFormat, dense
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError

Tensors = Iterator[tuple[str, Array]]
PackedTensors = Iterator[tuple[str, Array | Packed]]
GENERATION_CONFIG = "generation_config.json"


class SavedModel:
    """A model on disk or on the Hub. A subclass gives `config`, `stored_specs` and `_read_tensors`.

    A quantized one gives `packed_formats` too. Only `packed_tensors` shows its matrices as they are stored:
    to every other method they are fp32.
    """

    path: Path
    """Its name for the user: a file, a folder or a Hub name."""
    run: RunConfig | None = None
    """The config with which it was trained, if it has one."""
    is_custom = is_adapter = False
    hub_name: str | None = None
    """The Hub name of this model, or of the one that it was fine-tuned from."""
    commit: str | None = None
    """Its commit, if it is itself on the Hub."""
    tokenizer: str | None = None
    """The tokenizer that it brings, as `data.tokenizer` would name it."""

    @property
    def config(self) -> TextModelConfig:
        raise NotImplementedError

    @property
    def base(self) -> "SavedModel | None":
        """The base of an adapter. It is opened, and checked against its fingerprint, when first asked for."""
        return None

    @property
    def folder(self) -> Path:
        """The folder that holds its settings."""
        return self.own_folder

    @property
    def own_folder(self) -> Path:
        """Where its own files lie on this machine. For an adapter, `folder` is its base's instead."""
        return self.path

    def stored_specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def packed_formats(self) -> dict[str, PackedFormat]:
        """Return the format of each matrix that `_read_tensors` yields packed. If none, it is quick."""
        return {}

    def _read_tensors(self) -> PackedTensors:
        raise NotImplementedError

    def texts(self) -> dict[str, str]:
        """Return the settings files that are needed to run it, besides the tokenizer's."""
        return {}

    def source_files(self) -> dict[str, bytes]:
        """Return the settings and tokenizer files of the model that it descends from, byte for byte."""
        return {}

    def unused_tensors(self) -> dict[str, Array]:
        """Return the pretrained tensors that only other tools need, such as an image encoder's."""
        return self.base.unused_tensors() if self.base else {}

    def folder_to_load(self) -> Path | None:
        """Return the folder from which Transformers can load all weights of a `model.type: transformers`."""
        return None

    def stored_tensors(self, *, ema: bool = False) -> Tensors:
        """Yield the weights and buffers that it stores itself, which for an adapter leaves out the base's."""
        if ema:
            raise InputError(
                f"{self.path} has no averaged weights, because it is a plain weights file. Leave out `--ema`."
            )
        return ((name, dense(tensor)) for name, tensor in self._checked_tensors())

    def packed_tensors(self) -> PackedTensors:
        """Yield what `stored_tensors` does, without decoding any matrix."""
        return self._checked_tensors() if self.packed_formats() else self.stored_tensors()

    def _checked_tensors(self) -> PackedTensors:
        for name, tensor in self._read_tensors():
            if isinstance(tensor, Packed) and not tensor.is_finite():
                raise InputError(f"{self.path} is damaged: `{name}` is not finite. Fetch it again.")
            yield name, tensor

    def tensor_readers(self) -> Iterator[tuple[str, Callable[[], Array]]]:
        """Yield a function that gives each stored tensor. A subclass may read only on that call."""
        return ((name, partial(np.asarray, tensor)) for name, tensor in self.stored_tensors())

    def stored_tensor(self, name: str) -> Array:
        return next(tensor for stored, tensor in self.stored_tensors() if stored == name)

    def specs(self) -> dict[str, TensorSpec]:
        """Return the shapes and dtypes of what `weights` yields."""
        specs = (self.base or self).stored_specs()
        if not self.base or self.config.type == "transformers":
            return specs
        dtypes = {name: spec.dtype for name, spec in specs.items()}
        return {x.name: TensorSpec(x.shape, dtypes.get(x.name, "float32")) for x in self.config.parameters()}

    def weights(self, *, ema: bool = False) -> Tensors:
        """Yield the weights of the whole model, with any adapter merged into its base."""
        own = self.stored_tensors(ema=ema)
        if self.base and self.config.type == "transformers":
            raise InputError(
                f"{self.path} is an adapter that only Transformers can merge. Write the merged model with "
                "`unified-trainer export --format hf`, and name that."
            )
        return self._merged(self.base, dict(own)) if self.base else own

    def _merged(self, base: "SavedModel", adapter: dict[str, Array]) -> Tensors:
        assert self.config.type != "transformers"
        plan, frozen = self.config.adapter_plan(), FrozenBase(base, self.config)
        assert plan is not None
        for name, tensor in plan.outline.fitted(frozen.dense_tensors(), base.stored_specs()):
            yield name, plan.merged(name, tensor, adapter)

    @property
    def stored_in(self) -> str:
        """The lowest precision that holds all its dense matrices as they are."""
        packed, specs = self.packed_formats(), self.stored_specs().items()
        dtypes = {spec.dtype for name, spec in specs if name not in packed and is_multiplied(spec.shape, 0)}
        return next((short for short, name in PRECISIONS.items() if dtypes == {name}), "fp32")

    @property
    def expected_dtype(self) -> str:
        """What `stored_in` is likely to be, as far as that can be told without a download."""
        return self.stored_in

    @property
    def original_dtype(self) -> str:
        """The precision in which its pretrained ancestor was stored."""
        return self.base.original_dtype if self.base else self.stored_in

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its tensors, however they are spread over files. Checkpoints store it."""
        return fingerprint_of(self.packed_tensors())

    def has_fingerprint(self, sha256: str) -> bool:
        return self.fingerprint == sha256


def fingerprint_of(tensors: PackedTensors) -> str:
    """Return a digest. A packed matrix counts by its bytes, so a reader may never change how it repacks."""
    digests = {}
    for name, tensor in tensors:
        kind = astuple(tensor.format) if isinstance(tensor, Packed) else tensor.dtype.name
        values = tensor.rows if isinstance(tensor, Packed) else tensor
        digests[name] = [kind, tensor.shape, hashlib.sha256(np.ravel(values).view(np.uint8).data).hexdigest()]
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
