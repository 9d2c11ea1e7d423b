"""Opens the text data that a config names, as rows for training and for evaluation."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data import checks
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.packed import build_rows
from unified_trainer.data.packing.windows import ConcatRows, TokenRows, Windows
from unified_trainer.data.pairs.checks import check_pair_sources
from unified_trainer.data.pairs.rows import build_pair_rows
from unified_trainer.data.portable import is_portable, open_portable
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.store import TokenStore
from unified_trainer.data.stream import Stream
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError, prefix_errors


class ImagesPlugin(Protocol):
    def open_rows(self, sources: Sequence[SourceConfig], folder: Path, config: DataConfig) -> TokenRows:
        """Open conversations with images, for the processor of the model in `folder`."""


IMAGES = Plugin[ImagesPlugin]("images", extra="hf")


class SourceRows(NamedTuple):
    """The rows of a source, or of what is held out of it."""

    source: SourceConfig
    store: TokenStore | None
    """The tokens behind the rows. Streams and images have no store."""
    rows: TokenRows | Stream
    span: slice = slice(None)
    """The range of the store's tokens that the rows hold."""

    @property
    def known_rows(self) -> TokenRows:
        """The rows, or those of a stream's first buffer."""
        return self.rows.first if isinstance(self.rows, Stream) else self.rows

    @property
    def has_replies(self) -> bool:
        return self._known_store is None or self._known_store.trained is not None

    @property
    def findings(self) -> Findings:
        return self._known_store.findings if self._known_store else getattr(self.rows, "findings", Findings())

    @property
    def known_tokens(self) -> NDArray[Any]:
        """The tokens of the rows, or those of a stream's first buffer. Images have none before a batch."""
        return self._known_store.tokens[self.span] if self._known_store else np.empty(0, np.uint8)

    @property
    def _known_store(self) -> TokenStore | None:
        return self.rows.first_store if isinstance(self.rows, Stream) else self.store


def open_corpus(reader: SourceReader) -> tuple[list[SourceRows], list[SourceRows]]:
    """Return the training sources and the validation sources."""
    config = reader.config
    check_sources(reader, [*config.sources("train"), *config.sources("validation")])
    has_images = have_images(config.sources("train"))
    with prefix_errors("`data.train`"):
        train, held_out = _open_images(reader) if has_images else _open_texts(reader)
    if not has_images:
        is_plain_text = all(opened.store and not opened.has_replies for opened in train)
        checks.check_settings_apply(reader, [opened.source for opened in train], is_plain_text=is_plain_text)
    if held_out:
        return train, held_out
    validation = open_evaluation(reader, config.sources("validation"), "data.validation")
    with prefix_errors("`data.validation`"):
        for opened in validation:
            checks.check_few_are_dropped(opened.source.path, opened.known_rows.counts, config)
    return train, validation


def check_sources(reader: SourceReader, sources: Sequence[SourceConfig]) -> None:
    if not reader.reads_pairs:
        checks.check_has_responses(reader.config)
    elif folder := next((source.path for source in sources if is_image_folder(source.path)), None):
        raise InputError(
            f"{folder} holds conversations with images, but pairs take none. Give pairs of text."
        )
    else:
        check_pair_sources(reader, sources)


def _build_rows(reader: SourceReader, store: TokenStore, start: int = 0, end: int | None = None) -> TokenRows:
    if reader.reads_pairs:
        return build_pair_rows(store, reader.config, start, end)
    return build_rows(store, reader.config, reader.cache, start, end)


