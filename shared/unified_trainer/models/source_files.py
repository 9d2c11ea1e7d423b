"""The settings and tokenizer files of a pretrained model, which checkpoints and exports keep unchanged."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from unified_trainer.utils.errors import InputError

SOURCE_FILES = "source_files"
"""The folder of a checkpoint that holds them."""
UNUSED_TENSORS = "unused.safetensors"
"""The file of a checkpoint that holds `SavedModel.unused_tensors`."""
CHAT_TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
MODEL_FILES = ("config.json", "generation_config.json", "*processor_config.json", "chat_template.json")
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.*", "*.model", "tokenizer.model.*", "*.tiktoken"),
    *(CHAT_TEMPLATE, f"{MORE_TEMPLATES}/*.jinja"),
)
_STORABLE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")

FileContents = Mapping[str, str | bytes]
"""Small files by their path within a folder."""


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """Return the files that match, but for hidden ones and copies such as `tokenizer (1).json`."""
    found = {
        file.relative_to(folder).as_posix(): file for pattern in patterns for file in folder.glob(pattern)
    }
    try:
        names = sorted(name for name, file in found.items() if _STORABLE.fullmatch(name) and file.is_file())
        return {name: found[name].read_bytes() for name in names}
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Restore it.") from None


def write_files(folder: Path, files: FileContents) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)


def tokenizer_part(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if is_tokenizer_file(name)}


def model_part(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if not is_tokenizer_file(name)}


def template_files(templates: Mapping[str, str]) -> dict[str, str]:
    """Return named chat templates as the files in which Transformers saves them."""
    files = {
        CHAT_TEMPLATE if name == "default" else f"{MORE_TEMPLATES}/{name}.jinja": text
        for name, text in templates.items()
    }
    return {name: text for name, text in files.items() if _STORABLE.fullmatch(name)}
