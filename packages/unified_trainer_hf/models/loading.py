"""What the core calls for a Hub name, or for a folder of Transformers, PEFT or mlx-lm."""

from pathlib import Path

from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.hub import refuse_gguf_files
from unified_trainer_hf.models.adapter_folder import SETTINGS
from unified_trainer_hf.models.files import ModelFiles
from unified_trainer_hf.models.pretrained import open_pretrained
from unified_trainer_hf.models.saved_mlx_adapter import MlxAdapter, is_of_mlx_lm
from unified_trainer_hf.models.saved_peft_adapter import PeftAdapter


def open_model(path: Path, options: LoadOptions) -> SavedModel:
    files = ModelFiles.open(path, options.revision)
    if files.has(SETTINGS):
        return (MlxAdapter if is_of_mlx_lm(files.json(SETTINGS)) else PeftAdapter)(files, options)
    if not files.has("config.json"):
        if files.commit:
            refuse_gguf_files(path.as_posix(), files.commit)
        raise InputError(f"{path} has no config.json. Name a model for Transformers, or an adapter for PEFT.")
    return open_pretrained(files, options)
