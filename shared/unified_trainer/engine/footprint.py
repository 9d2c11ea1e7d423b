"""What a backend holds in memory besides a run's state, as facts for the estimate."""

from dataclasses import dataclass

from unified_trainer.config.schema import RunConfig
from unified_trainer.kernels.compilers import HEAD_SIZES
from unified_trainer.kernels.wkv7 import asked_path

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """How a backend uses one kind of device. The defaults are those of a step that wastes nothing."""

    overhead: int = 0
    """The bytes that the first step takes whatever the model, as for a compiler or a GPU's context."""
    overhead_per_tensor: int = 0
    """The bytes that a compiler takes for each parameter or adapter, if it compiles a whole step."""
    imports_torch: bool = False
    """False if Transformers' tokenizers add torch to the process, as they do where it is installed."""
    inputs: float = 1.0
    """The share of `Activations.inputs` that stays in memory until the backward pass."""
    passing: float = 0.0
    """The share of `Activations.passing` that does."""
    differentiates_recurrence: bool = False
    """True if it has no kernel for a recurrence, so that `Activations.recurrence` stays too."""
    is_fused: bool = False
    """True if the model's layers run as fused kernels, so that `Activations.unfused` does not stay."""
    dense_tokens: int = 0
    """The length up to which a row's attention scores are kept for the backward pass."""
    score_rows: int = 0
    """The queries whose scores, with their gradients, exist at one time in a longer row."""
    recomputed: float = 0.0
    """The share of a checkpointed block's activations whose memory is not reused."""
    logit_copies: float = 2.0
    """The fp32 arrays of a chunk's logits that exist at one time."""
    head_copies: float = 1.0
    """The further copies of a head's gradient while the loss sums it over the chunks."""
    widest_head: int = 0
    """The most elements of a frozen head that the loss casts whole, and not some rows at a time."""
    reuses_activations: float = 1.0
    """The share of the freed activations' memory that the gradients can take over."""
    gradient_copies: float = 0.0
    """The further copies of the gradients that summing over micro-batches makes."""
    update_copies: float = 0.0
    """The copies of the trained weights that an update makes for each group of the state."""
    trims_caches: bool = False
    """True if a decoder keeps only the tokens within a layer's window."""
    trims_rows: bool = True
    """False if it computes the padding at the end of a row."""


def suits_rwkv7_kernels(config: RunConfig) -> bool:
    """Return whether a run's model is one that RWKV-7's kernels take. It does not try to build them."""
    is_allowed = asked_path() not in ("chunked", "reference")
    return config.model.type == "rwkv7" and config.model.head_size in HEAD_SIZES and is_allowed
