"""Validation batches of conversations under a chat template, padded or packed."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.messages import check_is_text
from unified_trainer.data.packing.bins import Segment, pack_evenly
from unified_trainer.data.readers.files import is_saved_dataset
from unified_trainer.data.readers.records import read_records
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictInteger
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import check_local_or_hub, get_setting, warn_if_short
from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches, packed_batch, pad_id, padded_batch
from unified_trainer_hf.loaders.config_values import (
    PACKED,
    PADDED,
    ExampleLength,
    parse_layout,
    read_setting,
    read_sizes,
    require_setting,
)
from unified_trainer_hf.loaders.documents import ConversationReader, explain_row_errors
from unified_trainer_hf.loaders.sources import AUTO, as_rows, open_split, read_epoch
from unified_trainer_hf.tables import open_dataset
from unified_trainer_hf.tokenizer import HfTokenizer


def prepare_automodel_text_validation_batches(
    args: Any, *, tokenizer: Any, data_layout: Any
) -> ValidationBatches:
    """Return conversations under the chat template, one (`padded_varlen`) or several (`packed_varlen`) a row.

    `labels` are already shifted, and -100 outside the replies.
    """
    layout = parse_layout(data_layout, (PADDED, PACKED))
    size, length, wanted = read_sizes(args)
    check_value("block_size", length, ExampleLength)
    source = require_setting(args, "dataset_path", "dataset")
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(f"`{layout}` needs a chat template. Set the tokenizer's `chat_template`.")
    pad = pad_id(tokenizer)
    counts = Counter[str]()
    seed = read_setting(args, StrictInteger, "seed", default=42)
    rows = _shuffled_rows(source, get_setting(args, "val_dataset_name", default="validation"), seed)
    tokenized = _tokenize_conversations(rows, tokenizer, length, counts)
    conversations = list(itertools.islice(tokenized, wanted if layout == PADDED else None))
    segments = list(itertools.chain.from_iterable(conversations))
    if not segments:
        raise InputError(
            "The validation data has no conversation with a reply. Check the split and the roles."
        )
    if counts.total():
        warnings.warn(
            f"{counts['without_reply']} conversations have no reply and are skipped. {counts['cut']} are cut "
            f"to `block_size`, which is {length}, and {counts['without_target']} of those before any reply.",
            stacklevel=2,
        )
    if layout == PADDED:
        warn_if_short(wanted, len(conversations), "conversations")
        return ValidationBatches(segments, size, partial(_collate_padded, pad=pad), counts)
    plan = pack_evenly([len(segment.tokens) - 1 for segment in segments], length)
    warn_if_short(wanted, len(plan), "packs")
    packs = [[segments[index] for index in pack] for pack in plan[:wanted]]
    return ValidationBatches(packs, size, partial(packed_batch, length=length, pad=pad), counts)


def _shuffled_rows(source: Any, split: str, seed: int) -> Iterator[tuple[str, Any]]:
    """Return the rows shuffled, each with where it is."""
    columns = ConversationReader()
    if isinstance(source, str | Path) and not is_saved_dataset(Path(source)):
        path = Path(check_local_or_hub("dataset_path", source))
        if path.is_file():
            records = list(read_records(path, columns.fields, side_fields=columns.side_fields))
            return ((record.location, record.values) for _, record in read_epoch(records, seed))
        named = SourceConfig.model_construct(path=path, split=None if split == AUTO else split)
        source = open_dataset(named, "validation")
    data = as_rows(open_split(source, split, "messages"), columns.fields, columns.side_fields)
    return ((f"Row {index}", row) for index, row in read_epoch(data, seed))


def _tokenize_conversations(
    rows: Iterator[tuple[str, Any]], tokenizer: Any, length: int, counts: Counter[str]
) -> Iterator[list[Segment]]:
    """Yield each conversation's examples. It has several if the template rewrites earlier turns."""
    encoder = HfTokenizer(tokenizer)
    chat = ChatFormatter(encoder, DataConfig())
    reader = ConversationReader()
    for where, row in rows:
        with explain_row_errors(where):
            conversation = reader.read_row(row)
            check_is_text(conversation)
            segments = encoder.encode_marked(chat.examples(conversation))
        kept = []
        for tokens, trained in segments:
            assert trained is not None
            counts["cut"] += len(tokens) > length
            counts["without_target"] += not trained[1:length].any()
            if len(tokens) > 1:
                kept.append(Segment(tokens[:length], trained[:length]))
        if kept:
            yield kept
        else:
            counts["without_reply"] += 1


def _collate_padded(segments: Sequence[Segment], pad: int) -> Arrays:
    length = max(len(segment.tokens) for segment in segments) - 1
    batch = padded_batch([[segment] for segment in segments], length, pad)
    return batch | {"padding_mask": batch["attention_mask"] == 0}
