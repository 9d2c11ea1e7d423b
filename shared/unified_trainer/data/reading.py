"""Reads one source of a config into the token store."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.data.cached_records import cached_file, cached_records
from unified_trainer.data.findings import Findings
from unified_trainer.data.pairs.documents import PAIRS_VERSION, PairTokenizer
from unified_trainer.data.readers.base import DataFile, ReadReport, encoding_fix, memory_origin
from unified_trainer.data.readers.files import data_files, file_kind, files_of_split, is_dataset
from unified_trainer.data.readers.records import open_dataset, read_records, table_records
from unified_trainer.data.store import TokenStore, array_chunks, cached_folder, write_arrays
from unified_trainer.data.text_store import open_text
from unified_trainer.data.tokenizing.documents import DocumentTokenizer, TokenBlock
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer, Tokenizer
from unified_trainer.utils.console import count_progress
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.files import sha256_of
from unified_trainer.utils.platform import cache_folder
from unified_trainer.utils.prefetch import prefetch

log = logging.getLogger(__name__)

T = TypeVar("T")

_READING_VERSION = 4
"""Raise it when the same records come to give other tokens, so that no cache holds the earlier ones."""
_SMALL_FILE = 1 << 15
"""The size in bytes up to which text files are tokenized together."""


@dataclass(frozen=True)
class SourceReader:
    """Reads the sources of a config with one tokenizer."""

    config: DataConfig
    tokenizer: Tokenizer
    seed: int
    progress: bool = False
    encoding_field: str = "data.encoding"
    model_folder: Callable[[], Path] | None = None
    """A function that finds the processor of a model that may take images."""
    vocab_size: int | None = None
    """The model's number of ids. Its tokenizer may have a few more."""
    warns_of_files: bool = True
    """False for a first look at sources that will be opened again."""
    reads_pairs: bool = False
    """True if each record is a preference pair, which becomes two documents and one row."""

    @property
    def cache(self) -> Path:
        return self.config.cache_dir or cache_folder() / "tokens"

    def document_tokenizer(self, source: SourceConfig) -> DocumentTokenizer:
        kind = PairTokenizer if self.reads_pairs else DocumentTokenizer
        return kind(self.config, self.config.record_fields(source), self.tokenizer, self.seed)

    def options(self, source: SourceConfig) -> dict[str, Any]:
        """Return the settings that decide a source's documents, as a portable store compares them."""
        config = self.config
        documents = self.document_tokenizer(source)
        named = config.record_fields(source)
        date = config.chat_date and config.chat_date.isoformat()
        pair = [named.prompt_field or named.prompt_template, named.response_field or named.response_template]
        augmentation = [self.seed, config.bos_rate, config.fim_rate, config.fim_spm_rate]
        return {
            "fields": pair if named.pair_columns else [named.content_field or "text"],
            "chat": [documents.chat.template, config.chat_template_kwargs, date],
            "draws": None if documents.augment.is_identity else augmentation,
            "drop": sorted(set(config.drop)),
        }

    def check_ids(self, store: TokenStore) -> None:
        """Refuse data with an id that the tokenizer has and the model lacks."""
        if self.vocab_size is None or self.tokenizer.size <= self.vocab_size:
            return
        if store.tokens.max(initial=0) >= self.vocab_size:
            index = int(np.argmax(store.tokens >= self.vocab_size))
            token = int(store.tokens[index])
            document = int(np.searchsorted(store.ends, index, "right"))
            raise InputError(
                f"{store.locate(document)} has the token {self.tokenizer.decode([token])!r}, whose id is "
                f"{token:,}, but the model has only {self.vocab_size:,} ids. Remove that token from the data."
            )

    def has_records(self, source: SourceConfig) -> bool:
        if is_dataset(source) or memory_origin(source.path):
            return True
        files, _ = data_files(source.path, self.config.encoding)
        return any(file_kind(file, self.config.encoding) not in ("text", "tokens") for file in files)

    def list_files(self, source: SourceConfig, role: str, findings: Findings) -> tuple[list[Path], int]:
        """Return a source's files for a role, and the number of those that are left out."""
        encoding = self.config.encoding
        readable, found = data_files(source.path, encoding)
        files = files_of_split(source.path, readable, encoding, role) if source.path.is_dir() else readable
        if in_other_splits := len(readable) - len(files):
            findings.notes["of the folder's files left out, as no part of the split"] = in_other_splits
        left_out = sorted(set(found) - set(files))
        if left_out and self.warns_of_files:
            names = quoted(left_out, 5)
            log.warning("Of %s, these are left out: %s. A glob picks files exactly.", source.path, names)
        if source.dtype and all(file_kind(file, encoding) != "tokens" for file in files):
            raise InputError(
                f"`dtype` is for token files, but {source.path} has none. Name them .bin, or remove it."
            )
        return files, len(left_out)

    def open_store(self, source: SourceConfig, role: str, field: str) -> TokenStore:
        """Return a source's tokens from the cache, after tokenizing it if they are not there yet."""
        documents = self.document_tokenizer(source)
        findings = documents.findings
        report = ReadReport()
        encoding = self.config.encoding
        layouts = documents.layouts
        origin = memory_origin(source.path)
        hashed: list[Path]
        if origin:
            files, hashed = [source.path], []  # The path has the hash.
            wanted = (*layouts.fields, *layouts.side_fields)
            blocks = documents.encode_records(cached_records(source.path, self.config, wanted, report))
        elif is_dataset(source):
            tables, data = open_dataset(source, role)
            files = [source.path]
            hashed = tables.dataset_files(data)
            read_rows = partial(tables.dataset_rows, data, source.path)
            fix = layouts.missing_field_fix
            records = table_records(read_rows, source.path, layouts.fields, report, layouts.side_fields, fix)
            blocks = documents.encode_records(records)
        else:
            files, report.skipped["files"] = self.list_files(source, role, findings)
            hashed = files
            is_one_text = len(files) == 1 and file_kind(files[0], encoding) == "text"
            if is_one_text and isinstance(self.tokenizer, ByteTokenizer):  # The file is its own store.
                text = open_text(files[0], encoding, field=field, encoding_field=self.encoding_field)
                return replace(text, findings=findings)
            tokenizer = _FileTokenizer(documents, encoding, source.dtype, field, self.encoding_field)
            blocks = _reading_files(tokenizer.encode(files, report))
        stamps = _stamps(hashed)

        def metadata() -> dict[str, Any]:
            counts = {"dropped": +documents.dropped, "skipped": +report.skipped}
            return {"files": [file.name for file in files], **counts, "findings": findings.as_json()}

        def write(folder: Path) -> None:
            sized = [cached_file(source.path, self.config)] if origin else hashed
            total = sum(file.stat().st_size for file in sized if file.exists())
            log.info("Tokenizing %s.", source.path)
            with count_progress("bytes", shown=self.progress) as show:
                report.progress = lambda fraction: show(min(int(fraction * total), total - 1), total)
                write_arrays(folder, array_chunks(blocks, self.tokenizer.size, files), metadata)
            if stamps != _stamps(hashed):
                raise InputError(f"{source.path} was changed while it was being read. Run the command again.")

        content = ((file_kind(file, encoding), file.suffix.lower(), sha256_of(file)) for file in hashed)
        key = [
            origin[1] if origin else list(_reading_files(content)),
            encoding,
            source.dtype,
            source.subset,
            source.split,
            report.skipped,
            self.tokenizer.sha256,
            self.options(source),
            self.config.record_fields(source),
            documents.chat.tool_template,
            _READING_VERSION,
        ]
        if self.reads_pairs:
            key += [*self.config.reply_fields, PAIRS_VERSION]
        store = TokenStore.open(cached_folder(self.cache, key, write))
        return replace(store, files=list(map(str, files)))  # They may have moved since they were stored.


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]


