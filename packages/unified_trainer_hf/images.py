"""Conversations with images as the rows of a config's run, one example in each."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.chats.turns import Unrenderable
from unified_trainer.data.corpus import kept_of
from unified_trainer.data.mixture import in_words
from unified_trainer.data.packing.bins import Segment, batch_of
from unified_trainer.data.packing.packed import TOO_LONG
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.engine.protocol import Batch
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import sha256_of
from unified_trainer_hf.loaders.image_folder import read_samples
from unified_trainer_hf.loaders.layouts import pad_id
from unified_trainer_hf.loaders.processing import Example, Processor, per_token_arrays

log = logging.getLogger("unified_trainer.hf")

_FOLLOWED = {"train", "validation", "validation_fraction", "tokenizer", "seq_len", "skip_steps", "cache_dir"}
_FOLLOWED |= {"chat_date", "chat_template_kwargs", "drop", "overlong", "packing"}


class ImageRows(TokenRows):
    isolated = False

    def __init__(
        self, processor: Processor, samples: Sequence[list[Example]], seq_len: int, dropped: Counter[str]
    ) -> None:
        self._processor, self._samples, self.seq_len = processor, samples, seq_len
        self.findings = processor.findings
        self._examples = [example for sample in samples for example in sample]
        digest, targets = hashlib.sha256(), 0
        for _, images, (tokens, trained), _ in self._examples:
            assert trained is not None
            targets += int(trained[1:].sum())
            digest.update(
                tokens.astype("<i4").tobytes() + trained.tobytes() + "".join(map(sha256_of, images)).encode()
            )
        size = sum(len(example.piece.tokens) for example in self._examples)
        self.identity, self.counts = (
            digest.hexdigest(),
            Counts(len(self), size, targets, size - len(self), dropped),
        )

    def __len__(self) -> int:
        return len(self._examples)

    def split(self, fraction: float) -> tuple["ImageRows", "ImageRows"]:
        """The last samples are held out."""
        if not (end := kept_of(len(self._samples), fraction)):
            raise InputError(
                "`data.validation_fraction` holds out all of the samples. Lower it, or add some."
            )
        return (
            ImageRows(self._processor, self._samples[:end], self.seq_len, self.counts.dropped),
            ImageRows(self._processor, self._samples[end:], self.seq_len, Counter()),
        )

    def pieces(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        return [[self._examples[row].piece] for row in rows.tolist()]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """It has no empty rows, since a model expects an image for each, and is as long as its longest."""
        examples = [self._examples[row] for row in rows.tolist()]
        lengths = np.array([len(example.piece.tokens) - 1 for example in examples] or [1])
        length, pad = int(lengths.max()), pad_id(self._processor.tokenizer)
        batch = batch_of(self.pieces(rows), len(lengths), length, isolated=False, pad=pad)
        batch["attention_mask"] = (np.arange(length) < lengths[:, None]).astype(np.int64)
        return (
            self._processor.pixels(examples) | per_token_arrays([[one] for one in examples], length) | batch
        )


def open_rows(sources: Sequence[SourceConfig], folder: Path, config: DataConfig) -> ImageRows:
    idle = [f"`data.{name}`" for name in config.changed() if name not in _FOLLOWED]
    idle += [
        f"`{name}`"
        for one in sources
        for name in one.model_dump(exclude_defaults=True, exclude={"path", "name"})
    ]
    if idle := idle + ["`data.overlong: truncate`"] * (config.overlong == "truncate"):
        raise InputError(f"{idle[0]} does not work on conversations with images. Remove it.")
    processor, dropped, samples = _processor(folder, config), Counter[str](), []
    try:
        listed = [
            sample for source in sources for sample in read_samples(source.path, None, processor.findings)
        ]
    except FileNotFoundError as error:
        raise InputError(str(error)) from None
    for sample in listed:
        try:
            found = processor.examples(sample)
        except Unrenderable as error:
            if "records" not in config.drop:
                setting = f"`data.drop={error.kind}` to drop such parts, or " if error.kind else ""
                raise InputError(
                    f"{sample.where}: {error.problem}. Set {setting}`data.drop=records` to drop such samples."
                ) from None
            dropped["that the template cannot show"] += 1
            continue
        except InputError as error:
            raise InputError(f"{sample.where}: {error}") from None
        fitting = [example for example in found if len(example.piece.tokens) <= config.seq_len + 1]
        if config.overlong == "error" and len(fitting) < len(found):
            raise InputError(
                f"{sample.where} is longer than a row. Raise `data.seq_len`, or set `data.overlong` to drop."
            )
        dropped += Counter({"without a reply": int(not found), TOO_LONG: len(found) - len(fitting)})
        samples += [fitting] if fitting else []
    if not samples:
        raise InputError(
            f"{sources[0].path} has nothing to learn from: dropped {in_words(dropped)}. Raise `data.seq_len`."
        )
    if dropped:
        log.warning("Of %s, dropped: %s.", sources[0].path, in_words(dropped))
    log.info("%s has images, so each example gets a row of its own.", sources[0].path)
    return ImageRows(processor, samples, config.seq_len, dropped)


def _processor(folder: Path, config: DataConfig) -> Processor:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        return Processor(processor, config, token_types=False)
    except (OSError, ValueError, ImportError) as error:
        reason = "" if isinstance(error, InputError) else f" ({str(error).strip().splitlines()[0]})"
        raise InputError(
            f"The data has images, but the model has no processor for them with a chat template{reason}. "
            f"Name an image-and-text model."
        ) from None
