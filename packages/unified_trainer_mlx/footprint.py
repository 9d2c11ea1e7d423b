"""What MLX holds in memory besides a run's state."""

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint, suits_rwkv7_kernels
from unified_trainer_mlx.frozen import MAX_KEPT_ELEMENTS
from unified_trainer_mlx.layers.blockwise import QUERIES
from unified_trainer_mlx.layers.dispatch import DENSE_TOKENS


def footprint(device: DeviceInfo, config: RunConfig) -> Footprint:
    is_traced = config.training.jit_compile is True or config.training.activation_checkpointing
    is_fused = device.kind == "cpu" and suits_rwkv7_kernels(config) and not is_traced
    # A freed buffer waits in MLX's cache for an array of its own size.
    return Footprint(
        overhead=100 * MIB,
        passing=1,
        differentiates_recurrence=not is_fused,
        is_fused=is_fused,
        dense_tokens=DENSE_TOKENS,
        score_rows=4 * QUERIES,
        logit_copies=4,
        head_copies=2,
        widest_head=MAX_KEPT_ELEMENTS,
        reuses_activations=0,
        update_copies=0.15,
        trims_caches=True,
    )
