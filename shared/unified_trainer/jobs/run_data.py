"""Opens the data that a config names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.config.schema import RunConfig, TrainingConfig
from unified_trainer.data.corpus import Part, joined, kept_of, open_corpus
from unified_trainer.data.feed import Feed, ShuffledFeed
from unified_trainer.data.findings import Findings
from unified_trainer.data.mixture import Ingredient, MixedFeed
from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.packing.windows import TokenRows
from unified_trainer.data.reading import Reader
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.dataflow.declared import declared_splits
from unified_trainer.dataflow.feeds import BatchFeed, RowFeed
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.custom_model import CustomModel, call_with_args, import_function
from unified_trainer.engine.protocol import Engine
from unified_trainer.evaluation.custom import CustomValidation
from unified_trainer.evaluation.text import TextValidation
from unified_trainer.jobs.resolve_pretrained import load_options_of
from unified_trainer.model_io.loading import open_model
from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer.utils.seeds import derive_seed


class Validation(Protocol):
    @property
    def identity(self) -> str: ...

    def metrics(self, engine: Engine, epoch: int) -> dict[str, float]: ...


@dataclass(frozen=True)
class RunData:
    feed: Feed
    validation: Validation | None
    tokenizer: Tokenizer | None
    has_replies: bool = False
    findings: Findings = field(default_factory=Findings)
    """What reading the training data found out."""


def open_data(
    config: RunConfig,
    custom_model: CustomModel | None = None,
    *,
    progress: bool = False,
    assignment: DeviceAssignment = SINGLE_DEVICE,
) -> RunData:
    """`custom_model` is the code of a user's model."""
    seed, batch_size, micro = config.seed, config.training.batch_size, config.training.rows_at_a_time
    if custom_model is None:
        train, validation = open_corpus(reader := reader_of(config, progress=progress))
        held = TextValidation(validation, micro, reader.tokenizer, assignment) if validation else None
        has_replies, findings = any(part.has_replies for part in train), _findings(train)
        return RunData(feed_of(train, config, assignment), held, reader.tokenizer, has_replies, findings)
    splits = splits_of(custom_model)
    own, held_out, own_tokenizer, findings = (
        _call_data_function(custom_model) if config.data.train is None else _open_text(config, progress)
    )
    parts = {"train": own, "validation": held_out}
    own, held_out = (_as_rows_or_batches(parts[kind], splits[kind], custom_model) for kind in STAGE_OPTIONS)
    if config.data.train is None and config.data.validation_fraction:
        own, held_out = _hold_out(own, held_out, config)
    if held_out is None:
        for name in config.evaluation.decisions():
            raise InputError(
                f"`evaluation.{name}` needs validation data. Return some from the data function, or set "
                "`data.validation_fraction`."
            )
    elif isinstance(held_out, BatchSource):
        held_out.refuse_reuse(2)
    if isinstance(own, BatchSource):
        _refuse_batch_sizes(config.training)
        if assignment.local < assignment.devices:
            raise InputError(
                "`parallel.devices` is above 1, but the data function gives ready batches, which processes "
                "cannot divide. Return rows, or use one device."
            )
        own.refuse_reuse(config.training.epochs or 1)
    assert own is not None
    return RunData(
        BatchFeed(own)
        if isinstance(own, BatchSource)
        else RowFeed(own, splits["train"], seed, batch_size, micro, assignment),
        None if held_out is None else CustomValidation(held_out, splits["validation"], micro),
        own_tokenizer,
        findings=findings,
    )


def splits_of(custom_model: CustomModel) -> dict[str, SplitOptions]:
    return declared_splits(
        custom_model.config.data.dataflow,
        custom_model.loss,
        lambda name: import_function(name, "data.dataflow"),
    )


def _call_data_function(custom_model: CustomModel) -> tuple[Any, Any, None, Findings]:
    reference, config = custom_model.model.custom.data_of(custom_model.name), custom_model.config
    assert reference is not None
    setting = f"model.custom.{custom_model.name}.data" if custom_model.code.data else "model.custom.data"
    data = call_with_args(reference, setting, config.data.args, "data.args", {"seed": config.seed})
    if not (isinstance(data, Mapping) and "train" in data):
        data = {"train": data}
    for key in data:
        check_choice(f"split from {reference}:", key, STAGE_OPTIONS)
    if data["train"] is None:
        raise InputError(f"`{setting}` returned no training data. Return rows or batches.")
    return data["train"], data.get("validation"), None, Findings()


