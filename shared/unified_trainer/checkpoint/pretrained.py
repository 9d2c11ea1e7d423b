"""Fills in what follows from `model.pretrained`, before a config is checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.manifest import DamagedCheckpoint, read_manifest
from unified_trainer.checkpoint.saved_model import open_model
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.config.section import as_user_path, refuse
from unified_trainer.errors import InputError
from unified_trainer.models import ModelConfig

SEQ_LEN, LEARNING_RATE = 1024, 2e-5


def follow_pretrained(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The raw values of a config, with defaults from the model at `path`."""
    saved, tokenizer = _continued(values.get("output_dir"), path) or _opened(path)
    model = {name: value for name, value in values["model"].items() if value is not None}
    if model.get("type", saved.type) != saved.type:
        raise refuse(
            "model.type", f"is {model['type']}, but {path} is {saved.type}. Remove the type and sizes."
        )
    data = {"seq_len": min(SEQ_LEN, saved.context_length or SEQ_LEN)} | (
        {"tokenizer": tokenizer} if tokenizer else {}
    )
    defaults = {
        "model": saved.model_dump(exclude={"dropout"}),
        "data": data,
        "optimizer": {"learning_rate": LEARNING_RATE},
    }
    filled = {**values, "model": model}
    for name, section in defaults.items():
        if isinstance(given := filled.get(name) or {}, Mapping):
            filled[name] = {**section, **given}
    if isinstance(filled["data"], Mapping) and "tokenizer" not in filled["data"] and saved.vocab_size != 256:
        problem = f"is missing: {path} has {saved.vocab_size:,} token ids and brings no tokenizer."
        raise refuse("data.tokenizer", f"{problem} For a World model, set it to rwkv_world.")
    return filled


def _opened(path: Path) -> tuple[ModelConfig, str | None]:
    try:
        saved = open_model(path)
    except InputError as error:
        raise refuse("model.pretrained", f"cannot be opened: {error}") from None
    if saved.is_custom:  # Its code is never taken over from it.
        problem = "holds a user's own model. Set `model.type: custom`, and name the code in `model.custom`."
        raise refuse("model.pretrained", problem)
    return saved.config, saved.run.data.tokenizer if saved.run else None


def _continued(output_dir: object, path: Path) -> tuple[ModelConfig, str | None] | None:
    """A run that has started knows its sizes, so the pretrained model need not move along with it."""
    if not isinstance(output_dir, str | Path):
        return None
    folder = RunFolder(as_user_path(Path(output_dir)))
    for step in reversed(folder.saved_steps()):
        try:
            run = read_manifest(folder.checkpoint_path(step)).config
        except DamagedCheckpoint:
            continue  # `train` reports it.
        if run is None or run.model.type == "custom" or run.model.pretrained != path:
            return None
        return run.model, run.data.tokenizer
    return None
