"""Describes the schema: as a JSON Schema, with which an editor checks a file, and as a page of the docs.

`python -m unified_trainer.config.reference` prints docs/config-reference.md.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from unified_trainer.config.data import SourceConfig
from unified_trainer.config.fields import Leaf, leaves, types_in
from unified_trainer.config.objective import RewardConfig
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.tasks import TaskConfig

_INTRODUCTION = """\
# Config reference

Generated from the schema by `python -m unified_trainer.config.reference > docs/config-reference.md`.
A field works on all four backends, unless it says otherwise. A *free* field may change when a run is
continued; to change any other, [start a branch](training.md#branch).
[Training](training.md) explains files and overrides.
"""
_LLAMA = "`model` with `type: llama`"
_LIKE_LLAMA = "It has Llama's fields, without Llama's `variant`. These differ, or are its own:\n\n"
_TYPE_NAMES = {int: "integer", float: "number", bool: "true, false", str: "text", Path: "path", date: "date"}


def json_schema() -> str:
    """Return the JSON Schema of names and types. Rules between fields are left to `load_config`."""
    schema = RunConfig.model_json_schema()
    for name in ("model", "objective"):  # Their `type` is optional.
        schema["properties"][name]["anyOf"] = schema["properties"][name].pop("oneOf")
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)  # An override or a pretrained model may give the value.
        for field in section.get("properties", {}).values():
            if "default" not in field:  # Null stands for the derived value.
                rule = {key: field.pop(key) for key in list(field) if key not in ("title", "description")}
                field["anyOf"] = [*rule.get("anyOf", [rule]), {"type": "null"}]
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


def config_reference() -> str:
    tables: dict[str, dict[str, None]] = defaultdict(dict)
    fields = list(leaves())
    for name, item in (("evaluation.tasks", TaskConfig), ("objective.rewards", RewardConfig)):
        owner = next(leaf for leaf in fields if leaf.name == name)
        end = 1 + max(at for at, leaf in enumerate(fields) if leaf.section is owner.section)
        fields[end:end] = leaves(item, f"{name}.", owner.free)
    for leaf in fields:
        section, _, key = leaf.name.rpartition(".")
        title = f"`{section}`" if section else "Top level"
        if section.startswith("model.custom."):
            if section != "model.custom.jax":
                continue
            title = "`model.custom.jax`, and likewise `torch`, `lightning` and `mlx`"
        if section in ("model", "objective"):
            title += f" with `type: {leaf.section.model_fields['type'].default}`"
        meaning = " ".join((leaf.info.description or "").split())
        on_resume = "free" if leaf.free else ""
        cells = (f"`{key}`", _values(leaf.info.annotation), _default(leaf), on_resume, meaning)
        tables[title][f"| {' | '.join(cells)} |\n"] = None  # Families share some sections.
    head = "| Field | Values | Default | On resume | Meaning |\n|---|---|---|---|---|\n"
    body, llama = "", tables[_LLAMA]
    for title, rows in tables.items():
        note = ""
        if title != _LLAMA and _names(rows) >= _names(llama) - {"`variant`"}:
            note, rows = _LIKE_LLAMA, {row: None for row in rows if row not in llama}
        body += f"\n## {title}\n\n{note}{head}{''.join(rows)}"
    return _INTRODUCTION + body


def _names(rows: Iterable[str]) -> set[str]:
    return {row.split()[1] for row in rows}


def _values(annotation: Any) -> str:
    if get_origin(annotation) is dict:
        return "a mapping"
    if SourceConfig in types_in(annotation):
        return "path, source, a list of them, null"
    if TaskConfig in types_in(annotation):
        return "a list of tasks, as below"
    if RewardConfig in types_in(annotation):
        return "a list of rewards, as below"
    names = []
    for kind in types_in(annotation):
        if get_origin(kind) is Literal:
            names += [f"`{value}`" for value in get_args(kind)]
        elif isinstance(kind, type) and kind in _TYPE_NAMES:
            names.append(_TYPE_NAMES[kind])
        elif kind is type(None):
            names.append("null")
    if any(get_origin(kind) is tuple for kind in types_in(annotation)):
        if any(get_origin(kind) is dict for kind in types_in(annotation)):
            return f"a list of {names[0]}, a mapping, null"
        return f"a list of {', '.join(names)}"
    return ", ".join(names)


def _default(leaf: Leaf) -> str:
    if leaf.info.is_required():
        return "required"
    if leaf.info.default_factory:
        empty: dict[object, str] = {tuple: "`[]`", dict: "`{}`"}
        return empty.get(leaf.info.default_factory, "derived")
    default = json.dumps(leaf.info.default).strip('"')
    return f"`{default}`"


if __name__ == "__main__":
    print(config_reference(), end="")  # noqa: T201
