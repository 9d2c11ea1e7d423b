"""Gives a new fine-tune what its base lacks: the adapter's tensors, and the rows of new tokens."""

import logging

import numpy as np

from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, TensorState
from unified_trainer.jobs.model_loading import adapter_plan_of, outline_of
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter import ROWS
from unified_trainer.models.token_rows import NewTokens, new_rows

log = logging.getLogger(__name__)


def write_new_tensors(engine: TensorState, model: TextModelConfig, tokens: NewTokens, seed: int) -> None:
    """Write them into an engine that has its base. They follow from that and the seed, on every backend."""

    def read(name: str) -> Array:
        return engine.read(WEIGHTS if name in engine.layouts()[WEIGHTS].stored else BUFFERS, name)

    trained_rows = {}
    if plan := adapter_plan_of(engine, model):
        trained_rows = dict(plan.rows)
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
        else:
            matrix[list(rows)] = list(rows.values())
            engine.write(WEIGHTS, f"{table}.weight", matrix)
