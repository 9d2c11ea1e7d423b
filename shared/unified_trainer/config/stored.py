"""The `config.yaml` of a run folder, which describes the run wherever the folder now lies."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

CONFIG = "config.yaml"
_HEADER = "# The resolved config of a unified-trainer run folder, version 1."
_WRITTEN_IN = "# Written in: "


def header_for(output_dir: Path) -> str:
    return f"{_HEADER}\n{_WRITTEN_IN}{json.dumps(str(output_dir))}\n"


def is_stored_config(content: bytes) -> bool:
    return content.startswith(_HEADER.encode())


def lies_in_a_run(file: Path) -> bool:
    return (file.parent / "metrics.jsonl").exists() or any(file.parent.glob("checkpoint-*"))


def upgrade(values: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config's raw values, without the `content_field: text` that format 1 stored unasked.

    With it, a run would go on with a `text` column although the records have messages.
    """
    data = values.get("data")
    if isinstance(data, dict) and "drop" not in data and data.get("content_field") == "text":
        return values | {"data": data | {"content_field": None}}
    return values


def with_rows_as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's raw config. One of RWKV-7 that lacks `training.chunk_length` has whole rows."""
    if values.get("model", {}).get("type") != "rwkv7":
        return values
    return values | {"training": {"chunk_length": None} | values.get("training", {})}


def relocate(values: dict[str, Any], file: Path, *, always: bool) -> dict[str, Any]:
    """Return a stored config's raw values, with paths that follow where the run folder now is.

    Unless `always` is set, an `output_dir` that a user has edited in the file stays.
    """
    folder, stored = file.parent, values.get("output_dir")
    if not isinstance(stored, str):
        return values
    if not always and not (lies_in_a_run(file) and _written_output_dir(file) in (stored, None)):
        return values
    before = Path(stored)
    if os.path.realpath(before) == os.path.realpath(folder):
        return values
    values = values | {"output_dir": str(folder)}
    # The working folder from which the stored `output_dir` leads to the run, if there is one
    absolute = Path(os.path.normpath(folder.absolute()))
    start = next((parent for parent in absolute.parents if parent / before == absolute != before), None)
    if isinstance(data := values.get("data"), dict):
        roles = data.keys() & {"train", "validation"}
        values["data"] = data | {role: _relocate_source(data[role], before, folder, start) for role in roles}
    if isinstance(evaluation := values.get("evaluation"), dict) and "tasks" in evaluation:
        tasks = _relocate_source(evaluation["tasks"], before, folder, start)
        values["evaluation"] = evaluation | {"tasks": tasks}
    checkpoint = values.get("checkpoint")
    mirror = checkpoint.get("mirror") if isinstance(checkpoint, dict) else None
    if start and isinstance(mirror, str) and ":" not in mirror and not mirror.startswith("~"):
        values["checkpoint"] = values["checkpoint"] | {"mirror": str(start / mirror)}
    return values


def _written_output_dir(file: Path) -> Any:
    """Return the `output_dir` that was written into the file. An older file leaves that to the manifests."""
    second_line = file.read_text(encoding="utf-8", errors="replace").splitlines()[1]
    with suppress(ValueError, OSError, LookupError, TypeError):
        if second_line.startswith(_WRITTEN_IN):
            return json.loads(second_line.removeprefix(_WRITTEN_IN))
        manifests = file.parent.glob("checkpoint-*/manifest.json")
        newest = max(manifests, key=lambda path: (len(path.parent.name), path.parent.name))
        return json.loads(newest.read_bytes())["config"]["output_dir"]
    return None


def _relocate_source(source: Any, before: Path, folder: Path, start: Path | None) -> Any:
    """Return a data source, whose paths follow the run folder or the earlier working folder if they must."""
    if isinstance(source, list):
        return [_relocate_source(item, before, folder, start) for item in source]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _relocate_source(source["path"], before, folder, start)}
    if not isinstance(source, str):
        return source
    if Path(source).is_relative_to(before) and (inside := folder / Path(source).relative_to(before)).exists():
        return str(inside)
    return str(start / source) if start and (start / source).exists() else source
