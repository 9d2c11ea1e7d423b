"""Model FLOP utilisation: the fraction of the devices' peak that a built-in model's arithmetic takes."""

import math
import re
from dataclasses import dataclass

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.protocol import NO_TARGET, StepBatch
from unified_trainer.models import ModelConfig

_PEAKS = {
    "MIG": (None, None),
    "B200": (2250, None),
    "H200 NVL|H100 NVL": (835, 60),
    "H100 PCIe": (756, 51),
    "H200|H100": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "TPU v4 lite": (137, None),
    "TPU v4": (275, None),
    "TPU v5 lite|TPU v5e": (197, None),
    "TPU v5p?": (459, None),
    "TPU v6 lite|TPU v6e": (918, None),
}
"""The makers' dense TFLOP/s, in half precision and in true fp32. The first name that fits counts."""


def known_peak(device: str, precision: str) -> float | None:
    found = (peaks for name, peaks in _PEAKS.items() if re.search(rf"\b({name})\b", device))
    half, full = next(found, (None, None))
    return full if precision == "fp32" else half


def training_flops(model: ModelConfig, seq_len: int) -> tuple[int, int]:
    """Return the FLOPs for each token in the blocks, and for each target in the head.

    A matrix's element costs 2 forward, 2 for its input's gradient, and 2 for its own if it trains. Nothing
    that is computed twice counts, and of the experts only those that a token goes through.
    """
    architecture = model.architecture()
    outside = architecture.layer_embedding.projection.parameters() if architecture.layer_embedding else []
    matrices = [
        parameter for parameter in architecture.block_parameters() + outside if len(parameter.shape) >= 2
    ]
    active = {matrix.name: matrix.active for matrix in matrices if len(matrix.shape) == 2 or matrix.role}
    inner = round(sum(math.prod(matrix.shape) * active.get(matrix.name, 0) for matrix in matrices))
    mixing = sum(block.mixer.mixing_flops(seq_len) for block in architecture.blocks)
    head = 2 * model.vocab_size * model.width
    if (plan := model.adapter_plan()) is None:
        return 3 * (2 * inner + mixing), 3 * head
    backward = (2 * inner + 2 * mixing) * plan.blocks_with_gradients(model.layers) // model.layers
    if architecture.layer_embedding:
        active[f"{architecture.body_name}.{architecture.layer_embedding.projection.name}.weight"] = 1
    adapters = sum(
        layer.rank * math.prod(layer.shape[:-2]) * sum(layer.shape[-2:]) * active[f"{name}.weight"]
        for name, layer in plan.layers.items()
    )
    whole = sum(math.prod(plan.outline.parameters[name].shape) * active.get(name, 0) for name in plan.whole)
    rows = len(plan.rows.get(plan.outline.head_table, ())) * model.width
    in_blocks = 2 * inner + mixing + backward + 6 * round(adapters) + 2 * round(whole)
    return in_blocks, (3 if plan.trains_head else 2) * head + 6 * rows


@dataclass(frozen=True)
class MfuMeter:
    """Converts a step's batches into the time that the devices would take at their peak."""

    flops_per_token: int
    flops_per_target: int
    peak: float
    """FLOP/s of all devices."""

    @classmethod
    def of_run(cls, config: RunConfig, device: str) -> "MfuMeter | None":
        peak = config.training.peak_tflops or known_peak(device, config.training.precision)
        if not (peak and isinstance(config.model, ModelConfig) and config.objective.type == "next_token"):
            return None
        flops = training_flops(config.model, config.data.seq_len)
        return cls(*flops, peak * 1e12 * config.parallel.devices)

    def seconds_at_peak(self, step_batch: StepBatch) -> float:
        """Return the least time that the step could take.

        A row counts up to its last target. Only rank 0 records, so it cannot ask the others for their rows.
        They are taken to have as many tokens for each target as its own.
        """
        masks = [batch["labels"] != NO_TARGET for batch in step_batch.micro_batches]
        tokens = sum(int((mask[:, ::-1].cumsum(1) > 0).sum()) for mask in masks)
        targets = sum(int(mask.sum()) for mask in masks)
        tokens_per_target = tokens / targets if targets else 1
        return (
            step_batch.weight * (tokens_per_target * self.flops_per_token + self.flops_per_target) / self.peak
        )
