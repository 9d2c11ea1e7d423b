"""A file of RWKV-7's tuned initial states, as RWKV-PEFT writes it. It is an adapter for a base model."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.tensor_file import TensorFile
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError

_OF_AI00 = (".st", ".state")


def are_states(names: Collection[str]) -> bool:
    """Return whether a file with these tensors is meant to hold states alone, and no model."""
    has_a_model = any(name.endswith("emb.weight") for name in names)
    return not has_a_model and any(name.endswith(".time_state") for name in names)


class RWKVState(SavedModel):
    """The states of one file, each as [heads, value channel, key channel]. The file names no base."""

    is_adapter = True

    def __init__(self, file: TensorFile, base: SavedModel) -> None:
        self.path, self._file, self._base = file.path, file, base
        if other := [name for name in file.specs if not re.fullmatch(r"blocks\.\d+\.att\.time_state", name)]:
            raise InputError(
                f"{file.path} has `{other[0]}`, but a file of states has only `blocks.N.att.time_state`. "
                "Save those alone, under these names."
            )
        if file.path.suffix in _OF_AI00:
            raise InputError(
                f"{file.path} is named as Ai00's files are, whose states are transposed. Name the .pth file "
                "that it was converted from."
            )
        if base.is_custom or not isinstance(model := base.config, RWKV7Config):
            raise InputError(f"{file.path} has states of RWKV-7, which {base.path} is not. Name their base.")
        if base.is_adapter:
            raise InputError(
                f"{base.path} is an adapter itself, so it cannot be the base of {file.path}. Merge it with "
                "`unified-trainer export --format rwkv`, and name that."
            )
        tuned = {"pretrained": base.path, "state_tuning": True, "initial_state": True}
        self._config = model.model_copy(update=tuned)
        expected = {one.name: one.shape for one in self._config.trained()}
        found = {name: spec.shape for name, spec in file.specs.items()}
        if found != expected:
            raise InputError(
                f"{file.path} has {_describe(found.values())}, but {base.path} needs "
                f"{_describe(expected.values())}, one for each block. Name the model that they were tuned on."
            )

    @property
    def config(self) -> RWKV7Config:
        return self._config

    @property
    def base(self) -> SavedModel:
        return self._base

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec(spec.shape, "float32") for name, spec in self._file.specs.items()}

    def _read_tensors(self) -> Iterator[tuple[str, Array]]:
        for name in self._file.specs:
            if not np.isfinite(state := self._file.read(name).astype(np.float32)).all():
                raise InputError(f"{self.path} has a state that is not finite, `{name}`. Name a sound file.")
            yield name, state


def _describe(shapes: Collection[tuple[int, ...]]) -> str:
    return f"{len(shapes)} states of {' and '.join(str(list(shape)) for shape in sorted(set(shapes)))}"
