"""Opens the data that a config names."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from unified_trainer.config.schema import RunConfig, TrainingConfig
from unified_trainer.data.custom import BatchFeed, CustomValidation, RowFeed
from unified_trainer.data.feed import Feed, ShuffledFeed
from unified_trainer.data.find_tokenizer import load_tokenizer
from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.rows import Rows
from unified_trainer.data.text import Text, open_text, tokenize
from unified_trainer.data.tokenizer import Tokenizer
from unified_trainer.data.windows import Windows
from unified_trainer.dataflow.declared import declared_splits
from unified_trainer.dataflow.source import Source
from unified_trainer.dataflow.split import OPTIONS, Split
from unified_trainer.engine.port import Port, call_with_args, import_function
from unified_trainer.engine.protocol import Engine
from unified_trainer.errors import InputError, check_choice
from unified_trainer.loop.evaluation import score
from unified_trainer.seeds import derive_seed


class Validation(Protocol):
    @property
    def identity(self) -> str: ...

    def metrics(self, engine: Engine, epoch: int) -> dict[str, float]: ...


@dataclass(frozen=True)
class TextValidation:
    windows: Windows
    batch_size: int

    @property
    def identity(self) -> str:
        return self.windows.identity

    @cached_property
    def _bytes(self) -> int:
        return self.windows.target_bytes()

    def metrics(self, engine: Engine, epoch: int) -> dict[str, float]:
        return score(engine, self.windows.in_order(self.batch_size), self._bytes).metrics()


@dataclass(frozen=True)
class RunData:
    feed: Feed
    validation: Validation | None
    tokenizer: Tokenizer | None


def open_data(config: RunConfig, port: Port | None = None) -> RunData:
    """`port` is the code of a user's model."""
    seed, batch_size, micro = config.seed, config.training.batch_size, config.training.rows_at_a_time
    if port is None:
        train, validation, tokenizer = _open_text(config)
        feed = ShuffledFeed(train, seed, batch_size, micro)
        return RunData(feed, TextValidation(validation, micro) if validation else None, tokenizer)
    splits = splits_of(port)
    own, held_out, own_tokenizer = (
        _call_data_function(port) if config.data.train is None else _open_text(config)
    )
    parts = {"train": own, "validation": held_out}
    own, held_out = (_as_rows_or_batches(parts[kind], splits[kind], port) for kind in OPTIONS)
    if config.data.train is None and config.data.validation_fraction:
        own, held_out = _hold_out(own, held_out, config)
    if held_out is None:
        for name in config.evaluation.decisions():
            raise InputError(
                f"`evaluation.{name}` needs validation data. Return some from the data function, or set "
                "`data.validation_fraction`."
            )
    elif isinstance(held_out, Source):
        held_out.refuse_reuse(2)
    if isinstance(own, Source):
        _refuse_batch_sizes(config.training)
        own.refuse_reuse(config.training.epochs or 1)
    assert own is not None
    return RunData(
        BatchFeed(own) if isinstance(own, Source) else RowFeed(own, splits["train"], seed, batch_size, micro),
        None if held_out is None else CustomValidation(held_out, splits["validation"], micro),
        own_tokenizer,
    )


def splits_of(port: Port) -> dict[str, Split]:
    return declared_splits(
        port.config.data.dataflow, port.loss, lambda name: import_function(name, "data.dataflow")
    )


def _call_data_function(port: Port) -> tuple[Any, Any, None]:
    reference, config = port.model.custom.data_of(port.name), port.config
    assert reference is not None
    field = f"model.custom.{port.name}.data" if port.code.data else "model.custom.data"
    data = call_with_args(reference, field, config.data.args, "data.args", {"seed": config.seed})
    if not (isinstance(data, Mapping) and "train" in data):
        data = {"train": data}
    for key in data:
        check_choice(f"split from {reference}:", key, OPTIONS)
    if data["train"] is None:
        raise InputError(f"`{field}` returned no training data. Return rows or batches.")
    return data["train"], data.get("validation"), None


def _as_rows_or_batches(data: Any, split: Split, port: Port) -> Rows | Source | None:
    if data is None:
        return None
    name = f"{port.model.custom.data_of(port.name)}()[{split.kind!r}]"
    return Rows.of(data, f"`{name}`") or Source(data, split, name, seed=port.config.seed)


def _hold_out(rows: Any, validation: Any, config: RunConfig) -> tuple[Rows, Rows]:
    """At random, since a table is often sorted by its label."""
    if validation is not None or not isinstance(rows, Rows):
        why = "batches, not rows" if validation is None else "validation data itself"
        raise InputError(f"`data.validation_fraction` is set, but the data function gives {why}. Remove it.")
    order = shuffled_rows(np.arange(rows.count), rows.count, derive_seed(config.seed, "validation"), 0)
    end = _kept(rows.count, config)
    return rows.pick(np.sort(order[:end])), rows.pick(np.sort(order[end:]))


def _refuse_batch_sizes(training: TrainingConfig) -> None:
    for name in training.model_dump(exclude_defaults=True, include={"batch_size", "micro_batch_size"}):
        raise InputError(
            f"`training.{name}` has no effect, since the data function gives batches. Remove it, or return "
            "rows: a tuple or mapping of arrays, or an indexed data set."
        )


def _kept(total: int, config: RunConfig) -> int:
    """The split is a stored format. Exact fractions keep it from depending on how a product is rounded."""
    return total - ceil(total * Fraction(str(config.data.validation_fraction or 0)))


def _open_text(config: RunConfig) -> tuple[Windows, Windows | None, Tokenizer]:
    data = config.data
    assert data.train is not None
    near = (config.output_dir, config.checkpoint.branch_from, config.model.pretrained)
    tokenizer = load_tokenizer(data.tokenizer, [path for path in near if path])
    text = tokenize(open_text(data.train, data.encoding, field="data.train"), tokenizer)
    total = len(text.tokens)
    end = _kept(total, config)
    if end <= data.seq_len:
        held_out = f", and {total - end} of them are held out" if end < total else ""
        raise InputError(
            f"`data.train`: {data.train} is too short. One row needs {data.seq_len + 1} tokens, but it has "
            f"{total}{held_out}. Use a longer file, or lower `data.seq_len`."
        )
    validation = None
    if data.validation is not None:
        other = tokenize(open_text(data.validation, data.encoding, field="data.validation"), tokenizer)
        validation = evaluation_windows(other, data.seq_len, data.validation, "data.validation")
    elif end < total:
        if total - end < 2:
            raise InputError(
                f"`data.validation_fraction` holds out only 1 of the {total} tokens of {data.train}, and "
                "evaluation needs 2. Raise it."
            )
        validation = _windows(text, end, total, data.seq_len)
    return _windows(text, 0, end, data.seq_len), validation, tokenizer


def evaluation_windows(text: Text, seq_len: int, path: Path, field: str) -> Windows:
    if len(text.tokens) < 2:
        raise InputError(f"`{field}`: {path} is too short: one token predicts nothing. Use a longer file.")
    return _windows(text, 0, len(text.tokens), seq_len)


def _windows(text: Text, start: int, end: int, seq_len: int) -> Windows:
    return Windows(
        text.tokens[start:end], seq_len, f"{text.sha256}[{start}:{end}]/{seq_len}", text.check, text.lengths
    )