def _reading_files(items: Iterator[T]) -> Iterator[T]:
    """Yield the items, and report an `OSError` that making one raises as bad input."""
    try:
        yield from items
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class _FileTokenizer:
    """Tokenizes files, each by its kind. `field` and `encoding_field` are what the user set, for messages."""

    documents: DocumentTokenizer
    encoding: str
    token_dtype: str | None
    field: str
    encoding_field: str

    def encode(self, files: list[Path], report: ReadReport) -> Iterator[TokenBlock]:
        sizes = {file: file.stat().st_size for file in files}
        total = sum(sizes.values()) or 1
        done = size = 0

        def group_kind(file: Path) -> str:
            kind = file_kind(file, self.encoding)
            is_small = self.encoding != "raw" and sizes[file] <= _SMALL_FILE
            return "small" if kind == "text" and is_small else kind

        def report_progress(fraction: float) -> None:
            report.progress((done + fraction * size) / total)

        file_report = ReadReport(report.skipped, report_progress)
        for kind, group in itertools.groupby(files, group_kind):
            while batch := list(itertools.islice(group, 128 if kind == "small" else 1)):
                size = sum(sizes[file] for file in batch)
                if kind == "small":
                    fix = f"{encoding_fix(self.encoding_field)}."
                    texts = ["".join(DataFile(file, self.encoding, fix)) for file in batch]
                    yield from self.documents.encode_texts(texts, batch[0])
                elif kind == "text":
                    yield from self._encode_large_text(batch[0], file_report)
                elif kind == "tokens":
                    yield from self.documents.encode_token_file(batch[0], self.token_dtype)
                else:
                    layouts = self.documents.layouts
                    beside, fix = layouts.side_fields, layouts.missing_field_fix
                    records = read_records(batch[0], layouts.fields, self.encoding, file_report, beside, fix)
                    yield from self.documents.encode_records(records)
                report_progress(1)
                done += size

    def _encode_large_text(self, file: Path, report: ReadReport) -> Iterator[TokenBlock]:
        if not file.stat().st_size:
            self.documents.dropped["empty"] += 1
            return
        text = open_text(file, self.encoding, field=self.field, encoding_field=self.encoding_field)
        tokens = 0
        for block in prefetch(self.documents.encode_long_text(text.tokens, file)):
            text.check()
            tokens += len(block.tokens)
            report.progress(min(1, 4 * tokens / len(text.tokens)))  # A token has about four bytes.
            yield block
