"""A saved model, wherever it lies. Nothing here writes."""

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import is_multiplied
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.models import TextModelConfig
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError

Tensors = Iterator[tuple[str, Array]]
GENERATION_CONFIG = "generation_config.json"


class SavedModel:
    """A model on disk or on the Hub. A subclass gives `config`, `stored_specs` and `_read_tensors`."""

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
        return self.path

    def stored_specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def _read_tensors(self) -> Tensors:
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
        return self._read_tensors()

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
        plan, kept_in = self.config.adapter_plan(), PRECISIONS.get(self.config.frozen_dtype)
        assert plan is not None
        for name, tensor in plan.outline.fitted(base.stored_tensors(), base.stored_specs()):
            if kept_in and plan.outline.parameters[name].role:
                tensor = tensor.astype(numpy_dtype(kept_in), copy=False)
            yield name, plan.merged(name, tensor, adapter)

    @property
    def stored_in(self) -> str:
        """The lowest precision that holds all its matrices as they are."""
        dtypes = {spec.dtype for spec in self.stored_specs().values() if is_multiplied(spec.shape, 0)}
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
        return fingerprint_of(self.stored_tensors())

    def has_fingerprint(self, sha256: str) -> bool:
        return self.fingerprint == sha256


def fingerprint_of(tensors: Tensors) -> str:
    digests = {}
    for name, tensor in tensors:
        content = np.ravel(tensor).view(np.uint8).data
        digests[name] = [tensor.dtype.name, tensor.shape, hashlib.sha256(content).hexdigest()]
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
