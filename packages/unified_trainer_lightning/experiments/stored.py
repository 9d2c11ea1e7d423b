"""An experiment's files. This is a stored format, described in docs/experiments.md. None is a pickle."""

import hashlib
import importlib
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import skops.io  # It searches all loaded modules, so it is quicker before torch.

from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.files import atomic_file, write_atomically

FORMAT_VERSION = 2
RESULTS_VERSION = 1
"""That of the rows of `results.json`."""
EXPERIMENT, RESULT, TRIAL = "experiment.json", "result.json", "trial.json"
FEATURES, ESTIMATOR, RELATIONS = "features.skops", "estimator.skops", "relations.skops"

_KNOWN = re.compile(r"(sklearn|xgboost)(\.(?!__|tests?\b|conftest|externals)\w+)+")
_HARMLESS = re.compile(
    r"numpy\.dtype|builtins\.bytearray|sklearn\.feature_selection\.\w+\.\w+_(classif|regression)"
)


def digest(*parts: Any) -> str:
    """Of arrays of numbers, and of what JSON holds."""
    found = hashlib.sha256()
    for part in parts:
        content = (
            part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, sort_keys=True).encode()
        )
        found.update(hashlib.sha256(content).digest())
    return found.hexdigest()[:16]


def unit_folder(root: Path, fold: int, model: str, seed: int) -> Path:
    return root / f"fold_index={fold}" / model / f"seed={seed}"


def write_record(path: Path, values: Mapping[str, Any]) -> None:
    """Strict JSON has no NaN or infinity, so a setting such as `C: .inf` is noted as text."""
    record = json.loads(json.dumps({"format_version": FORMAT_VERSION, **values}), parse_constant=str)
    write_atomically(path, json.dumps(record, indent=1, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or no experiment wrote it. Restore it, or remove it.") from None
    if is_newer:
        raise InputError(f"{path} has format version {record['format_version']}. Upgrade unified-trainer.")
    return record


def save_fitted(path: Path, fitted: Any) -> None:
    with atomic_file(path) as scratch:
        skops.io.dump(fitted, scratch, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


def load_fitted(path: Path, *, trust_code: bool) -> Any:
    """Without `trust_code`, it may name only what skops trusts, and scikit-learn's and XGBoost's classes."""
    try:
        named = skops.io.get_untrusted_types(file=path)
        if foreign := [name for name in named if not (trust_code or _is_known(name))]:
            raise InputError(f"{path} names the code {listed(foreign)}. If you trust it, add `--trust-code`.")
        return skops.io.load(path, trusted=named)
    except ImportError as error:
        raise InputError(f"{path} needs code that cannot be imported: {error}. Install it.") from None
    except (FileNotFoundError, zipfile.BadZipFile, KeyError, EOFError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or train anew.") from None


def _is_known(name: str) -> bool:
    if not _KNOWN.fullmatch(name):
        return bool(_HARMLESS.fullmatch(name))
    module, _, own = name.rpartition(".")
    found = getattr(importlib.import_module(module), own, None)
    is_class = isinstance(found, type) or _HARMLESS.fullmatch(name)
    return bool(is_class and getattr(found, "__module__", None) == module)
