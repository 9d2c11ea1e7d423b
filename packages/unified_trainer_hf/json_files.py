"""Reads and writes the JSON files among a model's small files, which are held as bytes by name."""

import json
from collections.abc import Mapping
from typing import Any

from unified_trainer.utils.errors import InputError


def read_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"The model's {name} holds no JSON object: {error}. Correct it.") from None


def as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()
