"""Training and validation batches of joined documents, as NumPy arrays."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictCount, StrictInteger
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions, warn_if_short
from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches
from unified_trainer_hf.loaders.broadcast import build_on_main_process
from unified_trainer_hf.loaders.feed import ResumableBatches
from unified_trainer_hf.loaders.realized import realize, realize_cached
from unified_trainer_hf.loaders.sources import LoadDataset, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.token_cache import TokenCache
from unified_trainer_hf.loaders.windows import DatasetWindows


def create_train_batches(
    seed: int,
    tokenizer: Any,
    block_size: int,
    dataset_path: Any,
    content_field: str,
    fim_rate: float,
    fim_spm_rate: float,
    micro_batch_size: int,
    load_dataset_fn: LoadDataset = load_from_disk_fn,
    dataset_name: str = "train",
    keep_in_memory: bool = False,
    shuffle_seed: int | None = None,
    source_datasets_to_discard: Iterable[str] | None = (),
    bos_rate: float = 1.0,
    num_workers: int = 0,
    packed_token_cache_path: str | Path | None = None,
) -> ResumableBatches:
    """Return endless batches of `input_ids` and of `targets`, which are already shifted.

    The result has `shard`, `state_dict` and `load_state_dict`.
    """
    size = check_value("micro_batch_size", micro_batch_size, StrictCount)
    length = check_value("block_size", block_size, StrictCount)
    if packed_token_cache_path:
        name, value = ("seed", seed) if shuffle_seed is None else ("shuffle_seed", shuffle_seed)
        order_seed = check_value(name, value, StrictInteger)
        return ResumableBatches(TokenCache(packed_token_cache_path, length, tokenizer, order_seed), size)
    options = WindowOptions.from_arguments(locals(), seq_length=length, infinite=True)
    data = open_split(dataset_path, dataset_name, content_field, load_dataset_fn, keep_in_memory)
    return ResumableBatches(DatasetWindows(tokenizer, data, options), size)


def create_validation_batches(
    accelerator: Any,
    seed: int,
    tokenizer: Any,
    block_size: int,
    dataset: Any,
    content_field: str,
    fim_rate: float,
    fim_spm_rate: float,
    micro_batch_size: int,
    eval_samples: int | None = None,
    load_dataset_fn: LoadDataset = load_from_disk_fn,
    dataset_name: str = "__auto__",
    keep_in_memory: bool = False,
    source_datasets_to_discard: Iterable[str] | None = (),
    bos_rate: float = 1.0,
    varlen: bool = True,
    shuffle_seed: int | None = None,
    realized_cache_dir: str | Path | None = None,
    packed_token_cache_path: str | Path | None = None,
) -> ValidationBatches:
    """Return a fixed set of batches of `input_ids` and of `targets`, which are already shifted.

    With `varlen`, a batch is one row, and `cu_seqlens` has its boundaries. Every process of `accelerator`
    gets all the batches.
    """
    size = check_value("micro_batch_size", micro_batch_size, StrictCount)
    length = check_value("block_size", block_size, StrictCount)
    wanted = check_value("eval_samples", eval_samples, StrictCount | None)
    varlen = varlen and not packed_token_cache_path
    blocks_per_row = size if varlen else 1
    if wanted is not None and wanted < blocks_per_row:
        raise InputError(
            f"`eval_samples` is {wanted}, but with `varlen` a batch takes {size}. Raise it, or lower "
            "`micro_batch_size`."
        )
    count = None if wanted is None else wanted // blocks_per_row
    arguments = locals() | {"seq_length": length * blocks_per_row, "seqlen_cap": length}

    def open_windows() -> DatasetWindows:
        options = WindowOptions.from_arguments(arguments, infinite=False, return_cu_seqlens=varlen)
        data = open_split(dataset, dataset_name, content_field, load_dataset_fn, keep_in_memory)
        return DatasetWindows(tokenizer, data, options)

    def build() -> Arrays:
        if packed_token_cache_path:
            return {"tokens": TokenCache(packed_token_cache_path, length, tokenizer).rows[:count]}
        if realized_cache_dir and isinstance(dataset, str | Path):
            return realize_cached(open_windows, count, Path(realized_cache_dir), f"{dataset}:{dataset_name}")
        return realize(open_windows(), count)

    rows = build_on_main_process(accelerator, build)
    if not (found := len(rows["tokens"])):
        fix = "`block_size` or `micro_batch_size`" if blocks_per_row > 1 else "`block_size`"
        raise InputError(
            f"The validation data has fewer than the {length * blocks_per_row + 1} tokens that one row "
            f"takes. Add data, or lower {fix}."
        )
    if count is not None and found < count:
        warn_if_short(wanted, found * blocks_per_row, "rows")
    return ValidationBatches(range(found), size // blocks_per_row, partial(_collate, rows, varlen))


def _collate(rows: Arrays, varlen: bool, indices: range) -> Arrays:
    tokens = rows["tokens"][indices.start : indices.stop]
    batch: Arrays = {"input_ids": tokens[:, :-1].astype(np.int64), "targets": tokens[:, 1:].astype(np.int64)}
    if varlen:
        starts = rows["starts"][indices.start]
        batch["cu_seqlens"] = np.array([[*np.flatnonzero(starts), len(starts)]], np.int32)
    return batch
