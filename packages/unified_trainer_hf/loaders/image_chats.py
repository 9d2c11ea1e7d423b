"""Reads a folder of conversations with images, and tokenizes them through a processor of Transformers.

The folder holds `manifest.json`, `samples.json` and the image files.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.messages import Conversation, Message, is_trained
from unified_trainer.data.chats.rewrites import drop_parts
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.bins import MarkedText, Segment
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.arguments import get_setting
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.documents import ConversationReader, explain_row_errors
from unified_trainer_hf.tokenizer import HfTokenizer
from unified_trainer_hf.tokenizer_files import templates_by_name

IMAGE_FILES = "image_files"
"""The key under which a sample's message lists its images. No template gets to see it."""
TOKEN_TYPES = "mm_token_type_ids"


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
    return [_read_sample(reader, samples[index], index, folder) for index in order[:wanted]]


def _open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        fix = "Replace it, or remove its sample."
        raise InputError(f"The image {path} cannot be read: {error}. {fix}") from None


def _read_json(path: Path, kind: type) -> Any:
    if not path.is_file():
        fix = "Name a folder with `manifest.json` and `samples.json`."
        raise FileNotFoundError(f"{path} does not exist. {fix}")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Write it again.") from None
    if not isinstance(value, kind):
        name = "list" if kind is list else "object"
        raise InputError(f"{path} holds {describe(value)}. Give a JSON {name}.")
    return value


def _read_sample(reader: ConversationReader, sample: Any, index: int, folder: Path) -> ImageSample:
    where = f"Sample {index} of {folder / 'samples.json'}"
    with explain_row_errors(where):
        if not (isinstance(sample, Mapping) and "conversation" in sample):
            raise InputError(f"It is {describe(sample)}. Give it a `conversation`.")
        conversation = reader.read_row(sample)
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


class ImageExample(NamedTuple):
    """A tokenized conversation. It holds no pixels, which take tens of megabytes for an image."""

    text: str
    images: list[Path]
    segment: Segment
    per_token: Arrays
    """The other arrays that the processor gives for each token."""


class ImageChatProcessor:
    """A processor of Transformers, whose chat template is applied as for any other conversation."""

    def __init__(self, processor: Any, config: DataConfig, *, token_types: bool) -> None:
        templates = templates_by_name(getattr(processor, "chat_template", None))
        if not (hasattr(processor, "image_processor") and templates.get("default")):
            fix = "Name a vision-language model."
            raise InputError(f"`checkpoint_dir` has no processor for images with a chat template. {fix}")
        self._processor = processor
        self.tokenizer = processor.tokenizer
        self._options = {"return_mm_token_type_ids": True} if token_types else {}
        self._encoder = HfTokenizer(self.tokenizer)
        self._encoder.chat_template = templates["default"]
        self._encoder.tool_template = templates.get("tool_use")
        self._drop = config.drop
        self._chat = ChatFormatter(self._encoder, config)
        self.findings = self._chat.findings

    def examples(self, sample: ImageSample) -> list[ImageExample]:
        """Return one example, or one for each reply if the template rewrites earlier turns.

        Raises `Unrenderable` if the template would lose a part of the conversation.
        """
        messages, tools = drop_parts(self._drop, sample.conversation)
        images = list(itertools.accumulate(message[IMAGE_FILES] for message in messages))
        seen = (paths for paths, message in zip(images, messages, strict=True) if is_trained(message))
        shown = [{key: value for key, value in message.items() if key != IMAGE_FILES} for message in messages]
        examples = self._chat.examples(Conversation(shown, tools))
        try:
            return [self._make_example(marked, [next(seen) for _ in marked.spans]) for marked in examples]
        except ValueError as error:  # From the processor
            raise InputError(str(error)) from None

    def extra_inputs(self, rows: Sequence[Sequence[ImageExample]], length: int) -> tuple[Arrays, Arrays]:
        """Return what the processor adds to a batch's token ids: the images' arrays, and the tokens'."""
        per_token: Arrays = {}
        for index, row in enumerate(rows):
            end = 0
            for example in row:
                start, end = end, end + len(example.segment.tokens) - 1
                for key, values in example.per_token.items():
                    array = per_token.setdefault(key, np.zeros((len(rows), length), np.int64))
                    array[index, start:end] = values[:-1]
        examples = list(itertools.chain.from_iterable(rows))
        if not any(example.images for example in examples):
            return {}, per_token
        output = self._run([example.text for example in examples], [example.images for example in examples])
        token_keys = {"input_ids", "attention_mask", *per_token}
        return {key: np.asarray(value) for key, value in output.items() if key not in token_keys}, per_token

    def _make_example(self, marked: MarkedText, seen: list[list[Path]]) -> ImageExample:
        """Find the replies in the plain text, and move each by the tokens that the images before it add."""
        text, images = marked.text, seen[-1]
        output = self._run([text], [images])
        tokens = np.asarray(output["input_ids"][0], np.int64)
        plain = self._encoder.encode_marked([MarkedText(text, [span]) for span in marked.spans])
        added = {len(images): len(tokens) - len(plain[0].tokens)}
        trained = np.zeros(len(tokens), bool)
        for (_, end), before, (ids, in_reply) in zip(marked.spans, seen, plain, strict=True):
            if len(before) not in added:
                expanded = self._run([text[:end]], [before])["input_ids"][0]
                added[len(before)] = len(expanded) - len(self._encoder.encode_texts([text[:end]])[0])
            indices = np.flatnonzero(np.asarray(in_reply))
            moved = indices + added[len(before)]
            if not np.array_equal(tokens.take(moved, mode="clip"), ids[indices]):
                raise InputError("The processor changes the tokens of a reply. Keep images out of replies.")
            trained[moved] = True
        per_token = {
            key: np.asarray(value[0], np.int64)
            for key, value in output.items()
            if key != "input_ids" and key.endswith("_ids") and len(value[0]) == len(tokens)
        }
        if self._options and TOKEN_TYPES not in per_token:
            is_image = tokens == getattr(self._processor, "image_token_id", -1)
            per_token[TOKEN_TYPES] = is_image.astype(np.int64)
        return ImageExample(text, images, Segment(tokens, trained), per_token)

    def _run(self, texts: list[str], images: list[list[Path]]) -> Any:
        bos = self.tokenizer.bos_token
        return self._processor(
            text=texts,
            images=[[_open_image(path) for path in paths] for paths in images] if any(images) else None,
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            padding=len(texts) > 1,
            return_tensors="np",
            **self._options,
        )
