"""The base classes of a model family: the settings that all share, and what generic code may ask of one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.adapter_choice import plan_adapter
from unified_trainer.models.hf_format import HfFormat
from unified_trainer.models.lora import Adaptable
from unified_trainer.models.outline import Outline
from unified_trainer.models.packed import PackedFormat
from unified_trainer.models.parameter import Parameter
from unified_trainer.models.specs import Architecture
from unified_trainer.schema.section import Section, refuse
from unified_trainer.schema.types import Count, Probability, UserPath
from unified_trainer.utils.errors import InputError


class TextModel(Section):
    """The base of a language model's settings, with the traits that generic code asks about."""

    export_format: ClassVar[str] = "hf"
    """The `export --format` that writes the whole model."""
    own_tokenizer: ClassVar[str | None] = None
    """A built-in `data.tokenizer` that only this family can use."""
    fp16_problem: ClassVar[str | None] = None
    """Why it cannot compute in fp16, as a clause that follows that word."""


class _FirstFields(TextModel):
    """The fields that come before those of `Adaptable`, in a stored config and in the reference."""

    type: str
    pretrained: UserPath | None = None
    """Start with a model of the Hub, a folder, an adapter, a run, or a GGUF or RWKV-7 file. The type, sizes
    and tokenizer follow from it. `optimizer.learning_rate` defaults to 2e-5, or 2e-4 with LoRA."""
    layers: Count
    """The number of blocks."""
    width: Count
    """The size of the residual stream."""
    dropout: Probability = 0.0
    """Dropout on the embeddings, and on each output that a block adds to the residual stream."""


class FamilyConfig(Adaptable, _FirstFields):
    """The settings of a built-in model. A family adds its own, and describes its `architecture`."""

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def parameters(self) -> list[Parameter]:
        """Return the parameters in the order of the forward pass, without adapters or a tied head."""
        return self.architecture().parameters()

    def outline(self) -> Outline:
        architecture = self.architecture()
        parameters = {parameter.name: parameter for parameter in architecture.parameters()}
        head = architecture.head.name if architecture.head else Outline.head
        matrices = {
            name.removesuffix(".weight"): matrix
            for name, matrix in parameters.items()
            if matrix.role in ("linear", "router") and name != f"{head}.weight"
        }
        routers = frozenset(name for name, matrix in matrices.items() if matrix.role == "router")
        stacked = frozenset(name for name, matrix in matrices.items() if len(matrix.shape) == 3)
        per_layer = architecture.layer_embedding
        embeddings = [architecture.embedding, *([per_layer.embedding] if per_layer else [])]
        return Outline(
            parameters=parameters,
            layers={name: matrix.shape for name, matrix in matrices.items()},
            optional=routers,
            bare=stacked | {name for name in routers if name.endswith((".gate", ".router"))},
            embeddings=tuple(f"{architecture.body_name}.{one.name}".lstrip(".") for one in embeddings),
            head=head,
            is_tied=architecture.head is None,
        )

    def adapter_plan(self, packed: Mapping[str, PackedFormat] = {}) -> AdapterPlan | None:
        """Return what trains beside a base with these packed matrices, or None if nothing is frozen."""
        if self.lora:
            return replace(plan_adapter(self.lora, self.outline()), packed=packed)
        if not packed and self.frozen_dtype == "auto":
            return None
        # It is only evaluated, but every engine has an optimizer, which wants some parameters.
        vectors = tuple(one.name for one in self.parameters() if one.trains and not one.role)
        return AdapterPlan(self.outline(), layers={}, whole=vectors, rows={}, packed=packed)

    def quantized_format(self, dtype: str) -> PackedFormat:
        """Return the format that `quantization` gives a matrix that is stored in `dtype`."""
        assert self.quantization is not None
        return self.quantization.format_for(dtype)

    def matrices_to_quantize(self) -> tuple[list[str], list[str]]:
        """Return the matrices that `quantization` packs, and those that it would but for their width.

        Embeddings, the head and routers stay dense, as does what trains whole.
        """
        plan = self.adapter_plan()
        assert plan is not None
        format, outline, matrices = self.quantized_format("float32"), plan.outline, {}
        for layer, shape in outline.layers.items():
            if layer not in outline.optional and (name := f"{layer}.weight") not in plan.whole:
                matrices[name] = format.fits(shape[-1])
        return [x for x, fits in matrices.items() if fits], [x for x, fits in matrices.items() if not fits]

    def trained(self, packed: Mapping[str, PackedFormat] = {}) -> list[Parameter]:
        if plan := self.adapter_plan(packed):
            return plan.parameters()
        return [parameter for parameter in self.parameters() if parameter.trains]

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        try:
            self.adapter_plan()
        except InputError as error:
            field, _, problem = str(error).removeprefix("`model.").partition("` ")
            raise refuse(field, problem) from None
        if self.quantization and self.has_adapter and not self.matrices_to_quantize()[0]:
            problem = f"is {self.quantization.group_size}, which divides the width of no frozen linear layer."
            raise refuse("quantization.group_size", f"{problem} Lower it, or remove `model.quantization`.")
        return self


class DecoderConfig(FamilyConfig):
    """A decoder-only transformer, which is read and written in Transformers' format."""

    hf_formats: ClassVar[Mapping[str, HfFormat]]
    """The formats that it reads, by their `model_type`."""

    heads: Count
    """Attention heads."""
    vocab_size: Count = 256
    """The number of token ids. By default, the tokenizer's."""
    context_length: Count = Field(default_factory=lambda: 128)
    """The most tokens that the model sees at once. By default, `data.seq_len`."""

    @property
    def extrapolates(self) -> bool:
        return self.architecture().position_embedding is None  # Learned positions end at the context length.

    @property
    def hf_type(self) -> str:
        return next(iter(self.hf_formats))

    @property
    def hf_format(self) -> HfFormat:
        return self.hf_formats[self.hf_type]

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that a `config.json` gives, unchecked. Raises `UnsupportedSetting`."""
        return cls.hf_formats[settings["model_type"]].read_fields(settings)

    def to_hf(self) -> dict[str, Any]:
        """Return the model's `config.json`."""
        settings = {"model_type": self.hf_type, "architectures": [self.hf_format.class_name]}
        return settings | {key: getattr(self, field) for field, key in self.hf_format.keys.items()}

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        """Finish a base's `config.json` into which the keys `changed` have been written.

        A family adds the older keys that mlx-lm and Transformers 4 need, and updates their newer twins.
        """
        return settings

    def _check_heads_divide(self) -> None:
        if self.width % self.heads:
            problem = f"is {self.heads}, which does not divide `model.width`, {self.width}."
            wider = (self.width // self.heads + 1) * self.heads
            raise refuse("heads", f"{problem} Change it, or set the width to {wider}.")
