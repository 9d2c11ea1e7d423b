"""Validation batches of conversations with images."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import (
    PACKED,
    PADDED,
    layout_of,
    pretrained,
    required,
    setting,
    share,
    sizes,
    whole,
)
from unified_trainer_hf.loaders.conversations import naming_the_row
from unified_trainer_hf.loaders.image_folder import read_samples
from unified_trainer_hf.loaders.layouts import Batches, pack_evenly, packed, pad_id, padded
from unified_trainer_hf.loaders.processing import Example, Processor, per_token_arrays
from unified_trainer_hf.loaders.windows import Arrays


def prepare_multimodal_validation_batches(
    args: Any, *, checkpoint_dir: str | Path, data_layout: Any
) -> Batches:
    """Conversations with images through the processor of `checkpoint_dir`, padded or packed. `labels` are
    already shifted, and -100 outside the replies."""
    is_packed, (size, longest, wanted) = layout_of(data_layout, (PADDED, PACKED)) == PACKED, sizes(args)
    longest = whole("max_sample_length", setting(args, "max_sample_length", default=longest), 2)
    pack_size = whole("pack_size", setting(args, "packing.pack_size", "pack_size", default=longest))
    ratio = share("packing_ratio", setting(args, "packing.packing_ratio", "packing_ratio", default=1.0))
    samples = read_samples(Path(required(args, "path", "dataset_path")), wanted)
    from transformers import AutoProcessor

    loaded = pretrained(AutoProcessor, "checkpoint_dir", checkpoint_dir, args)
    processor, counts = Processor(loaded, DataConfig(), token_types=is_packed), Counter[str]()
    length = pack_size if is_packed else longest - 1
    longest, examples = min(longest, length + 1), []
    for sample in samples:
        with naming_the_row(sample.where, "processor"):
            found = processor.examples(sample)
        fitting = [example for example in found if len(example.piece.tokens) <= longest]
        counts["without_reply"] += not found
        counts["overlong"] += len(found) - len(fitting)
        examples += fitting
    skipped = (
        f"{counts['overlong']} samples have more than {longest} tokens, and {counts['without_reply']} have "
        "no reply."
    )
    fix = "`max_sample_length` and `pack_size`" if is_packed else "`max_sample_length`"
    if not examples:
        raise InputError(f"No sample is left: {skipped} Raise {fix}, or check the roles.")
    if counts.total():
        warnings.warn(f"{skipped} They are skipped.", stacklevel=2)
    lengths = [len(example.piece.tokens) - 1 for example in examples]
    plan = (
        pack_evenly(lengths, int(pack_size * ratio)) if is_packed else [[one] for one in range(len(examples))]
    )
    rows = [[examples[index] for index in pack] for pack in plan]
    return Batches(rows, size, partial(_batch, processor, is_packed, length), counts)


def _batch(processor: Processor, is_packed: bool, length: int, rows: Sequence[Sequence[Example]]) -> Arrays:
    pieces = [[example.piece for example in row] for row in rows]
    batch = (packed if is_packed else padded)(pieces, length, pad_id(processor.tokenizer))
    batch |= per_token_arrays(rows, length)
    return processor.pixels([example for row in rows for example in row]) | batch
