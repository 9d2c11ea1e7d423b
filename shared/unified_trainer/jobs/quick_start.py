"""The configs to start from: a demo on text that every Python ships, and commented templates."""

from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

from unified_trainer.config.overrides import apply_overrides
from unified_trainer.config.reference import json_schema
from unified_trainer.config.schema import RunConfig
from unified_trainer.jobs.resolve.config import resolve_config
from unified_trainer.utils.errors import InputError, check_choice, write_failure
from unified_trainer.utils.files import write_atomically

KINDS = ("pretrain", "finetune", "dpo", "grpo", "rwkv", "experiment")
SCHEMA = "unified-trainer.schema.json"
PROMPT = "The "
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
    path = config.output_dir / "python-reference.txt"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, "\n".join(topics[name] for name in sorted(topics)))
        except OSError as error:
            raise InputError(
                f"`output_dir`: {path} cannot be written: {error.strerror}. Choose another."
            ) from None
    return config.model_copy(update={"data": config.data.model_copy(update={"train": path})})


def write_template(kind: str, path: Path) -> None:
    """Write the template of a kind. A run's config gets the JSON Schema beside it, for editors.

    An existing file is refused, unless it is that template unedited.
    """
    check_choice("KIND", kind, KINDS)
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"{path} would hold YAML. Give a name that ends in .yaml.")
    text = files("unified_trainer.config").joinpath("templates", f"{kind}.yaml").read_text(encoding="utf-8")
    has_schema = kind != "experiment"
    if has_schema:
        text = f"# yaml-language-server: $schema={SCHEMA}\n{text}"
    try:
        if path.exists() and not (path.is_file() and path.read_text("utf-8", errors="replace") == text):
            raise InputError(f"{path} exists already. Give another name, as in `init {kind} my-{kind}.yaml`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if has_schema:
            write_atomically(path.with_name(SCHEMA), json_schema())
        write_atomically(path, text)
    except OSError as error:
        raise write_failure(path, error) from error
