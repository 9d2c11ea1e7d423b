"""Validation batches of conversations with images, padded or packed."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.data.packing.bins import pack_evenly
from unified_trainer.schema.types import StrictCount, StrictRate
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches, packed_batch, pad_id, padded_batch
from unified_trainer_hf.loaders.config_values import (
    PACKED,
    PADDED,
    ExampleLength,
    load_pretrained,
    parse_layout,
    read_setting,
    read_sizes,
    require_setting,
)
from unified_trainer_hf.loaders.documents import explain_row_errors
from unified_trainer_hf.loaders.image_chats import ImageChatProcessor, ImageExample, read_samples


def prepare_multimodal_validation_batches(
    args: Any, *, checkpoint_dir: str | Path, data_layout: Any
) -> ValidationBatches:
    """Return conversations with images through the processor of `checkpoint_dir`, padded or packed.

    `labels` are already shifted, and -100 outside the replies.
    """
    is_packed = parse_layout(data_layout, (PADDED, PACKED)) == PACKED
    size, block_size, wanted = read_sizes(args)
    longest = read_setting(args, ExampleLength, "max_sample_length", default=block_size)
    pack_size = read_setting(args, StrictCount, "packing.pack_size", "pack_size", default=longest)
    ratio = read_setting(args, StrictRate, "packing.packing_ratio", "packing_ratio", default=1.0)
    samples = read_samples(Path(require_setting(args, "path", "dataset_path")), wanted)
    from transformers import AutoProcessor

    loaded = load_pretrained(AutoProcessor, "checkpoint_dir", checkpoint_dir, args)
    processor = ImageChatProcessor(loaded, DataConfig(), token_types=is_packed)
    length = pack_size if is_packed else longest - 1
    longest = min(longest, length + 1)
    counts = Counter[str]()
    examples = []
    for sample in samples:
        with explain_row_errors(sample.where, "processor"):
            found = processor.examples(sample)
        fitting = [example for example in found if len(example.segment.tokens) <= longest]
        counts["without_reply"] += not found
        counts["overlong"] += len(found) - len(fitting)
        examples += fitting
    overlong, without_reply = counts["overlong"], counts["without_reply"]
    skipped = f"{overlong} samples have more than {longest} tokens, and {without_reply} have no reply."
    fix = "`max_sample_length` and `pack_size`" if is_packed else "`max_sample_length`"
    if not examples:
        raise InputError(f"No sample is left: {skipped} Raise {fix}, or check the roles.")
    if counts.total():
        warnings.warn(f"{skipped} They are skipped.", stacklevel=2)
    if is_packed:
        plan = pack_evenly([len(example.segment.tokens) - 1 for example in examples], int(pack_size * ratio))
        rows = [[examples[index] for index in pack] for pack in plan]
    else:
        rows = [[example] for example in examples]
    return ValidationBatches(rows, size, partial(_collate_images, processor, is_packed, length), counts)


def _collate_images(
    processor: ImageChatProcessor, is_packed: bool, length: int, rows: Sequence[Sequence[ImageExample]]
) -> Arrays:
    segments = [[example.segment for example in row] for row in rows]
    batch = (packed_batch if is_packed else padded_batch)(segments, length, pad_id(processor.tokenizer))
    pixels, per_token = processor.extra_inputs(rows, length)
    return pixels | batch | per_token
