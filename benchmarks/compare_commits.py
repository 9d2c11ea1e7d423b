"""Check that two commits behave alike, by running the same small workloads on both.

    python benchmarks/compare_commits.py BASE [OTHER] [--only llama] [--keep DIR]

BASE and OTHER are git revisions, and OTHER is the working tree by default. Every file that a case of
`compare_cases.py` writes must be the same, with each number equal to the last bit. Only what follows from the
clock, a random id or the folder's place is left out. The exit code is 1 if a case differs or fails.

Records in DIR are valid for one machine and one set of installed libraries. The first run on a machine takes
some minutes longer, since it compiles C++ kernels, XLA programs and MLX's fused kernels.
"""

import csv
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Iterator
from io import BytesIO
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the type bfloat16.
import numpy as np
from safetensors import safe_open

from compare_cases import CASES, ENVIRONMENT
from report import HERE, parser_for

UNSTABLE_KEYS = {
    *("tokens_per_second", "steps_per_second", "seconds_per_step", "data_wait", "mfu"),  # The clock
    *("checksum", "manifest_sha256"),  # Hashes of a manifest, which has the run's id
}
"""The fields of which only the presence and the position are compared."""
UNSTABLE_PLACES = re.compile(r"^(identity\.id|trainer\.state\.(log|line\[.*\.serial))$")
"""So it is with a run's random id, `fit`'s hash of a timed log row, and its serials, which are times."""
UNREAD_SUFFIXES = {".skops", ".lock"}
"""A skops file names its parts by their addresses in memory. Its model is compared by its predictions."""
FILES_SHOWN = 6


# Recording


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", HERE.parent, *arguments], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(2)
    return done.stdout


def commit_of(revision: str) -> str:
    return git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()


def extract(commit: str, folder: Path) -> Path:
    with tarfile.open(fileobj=BytesIO(git("archive", commit, "pyproject.toml", "shared", "packages"))) as tar:
        tar.extractall(folder, filter="data")
    return folder


def write_metadata(tree: Path, folder: Path) -> None:
    """Write a distribution with the tree's entry points. First on the path, it hides an installed one."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    lines = []
    for group, points in ({"console_scripts": project["scripts"]} | project["entry-points"]).items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info := folder / "unified_trainer-0.dist-info").mkdir(parents=True)
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )


def prepare_environment(tree: Path, scratch: Path, builds: Path) -> dict[str, str]:
    """Return the variables that select a tree and give it empty caches.

    Only `builds` is shared between trees. Its kernels and XLA programs are found by a hash of their source.
    """
    write_metadata(tree, scratch / "metadata")
    (builds / "kernels").mkdir(parents=True, exist_ok=True)
    (cache := scratch / "cache").mkdir()
    (cache / "kernels").symlink_to(builds / "kernels")
    path = scratch / "metadata", tree / "shared", tree / "packages", HERE
    return {
        **os.environ,
        **ENVIRONMENT,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "UNIFIED_TRAINER_CACHE": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "JAX_COMPILATION_CACHE_DIR": str(builds / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def record(commit: str | None, names: list[str], records: Path, builds: Path) -> dict[str, str]:
    """Run the cases that `records` lacks on a commit or the working tree, and return the errors by case."""
    missing = [name for name in names if not (records / f"{name}.json").exists()]
    errors: dict[str, str] = {}
    if not missing:
        return errors
    records.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        tree = extract(commit, scratch / "tree") if commit else HERE.parent
        environment = prepare_environment(tree, scratch, builds)
        (work := scratch / "work").mkdir()
        for framework in dict.fromkeys(name.partition("-")[0] for name in missing):
            group = [name for name in missing if name.startswith(f"{framework}-")]
            code = "import sys, compare_cases; compare_cases.run_cases(*sys.argv[1:])"
            command = [sys.executable, "-c", code, str(tree), *group]
            done = subprocess.run(
                command, cwd=work, env=environment, capture_output=True, text=True, errors="replace"
            )
            for name in group:
                if not (outcome := work / f"{name}.json").exists():
                    errors[name] = f"The process exited with {done.returncode}.\n{done.stderr[-1000:]}"
                elif error := json.loads(outcome.read_text())["error"]:
                    errors[name] = error
                else:
                    shutil.rmtree(records / name, ignore_errors=True)
                    shutil.move(work / name, records)
                    shutil.move(outcome, records)  # It goes last, since it marks the record as whole.
    seconds = time.perf_counter() - started
    label = commit[:7] if commit else "the working tree"
    print(f"Ran {len(missing)} of {len(names)} cases on {label} in {seconds:.0f} s.", file=sys.stderr)
    return errors


# Reading a record


def list_files(folder: Path) -> set[str]:
    """Return a record's files. Orbax names its own at random, so its folder stands for them."""
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {re.sub(r"/orbax/.*", "/orbax", path) for path in paths}


