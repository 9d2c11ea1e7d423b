"""Trains a case through `train`, with a stop half-way, and measures how far it is from its reference."""

import json
import statistics
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import DataPosition, RunState
from unified_trainer.checkpoint.writer import CheckpointWriter, WriteOptions
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.order import Position
from unified_trainer.engine.layout import TensorLayout, TensorSpec
from unified_trainer.engine.protocol import WEIGHTS, Array, LanguageEngine, TensorState
from unified_trainer.engine.recipe import FIRST_MOMENT
from unified_trainer.engine.update_rule import UpdateRule
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.engines import build_engine
from unified_trainer.jobs.resolve.config import resolve_config
from unified_trainer.jobs.self_check import objectives
from unified_trainer.jobs.self_check.cases import (
    CHUNK_LENGTH,
    DOCUMENT_LENGTHS,
    MODELS,
    PAIR_LENGTHS,
    ROW_LENGTH,
    ROWS,
    TEACHER,
    Case,
)
from unified_trainer.jobs.train.train import train
from unified_trainer.loggers.files import read_rows
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.loading import base_record, open_model
from unified_trainer.models import ModelConfig
from unified_trainer.objectives.groups import GroupFeed
from unified_trainer.plugins.backends import find_backend

STOP, STEPS = 2, 4
LOSSES, UPDATE = "the losses", "the update of the weights"
_DOCUMENTS = "documents.jsonl"


class _Weights(TensorState):
    """Noisy initial weights. Plain ones have zeros that hide whole layers, and attend to all tokens alike."""

    def __init__(self, model: ModelConfig) -> None:
        random, self._arrays = np.random.RandomState(0), {}
        for parameter in model.trained() if model.lora else model.parameters():
            spread = parameter.shape[-1] ** -0.5 if len(parameter.shape) == 2 or parameter.role else 0.1
            noise = random.normal(0, spread, parameter.shape).astype(np.float32)
            self._arrays[parameter.name] = parameter.initial_value(0) + noise

    def layouts(self) -> Mapping[str, TensorLayout]:
        specs = {name: TensorSpec(array.shape, "float32") for name, array in self._arrays.items()}
        return {WEIGHTS: TensorLayout(specs)}

    def get(self, group: str, native_name: str) -> Array:
        return self._arrays[native_name]

    def put(self, group: str, native_name: str, value: Array) -> None:
        self._arrays[native_name] = value


def write_inputs(folder: Path) -> None:
    """Write the documents, the pairs, a checkpoint to start from for each model, and the teacher."""
    random = np.random.RandomState(0)

    def write(name: str, fields: Sequence[str], lengths: Iterable[Sequence[int]]) -> None:
        texts = (["".join(map(chr, random.randint(ord("A"), ord("z"), n))) for n in own] for own in lengths)
        records = (dict(zip(fields, own, strict=True)) for own in texts)
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    write(_DOCUMENTS, ["text"], zip(DOCUMENT_LENGTHS))
    write(objectives.PAIRS, ["prompt", "chosen", "rejected"], PAIR_LENGTHS)
    writer = CheckpointWriter(WriteOptions(quiet=True))
    counters, position = UpdateRule().initial_counters(), DataPosition.at(Position())
    for name, model in (MODELS | {objectives.TEACHER: _model_of(TEACHER, folder)}).items():
        values = {"output_dir": folder / name, "model": model, "data": {"train": folder / _DOCUMENTS}}
        config = resolve_config(values, name)
        fields: dict[str, Any] = {"backend": "numpy", "environment": {}, "config": config}
        if base := model.get("pretrained"):
            fields["base"] = base_record(open_model(base), folder / name, brought_adapter=False)
        state = RunState.at(LoopState(), counters, position, **fields)
        writer.save(folder / name, state, _Weights(cast(ModelConfig, config.model)), [WEIGHTS])


def _model_of(case: Case, folder: Path) -> dict[str, Any]:
    model: dict[str, Any] = {"pretrained": folder / case.model}
    if case.lora:
        model |= {"lora": {}, "frozen_dtype": "bf16"}  # As most published models are stored
    if case.bits:
        model["quantization"] = {"bits": case.bits, "group_size": 32}
    return model


def config_of(case: Case, backend: str, folder: Path) -> RunConfig:
    values: dict[str, Any] = {
        "backend": backend,
        "output_dir": Path(tempfile.mkdtemp(dir=folder)),
        "model": _model_of(case, folder),
        "data": {"cache_dir": folder / "cache"},
        # With a small eps, Adam would take a whole step along a gradient that is mere rounding.
        "optimizer": {"learning_rate": 0.01, "eps": 0.1, "schedule": "constant", "warmup_steps": 0},
        "training": {
            "max_steps": STEPS,
            "precision": case.precision,
            "jit_compile": case.compiled,
            "log_interval": 1,
        },
        "checkpoint": {"save_steps": STOP},
    }
    if case.objective in ("dpo", "grpo"):
        values["data"] |= {"train": folder / objectives.PAIRS, "seq_len": ROW_LENGTH}
        values["training"]["batch_size"] = len(PAIR_LENGTHS)
    else:
        seq_len = ROW_LENGTH if case.packed else max(DOCUMENT_LENGTHS)
        values["data"] |= {"train": folder / _DOCUMENTS, "packing": case.packed, "seq_len": seq_len}
        values["training"]["batch_size"] = ROWS if case.packed else len(DOCUMENT_LENGTHS)
    if case.objective == "grpo" and not case.packed:
        values["training"]["micro_batch_size"] = 1
    if case.chunked:
        values["training"]["chunk_length"] = CHUNK_LENGTH
    if case.objective:
        values["objective"] = {"type": case.objective, **objectives.settings(folder)[case.objective]}
    return resolve_config(values, str(case))


class Trained(NamedTuple):
    tensors: dict[str, Array]
    """The losses, the last steps' update, and the gradients as Adam has averaged them over the steps."""
    tokens_per_second: float


def run(config: RunConfig, *, stops: bool) -> Trained:
    if stops:
        train(config, stop_at=STOP, progress=False)
    train(config, progress=False)
    rows = list(read_rows(config.output_dir))
    middle, end = (Checkpoint(config.output_dir / f"checkpoint-{step}") for step in (STOP, STEPS))
    before, after = (dict(checkpoint.tensors(WEIGHTS)) for checkpoint in (middle, end))
    tensors = {f"the gradient of {name}": mean for name, mean in end.tensors(FIRST_MOMENT)}
    names = sorted(after)  # Each backend stores its tensors in an order of its own.
    tensors[UPDATE] = np.concatenate([(after[name] - before[name]).ravel() for name in names])
    logged = [row[name] for row in rows for name in ("loss", "entropy") if name in row]
    tensors[LOSSES] = np.array(logged, np.float64)  # A null becomes NaN.
    rates = [row["tokens_per_second"] for row in rows if row["step"] not in (1, STOP + 1)]  # Those compile.
    return Trained(tensors, statistics.mean(rates))


def attention_path(config: RunConfig) -> str | None:
    engine = cast(LanguageEngine, build_engine(config, find_backend(config.backend), None))
    data = open_data(config)
    if data.objective:
        engine.use_objective(data.objective)
    if isinstance(data.feed, GroupFeed):
        return engine.attention_path(objectives.longest_group(data.feed))
    return engine.attention_path(next(data.feed.step_batches(Position())).micro_batches[0])
