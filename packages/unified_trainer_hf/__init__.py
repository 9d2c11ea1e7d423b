"""What connects unified-trainer to the Hugging Face libraries.

The names in `__all__` are the public interface. Only the `*_dataloader` functions need torch; each has a
`*_batches` twin that takes the same arguments and gives NumPy arrays.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_hf.loaders.api import (
        create_train_dataloader,
        create_validation_dataloader,
        prepare_automodel_text_validation_dataloader,
        prepare_multimodal_validation_dataloader,
        prepare_validation_dataloader,
    )
    from unified_trainer_hf.loaders.batches import create_padded_tensor
    from unified_trainer_hf.loaders.chat_batches import prepare_automodel_text_validation_batches
    from unified_trainer_hf.loaders.constant_length import ConstantLengthDataset
    from unified_trainer_hf.loaders.feed import create_train_batches
    from unified_trainer_hf.loaders.image_batches import prepare_multimodal_validation_batches
    from unified_trainer_hf.loaders.prepared import prepare_validation_batches
    from unified_trainer_hf.loaders.sources import load_from_disk_fn, load_streaming_fn
    from unified_trainer_hf.loaders.token_cache import build_packed_token_cache
    from unified_trainer_hf.loaders.validation import create_validation_batches

__all__ = [
    "ConstantLengthDataset",
    "build_packed_token_cache",
    "create_padded_tensor",
    "create_train_batches",
    "create_train_dataloader",
    "create_validation_batches",
    "create_validation_dataloader",
    "load_from_disk_fn",
    "load_streaming_fn",
    "prepare_automodel_text_validation_batches",
    "prepare_automodel_text_validation_dataloader",
    "prepare_multimodal_validation_batches",
    "prepare_multimodal_validation_dataloader",
    "prepare_validation_batches",
    "prepare_validation_dataloader",
]
_MODULES = [f"loaders.{name}" for name in ("api", "sources", "token_cache", "batches", "constant_length")]
__getattr__ = lazy_names(__name__, "hf", __all__, _MODULES, first=_MODULES[0])
