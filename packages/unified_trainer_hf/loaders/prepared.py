"""Validation batches from a config, which chooses between joined documents and conversations."""

from typing import Any

from unified_trainer_hf.loaders.arguments import get_setting
from unified_trainer_hf.loaders.batches import ValidationBatches
from unified_trainer_hf.loaders.chat_batches import prepare_automodel_text_validation_batches
from unified_trainer_hf.loaders.config_values import (
    PACKED,
    PADDED,
    load_pretrained,
    parse_layout,
    read_sizes,
    require_setting,
)
from unified_trainer_hf.loaders.sources import AUTO, find_load_function
from unified_trainer_hf.loaders.validation import create_validation_batches

_TOKENIZER_KEYS = ("tokenizer_name", "model_name_or_path", "teacher_dir")


def prepare_validation_batches(
    args: Any, tokenizer: Any = None, *, data_layout: Any = None
) -> ValidationBatches:
    """Return a validation set in any layout, from a mapping or an object. By default, `varlen` decides."""
    layout = None if data_layout is None else parse_layout(data_layout, ("fixed", PADDED, PACKED))
    size, length, eval_samples = read_sizes(args)
    if tokenizer is None:
        name = require_setting(args, *_TOKENIZER_KEYS)
        from transformers import AutoTokenizer

        key = next(key for key in _TOKENIZER_KEYS if get_setting(args, key) is not None)
        tokenizer = load_pretrained(AutoTokenizer, key, name, args)
    if layout in (PADDED, PACKED):
        return prepare_automodel_text_validation_batches(args, tokenizer=tokenizer, data_layout=layout)
    token_cache = get_setting(args, "packed_token_cache_path")
    return create_validation_batches(
        accelerator=None,
        seed=get_setting(args, "seed", default=42),
        tokenizer=tokenizer,
        block_size=length,
        dataset=None if token_cache else require_setting(args, "dataset_path", "dataset"),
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