def _as_rows_or_batches(
    data: Any, split: SplitOptions, custom_model: CustomModel
) -> Rows | BatchSource | None:
    if data is None:
        return None
    name = f"{custom_model.model.custom.data_of(custom_model.name)}()[{split.kind!r}]"
    return Rows.of(data, f"`{name}`") or BatchSource(data, split, name, seed=custom_model.config.seed)


def _hold_out(rows: Any, validation: Any, config: RunConfig) -> tuple[Rows, Rows]:
    """At random, since a table is often sorted by its label."""
    if validation is not None or not isinstance(rows, Rows):
        why = "batches, not rows" if validation is None else "validation data itself"
        raise InputError(f"`data.validation_fraction` is set, but the data function gives {why}. Remove it.")
    order = shuffled_rows(np.arange(rows.count), rows.count, derive_seed(config.seed, "validation"), 0)
    end = kept_of(rows.count, config.data.validation_fraction)
    return rows.pick(np.sort(order[:end])), rows.pick(np.sort(order[end:]))


def _refuse_batch_sizes(training: TrainingConfig) -> None:
    for name in training.model_dump(exclude_defaults=True, include={"batch_size", "micro_batch_size"}):
        raise InputError(
            f"`training.{name}` has no effect, since the data function gives batches. Remove it, or return "
            "rows: a tuple or mapping of arrays, or an indexed data set."
        )


def reader_of(config: RunConfig, *, progress: bool = False) -> Reader:
    stores = [source.path for source in config.data.sources("train")]
    near = (config.output_dir, config.checkpoint.branch_from, config.model.pretrained, *stores)
    return Reader(
        config.data,
        load_tokenizer(config.data.tokenizer, [path for path in near if path]),
        config.seed,
        progress,
        model_folder=partial(_model_folder, config) if config.model.type == "transformers" else None,
        vocab_size=getattr(config.model, "vocab_size", None),
    )


def _model_folder(config: RunConfig) -> Path:
    """A run that has started has its own copy of the model's settings."""
    folder = RunFolder(config.output_dir)
    if own := next(
        (
            path
            for path in map(folder.checkpoint_path, folder.saved_steps()[::-1])
            if (path / "config.json").exists()
        ),
        None,
    ):
        return own
    assert config.model.pretrained is not None
    return open_model(config.model.pretrained, load_options_of(dict(config.model))).folder


def feed_of(parts: list[Part], config: RunConfig, assignment: DeviceAssignment = SINGLE_DEVICE) -> Feed:
    """Sources without weights are read as one."""
    sizes = config.seed, config.training.batch_size, config.training.rows_at_a_time, assignment
    if not is_mixture(parts):
        return ShuffledFeed(joined(parts), *sizes)
    if "epoch" in (config.evaluation.eval_steps, config.checkpoint.save_steps):
        raise InputError(
            "A mixture or a stream has no epochs. Give `eval_steps` and `save_steps` as numbers."
        )
    names = [part.source.name or str(at) for at, part in enumerate(parts)]
    return MixedFeed(
        [
            Ingredient(name, part.source.weight or 1, part.rows)
            for name, part in zip(names, parts, strict=True)
        ],
        *sizes,
    )


def is_mixture(parts: list[Part]) -> bool:
    return any(part.source.streaming or (part.source.weight and len(parts) > 1) for part in parts)


def _open_text(config: RunConfig, progress: bool) -> tuple[TokenRows, TokenRows | None, Tokenizer, Findings]:
    """For a user's model."""
    train, validation = open_corpus(reader := reader_of(config, progress=progress))
    if is_mixture(train):
        raise InputError(
            "`data.train` has a `weight` or `streaming`, which `model.type: custom` lacks. Remove them."
        )
    return joined(train), joined(validation) if validation else None, reader.tokenizer, _findings(train)


def _findings(parts: list[Part]) -> Findings:
    return Findings.joined(part.findings for part in parts)
