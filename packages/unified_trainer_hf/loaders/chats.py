"""Validation batches of whole conversations, in which only the replies are targets."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats.messages import Conversation, from_json, messages_of, tools_of
from unified_trainer.data.chats.turns import Turns
from unified_trainer.data.packing import Piece
from unified_trainer.data.records import read_records
from unified_trainer.errors import InputError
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
from unified_trainer_hf.loaders.layouts import Batches, pack_evenly, packed, pad_id, padded
from unified_trainer_hf.loaders.sources import AUTO, as_rows, is_saved, load_from_disk_fn, open_split, rows_of
from unified_trainer_hf.loaders.windows import Arrays
from unified_trainer_hf.tables import open_dataset
from unified_trainer_hf.tokenizer import HfTokenizer

_FIELDS = ("messages", "conversations", "tools")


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
    if counts["without_reply"] or counts["without_target"]:
        warnings.warn(
            f"{counts['without_reply']} conversations have no reply and are skipped, and "
            f"{counts['without_target']} have none within `block_size`, which is {length}.",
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
    """Shuffled, each with where it is."""
    if isinstance(source, str | Path) and not is_saved(source):
        path = Path(local_or_hub("dataset_path", source))
        if path.is_file():
            records = rows_of(list(read_records(path, _FIELDS)), seed)
            return ((record.place, record.values) for _, record in records)
        named = None if split == AUTO else split
        source = open_dataset(path, subset=None, split=named, revision=None, streaming=False, role="eval")
    data = as_rows(open_split(source, split, _FIELDS[0], load_from_disk_fn), _FIELDS)
    return ((f"Row {index}", row) for index, row in rows_of(data, seed))


def _examples(
    rows: Iterator[tuple[str, Any]], tokenizer: Any, length: int, counts: Counter[str]
) -> Iterator[list[Piece]]:
    """Of each conversation. It has several if the template rewrites earlier turns."""
    encoder = HfTokenizer(tokenizer)
    turns = Turns(encoder, DataConfig())
    for where, row in rows:
        try:
            if not (isinstance(row, Mapping) and ("messages" in row or "conversations" in row)):
                raise InputError("It has no `messages` or `conversations`. Give it one of them.")
            messages = messages_of(
                from_json(row.get("messages") or row.get("conversations"), "messages") or []
            )
            pieces = encoder.encode_marked(turns.examples(Conversation(messages, tools_of(row.get("tools")))))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        kept = []
        for tokens, trained in pieces:
            assert trained is not None
            counts["cut"] += len(tokens) > length
            counts["without_target"] += not trained[1:length].any()
            if len(tokens) > 1:
                kept.append(Piece(tokens[:length], trained[:length]))
        if kept:
            yield kept
        else:
            counts["without_reply"] += 1


def _padded_to_the_longest(pieces: Sequence[Piece], pad: int) -> Arrays:
    batch = padded([[piece] for piece in pieces], max(len(piece.tokens) for piece in pieces) - 1, pad)
    return batch | {"padding_mask": batch["attention_mask"] == 0}
