"""The text data that a config names, as rows for training and for evaluation."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.turns import Turns
from unified_trainer.data.findings import Findings
from unified_trainer.data.mixture import in_words
from unified_trainer.data.packing.packed import check_few_are_dropped, lay_out
from unified_trainer.data.packing.windows import Joined, TokenRows, Windows
from unified_trainer.data.portable import is_portable, open_portable
from unified_trainer.data.reading import Reader
from unified_trainer.data.store import TokenStore
from unified_trainer.data.stream import Stream
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError, listed

log = logging.getLogger(__name__)


class ImagesPlugin(Protocol):
    def open_rows(self, sources: Sequence[SourceConfig], folder: Path, config: DataConfig) -> TokenRows:
        """Open conversations with images, for the processor of the model in `folder`."""


IMAGES = Plugin[ImagesPlugin]("images", extra="hf")


class Part(NamedTuple):
    """A source, or what is held out of one."""

    source: SourceConfig
    store: TokenStore | None
    """None for a stream, and for images."""
    rows: TokenRows | Stream
    span: slice = slice(None)
    """Which of the store's tokens it has."""

    @property
    def label(self) -> str:
        return self.source.name or str(self.source.path)

    @property
    def has_replies(self) -> bool:
        return self._sample is None or self._sample.trained is not None

    @property
    def findings(self) -> Findings:
        return self._sample.findings if self._sample else getattr(self.rows, "findings", Findings())

    @property
    def _sample(self) -> TokenStore | None:
        return self.rows.first_store if isinstance(self.rows, Stream) else self.store


class Corpus(NamedTuple):
    train: list[Part]
    validation: list[Part]


def open_corpus(reader: Reader) -> Corpus:
    config, train, held_out = reader.config, [], []
    if have_images(config.sources("train")):
        return _open_images(reader)
    with naming("data.train"):
        for source, store in open_stores(reader, config.sources("train"), "train", "data.train"):
            if store is None:
                train.append(Part(source, None, Stream(reader, source)))
                continue
            end = _end_of_training(store, reader)
            if not end and store.trained is not None and len(store.ends):
                raise InputError(
                    f"{source.path} has nothing to learn from: all is held out. Give more records, or set "
                    "`data.validation_fraction=null`."
                )
            rows = lay_out(store, config, reader.cache, 0, end)
            train.append(Part(source, store, rows, slice(end)))
            _check_trainable(source, store, rows, reader)
            rest = [lay_out(store, config, reader.cache, end)] if end < len(store.tokens) else []
            for held in rest:
                _check_held_out(source, store, held)
                held_out.append(Part(source, store, held, slice(end, None)))
            check_few_are_dropped(source.path, sum((one.counts for one in rest), rows.counts), config)
    _refuse_idle_fields(reader, train)
    return Corpus(train, held_out or _open_validation(reader))


def _open_validation(reader: Reader) -> list[Part]:
    parts = open_evaluation(reader, reader.config.sources("validation"), "data.validation")
    with naming("data.validation"):
        for part in parts:
            check_few_are_dropped(part.source.path, joined([part]).counts, reader.config)
    return parts


def open_evaluation(reader: Reader, sources: Sequence[SourceConfig], field: str) -> list[Part]:
    parts = []
    with naming(field):
        if have_images(sources):
            return [Part(source, None, _image_rows(reader, [source])) for source in sources]
        for source, store in open_stores(reader, sources, "validation", field):
            assert store is not None
            rows = lay_out(store, reader.config, reader.cache)
            if isinstance(rows, Windows) and len(store.tokens) == 1:
                raise InputError(
                    f"{source.path} is too short: one token predicts nothing. Use a longer file."
                )
            _check_not_empty(source, store, rows)
            parts.append(Part(source, store, rows))
    return parts


def have_images(sources: Sequence[SourceConfig]) -> bool:
    return any(
        all((one.path / name).is_file() for name in ("manifest.json", "samples.json")) for one in sources
    )


def _image_rows(reader: Reader, sources: Sequence[SourceConfig]) -> Any:
    if reader.model_folder is None:
        raise InputError(
            f"{sources[0].path} holds conversations with images. They need `model.type: transformers`, and "
            f"an image-and-text model."
        )
    return IMAGES.load("Images").open_rows(sources, reader.model_folder(), reader.config)


def _open_images(reader: Reader) -> Corpus:
    config, sources = reader.config, reader.config.sources("train")
    with naming("data.train"):
        rows = _image_rows(reader, sources)
        check_few_are_dropped(sources[0].path, rows.counts, config)
    if not config.validation_fraction:
        return Corpus([Part(sources[0], None, rows)], _open_validation(reader))
    train, held_out = ([Part(sources[0], None, one)] for one in rows.split(config.validation_fraction))
    return Corpus(train, held_out)


def joined(parts: Sequence[Part]) -> TokenRows:
    rows = [part.rows for part in parts if isinstance(part.rows, TokenRows)]
    return rows[0] if len(rows) == 1 else Joined(rows)


@contextmanager
def naming(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"`{field}`: {error}") from None


def kept_of(total: int, fraction: float | None) -> int:
    """The split is a stored format. Exact fractions keep it from depending on how a product is rounded."""
    return total - ceil(total * Fraction(str(fraction or 0)))


