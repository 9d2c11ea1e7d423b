"""Tokenizes the files of a source, each by its kind."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from unified_trainer.data.readers.base import ReadContext, encoding_fix, read_chunks
from unified_trainer.data.readers.files import file_kind
from unified_trainer.data.readers.records import read_records
from unified_trainer.data.readers.text import open_text
from unified_trainer.data.tokenizing.documents import DocumentTokenizer, TokenBlock
from unified_trainer.utils.prefetch import prefetch

_SMALL_FILE = 1 << 15
"""The size in bytes up to which text files are tokenized together."""


@dataclass(frozen=True)
class FileTokenizer:
    """Tokenizes files. `field` and `encoding_field` are what the user set, for messages."""

    documents: DocumentTokenizer
    encoding: str
    token_dtype: str | None
    field: str
    encoding_field: str

    def encode(self, files: list[Path], context: ReadContext) -> Iterator[TokenBlock]:
        sizes = {file: file.stat().st_size for file in files}
        total = sum(sizes.values()) or 1
        done = size = 0

        def group_kind(file: Path) -> str:
            kind = file_kind(file, self.encoding)
            is_small = self.encoding != "raw" and sizes[file] <= _SMALL_FILE
            return "small" if kind == "text" and is_small else kind

        def report_progress(fraction: float) -> None:
            context.report_progress((done + fraction * size) / total)

        file_context = replace(context, report_progress=report_progress)
        for kind, group in itertools.groupby(files, group_kind):
            while batch := list(itertools.islice(group, 128 if kind == "small" else 1)):
                size = sum(sizes[file] for file in batch)
                if kind == "small":
                    yield from self._encode_small_texts(batch)
                elif kind == "text":
                    yield from self._encode_large_text(batch[0], file_context)
                elif kind == "tokens":
                    yield from self.documents.encode_token_file(batch[0], self.token_dtype)
                else:
                    fields, side_fields = self.documents.layouts.fields, self.documents.layouts.side_fields
                    records = read_records(batch[0], fields, self.encoding, file_context, side_fields)
                    yield from self.documents.encode_records(records)
                report_progress(1)
                done += size

    def _encode_small_texts(self, files: list[Path]) -> Iterator[TokenBlock]:
        fix = f"{encoding_fix(self.encoding_field)}."
        texts = ["".join(read_chunks(file, self.encoding, fix)) for file in files]
        kept = [text for text in texts if text.strip()]
        self.documents.dropped["empty"] += len(texts) - len(kept)
        if kept:
            yield self.documents.encode_texts(kept, files[0])

    def _encode_large_text(self, file: Path, context: ReadContext) -> Iterator[TokenBlock]:
        if not file.stat().st_size:
            self.documents.dropped["empty"] += 1
            return
        text = open_text(file, self.encoding, field=self.field, encoding_field=self.encoding_field)
        tokens = 0
        for block in prefetch(self.documents.encode_long_text(text.tokens, file)):
            text.check()
            tokens += len(block.tokens)
            context.report_progress(min(1, 4 * tokens / len(text.tokens)))  # A token has about four bytes.
            yield block
