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
from unified_trainer_hf.loaders.arguments import get_setting
from unified_trainer_hf.loaders.conversations import ConversationReader, explain_row_errors

IMAGE_FILES = "image_files"
"""The key under which a sample's message lists its images. No template gets to see it."""


class ImageSample(NamedTuple):
    where: str
    conversation: Conversation
    """The conversation, whose image parts name no file, so that no library fetches one."""


def read_samples(folder: Path, wanted: int | None, findings: Findings | None = None) -> list[ImageSample]:
    """Return the first `wanted` samples of a folder. Its sources alternate, so that a few cover them all."""
    file = folder / "samples.json"
    manifest = _read_json(folder / "manifest.json", dict)
    samples = _read_json(file, list)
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
        source = str(get_setting(sample, "source.dataset")), str(get_setting(sample, "source.revision"))
        sources[source].append(index)
    rounds = itertools.zip_longest(*sources.values())
    order = [index for index in itertools.chain.from_iterable(rounds) if index is not None]
    reader = ConversationReader("conversation", findings)
    return [
        _read_sample(reader, samples[index], folder, f"Sample {index} of {file}") for index in order[:wanted]
    ]


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The image {path} cannot be read: {error}. Replace it, or remove its sample."
        ) from None


def _read_json(path: Path, kind: type) -> Any:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. Name a folder with `manifest.json` and `samples.json`."
        )
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Write it again.") from None
    if not isinstance(value, kind):
        name = "list" if kind is list else "object"
        raise InputError(f"{path} holds {describe(value)}. Give a JSON {name}.")
    return value


def _read_sample(reader: ConversationReader, sample: Any, folder: Path, where: str) -> ImageSample:
    with explain_row_errors(where):
        if not (isinstance(sample, Mapping) and "conversation" in sample):
            raise InputError(f"It is {describe(sample)}. Give it a `conversation`.")
        conversation = reader.read(sample)
        for message in conversation.messages:
            message[IMAGE_FILES] = _take_images(message, folder, where)
    return ImageSample(where, conversation)


def _take_images(message: Message, folder: Path, where: str) -> list[Path]:
    """Remove the paths from a message's image parts, and return them."""
    if isinstance(message["content"], str):
        return []
    parts, paths = [], []
    for part in message["content"]:
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
            continue
        if part.get("type") != "image" or not isinstance(part.get("image"), str):
            raise InputError(f"A part is {describe(part)}. Give a `text`, or an `image` with its path.")
        name = Path(part["image"])
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"The image {name} is outside {folder}. Give a path within that folder.")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{where}: The image {folder / name} does not exist. Restore it.")
        parts.append({"type": "image"})
        paths.append(folder / name)
    message["content"] = parts
    return paths
