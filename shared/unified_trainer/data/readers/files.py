"""Finds the files that the path of a source stands for."""

import glob
import re
from pathlib import Path

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.readers.base import bare_suffix, file_format
from unified_trainer.utils.encoding import DecodedFile, is_utf32
from unified_trainer.utils.errors import InputError

TOKEN_FILES = {".bin": None, ".u16": "uint16", ".uint16": "uint16", ".u32": "uint32", ".uint32": "uint32"}
_ARCHIVES = {".zip", ".tar", ".bz2", ".xz"}
_UNREADABLE = {*_ARCHIVES, ".arrow", ".xlsx", ".xls", ".docx", ".pdf", ".npy", ".npz", ".pkl"}
_TEXT_FILES = {".txt", ".md", ".py", ".rst", ".html"}
_OTHER_FILES = {".txt", ".md", ".yaml", ".yml", ".pth", ".pt", ".safetensors", ".gguf"}
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
}
_ONLY_A_SPLIT = re.compile(rf"({'|'.join(_SPLITS)})([-_]\d+(-of-\d+)?)?[./]", re.IGNORECASE)
_ENDS_IN_A_SPLIT = re.compile(rf"[-_.]({'|'.join(_SPLITS)})(?=\.)", re.IGNORECASE)


def file_kind(file: Path, encoding: str) -> str:
    """Return `text`, `tokens`, or the format of a file's records."""
    if encoding == "raw":
        return "text"
    return "tokens" if file.suffix.lower() in TOKEN_FILES else file_format(file) or "text"


def is_hub_name(path: Path, *, needs_owner: bool = True) -> bool:
    """Tell whether a path can be a name on the Hub.

    A mistyped local path cannot, if its folder exists or its name is that of a file or a run.
    """
    form = re.fullmatch(r"(?!runs/)(?:(\w[\w.-]*)/)?(?!checkpoint-\d+$)\w[\w.-]*", path.as_posix())
    if not form or bare_suffix(path) in {*_OTHER_FILES, *TOKEN_FILES, *_UNREADABLE} or file_format(path):
        return False
    # Not `exists`, which on some disks takes a folder `qwen` for the owner `Qwen`.
    return not any(entry.name == form[1] for entry in Path().iterdir()) if form[1] else not needs_owner


def is_saved_dataset(path: Path) -> bool:
    """Tell whether a folder was written by `save_to_disk`."""
    is_one_split = (path / "state.json").exists() and any(path.glob("*.arrow"))
    return is_one_split or (path / "dataset_dict.json").exists()


def is_dataset(source: SourceConfig) -> bool:
    """Tell whether a source is read through the `datasets` library."""
    if source.subset or source.split or source.revision or is_saved_dataset(source.path):
        return True
    return not source.path.exists() and is_hub_name(source.path)


def files_of_split(folder: Path, files: list[Path], encoding: str, role: str) -> list[Path]:
    """Return the files for the role `train` or `validation`, if a folder's names show several splits."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        split = next(filter(None, map(_split_named_by, file.relative_to(folder).parts)), None)
        splits.setdefault(split, []).append(file)
    others = [file for file in splits.get(None, ()) if not _is_readme(file)]
    is_corpus = any(file_kind(file, encoding) == "text" for file in others)  # Such as code, with its tests
    held_out = splits.get("validation") or splits.get("test")
    if is_corpus or not held_out:
        return files
    if role != "train":
        return held_out
    if "train" in splits:
        return splits["train"]
    # Beside files of no split, `unit_test_talks.jsonl` is just a name, but `data_test` beside `data` is none.
    plain = set(others)

    def is_held_out(file: Path) -> bool:
        has_twin = file.with_name(_ENDS_IN_A_SPLIT.sub("", file.name)) in plain
        return has_twin or bool(_ONLY_A_SPLIT.match(str(file.relative_to(folder))))

    return [file for file in files if file in plain or not is_held_out(file)] or files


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
        found = [file for file in map(Path, below) if not any(map(_is_hidden, file.relative_to(path).parts))]
    elif path.exists():
        raise InputError(f"{path} is neither a file nor a folder. Save it as a file first.")
    elif not (found := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        problem = "matches no file" if re.search(r"[*?[]", str(path)) else "does not exist"
        hint = "" if path.is_absolute() else f"; it starts at {Path.cwd()}"
        raise InputError(f"{path} {problem}. Check the path{hint}.")
    files = taken = sorted((file for file in found if file.is_file()), key=lambda file: file.parts)
    if path.is_dir():
        structured = [file for file in files if file_kind(file, encoding) != "text"]
        texts = [file for file in files if bare_suffix(file) in _TEXT_FILES and not _is_readme(file)]
        # A corpus of texts often comes with one file that describes it.
        is_corpus = len(texts) > len(structured) or not structured
        plain = (file for file in files if file_kind(file, encoding) == "text" and _is_text(file, encoding))
        taken = list(plain) if is_corpus else structured
    elif encoding != "raw":
        taken = [file for file in files if bare_suffix(file) not in _UNREADABLE]
    if not taken:
        raise InputError(
            f"{path} holds no data file. Name text, JSONL, JSON, CSV, TSV, Parquet or token files."
        )
    return taken, files


def _is_readme(file: Path) -> bool:
    return file.stem.lower() in ("readme", "license")


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _is_text(file: Path, encoding: str) -> bool:
    """Tell text from binary data. A .txt file always counts as text, so that a wrong encoding is an error."""
    if encoding == "raw" or bare_suffix(file) in (".txt", ".md"):
        return True
    chunks = iter(DecodedFile(file, encoding=encoding if is_utf32(encoding) else "latin-1"))
    try:
        return bare_suffix(file) not in _UNREADABLE and "\0" not in next(chunks)
    except InputError:
        return False