def open_stores(
    reader: Reader, sources: Sequence[SourceConfig], role: str, field: str
) -> Iterator[tuple[SourceConfig, TokenStore | None]]:
    for source in sources:
        if is_portable(source.path):
            compared = {"path", "name", "weight", *RecordFields._fields}
            for name in source.model_dump(exclude_defaults=True, exclude=compared):
                raise InputError(
                    f"{source.path} is a token store, on which `{name}` has no effect. Remove it."
                )
            stores = open_portable(source, role, reader)
        elif source.streaming:
            yield source, None
            continue
        else:
            stores = [(source, reader.store(source, role, field))]
        for own, store in stores:
            reader.check_ids(store)
            yield own, store


def _end_of_training(store: TokenStore, reader: Reader) -> int:
    """The last examples are held out, or the last tokens, with all of their first document if that is
    short."""
    fraction, total = reader.config.validation_fraction, len(store.tokens)
    if store.trained is not None:
        kept = kept_of(len(store.ends), fraction)
        assert store.origins is not None
        while (
            0 < kept < len(store.ends)
            and (store.origins[kept] == store.origins[kept - 1]).all()
            and _has_lines(store)
        ):
            kept -= 1
        return int(store.ends[kept - 1]) if kept else 0
    end = kept_of(total, fraction)
    whole = int(np.searchsorted(store.ends, end, "right"))
    start = int(store.ends[whole - 1]) if whole else 0
    return start if start and end - start <= max(total - end, reader.config.seq_len) else end


def _has_lines(store: TokenStore) -> bool:
    """Whether examples of one line come from one record. A JSON array may lie on one line."""
    assert store.origins is not None
    return bool((store.origins[0] != store.origins[-1]).any())


def _check_trainable(source: SourceConfig, store: TokenStore, rows: TokenRows, reader: Reader) -> None:
    seq_len, total = reader.config.seq_len, len(store.tokens)
    if (
        len(store.ends) == 1
        and store.trained is None
        and rows.counts.tokens <= seq_len
        and not reader.has_records(source)
    ):
        held_out = f", and {total - rows.counts.tokens} of them are held out" * (rows.counts.tokens < total)
        raise InputError(
            f"{source.path} is too short. One row needs {seq_len + 1} tokens, but it has {total}{held_out}. "
            "Use a longer file, or lower `data.seq_len`."
        )
    _check_not_empty(source, store, rows)


def _check_held_out(source: SourceConfig, store: TokenStore, held: TokenRows) -> None:
    if not len(held):
        is_text = isinstance(held, Windows)
        what = f"only 1 of the {len(store.tokens)} tokens" if is_text else "no example that fits a row"
        fix = "Raise it" + ", or `data.seq_len`" * any("row" in why for why in held.counts.dropped)
        raise InputError(f"`data.validation_fraction` holds out {what} of {source.path}. {fix}.")
    if dropped := held.counts.dropped:
        log.warning("Of what %s holds out, dropped: %s.", source.path, in_words(dropped))


def _check_not_empty(source: SourceConfig, store: TokenStore, rows: TokenRows) -> None:
    dropped = rows.counts.dropped
    if not len(rows):
        fix = (
            "Raise `data.seq_len`."
            if any("row" in why for why in dropped)
            else "Check the data and its fields."
        )
        found = (
            f"dropped {in_words(dropped)}"
            if dropped
            else "all is held out"
            if len(store.ends)
            else "it has no record"
        )
        raise InputError(f"{source.path} has nothing to learn from: {found}. {fix}")
    if dropped:
        log.warning("Of %s, dropped: %s.", source.path, in_words(dropped))
    if count := rows.counts.cut["short"]:
        log.warning("Of %s, cut %s examples short.", source.path, f"{count:,}")
    if skipped := {why: count for why, count in store.skipped.items() if why != "files"}:
        log.info("Of %s, skipped: %s.", source.path, in_words(skipped))
    if store.trained is not None and (unused := store.findings.unused_columns):
        log.info("Of %s, these columns are not used: %s.", source.path, listed(unused))


def _refuse_idle_fields(reader: Reader, train: list[Part]) -> None:
    config, tokenizer = reader.config, reader.tokenizer
    changed = config.changed()
    sources = [*(part.source for part in train), *config.sources("validation")]
    for name in (name for name in changed if name in (*RecordFields._fields, "overlong", "drop")):
        if not any(is_portable(source.path) or reader.has_records(source) for source in sources):
            raise InputError(
                f"`data.{name}` is for records, but the data is plain text. Remove it, or name a .jsonl file."
            )
    for source in sources:
        for name in source.model_dump(exclude_none=True, include=set(RecordFields._fields)):
            if not (is_portable(source.path) or reader.has_records(source)):
                raise InputError(f"{source.path} is plain text, on which `{name}` has no effect. Remove it.")
    if "overlong" in changed and all(part.store and part.store.trained is None for part in train):
        log.warning("`data.overlong` is for examples with replies. Plain text is cut into windows.")
    if config.bos_rate != 1 and not tokenizer.beginning:
        raise InputError(f"`data.bos_rate` has no effect, since `{config.tokenizer}` adds no BOS. Remove it.")
    if config.chat_template_kwargs and not Turns(tokenizer, config).template:
        raise InputError(
            "`data.chat_template_kwargs` has no effect without a chat template. Set one, or remove it."
        )
