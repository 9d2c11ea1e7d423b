"""Validation batches of joined documents, which one process builds for all."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictCount
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer_hf.loaders.arguments import WindowOptions, warn_if_short
from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches
from unified_trainer_hf.loaders.realized import realize, realize_cached
from unified_trainer_hf.loaders.sources import LoadDataset, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.token_cache import TokenCache
from unified_trainer_hf.loaders.windows import DatasetWindows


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
        fix = "Raise it, or lower `micro_batch_size`."
        raise InputError(f"`eval_samples` is {wanted}, but with `varlen` a batch takes {size}. {fix}")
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

    rows = _build_on_main_process(accelerator, build)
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


def _build_on_main_process(accelerator: Any, build: Callable[[], Arrays]) -> Arrays:
    """Return what `build` gives on the main process. If it fails, all raise, so that none is left waiting."""
    if accelerator is None or accelerator.num_processes == 1:
        return build()
    if not accelerator.is_main_process:
        arrays = _broadcast(accelerator, {})
        if "error" in arrays:
            kind = InputError if arrays["bad_input"] else RunError
            raise kind(f"The main process could not build the validation data: {arrays['error']}")
        return arrays
    try:
        arrays = build()
    except Exception as error:
        _broadcast(accelerator, {"error": str(error), "bad_input": isinstance(error, ValueError)})
        raise
    return _broadcast(accelerator, arrays)


def _broadcast(accelerator: Any, arrays: Arrays) -> Arrays:
    """Send the main process's arrays to all, as bytes in a tensor, since objects would be pickled."""
    import torch
    from accelerate.utils import broadcast

    file = io.BytesIO()
    np.savez(file, **arrays)
    size = int(broadcast(torch.tensor([file.tell()], device=accelerator.device)))
    if accelerator.is_main_process:
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    else:
        data = torch.empty(size, dtype=torch.uint8)
    received = broadcast(data.to(accelerator.device)).cpu().numpy()
    return dict(np.load(io.BytesIO(received.tobytes()), allow_pickle=False))
