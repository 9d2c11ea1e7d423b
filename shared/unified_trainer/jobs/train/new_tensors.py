"""Gives a new fine-tune what its base lacks: the adapter's tensors, and the rows of new tokens."""

import logging

import numpy as np

from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, TensorState
from unified_trainer.jobs.model_loading import adapter_plan_of, frozen_base, outline_of
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter import ROWS
from unified_trainer.models.packed import Packed
from unified_trainer.models.token_rows import NewTokens, new_rows
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


def write_new_tensors(
    engine: TensorState, model: TextModelConfig, base: SavedModel, tokens: NewTokens, seed: int
) -> None:
    """Write them into an engine that has its base. They follow from that and the seed, on every backend."""

    packed = frozen.formats if (frozen := frozen_base(model, base)) else {}

    def read(name: str) -> Array:
        tensor = engine.read(WEIGHTS if name in engine.layouts()[WEIGHTS].stored else BUFFERS, name)
        return Packed(packed[name], tensor).decoded() if name in packed else tensor

    trained_rows = {}
    if plan := adapter_plan_of(engine, model):
        trained_rows, packed = dict(plan.rows), {**packed, **plan.packed}  # Transformers' engine has its own.
        for name, tensor in plan.initial_factors(read, seed):
            engine.write(WEIGHTS, name, tensor)
        has_experts = any(len(shape) == 3 for shape in plan.outline.layers.values())
        if has_experts and any(layer.is_dora for layer in plan.layers.values()):
            log.info("Stacked experts take no DoRA, as in PEFT, so they get no adapter.")
    for table in outline_of(engine, model).tables if tokens else trained_rows:
        matrix = read(f"{table}.weight")
        rows = new_rows(matrix, tokens)
        if ids := trained_rows.get(table):
            values = [rows.get(token, matrix[token]).astype(np.float32) for token in ids]
            engine.write(WEIGHTS, table + ROWS, np.stack(values))
        elif f"{table}.weight" in packed:
            raise InputError(
                f"`model.lora.train_tokens` has no ids for `{table}`, which is quantized, and so cannot "
                "take the rows of new tokens. Add them, or remove that field."
            )
        else:
            matrix[list(rows)] = list(rows.values())
            engine.write(WEIGHTS, f"{table}.weight", matrix)
