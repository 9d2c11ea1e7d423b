"""A folder of conversations with images: `manifest.json`, `samples.json` and the image files."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from unified_trainer.data.chats.messages import Conversation, Message
from unified_trainer.data.findings import Findings
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.arguments import setting
from unified_trainer_hf.loaders.conversations import ConversationReader, naming_the_row

IMAGE_FILES = "image_files"
"""The key under which a sample's message lists its images. No template gets to see it."""


class Sample(NamedTuple):
    where: str
    conversation: Conversation
    """Its image parts name no file, so that no library fetches one."""


def read_samples(folder: Path, wanted: int | None, findings: Findings | None = None) -> list[Sample]:
    """The sources take turns, so that a few samples cover them all."""
    manifest, samples = _json(folder / "manifest.json", dict), _json(file := folder / "samples.json", list)
    if manifest.get("sample_count") != len(samples):
        raise InputError(
            f"`sample_count` is {manifest.get('sample_count')!r} in {folder / 'manifest.json'}, but {file} "
            f"has {len(samples)} samples. Write the folder again."
        )
    if not samples:
        raise InputError(f"{file} has no samples. Add some.")
    if wanted is not None and wanted > len(samples):
        raise InputError(f"`eval_samples` is {wanted}, but {file} has {len(samples)} samples. Lower it.")
    sources = defaultdict(list)
    for index, sample in enumerate(samples):
        sources[str(setting(sample, "source.dataset")), str(setting(sample, "source.revision"))].append(index)
    order = [
        index for turn in itertools.zip_longest(*sources.values()) for index in turn if index is not None
    ]
    reader = ConversationReader("conversation", findings)
    return [_sample(reader, samples[index], folder, f"Sample {index} of {file}") for index in order[:wanted]]


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The image {path} cannot be read: {error}. Replace it, or remove its sample."
        ) from None


def _json(path: Path, kind: type) -> Any:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. Name a folder with `manifest.json` and `samples.json`."
        )
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Write it again.") from None
    if not isinstance(value, kind):
        raise InputError(
            f"{path} holds {describe(value)}. Give a JSON {'list' if kind is list else 'object'}."
        )
    return value


def _sample(reader: ConversationReader, sample: Any, folder: Path, where: str) -> Sample:
    with naming_the_row(where):
        if not (isinstance(sample, Mapping) and "conversation" in sample):
            raise InputError(f"It is {describe(sample)}. Give it a `conversation`.")
        conversation = reader.read(sample)
        for message in conversation.messages:
            message[IMAGE_FILES] = _take_images(message, folder, where)
    return Sample(where, conversation)


def _take_images(message: Message, folder: Path, where: str) -> list[Path]:
    if isinstance(message["content"], str):
        return []
    parts, paths = [], []
    for part in message["content"]:
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
            continue
        if part.get("type") != "image" or not isinstance(part.get("image"), str):
            raise InputError(f"A part is {describe(part)}. Give a `text`, or an `image` with its path.")
        if (name := Path(part["image"])).is_absolute() or ".." in name.parts:
            raise InputError(f"The image {name} is outside {folder}. Give a path within that folder.")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{where}: The image {folder / name} does not exist. Restore it.")
        parts.append({"type": "image"})
        paths.append(folder / name)
    message["content"] = parts
    return paths
