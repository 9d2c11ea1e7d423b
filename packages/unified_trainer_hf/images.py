"""Conversations with images as the rows of a config's run, as `ImagesPlugin` describes."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.corpus import train_size
from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.data.packing.packed import TOO_LONG
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.data.tokenizing.documents import UNRENDERABLE
from unified_trainer.engine.protocol import Batch
from unified_trainer.utils.errors import InputError, first_line, in_words
from unified_trainer.utils.files import sha256_of
from unified_trainer_hf.loaders.batches import pad_id
from unified_trainer_hf.loaders.image_chats import ImageChatProcessor, ImageExample, read_samples

log = logging.getLogger("unified_trainer.hf")

_SUPPORTED = {"train", "validation", "validation_fraction", "tokenizer", "seq_len", "skip_steps", "cache_dir"}
_SUPPORTED |= {"chat_date", "chat_template_kwargs", "drop", "overlong", "packing"}


@dataclass(eq=False, repr=False)
class ImageRows(TokenRows):
    """Rows of one example each, grouped by the sample that they come from."""

    processor: ImageChatProcessor
    samples: Sequence[list[ImageExample]]
    seq_len: int
    dropped: Counter[str]
    isolated = False

    def __post_init__(self) -> None:
        self.findings = self.processor.findings
        self._examples = [example for sample in self.samples for example in sample]
        digest = hashlib.sha256()
        targets = 0
        for _, images, (tokens, trained), _ in self._examples:
            assert trained is not None
            targets += int(trained[1:].sum())
            digest.update(tokens.astype("<i4").tobytes() + trained.tobytes())
            digest.update("".join(map(sha256_of, images)).encode())
        size = sum(len(example.segment.tokens) for example in self._examples)
        self.identity = digest.hexdigest()
        self.counts = Counts(len(self), size, targets, size - len(self), self.dropped)

    def __len__(self) -> int:
        return len(self._examples)

    def split(self, fraction: float) -> tuple["ImageRows", "ImageRows"]:
        """Return the rows for training, and those of the last samples, which are held out."""
        if not (end := train_size(len(self.samples), fraction)):
            fix = "Lower it, or add some."
            raise InputError(f"`data.validation_fraction` holds out all of the samples. {fix}")
        held_out = replace(self, samples=self.samples[end:], dropped=Counter())
        return replace(self, samples=self.samples[:end]), held_out

    def segments(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        return [[self._examples[row].segment] for row in rows.tolist()]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """Return a batch as long as its longest row. No row is empty, as a model expects its images."""
        examples = [self._examples[row] for row in rows.tolist()]
        lengths = np.array([len(example.segment.tokens) - 1 for example in examples] or [1])
        length = int(lengths.max())
        pad = pad_id(self.processor.tokenizer)
        batch = collate_rows(self.segments(rows), len(lengths), length, isolated=False, pad=pad)
        batch["attention_mask"] = (np.arange(length) < lengths[:, None]).astype(np.int64)
        pixels, per_token = self.processor.extra_inputs([[example] for example in examples], length)
        return pixels | per_token | batch


def open_rows(sources: Sequence[SourceConfig], folder: Path, config: DataConfig) -> ImageRows:
    unsupported = [f"data.{name}" for name in config.non_default_fields() if name not in _SUPPORTED]
    for source in sources:
        unsupported += source.model_dump(exclude_defaults=True, exclude={"path", "name"})
    if config.overlong == "truncate":
        unsupported.append("data.overlong: truncate")
    if unsupported:
        raise InputError(f"`{unsupported[0]}` does not work on conversations with images. Remove it.")
    processor = _load_processor(folder, config)
    try:
        given = [read_samples(source.path, None, processor.findings) for source in sources]
    except FileNotFoundError as error:
        raise InputError(str(error)) from None
    dropped = Counter[str]()
    samples = []
    for sample in itertools.chain.from_iterable(given):
        try:
            found = processor.examples(sample)
        except Unrenderable as error:
            if "records" not in config.drop:
                fix = f"Set {error.drop_fix}`data.drop=records` to drop such samples."
                raise InputError(f"{sample.where}: {error.problem}. {fix}") from None
            dropped[UNRENDERABLE] += 1
            continue
        except InputError as error:
            raise InputError(f"{sample.where}: {error}") from None
        fitting = [example for example in found if len(example.segment.tokens) <= config.seq_len + 1]
        if config.overlong == "error" and len(fitting) < len(found):
            raise InputError(
                f"{sample.where} is longer than a row. Raise `data.seq_len`, or set `data.overlong` to drop."
            )
        dropped += Counter({"without a reply": int(not found), TOO_LONG: len(found) - len(fitting)})
        if fitting:
            samples.append(fitting)
    if not samples:
        raise InputError(
            f"{sources[0].path} has nothing to learn from: dropped {in_words(dropped)}. Raise `data.seq_len`."
        )
    if dropped:
        log.warning("Of %s, dropped: %s.", sources[0].path, in_words(dropped))
    log.info("%s has images, so each example gets a row of its own.", sources[0].path)
    return ImageRows(processor, samples, config.seq_len, dropped)


def _load_processor(folder: Path, config: DataConfig) -> ImageChatProcessor:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        return ImageChatProcessor(processor, config, token_types=False)
    except (OSError, ValueError, ImportError) as error:
        reason = "" if isinstance(error, InputError) else f" ({first_line(error)})"
        raise InputError(
            f"The data has images, but the model has no processor for them with a chat template{reason}. "
            "Name an image-and-text model."
        ) from None