def _open_texts(reader: SourceReader) -> tuple[list[SourceRows], list[SourceRows]]:
    """Return the rows of each source for training, and those that it holds out."""
    config = reader.config
    train, held_out = [], []
    for source, store in open_stores(reader, config.sources("train"), "train", "data.train"):
        if store is None:
            train.append(SourceRows(source, None, Stream(reader, source)))
            continue
        if reader.reads_pairs:
            pairs = train_size(len(store.ends) // 2, config.validation_fraction)
            end = int(store.ends[2 * pairs - 1]) if pairs else 0
        else:
            end = _end_of_training(store, config.validation_fraction, config.seq_len)
        if not end and store.trained is not None and len(store.ends):
            fix = "Give more records, or set `data.validation_fraction=null`."
            raise InputError(f"{source.path} has nothing to learn from: all is held out. {fix}")
        rows = _build_rows(reader, store, 0, end)
        checks.check_fills_a_row(source, store, rows, reader)
        checks.check_not_empty(source.path, store, rows)
        train.append(SourceRows(source, store, rows, slice(end)))
        counts = rows.counts
        if end < len(store.tokens):
            rest = _build_rows(reader, store, end)
            checks.check_held_out(source.path, store, rest)
            held_out.append(SourceRows(source, store, rest, slice(end, None)))
            counts += rest.counts
        checks.check_few_are_dropped(source.path, counts, config)
    return train, held_out


def _open_images(reader: SourceReader) -> tuple[list[SourceRows], list[SourceRows]]:
    """Return the rows of all image folders together for training, and those that they hold out."""
    sources = reader.config.sources("train")
    rows = _image_rows(reader, sources)
    checks.check_few_are_dropped(sources[0].path, rows.counts, reader.config)
    if not reader.config.validation_fraction:
        return [SourceRows(sources[0], None, rows)], []
    train, held_out = rows.split(reader.config.validation_fraction)
    return [SourceRows(sources[0], None, train)], [SourceRows(sources[0], None, held_out)]


def open_evaluation(reader: SourceReader, sources: Sequence[SourceConfig], field: str) -> list[SourceRows]:
    """Return all the rows of each source. `field` is the setting that names them, for messages."""
    opened = []
    check_sources(reader, sources)
    with prefix_errors(f"`{field}`"):
        if have_images(sources):
            return [SourceRows(source, None, _image_rows(reader, [source])) for source in sources]
        for source, store in open_stores(reader, sources, "validation", field):
            assert store is not None
            rows = _build_rows(reader, store)
            if isinstance(rows, Windows) and len(store.tokens) == 1:
                raise InputError(
                    f"{source.path} is too short: one token predicts nothing. Use a longer file."
                )
            checks.check_not_empty(source.path, store, rows)
            opened.append(SourceRows(source, store, rows))
    return opened


def open_stores(
    reader: SourceReader, sources: Sequence[SourceConfig], role: str, field: str
) -> Iterator[tuple[SourceConfig, TokenStore | None]]:
    """Yield each source with its store, or with None if it streams. A portable store may hold several."""
    for given in sources:
        if is_portable(given.path):
            stores = open_portable(given, role, reader)
        elif given.streaming:
            yield given, None
            continue
        else:
            stores = [(given, reader.open_store(given, role, field))]
        for source, store in stores:
            reader.check_ids(store)
            yield source, store


def have_images(sources: Sequence[SourceConfig]) -> bool:
    return any(is_image_folder(source.path) for source in sources)


def is_image_folder(path: Path) -> bool:
    return all((path / name).is_file() for name in ("manifest.json", "samples.json"))


def _image_rows(reader: SourceReader, sources: Sequence[SourceConfig]) -> Any:
    if reader.model_folder is None:
        raise InputError(
            f"{sources[0].path} holds conversations with images. They need `model.type: transformers`, and "
            "an image-and-text model."
        )
    return IMAGES.load("Images").open_rows(sources, reader.model_folder(), reader.config)


def concat_rows(sources: Sequence[SourceRows]) -> TokenRows:
    """Return the rows of sources that do not stream, one after another."""
    rows = [opened.rows for opened in sources if isinstance(opened.rows, TokenRows)]
    return rows[0] if len(rows) == 1 else ConcatRows(rows)


def train_size(total: int, fraction: float | None) -> int:
    """Return how many of `total` items are not held out. Exact fractions keep rounding out of it."""
    return total - ceil(total * Fraction(str(fraction or 0)))


def _end_of_training(store: TokenStore, fraction: float | None, seq_len: int) -> int:
    """Return the index of the first token that is held out. Stored runs depend on it.

    Examples are held out by record. In plain text, the cut moves back to the start of its document if that
    is near enough. With 500 tokens held out it moves by at most 500, or by a row if that is longer.
    """
    if store.origins is not None:
        origins = store.origins
        kept = train_size(len(store.ends), fraction)
        if (origins[0] != origins[-1]).any():  # The records of a JSON array may all lie on one line.
            while 0 < kept < len(origins) and (origins[kept] == origins[kept - 1]).all():
                kept -= 1
        return int(store.ends[kept - 1]) if kept else 0
    total = len(store.tokens)
    end = train_size(total, fraction)
    complete = int(np.searchsorted(store.ends, end, "right"))
    start = int(store.ends[complete - 1]) if complete else 0
    return start if start and end - start <= max(total - end, seq_len) else end
