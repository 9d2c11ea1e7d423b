"""From the path of a source to the files that it stands for."""

import glob
import logging
import re
from pathlib import Path

from unified_trainer.data.readers.base import bare_suffix, format_of
from unified_trainer.utils.encoding import DecodedFile
from unified_trainer.utils.errors import InputError, listed

log = logging.getLogger(__name__)

TOKEN_FILES = {".bin": None, ".u16": "uint16", ".uint16": "uint16", ".u32": "uint32", ".uint32": "uint32"}
_UNREADABLE = {
    ".arrow",
    ".zip",
    ".tar",
    ".bz2",
    ".xz",
    ".xlsx",
    ".xls",
    ".docx",
    ".pdf",
    ".npy",
    ".npz",
    ".pkl",
}
_OTHER_FILES = {".txt", ".md", ".yaml", ".yml", ".pth", ".pt", ".safetensors", ".gguf"}
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
}
_ONLY_A_SPLIT = re.compile(rf"({'|'.join(_SPLITS)})([-_]\d+(-of-\d+)?)?[./]", re.IGNORECASE)
_ENDS_IN_A_SPLIT = re.compile(rf"[-_.]({'|'.join(_SPLITS)})(?=\.)", re.IGNORECASE)


def kind_of(file: Path, encoding: str) -> str:
    """`text`, `tokens`, or the format of its records."""
    if encoding == "raw":
        return "text"
    return "tokens" if file.suffix.lower() in TOKEN_FILES else format_of(file) or "text"


def is_hub_name(path: Path, *, needs_owner: bool = True) -> bool:
    """A mistyped local path is none, if its folder exists or its name is that of a file or a run."""
    form = re.fullmatch(r"(?!runs/)(?:(\w[\w.-]*)/)?(?!checkpoint-\d+$)\w[\w.-]*", path.as_posix())
    if not form or bare_suffix(path) in {*_OTHER_FILES, *TOKEN_FILES, *_UNREADABLE} or format_of(path):
        return False
    # Not `exists`, which on some disks takes a folder `qwen` for the owner `Qwen`.
    return not any(one.name == form[1] for one in Path().iterdir()) if form[1] else not needs_owner


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (
        (path / "state.json").exists() and any(path.glob("*.arrow"))
    )


def files_of(path: Path, encoding: str, role: str) -> tuple[list[Path], int]:
    """Return the files to read for `train` or `validation`, and how many of a folder's are left out."""
    taken, files = data_files(path, encoding)
    if path.is_dir():
        taken = _of_split(path, taken, encoding, role)
    if left_out := sorted(set(files) - set(taken)):
        log.warning("Of %s, these are left out: %s. A glob picks files exactly.", path, listed(left_out, 5))
    return taken, len(left_out)


def _of_split(folder: Path, files: list[Path], encoding: str, role: str) -> list[Path]:
    """Return the split for a role, if the names in a folder show that it holds several."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        split = next(filter(None, map(_split_named_by, file.relative_to(folder).parts)), None)
        splits.setdefault(split, []).append(file)
    others = [file for file in splits.get(None, ()) if file.stem.lower() not in ("readme", "license")]
    is_corpus = any(kind_of(file, encoding) == "text" for file in others)  # Such as code, with its tests
    held_out = splits.get("validation") or splits.get("test")
    if is_corpus or not held_out:
        return files
    if role != "train":
        return held_out
    if "train" in splits:
        return splits["train"]
    # Beside files of no split, `unit_test_talks.jsonl` is just a name, but `data_test` beside `data` is none.
    plain = set(others)
    return [
        file
        for file in files
        if file in plain
        or not (
            _ONLY_A_SPLIT.match(str(file.relative_to(folder)))
            or file.with_name(_ENDS_IN_A_SPLIT.sub("", file.name)) in plain
        )
    ] or files


def _split_named_by(name: str) -> str | None:
    """Return the last split that a name has. An earlier word may be a topic, as in `dev_chats_train`."""
    words = re.findall(r"[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())
    return next(filter(None, map(_SPLITS.get, reversed(words))), None)


def data_files(path: Path, encoding: str) -> tuple[list[Path], list[Path]]:
    """Return the data files of a path, in an order that is the same everywhere, and all of its files.

    A folder stands for its record or token files or, if it has none, for its text files.
    """
    if path.is_file():
        if bare_suffix(path) in _UNREADABLE and encoding != "raw":
            raise InputError(
                f"{path} is in a format that is not read. Save it as text, JSONL, CSV or Parquet, or set "
                "`data.encoding=raw` to take its bytes as they are."
            )
        return [path], [path]
    if path.is_dir():
        below = glob.glob(f"{glob.escape(str(path))}/**", recursive=True)  # noqa: PTH207  It follows links.
        found = [one for one in map(Path, below) if not any(map(_is_hidden, one.relative_to(path).parts))]
    elif path.exists():
        raise InputError(f"{path} is neither a file nor a folder. Save it as a file first.")
    elif not (found := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        problem = "matches no file" if re.search(r"[*?[]", str(path)) else "does not exist"
        hint = "" if path.is_absolute() else f"; it starts at {Path.cwd()}"
        raise InputError(f"{path} {problem}. Check the path{hint}.")
    files = taken = sorted((one for one in found if one.is_file()), key=lambda one: one.parts)
    if path.is_dir():
        structured = [one for one in files if kind_of(one, encoding) != "text"]
        texts = [
            one
            for one in files
            if bare_suffix(one) in (".txt", ".md", ".py", ".rst", ".html")
            and one.stem.lower() not in ("readme", "license")
        ]
        # A corpus of texts often comes with one file that describes it.
        is_corpus = len(texts) > len(structured) or not structured
        plain = (one for one in files if kind_of(one, encoding) == "text" and _is_text(one, encoding))
        taken = list(plain) if is_corpus else structured
    elif encoding != "raw":
        taken = [one for one in files if bare_suffix(one) not in _UNREADABLE]
    if not taken:
        raise InputError(
            f"{path} holds no data file. Name text, JSONL, JSON, CSV, TSV, Parquet or token files."
        )
    return taken, files


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _is_text(file: Path, encoding: str) -> bool:
    """A .txt file is taken to be, so that a wrong encoding is an error."""
    if encoding == "raw" or bare_suffix(file) in (".txt", ".md"):
        return True
    try:
        return bare_suffix(file) not in _UNREADABLE and "\0" not in next(
            iter(DecodedFile(file, encoding="latin-1"))
        )
    except InputError:
        return False
