"""Tokenizes conversations with images through a processor of Transformers."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.messages import Conversation, is_trained
from unified_trainer.data.chats.rewrites import drop_parts
from unified_trainer.data.packing.bins import MarkedText, Segment
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.image_folder import IMAGE_FILES, ImageSample, open_image
from unified_trainer_hf.tokenizer import HfTokenizer

TOKEN_TYPES = "mm_token_type_ids"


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
        given = getattr(processor, "chat_template", None)
        templates = given if isinstance(given, dict) else {"default": given}
        if not (hasattr(processor, "image_processor") and templates.get("default")):
            raise InputError(
                "`checkpoint_dir` has no processor for images with a chat template. Name a vision-language "
                "model."
            )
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
            images=[[open_image(path) for path in paths] for paths in images] if any(images) else None,
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            padding=len(texts) > 1,
            return_tensors="np",
            **self._options,
        )
