"""What the core calls for a Hub name, or for a folder of Transformers or PEFT."""

from pathlib import Path

from unified_trainer.checkpoint.model import SavedModel
from unified_trainer.checkpoint.saved_model import Opening
from unified_trainer.errors import InputError
from unified_trainer_hf.models.adapter import SETTINGS, Adapter
from unified_trainer_hf.models.files import Files
from unified_trainer_hf.models.whole import open_whole


def open_model(path: Path, how: Opening) -> SavedModel:
    files = Files.open(path, how.revision)
    if files.has(SETTINGS):
        return Adapter(files, how)
    if not files.has("config.json"):
        raise InputError(f"{path} has no config.json. Name a model for Transformers, or an adapter for PEFT.")
    return open_whole(files, how)
