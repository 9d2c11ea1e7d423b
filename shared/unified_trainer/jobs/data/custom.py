"""Makes the feed and the validation of a user's model, from rows or from ready batches."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.config.schema import RunConfig, TrainingConfig
from unified_trainer.data.corpus import train_size
from unified_trainer.data.feed import Feed
from unified_trainer.data.order import shuffled_rows
from unified_trainer.dataflow.feeds import BatchFeed, RowFeed
from unified_trainer.dataflow.profiles import Splits, splits_from_config
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.evaluation.custom import CustomValidation
from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.user_code import call_with_args, import_function


def dataflow_of(custom_model: CustomModel) -> Splits:
    """Return the stages of `data.dataflow` for each split. This imports the functions that it names."""
    find_function = partial(import_function, field="data.dataflow")
    return splits_from_config(custom_model.config.data.dataflow, custom_model.loss, find_function)


def feed_and_validation(
    config: RunConfig,
    custom_model: CustomModel,
    data: Mapping[str, Any],
    splits: Splits,
    assignment: DeviceAssignment,
) -> tuple[Feed, CustomValidation | None]:
    """Return what trains and what evaluates on `data`, which has rows or batches by split."""
    train = _as_rows_or_batches(data["train"], splits["train"], custom_model)
    held_out = _as_rows_or_batches(data.get("validation"), splits["validation"], custom_model)
    if config.data.train is None and config.data.validation_fraction:
        train, held_out = _hold_out(train, held_out, config)
    if held_out is None and (needing := list(config.evaluation.decisions())):
        raise InputError(
            f"`evaluation.{needing[0]}` needs validation data. Return some from the data function, or set "
            "`data.validation_fraction`."
        )
    if isinstance(held_out, BatchSource):
        held_out.check_reusable(2)
    micro_batch_size = config.training.rows_at_a_time
    feed: Feed
    if isinstance(train, BatchSource):
        _check_ready_batches(config.training, assignment)
        train.check_reusable(math.ceil(config.training.epochs or 1))
        feed = BatchFeed(train)
    else:
        assert train is not None
        batch_size = config.training.batch_size
        feed = RowFeed(train, splits["train"], config.seed, batch_size, micro_batch_size, assignment)
    validation = None
    if held_out is not None:
        validation = CustomValidation(held_out, splits["validation"], micro_batch_size)
    return feed, validation


def call_data_function(custom_model: CustomModel) -> Mapping[str, Any]:
    """Return what a user's data function gives, by split."""
    config = custom_model.config
    reference = custom_model.model.custom.data_of(custom_model.name)
    assert reference is not None
    setting = f"model.custom.{custom_model.name}.data" if custom_model.code.data else "model.custom.data"
    data = call_with_args(reference, setting, config.data.args, "data.args", {"seed": config.seed})
    if not (isinstance(data, Mapping) and "train" in data):
        data = {"train": data}
    for key in data:
        check_choice(f"split from {reference}:", key, STAGE_OPTIONS)
    if data["train"] is None:
        raise InputError(f"`{setting}` returned no training data. Return rows or batches.")
    return data


def _as_rows_or_batches(data: Any, split: SplitOptions, model: CustomModel) -> Rows | BatchSource | None:
    if data is None:
        return None
    name = f"{model.model.custom.data_of(model.name)}()[{split.kind!r}]"
    return Rows.from_data(data, f"`{name}`") or BatchSource(data, split, name, seed=model.config.seed)


def _hold_out(rows: Any, validation: Any, config: RunConfig) -> tuple[Rows, Rows]:
    """Split rows for `data.validation_fraction`, at random, since a table is often sorted by its label."""
    if validation is not None or not isinstance(rows, Rows):
        why = "batches, not rows" if validation is None else "validation data itself"
        raise InputError(f"`data.validation_fraction` is set, but the data function gives {why}. Remove it.")
    order = shuffled_rows(np.arange(rows.count), rows.count, derive_seed(config.seed, "validation"), 0)
    end = train_size(rows.count, config.data.validation_fraction)
    return rows.subset(np.sort(order[:end])), rows.subset(np.sort(order[end:]))


def _check_ready_batches(training: TrainingConfig, assignment: DeviceAssignment) -> None:
    """Refuse the settings that need rows, for a data function that gives batches."""
    if sizes := list(training.model_dump(exclude_defaults=True, include={"batch_size", "micro_batch_size"})):
        fix = "Remove it, or return rows: a tuple or mapping of arrays, or an indexed data set."
        raise InputError(f"`training.{sizes[0]}` has no effect, since the data function gives batches. {fix}")
    if assignment.local < assignment.devices:
        raise InputError(
            "`parallel.devices` is above 1, but the data function gives ready batches, which processes "
            "cannot divide. Return rows, or use one device."
        )
