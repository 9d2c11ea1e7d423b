"""Validation batches from a config."""

from typing import Any

from unified_trainer_hf.loaders.arguments import (
    PACKED,
    PADDED,
    layout_of,
    pretrained,
    required,
    setting,
    sizes,
)
from unified_trainer_hf.loaders.chats import prepare_automodel_text_validation_batches
from unified_trainer_hf.loaders.layouts import Batches
from unified_trainer_hf.loaders.plain import create_validation_batches
from unified_trainer_hf.loaders.sources import AUTO, find_load_function

_TOKENIZER_KEYS = ("tokenizer_name", "model_name_or_path", "teacher_dir")


def prepare_validation_batches(args: Any, tokenizer: Any = None, *, data_layout: Any = None) -> Batches:
    """In any layout, from a mapping or an object. Without a layout, `varlen` decides."""
    layout = None if data_layout is None else layout_of(data_layout, ("fixed", PADDED, PACKED))
    size, length, eval_samples = sizes(args)
    if tokenizer is None:
        name = required(args, *_TOKENIZER_KEYS)
        from transformers import AutoTokenizer

        key = next(key for key in _TOKENIZER_KEYS if setting(args, key) is not None)
        tokenizer = pretrained(AutoTokenizer, key, name, args)
    if layout in (PADDED, PACKED):
        return prepare_automodel_text_validation_batches(args, tokenizer=tokenizer, data_layout=layout)
    token_cache = setting(args, "packed_token_cache_path")
    return create_validation_batches(
        accelerator=None,
        seed=setting(args, "seed", default=42),
        tokenizer=tokenizer,
        block_size=length,
        dataset=None if token_cache else required(args, "dataset_path", "dataset"),
        content_field=setting(args, "data_column", default="messages"),
        fim_rate=setting(args, "fim_rate", default=0),
        fim_spm_rate=setting(args, "fim_spm_rate", default=0),
        micro_batch_size=size,
        eval_samples=eval_samples,
        load_dataset_fn=find_load_function(setting(args, "load_dataset_fn", default="disk")),
        dataset_name=setting(args, "val_dataset_name", default=AUTO),
        source_datasets_to_discard=setting(args, "source_datasets_to_discard", default=()),
        bos_rate=setting(args, "bos_rate", default=1),
        varlen=layout is None and setting(args, "varlen", default=True),
        shuffle_seed=setting(args, "shuffle_seed"),
        realized_cache_dir=setting(args, "realized_dataset_cache_dir"),
        packed_token_cache_path=token_cache,
    )
