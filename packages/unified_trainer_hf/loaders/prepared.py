"""Validation batches from a config: of joined documents, or of conversations with or without images."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.messages import check_is_text
from unified_trainer.data.packing.bins import Segment, pack_evenly
from unified_trainer.data.readers.files import is_saved_dataset
from unified_trainer.data.readers.records import read_records
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import Flag, StrictCount, StrictInteger, StrictRate
from unified_trainer.utils.errors import InputError, check_choice, first_line
from unified_trainer_hf.loaders.arguments import check_local_or_hub, get_setting, warn_if_short
from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches, packed_batch, pad_id, padded_batch
from unified_trainer_hf.loaders.documents import ConversationReader, explain_row_errors
from unified_trainer_hf.loaders.image_chats import ImageChatProcessor, ImageExample, read_samples
from unified_trainer_hf.loaders.sources import AUTO, as_rows, find_load_function, open_split, read_epoch
from unified_trainer_hf.loaders.validation import create_validation_batches
from unified_trainer_hf.tables import open_dataset
from unified_trainer_hf.tokenizer import HfTokenizer

PADDED, PACKED = "padded_varlen", "packed_varlen"
_TOKENIZER_KEYS = ("tokenizer_name", "model_name_or_path", "teacher_dir")

ExampleLength = Annotated[StrictCount, Field(ge=2)]
"""A number of tokens that leaves room for an input and a target."""


def prepare_validation_batches(
    args: Any, tokenizer: Any = None, *, data_layout: Any = None
) -> ValidationBatches:
    """Return a validation set in any layout, from a mapping or an object. By default, `varlen` decides."""
    layout = None if data_layout is None else _parse_layout(data_layout, ("fixed", PADDED, PACKED))
    size, length, eval_samples = _read_sizes(args)
    if tokenizer is None:
        name = _require_setting(args, *_TOKENIZER_KEYS)
        from transformers import AutoTokenizer

        key = next(key for key in _TOKENIZER_KEYS if get_setting(args, key) is not None)
        tokenizer = _load_pretrained(AutoTokenizer, key, name, args)
    if layout in (PADDED, PACKED):
        return prepare_automodel_text_validation_batches(args, tokenizer=tokenizer, data_layout=layout)
    token_cache = get_setting(args, "packed_token_cache_path")
    return create_validation_batches(
        accelerator=None,
        seed=get_setting(args, "seed", default=42),
        tokenizer=tokenizer,
        block_size=length,
        dataset=None if token_cache else _require_setting(args, "dataset_path", "dataset"),
        content_field=get_setting(args, "data_column", default="messages"),
        fim_rate=get_setting(args, "fim_rate", default=0),
        fim_spm_rate=get_setting(args, "fim_spm_rate", default=0),
        micro_batch_size=size,
        eval_samples=eval_samples,
        load_dataset_fn=find_load_function(get_setting(args, "load_dataset_fn", default="disk")),
        dataset_name=get_setting(args, "val_dataset_name", default=AUTO),
        source_datasets_to_discard=get_setting(args, "source_datasets_to_discard", default=()),
        bos_rate=get_setting(args, "bos_rate", default=1),
        varlen=layout is None and get_setting(args, "varlen", default=True),
        shuffle_seed=get_setting(args, "shuffle_seed"),
        realized_cache_dir=get_setting(args, "realized_dataset_cache_dir"),
        packed_token_cache_path=token_cache,
    )


def prepare_multimodal_validation_batches(
    args: Any, *, checkpoint_dir: str | Path, data_layout: Any
) -> ValidationBatches:
    """Return conversations with images through the processor of `checkpoint_dir`, padded or packed.

    `labels` are already shifted, and -100 outside the replies.
    """
    is_packed = _parse_layout(data_layout, (PADDED, PACKED)) == PACKED
    size, block_size, wanted = _read_sizes(args)
    longest = _read_setting(args, ExampleLength, "max_sample_length", default=block_size)
    pack_size = _read_setting(args, StrictCount, "packing.pack_size", "pack_size", default=longest)
    ratio = _read_setting(args, StrictRate, "packing.packing_ratio", "packing_ratio", default=1.0)
    samples = read_samples(Path(_require_setting(args, "path", "dataset_path")), wanted)
    from transformers import AutoProcessor

    loaded = _load_pretrained(AutoProcessor, "checkpoint_dir", checkpoint_dir, args)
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


def prepare_automodel_text_validation_batches(
    args: Any, *, tokenizer: Any, data_layout: Any
) -> ValidationBatches:
    """Return conversations under the chat template, one (`padded_varlen`) or several (`packed_varlen`) a row.

    `labels` are already shifted, and -100 outside the replies.
    """
    layout = _parse_layout(data_layout, (PADDED, PACKED))
    size, length, wanted = _read_sizes(args)
    check_value("block_size", length, ExampleLength)
    source = _require_setting(args, "dataset_path", "dataset")
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(f"`{layout}` needs a chat template. Set the tokenizer's `chat_template`.")
    pad = pad_id(tokenizer)
    counts = Counter[str]()
    seed = _read_setting(args, StrictInteger, "seed", default=42)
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


def _require_setting(args: Any, *keys: str) -> Any:
    value = get_setting(args, *keys)
    if value is None or (isinstance(value, str) and not value):
        raise InputError(f"`args` has no {' or '.join(f'`{key}`' for key in keys)}. Set one.")
    return value


def _read_setting(args: Any, annotation: Any, *keys: str, default: Any = None) -> Any:
    """Return `get_setting`, checked against a type. An error names the last of `keys`."""
    return check_value(keys[-1], get_setting(args, *keys, default=default), annotation)


def _parse_layout(data_layout: Any, choices: Sequence[str]) -> str:
    """Return the name of a layout, which is given as a text or as a member of an enum."""
    layout = getattr(data_layout, "value", data_layout)
    check_choice("`data_layout`", layout, choices)
    return layout


def _read_sizes(args: Any) -> tuple[int, int, int | None]:
    batch_size = _read_setting(args, StrictCount, "micro_batch_size", default=1)
    block_size = _read_setting(args, StrictCount, "block_size", default=4096)
    return batch_size, block_size, _read_setting(args, StrictCount | None, "eval_samples")


def _load_pretrained(kind: Any, name: str, value: Any, args: Any) -> Any:
    """Load a tokenizer or a processor. Remote code runs only if `args` says so."""
    source = check_local_or_hub(name, value)
    trusted = _read_setting(args, Flag, "trust_remote_code", default=False)
    try:
        return kind.from_pretrained(source, trust_remote_code=trusted)
    except Exception as error:  # The libraries below raise many kinds.
        raise InputError(
            f"`{name}` is {source}, which cannot be loaded: {first_line(error)}. Name a folder that "
            "`save_pretrained` wrote, or a model on the Hub."
        ) from error


def _collate_padded(segments: Sequence[Segment], pad: int) -> Arrays:
    length = max(len(segment.tokens) for segment in segments) - 1
    batch = padded_batch([[segment] for segment in segments], length, pad)
    return batch | {"padding_mask": batch["attention_mask"] == 0}
