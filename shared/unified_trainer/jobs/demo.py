"""A small run on text that every Python ships."""

from pathlib import Path
from pydoc_data.topics import topics

from unified_trainer.config.overrides import apply_overrides
from unified_trainer.config.schema import RunConfig
from unified_trainer.jobs.resolve import resolve_config
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import write_atomically

PROMPT = "The "
_TEXT = "python-reference.txt"
_UNSET = "<the demo's own text>"
_SETTINGS = {
    "output_dir": "runs/demo",
    "model": {"layers": 2, "width": 96, "heads": 3},
    "data": {"train": _UNSET, "validation_fraction": 0.02, "seq_len": 64},
    "optimizer": {"learning_rate": 5e-3},
    "training": {"max_steps": 1200, "log_interval": 100},
    "evaluation": {"eval_steps": 400},
    "checkpoint": {"save_steps": 400, "save_total_limit": 2},
}


def prepare_demo(overrides: list[str]) -> RunConfig:
    """Return the demo's config. Unless `data.train` is overridden, its text is put into the run folder."""
    config = resolve_config(apply_overrides(_SETTINGS, overrides), "The demo's config")
    if config.data.train != Path(_UNSET):
        return config
    path = config.output_dir / _TEXT
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, "\n".join(topics[name] for name in sorted(topics)))
        except OSError as error:
            raise InputError(
                f"`output_dir`: {path} cannot be written: {error.strerror}. Choose another."
            ) from None
    return config.model_copy(update={"data": config.data.model_copy(update={"train": path})})
