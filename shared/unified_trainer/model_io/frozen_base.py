"""The weights that a model keeps frozen, just as it computes with them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from unified_trainer.model_io.quantized_cache import QuantizedCache
from unified_trainer.models import TextModelConfig
from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.packed import Packed, PackedFormat, dense
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError

if TYPE_CHECKING:
    from unified_trainer.model_io.saved_model import PackedTensors, SavedModel, Tensors

_OF_A_RUN = {"pretrained", "revision", "trust_code", "lora", "frozen_dtype", "quantization", "add_tokens"}
_OF_A_RUN |= {"dropout", "balance_weight", "context_length", "state_tuning"}
"""The fields in which a run may differ from its base, and still have the base's architecture."""


@dataclass(frozen=True)
class FrozenBase:
    """A saved model as the base of `model`, whose settings may quantize it, round it and add rows to it."""

    saved: "SavedModel"
    model: TextModelConfig

    @cached_property
    def formats(self) -> dict[str, PackedFormat]:
        """The formats of the matrices that stay packed. Those that train whole are dense."""
        model, stored = self.model, self.saved.packed_formats()
        if not isinstance(model, FamilyConfig) or not (stored or model.quantization):
            return {}
        if model.quantization:
            self.check_is_dense()
            specs = self.saved.stored_specs()
            return {
                name: model.quantized_format(specs[name].dtype) for name in model.matrices_to_quantize()[0]
            }
        in_fp32 = {*self._whole, self._tied_in_fp32}
        return {name: format for name, format in stored.items() if name not in in_fp32}

    def check_is_dense(self) -> None:
        if self.saved.packed_formats():
            raise InputError(
                f"`model.quantization` is set, but {self.saved.path} is quantized already, and is never "
                "rounded twice. Remove the field."
            )

    @property
    def is_narrowed(self) -> bool:
        """True if `frozen_dtype` rounds its dense matrices."""
        return self.model.frozen_dtype not in ("auto", "fp32", self.saved.stored_in)

    def changed_field(self, *, besides: Collection[str] = ()) -> str | None:
        """Return a field with which the model computes otherwise than the base's settings would have it."""
        own, theirs = (x.model_dump(exclude={*_OF_A_RUN, *besides}) for x in (self.model, self.saved.config))
        return next((field for field in own if own[field] != theirs.get(field)), None)

    @cached_property
    def _whole(self) -> set[str]:
        plan = self.model.adapter_plan() if isinstance(self.model, FamilyConfig) else None
        return set(plan.whole if plan else ())

    @property
    def dense_dtype(self) -> str:
        """What `frozen_dtype: auto` stands for: the lowest precision that rounds no dense matrix."""
        return "fp32" if self._tied_in_fp32 else self.saved.stored_in

    @cached_property
    def _tied_in_fp32(self) -> str | None:
        """A packed embedding that is decoded, since the model's head starts as a copy of it."""
        if not (isinstance(self.model, FamilyConfig) and (stored := self.saved.packed_formats())):
            return None
        outline = self.model.outline()
        is_split = not outline.is_tied and f"{outline.head}.weight" not in self.saved.stored_specs()
        return name if is_split and (name := f"{outline.embeddings[0]}.weight") in stored else None

    def packed_tensors(self) -> "PackedTensors":
        """Yield the base's own tensors, with those in `formats` packed, and the others in `frozen_dtype`."""
        kept_in, model = PRECISIONS.get(self.model.frozen_dtype), self.model
        parameters = model.outline().parameters if isinstance(model, FamilyConfig) else {}
        rounded = {name for name, one in parameters.items() if one.role} - self._whole
        for name, tensor in self._quantized() if model.quantization else self.saved.packed_tensors():
            if name not in self.formats:
                tensor = dense(tensor)
                if kept_in and name in rounded:
                    tensor = tensor.astype(numpy_dtype(kept_in), copy=False)
            yield name, tensor

    def dense_tensors(self) -> "Tensors":
        return ((name, dense(tensor)) for name, tensor in self.packed_tensors())

    def for_engine(self) -> "Tensors":
        """Yield the tensors as an engine takes them, a packed matrix as its rows of bytes."""
        return ((name, x.rows if isinstance(x, Packed) else x) for name, x in self.packed_tensors())

    def _quantized(self) -> "PackedTensors":
        saved, cache = self.saved, QuantizedCache(self.saved.fingerprint)
        specs = saved.stored_specs()
        for name, read in saved.tensor_readers():
            if format := self.formats.get(name):
                packed = cache.packed(name, specs[name].shape, format, read)
                if not packed.is_finite():
                    raise InputError(
                        f"{saved.path} has weights that are not finite, in `{name}`. Name a sound model."
                    )
                yield name, packed
            else:
                yield name, read()
