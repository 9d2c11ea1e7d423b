"""What the core calls for a Hub name, or for a folder of Transformers or PEFT."""

from pathlib import Path

from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.hub import refuse_gguf_files
from unified_trainer_hf.models.files import ModelFiles
from unified_trainer_hf.models.pretrained import open_pretrained
from unified_trainer_hf.models.saved_adapter import SETTINGS, Adapter


def open_model(path: Path, options: LoadOptions) -> SavedModel:
    files = ModelFiles.open(path, options.revision)
    if files.has(SETTINGS):
        return Adapter(files, options)
    if not files.has("config.json"):
        if files.commit:
            refuse_gguf_files(path.as_posix(), files.commit)
        raise InputError(f"{path} has no config.json. Name a model for Transformers, or an adapter for PEFT.")
    return open_pretrained(files, options)
