"""Maps the tensors of a built-in model to those in mlx-lm's folders and adapters."""

import re
from dataclasses import dataclass

from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer_hf.models.tensor_names import HEAD, StoredParts, TensorNames

_RENAMED = {
    "qwen3_moe": (".experts.", ".switch_mlp."),
    "qwen3_5_moe_text": (".experts.", ".switch_mlp."),
    "gemma4_text": (".experts.", ".experts.switch_glu."),
    "granitemoehybrid": (".shared_mlp.", ".mlp."),
}
"""The part of a name that mlx-lm has in place of ours, by `model_type`."""
_GATE_AND_UP = re.compile(r"\.(gate_up_proj|input_linear)\.")
_PLUS_ONE = re.compile(r"(^model\.|_layer|\.[qk]_)norm\.weight$")
"""Qwen3.5's norms that scale by 1 + w. mlx-lm stores that sum."""


@dataclass(frozen=True)
class MlxNames(TensorNames):
    """mlx-lm's naming. Every matrix is [out, in], and the gate and up projections always lie apart."""

    @classmethod
    def of(cls, model: DecoderConfig, *, is_wrapped: bool) -> "MlxNames":
        outer = "language_model." if is_wrapped or model.hf_type.startswith("qwen3_5") else ""
        return cls(model, f"{outer}model.", outer + HEAD, experts_apart=False)

    def _stored(self, parameter: Parameter) -> StoredParts:
        kind, shape = self.model.hf_type, parameter.shape
        if parameter.name == HEAD:
            return StoredParts([self.head], shape)
        name = self.body + parameter.name.partition(".")[2]
        name = name.replace(*_RENAMED.get(kind, ("", ""))).replace(".output_linear.", ".down_proj.")
        if _GATE_AND_UP.search(name):
            names = [_GATE_AND_UP.sub(part, name) for part in (".gate_proj.", ".up_proj.")]
            rows = 1 if ".experts." in parameter.name else 0
            half = (*shape[:rows], shape[rows] // 2, *shape[rows + 1 :])
            return StoredParts(
                names, half, axis=rows + 1 if kind == "gpt_oss" else rows
            )  # Its rows alternate.
        if name.endswith(".conv1d.weight"):
            return StoredParts([name], (shape[0], shape[2], shape[1]), is_transposed=True)
        return StoredParts(
            [name], shape, plus_one=kind.startswith("qwen3_5") and bool(_PLUS_ONE.search(parameter.name))
        )