def flatten(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a JSON value in order, with its place, such as `[3](step 4).loss`."""
    if UNSTABLE_PLACES.search(place) or place.rpartition(".")[2] in UNSTABLE_KEYS:
        yield place, "left out"
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            if not key.startswith("orbax/"):
                yield from flatten(item, f"{place}.{key}" if place else key)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            step = f"(step {item['step']})" if isinstance(item, dict) and "step" in item else ""
            yield from flatten(item, f"{place}[{index}]{step}")
    else:
        yield place, value


def parse_cell(cell: str) -> object:
    try:
        return json.loads(cell)
    except ValueError:
        return cell


def read_fields(path: Path, root: str) -> list[tuple[str, Any]]:
    """Return the named values and tensors in a file. `root` is where it was written, and is masked."""
    if path.is_dir() or path.suffix in UNREAD_SUFFIXES:
        return []
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            metadata = dict(sorted((file.metadata() or {}).items()))
            return [*((name, file.get_tensor(name)) for name in file.keys()), *flatten(metadata, "metadata")]  # noqa: SIM118
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return list(arrays.items())
    try:
        text = path.read_bytes().decode().replace(root, "<root>")
    except UnicodeDecodeError:
        return [("sha256", hashlib.sha256(path.read_bytes()).hexdigest())]
    if path.name == "exports.json":  # Its keys hash files whose metadata safetensors writes in any order.
        numbers = count()
        text = re.sub(r"[0-9a-f]{64}", lambda _: f"<hash {next(numbers)}>", text)
    if path.suffix == ".json":
        return list(flatten(json.loads(text)))
    if path.suffix == ".jsonl":
        return list(flatten([json.loads(line) for line in text.splitlines()]))
    if path.suffix == ".csv":
        rows = csv.DictReader(text.splitlines())
        return list(flatten([{key: parse_cell(cell) for key, cell in row.items()} for row in rows]))
    return [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1)]


# Comparing


def is_same(base: Any, other: Any) -> bool:
    """Return whether two values have the same type and bits. A NaN so equals itself."""
    if isinstance(base, np.ndarray) and isinstance(other, np.ndarray):
        return (base.dtype, base.shape, base.tobytes()) == (other.dtype, other.shape, other.tobytes())
    return repr(base) == repr(other)


def describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"{value!r:.80}"


def distance(base: Any, other: Any) -> tuple[float, float] | None:
    """Return the largest absolute and relative difference, if both are numbers of one shape."""
    base, other = np.asarray(base), np.asarray(other)
    if base.shape != other.shape or not base.size or {base.dtype.kind, other.dtype.kind} & set("OSU"):
        return None
    base, other = base.astype(np.float64), other.astype(np.float64)
    absolute = np.abs(base - other)
    scale = np.maximum(np.maximum(np.abs(base), np.abs(other)), np.finfo(np.float64).tiny)
    return float(absolute.max()), float((absolute / scale).max())


def compare_fields(base: list[tuple[str, Any]], other: list[tuple[str, Any]]) -> Iterator[str]:
    """Yield where the keys or their order first differ, and then how the values of common keys do."""
    for base_key, other_key in zip_longest((key for key, _ in base), (key for key, _ in other)):
        if base_key != other_key:
            yield f"has {other_key or 'nothing'} in the place of {base_key or 'nothing'}"
            break
    others = dict(other)
    changed = [
        (key, old, others[key]) for key, old in base if key in others and not is_same(old, others[key])
    ]
    if changed:
        key, old, new = changed[0]
        summary = f"{len(changed)} of {len(base)} differ, first {key}: {describe(old)} -> {describe(new)}"
        if distances := [found for _, old, new in changed if (found := distance(old, new))]:
            absolute, relative = np.max(distances, axis=0)
            summary += f"; largest difference {absolute:.3g}, relative {relative:.3g}"
        yield summary


def compare_case(base: Path, other: Path) -> list[str]:
    """Return how two records of a case differ: their lists of files first, then metrics, then tensors."""
    base_root, other_root = (
        json.loads(one.with_suffix(".json").read_text())["root"] for one in (base, other)
    )
    base_files, other_files = list_files(base), list_files(other)
    lines = [f"{name}: is missing" for name in sorted(base_files - other_files)]
    lines += [f"{name}: is new" for name in sorted(other_files - base_files)]
    for name in sorted(
        base_files & other_files,
        key=lambda name: (not name.endswith("metrics.jsonl"), not name.endswith(".safetensors"), name),
    ):
        fields = read_fields(base / name, base_root), read_fields(other / name, other_root)
        if differences := list(compare_fields(*fields)):
            lines.append(f"{name}: {'; '.join(differences)}")
    return lines


def report_case(name: str, base: Path, other: Path, errors: dict[str, dict[str, str]]) -> bool:
    """Print a case's verdict, and return whether it is identical. `errors` has each side's, by case."""
    failures = {side: by_case[name] for side, by_case in errors.items() if name in by_case}
    for side, error in failures.items():
        print(f"{name}: failed on {side}", *error.splitlines(), sep="\n    ")
    if failures:
        return False
    lines = compare_case(base / name, other / name)
    if len(lines) > FILES_SHOWN:
        lines[FILES_SHOWN:] = [f"and {len(lines) - FILES_SHOWN} more"]
    print(f"{name}: {'differs' if lines else 'identical'}", *lines, sep="\n    ")
    return not lines


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("base", metavar="BASE")
    parser.add_argument("other", metavar="OTHER", nargs="?")
    parser.add_argument("--only", action="append", metavar="SUBSTRING", help="run the cases with this name")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep commits' records and builds here")
    options = parser.parse_args()
    for part in options.only or []:
        if not any(part in name for name in CASES):
            parser.error(f"No case has `{part}` in its name. They are: {', '.join(CASES)}.")
    names = [name for name in CASES if any(part in name for part in options.only or [""])]
    base, other = commit_of(options.base), options.other and commit_of(options.other)
    workloads = hashlib.sha256((HERE / "compare_cases.py").read_bytes()).hexdigest()[:12]

    with tempfile.TemporaryDirectory() as temporary:
        kept = (options.keep or Path(temporary)).resolve()
        base_records = kept / f"{base}-{workloads}"
        # A commit that is compared with itself runs again, which shows whether the cases are repeatable.
        other_records = Path(temporary, "other") if other in (None, base) else kept / f"{other}-{workloads}"
        errors = {
            "BASE": record(base, names, base_records, kept / "builds"),
            "OTHER": record(other, names, other_records, kept / "builds"),
        }
        identical = sum(report_case(name, base_records, other_records, errors) for name in names)
    print(f"{identical} of {len(names)} cases are identical.")
    sys.exit(identical < len(names))


if __name__ == "__main__":
    main()
