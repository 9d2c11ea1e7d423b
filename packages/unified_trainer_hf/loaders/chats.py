"""Validation batches of whole conversations, in which only the replies are targets."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats.turns import Turns
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.readers.records import read_records
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import (
    PACKED,
    PADDED,
    layout_of,
    local_or_hub,
    required,
    setting,
    sizes,
    warn_if_short,
    whole,
)
from unified_trainer_hf.loaders.conversations import ConversationReader, check_is_text, naming_the_row
from unified_trainer_hf.loaders.layouts import Batches, pack_evenly, packed, pad_id, padded
from unified_trainer_hf.loaders.sources import AUTO, as_rows, is_saved, load_from_disk_fn, open_split, rows_of
from unified_trainer_hf.loaders.windows import Arrays
from unified_trainer_hf.tables import open_dataset
from unified_trainer_hf.tokenizer import HfTokenizer


def prepare_automodel_text_validation_batches(args: Any, *, tokenizer: Any, data_layout: Any) -> Batches:
    """Conversations through the chat template, one a row (`padded_varlen`) or several (`packed_varlen`).
    `labels` are already shifted, and -100 outside the replies."""
    layout, (size, length, wanted) = layout_of(data_layout, (PADDED, PACKED)), sizes(args)
    whole("block_size", length, 2)
    source = required(args, "dataset_path", "dataset")
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(f"`{layout}` needs a chat template. Set the tokenizer's `chat_template`.")
    pad, counts = pad_id(tokenizer), Counter[str]()
    rows = _rows(
        source,
        setting(args, "val_dataset_name", default="validation"),
        whole("seed", setting(args, "seed", default=42), None),
    )
    conversations = list(
        itertools.islice(_examples(rows, tokenizer, length, counts), wanted if layout == PADDED else None)
    )
    if not (pieces := [piece for conversation in conversations for piece in conversation]):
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
        return Batches(pieces, size, partial(_padded_to_the_longest, pad=pad), counts)
    plan = pack_evenly([len(piece.tokens) - 1 for piece in pieces], length)
    warn_if_short(wanted, len(plan), "packs")
    packs = [[pieces[index] for index in pack] for pack in plan[:wanted]]
    return Batches(packs, size, partial(packed, length=length, pad=pad), counts)


def _rows(source: Any, split: str, seed: int) -> Iterator[tuple[str, Any]]:
    """Return the rows shuffled, each with where it is."""
    columns = ConversationReader()
    if isinstance(source, str | Path) and not is_saved(source):
        path = Path(local_or_hub("dataset_path", source))
        if path.is_file():
            records = rows_of(list(read_records(path, columns.fields, side_fields=columns.side_fields)), seed)
            return ((record.place, record.values) for _, record in records)
        named = None if split == AUTO else split
        source = open_dataset(path, subset=None, split=named, revision=None, streaming=False, role="eval")
    data = as_rows(
        open_split(source, split, "messages", load_from_disk_fn), columns.fields, columns.side_fields
    )
    return ((f"Row {index}", row) for index, row in rows_of(data, seed))


def _examples(
    rows: Iterator[tuple[str, Any]], tokenizer: Any, length: int, counts: Counter[str]
) -> Iterator[list[Segment]]:
    """Yield each conversation's examples. It has several if the template rewrites earlier turns."""
    encoder = HfTokenizer(tokenizer)
    turns, reader = Turns(encoder, DataConfig()), ConversationReader()
    for where, row in rows:
        with naming_the_row(where):
            check_is_text(conversation := reader.read(row))
            pieces = encoder.encode_marked(turns.examples(conversation))
        kept = []
        for tokens, trained in pieces:
            assert trained is not None
            counts["cut"] += len(tokens) > length
            counts["without_target"] += not trained[1:length].any()
            if len(tokens) > 1:
                kept.append(Segment(tokens[:length], trained[:length]))
        if kept:
            yield kept
        else:
            counts["without_reply"] += 1


def _padded_to_the_longest(pieces: Sequence[Segment], pad: int) -> Arrays:
    batch = padded([[piece] for piece in pieces], max(len(piece.tokens) for piece in pieces) - 1, pad)
    return batch | {"padding_mask": batch["attention_mask"] == 0}
