"""Training and validation batches of joined documents, as NumPy arrays."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import optional_whole, warn_if_short, whole
from unified_trainer_hf.loaders.broadcast import from_the_main_process
from unified_trainer_hf.loaders.feed import Feed
from unified_trainer_hf.loaders.layouts import Batches
from unified_trainer_hf.loaders.realized import realize, realize_once
from unified_trainer_hf.loaders.sources import Load, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.token_cache import TokenCache
from unified_trainer_hf.loaders.windows import Arrays, Windows


def create_train_batches(
    seed: int,
    tokenizer: Any,
    block_size: int,
    dataset_path: Any,
    content_field: str,
    fim_rate: float,
    fim_spm_rate: float,
    micro_batch_size: int,
    load_dataset_fn: Load = load_from_disk_fn,
    dataset_name: str = "train",
    keep_in_memory: bool = False,
    shuffle_seed: int | None = None,
    source_datasets_to_discard: Iterable[str] | None = (),
    bos_rate: float = 1.0,
    num_workers: int = 0,
    packed_token_cache_path: str | Path | None = None,
) -> Feed:
    """Endless batches of `input_ids` and of `targets`, which are already shifted. The result has `shard`,
    `state_dict` and `load_state_dict`."""
    size, length = whole("micro_batch_size", micro_batch_size), whole("block_size", block_size)
    if packed_token_cache_path:
        order = (
            whole("seed", seed, None) if shuffle_seed is None else whole("shuffle_seed", shuffle_seed, None)
        )
        return Feed(TokenCache(packed_token_cache_path, length, tokenizer, order), size)
    windows = Windows(
        tokenizer,
        open_split(dataset_path, dataset_name, content_field, load_dataset_fn, keep_in_memory),
        length,
        content_field,
        infinite=True,
        seed=seed,
        shuffle_seed=shuffle_seed,
        fim_rate=fim_rate,
        fim_spm_rate=fim_spm_rate,
        bos_rate=bos_rate,
        discard=source_datasets_to_discard,
        num_workers=num_workers,
    )
    return Feed(windows, size)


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
    load_dataset_fn: Load = load_from_disk_fn,
    dataset_name: str = "__auto__",
    keep_in_memory: bool = False,
    source_datasets_to_discard: Iterable[str] | None = (),
    bos_rate: float = 1.0,
    varlen: bool = True,
    shuffle_seed: int | None = None,
    realized_cache_dir: str | Path | None = None,
    packed_token_cache_path: str | Path | None = None,
) -> Batches:
    """A fixed set of batches of `input_ids` and of `targets`, which are already shifted. With `varlen`, a
    batch is one row, and `cu_seqlens` has its boundaries. Every process of `accelerator` gets all of them."""
    size, length = whole("micro_batch_size", micro_batch_size), whole("block_size", block_size)
    wanted = optional_whole("eval_samples", eval_samples)
    varlen = varlen and not packed_token_cache_path
    joined = size if varlen else 1
    if wanted is not None and wanted < joined:
        raise InputError(
            f"`eval_samples` is {wanted}, but with `varlen` a batch takes {size}. Raise it, or lower "
            "`micro_batch_size`."
        )
    count = None if wanted is None else wanted // joined

    def open_windows() -> Windows:
        return Windows(
            tokenizer,
            open_split(dataset, dataset_name, content_field, load_dataset_fn, keep_in_memory),
            length * joined,
            content_field,
            infinite=False,
            seed=seed,
            shuffle_seed=shuffle_seed,
            fim_rate=fim_rate,
            fim_spm_rate=fim_spm_rate,
            bos_rate=bos_rate,
            discard=source_datasets_to_discard,
            boundaries=varlen,
            seqlen_cap=length,
        )

    def build() -> Arrays:
        if packed_token_cache_path:
            return {"tokens": TokenCache(packed_token_cache_path, length, tokenizer).rows[:count]}
        if realized_cache_dir and isinstance(dataset, str | Path):
            return realize_once(open_windows, count, Path(realized_cache_dir), f"{dataset}:{dataset_name}")
        return realize(open_windows(), count)

    rows = from_the_main_process(accelerator, build)
    if not (found := len(rows["tokens"])):
        fix = "`block_size` or `micro_batch_size`" if joined > 1 else "`block_size`"
        raise InputError(
            f"The validation data has fewer than the {length * joined + 1} tokens that one row takes. Add "
            f"data, or lower {fix}."
        )
    if count is not None and found < count:
        warn_if_short(wanted, found * joined, "rows")
    return Batches(range(found), size // joined, partial(_batch, rows, varlen))


def _batch(rows: Arrays, varlen: bool, indices: range) -> Arrays:
    tokens = rows["tokens"][indices.start : indices.stop]
    batch: Arrays = {"input_ids": tokens[:, :-1].astype(np.int64), "targets": tokens[:, 1:].astype(np.int64)}
    if varlen:
        starts = rows["starts"][indices.start]
        batch["cu_seqlens"] = np.array([[*np.flatnonzero(starts), len(starts)]], np.int32)
    return batch
