"""The settings of `train`, under the names and defaults of the rwkvzip compressor."""

from dataclasses import field
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, ValidatorFunctionWrapHandler, field_validator
from pydantic.dataclasses import dataclass

from unified_trainer.schema.types import (
    Count,
    NonNegative,
    NonNegativeInt,
    Positive,
    Probability,
    Seed,
    UserPath,
)
from unified_trainer.utils.errors import InputError

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, revalidate_instances="always")

MODEL_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "head_dim": "head_size",
    "num_layers": "layers",
    "intermediate_size": "ffn_width",
    "layer_norm_eps": "norm_eps",
    "group_norm_eps": "group_norm_eps",
    **{f"{name}_low_rank": f"{name}_low_rank" for name in ("decay", "a", "v", "g")},
}
"""The core's name for each field of `TrainModelConfig`."""
OPTIMIZER_FIELDS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "beta1": "beta1",
    "beta2": "beta2",
    "adam_eps": "eps",
}


@dataclass(config=_STRICT, kw_only=True)
class TrainModelConfig:
    """The sizes of an RWKV-7 byte model. A bad value raises a `ValueError` that names its field."""

    vocab_size: Literal[256] = 256
    hidden_size: Count = 256
    """The width, which must equal `num_heads` x `head_dim`."""
    num_heads: Count = 4
    head_dim: Count = 64
    num_layers: Count = 6
    intermediate_size: Count = 1024
    layer_norm_eps: Positive = 1e-5
    group_norm_eps: Positive = 64e-5
    decay_low_rank: Count = 32
    a_low_rank: Count = 32
    v_low_rank: Count = 32
    g_low_rank: Count = 64

    def __post_init__(self) -> None:
        if self.hidden_size != self.num_heads * self.head_dim:
            raise InputError(
                f"`hidden_size` is {self.hidden_size}, but `num_heads` x `head_dim` is {self.num_heads} x "
                f"{self.head_dim}. Make them equal."
            )


def _default_sizes() -> TrainModelConfig:
    sizes = TrainModelConfig()
    vars(sizes)["_is_default"] = True
    return sizes


def is_unset(sizes: object) -> bool:
    """Return whether a `model_cfg` is the default one, which the user has neither given nor changed."""
    return hasattr(sizes, "_is_default") and sizes == TrainModelConfig()


@dataclass(config=_STRICT, kw_only=True)
class TrainConfig:
    """A run of AdamW in fp32, at a constant rate and without clipping. A bad value raises a `ValueError`."""

    dataset_path: UserPath = Path("files/enwik8")
    """The file to train on, whose bytes are taken as they are."""
    output_model_path: UserPath = Path("out/rwkv7_byte_small.safetensors")
    """The fp32 export, `.safetensors` or `.pth`. The run folder lies beside it, with the suffix `.run`."""
    resume_model_path: UserPath | None = None
    """Continues the run beside this file. If it has none, the file only gives the starting weights."""
    steps: NonNegativeInt = 2000
    """The number of updates; with `resume_model_path`, of further ones."""
    batch_size: Count = 32
    """Rows in a micro-batch."""
    seq_len: Count = 128
    grad_accum_steps: Count = 1
    """Micro-batches in an update."""
    lr: Positive = 2e-4
    weight_decay: NonNegative = 0.1
    beta1: Probability = 0.9
    beta2: Probability = 0.99
    adam_eps: Positive = 1e-8
    seed: Seed = 42
    device: Literal["cpu", "cuda", "gpu"] | None = None
    """The device, where `gpu` means `cuda`. None takes an accelerator if there is one."""
    validate_roundtrip_path: UserPath | None = None
    """A file to compress and restore with the export, after training."""
    model_cfg: TrainModelConfig = field(default_factory=_default_sizes)
    """The model's sizes. Left out, they follow from the model in `resume_model_path`, if there is one."""

    @field_validator("model_cfg", mode="wrap")
    @classmethod
    def _keep_unset(cls, sizes: Any, check: ValidatorFunctionWrapHandler) -> Any:
        """Keep the default through `dataclasses.replace`, since a check would make a copy of it."""
        return sizes if is_unset(sizes) else check(sizes)
