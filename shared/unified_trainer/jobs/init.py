"""Writes a commented config to start from."""

from importlib.resources import files
from pathlib import Path

from unified_trainer.config.json_schema import json_schema
from unified_trainer.utils.errors import InputError, check_choice, write_failure
from unified_trainer.utils.files import write_atomically

KINDS = ("pretrain", "finetune", "rwkv", "experiment")
SCHEMA = "unified-trainer.schema.json"


def write_template(kind: str, path: Path) -> None:
    """Write the template of a kind. A run's config gets the JSON Schema beside it, for editors."""
    check_choice("KIND", kind, KINDS)
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"{path} would hold YAML. Give a name that ends in .yaml.")
    if path.exists():
        raise InputError(f"{path} exists already. Give another name, as in `init {kind} my-{kind}.yaml`.")
    text = files("unified_trainer.config").joinpath("templates", f"{kind}.yaml").read_text(encoding="utf-8")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind != "experiment":
            write_atomically(path.with_name(SCHEMA), json_schema())
            text = f"# yaml-language-server: $schema={SCHEMA}\n{text}"
        write_atomically(path, text)
    except OSError as error:
        raise write_failure(path, error) from error
