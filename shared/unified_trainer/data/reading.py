"""Reads one source of a config: into the token store, or as a stream."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.readers.base import Reading, encoding_fix
from unified_trainer.data.readers.datasets import DATASETS
from unified_trainer.data.readers.files import data_files, files_of, is_hub_name, is_saved_dataset, kind_of
from unified_trainer.data.readers.records import Record, read_records, record_of, table_records
from unified_trainer.data.readers.text import open_text
from unified_trainer.data.store import TokenStore, cached, write_store
from unified_trainer.data.tokenizing.documents import Block, Documents
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer, Tokenizer
from unified_trainer.utils.cache import cache_folder
from unified_trainer.utils.console import byte_progress
from unified_trainer.utils.encoding import DecodedFile
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import sha256_of
from unified_trainer.utils.prefetch import prefetch

log = logging.getLogger(__name__)

_READING_VERSION = 3
"""Raise it when the same records come to give other tokens, so that no cache holds the earlier ones."""
_SMALL_FILE = 1 << 15
"""Bytes up to which text files are tokenized together."""

RecordStream = tuple[Iterator[Record], Callable[[], Any]]
"""Records, and a function that says where they stand."""


@dataclass(frozen=True)
class Reader:
    config: DataConfig
    tokenizer: Tokenizer
    seed: int
    progress: bool = False
    encoding_field: str = "data.encoding"
    model_folder: Callable[[], Path] | None = None
    """For a model that may take images: where its processor lies."""
    vocab_size: int | None = None
    """The model's number of ids. Its tokenizer may have a few more."""

    @property
    def cache(self) -> Path:
        return self.config.cache_dir or cache_folder() / "tokens"

    def documents(self, source: SourceConfig) -> Documents:
        return Documents(self.config, self.config.fields_of(source), self.tokenizer, self.seed)

    def options(self, source: SourceConfig) -> dict[str, Any]:
        """Return the settings that decide a source's documents, as a portable store compares them."""
        documents, config, named = self.documents(source), self.config, self.config.fields_of(source)
        date = config.chat_date and config.chat_date.isoformat()
        pair = [named.prompt_field or named.prompt_template, named.response_field or named.response_template]
        draws = [self.seed, config.bos_rate, config.fim_rate, config.fim_spm_rate]
        return {
            "fields": pair if named.pair_columns else [named.content_field or "text"],
            "chat": [documents.turns.template, config.chat_template_kwargs, date],
            "draws": None if documents.draws.change_nothing else draws,
            "drop": sorted(set(config.drop)),
        }

    def check_ids(self, store: TokenStore) -> None:
        """Refuse data with an id that the tokenizer has and the model lacks."""
        if self.vocab_size is None or self.tokenizer.size <= self.vocab_size:
            return
        if store.tokens.max(initial=0) >= self.vocab_size:
            token = int(store.tokens[(at := int(np.argmax(store.tokens >= self.vocab_size)))])
            document = int(np.searchsorted(store.ends, at, "right"))
            raise InputError(
                f"{store.place_of(document)} has the token {self.tokenizer.decode([token])!r}, whose id is "
                f"{token:,}, but the model has only {self.vocab_size:,} ids. Remove that token from the data."
            )

    def has_records(self, source: SourceConfig) -> bool:
        files = () if _is_dataset(source) else data_files(source.path, self.config.encoding)[0]
        return not files or any(
            kind_of(file, self.config.encoding) not in ("text", "tokens") for file in files
        )

    def store(self, source: SourceConfig, role: str, field: str) -> TokenStore:
        documents, reading, encoding = self.documents(source), Reading(), self.config.encoding
        if _is_dataset(source):
            tables, data = self._dataset(source, role)
            hashed, files = tables.dataset_files(data), [source.path]
            rows, layouts = partial(tables.dataset_rows, data, source.path), documents.layouts
            blocks = documents.of_records(
                table_records(rows, source.path, layouts.fields, reading, layouts.side_fields)
            )
        else:
            files, reading.skipped["files"] = self._files(source, role)
            if held_out := len(data_files(source.path, encoding)[0]) - len(files):
                documents.findings.notes["of the folder's files left out, as no part of the split"] = held_out
            hashed, blocks = files, self._blocks(files, source, documents, reading, field)
            is_one_text = len(files) == 1 and kind_of(files[0], encoding) == "text"
            if is_one_text and isinstance(self.tokenizer, ByteTokenizer):  # It is its own store.
                text = open_text(files[0], encoding, field=field, encoding_field=self.encoding_field)
                ends, findings = np.array([len(text.tokens)]), documents.findings
                return TokenStore(text.tokens, ends, text.sha256, findings=findings, check=text.check)
        before = [_stamp(file) for file in hashed]

        def counts() -> dict[str, Any]:
            found = documents.findings.as_json()
            return {"dropped": +documents.dropped, "skipped": +reading.skipped, "findings": found}

        def write(folder: Path) -> None:
            total = sum(size for size, _ in before)
            log.info("Tokenizing %s.", source.path)
            with byte_progress() if self.progress else nullcontext(lambda done, total: None) as show:
                reading.advance = lambda share: show(min(int(share * total), total - 1), total)
                write_store(folder, blocks, self.tokenizer.size, files, counts)
            if before != [_stamp(file) for file in hashed]:
                raise InputError(f"{source.path} was changed while it was being read. Run the command again.")

        with _readable():
            content = [(kind_of(file, encoding), file.suffix.lower(), sha256_of(file)) for file in hashed]
        key = [
            content,
            encoding,
            source.dtype,
            source.subset,
            source.split,
            reading.skipped,
            self.tokenizer.sha256,
            self.options(source),
            self.config.fields_of(source),
            documents.turns.tool_template,
            _READING_VERSION,
        ]
        return TokenStore.open(cached(self.cache, key, write)).named(files)

    def _files(self, source: SourceConfig, role: str) -> tuple[list[Path], int]:
        files, left_out = files_of(source.path, self.config.encoding, role)
        kinds = {kind_of(file, self.config.encoding) for file in files}
        if source.dtype and "tokens" not in kinds:
            raise InputError(
                f"`dtype` is for token files, but {source.path} has none. Name them .bin, or remove it."
            )
        return files, left_out

    def _dataset(self, source: SourceConfig, role: str) -> tuple[Any, Any]:
        if source.path.is_file() or not (source.path.is_dir() or is_hub_name(source.path)):
            raise InputError(
                "`subset`, `split` and `revision` are for a data set's folder or Hub name, not "
                f"{source.path}."
            )
        tables = DATASETS.load(f"The data set {source.path}")
        if not source.path.exists():
            log.info("%s is no local path, so it is read from the Hugging Face Hub.", source.path)
        where = source.model_dump(include={"subset", "split", "revision", "streaming"})
        return tables, tables.open_dataset(source.path, role=role, **where)

    def _blocks(
        self,
        files: list[Path],
        source: SourceConfig,
        documents: Documents,
        reading: Reading,
        field: str,
    ) -> Iterator[Block]:
        encoding, sizes = self.config.encoding, {file: file.stat().st_size for file in files}
        total, done, advance = sum(sizes.values()) or 1, 0, reading.advance

        def kind(file: Path) -> str:
            own = kind_of(file, encoding)
            return "small" if own == "text" and encoding != "raw" and sizes[file] <= _SMALL_FILE else own

        with _readable():
            for own, group in itertools.groupby(files, kind):
                while part := list(itertools.islice(group, 128 if own == "small" else 1)):
                    file, size = part[0], sum(sizes[one] for one in part)
                    reading.advance = lambda share: advance((done + share * size) / total)  # noqa: B023
                    if own == "small":
                        yield from self._small_texts(part, documents)
                    elif own == "text":
                        yield from self._large_text(file, documents, reading, field)
                    elif own == "tokens":
                        yield from documents.of_token_file(file, source.dtype)
                    else:
                        fields, side = documents.layouts.fields, documents.layouts.side_fields
                        yield from documents.of_records(read_records(file, fields, encoding, reading, side))
                    advance((done := done + size) / total)

    def _small_texts(self, files: list[Path], documents: Documents) -> Iterator[Block]:
        fix = f"{encoding_fix(self.encoding_field)}."
        texts = ["".join(DecodedFile(file, encoding=self.config.encoding, fix=fix)) for file in files]
        kept = [text for text in texts if text.strip()]
        documents.dropped["empty"] += len(texts) - len(kept)
        if kept:
            yield documents.of_texts(kept, files[0])

    def _large_text(self, file: Path, documents: Documents, reading: Reading, field: str) -> Iterator[Block]:
        if not file.stat().st_size:
            documents.dropped["empty"] += 1
            return
        text = open_text(file, self.config.encoding, field=field, encoding_field=self.encoding_field)
        tokens = 0
        for block in prefetch(documents.of_text(text.tokens, file)):
            text.check()
            tokens += len(block.tokens)
            reading.advance(min(1, 4 * tokens / len(text.tokens)))  # A token has about four bytes.
            yield block

    def stream(self, source: SourceConfig) -> Callable[[Any], RecordStream]:
        """Return a function that opens the records at a state, or with None at their start."""
        layouts = self.documents(source).layouts
        fields, side = layouts.fields, layouts.side_fields
        if _is_dataset(source):
            tables, data = self._dataset(source, "train")

            def open_dataset(state: Any) -> RecordStream:
                rows, where = tables.stream_rows(data, source.path, state)
                wanted = (*fields, *side)
                return (record_of(row, wanted, source.path, at) for at, row in enumerate(rows, 1)), where

            return open_dataset
        files, encoding = self._files(source, "train")[0], self.config.encoding
        for file in files:
            if kind_of(file, encoding) in ("text", "tokens"):
                raise InputError(
                    f"`streaming` is for records, but {file} has none. Remove it: this file is mapped."
                )

        def open_files(state: Any) -> RecordStream:
            place = list(state or (0, 0))

            def records() -> Iterator[Record]:
                for file in files[place[0] :]:
                    found = read_records(file, fields, encoding, side_fields=side)
                    for record in itertools.islice(found, place[1], None):
                        place[1] += 1
                        yield record
                    place[:] = place[0] + 1, 0

            return records(), place.copy

        return open_files


def _is_dataset(source: SourceConfig) -> bool:
    is_named = bool(source.subset or source.split or source.revision)
    return (
        is_named or is_saved_dataset(source.path) or (not source.path.exists() and is_hub_name(source.path))
    )


def _stamp(file: Path) -> tuple[int, int]:
    return (status := file.stat()).st_size, status.st_mtime_ns


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
