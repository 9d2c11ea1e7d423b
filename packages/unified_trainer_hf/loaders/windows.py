"""Passes a data set's rows through a user's tokenizer and the core's stages, which make windows of them."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from unified_trainer.data.packing.constant_length import (
    DocumentBuffer,
    WindowPosition,
    cut_windows,
    fill_buffers,
)
from unified_trainer.data.store import sha256_of_json
from unified_trainer.data.tokenizing.documents import TokenBlock, join_documents
from unified_trainer.data.tokenizing.fim import Augmenter, Sentinels, Tokens
from unified_trainer.data.tokenizing.workers import parallel_map
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.documents import RowReader
from unified_trainer_hf.loaders.sources import SIDE_COLUMNS, as_rows, read_epoch, row_count

WindowStream = Iterator[tuple[Arrays, WindowPosition]]
"""Windows, each with the position after it."""
_BATCH_SIZE = 256
_PROBE = "A Probe,  of 1234 naïve\n\twords."


class DatasetWindows:
    """The windows of a data set, from any position on."""

    def __init__(self, tokenizer: Any, data: Any, options: WindowOptions) -> None:
        self.options = options
        self._data = as_rows(data, (options.content_field, options.tokens_field), SIDE_COLUMNS)
        self.encoder = DocumentEncoder(tokenizer, options)
        self._reader = RowReader(tokenizer, options)
        self.counts = self._reader.counts
        is_split_by_node = getattr(data, "_distributed", None) is not None  # Then `datasets` divides it.
        self.shards_by_default = options.infinite and not is_split_by_node

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that a position's meaning depends on. Saved states and cache names hold them."""
        tokenizer = vocabulary_sha256(self.encoder.tokenizer)
        return {"tokenizer": tokenizer, "rows": row_count(self._data), **self.options.saved_settings()}

    def read(self, start: WindowPosition) -> WindowStream:
        return self.cut(self.buffers(start), start)

    def buffers(self, start: WindowPosition) -> Iterator[DocumentBuffer]:
        options = self.options
        size = options.seq_length * options.num_of_sequences
        for epoch in itertools.count(start.epoch):
            first = start.row if epoch == start.epoch else 0
            rows = read_epoch(self._data, options.shuffle_seed, epoch, first)
            documents = itertools.starmap(self._reader.read, rows)
            yield from fill_buffers(documents, epoch, first, size, options.chars_per_token)
            if not options.infinite:
                return

    def cut(self, buffers: Iterable[DocumentBuffer], start: WindowPosition) -> WindowStream:
        """Yield the windows of `buffers`, which begin at `start`."""
        options = self.options
        length = options.seq_length
        shift = int(options.label_shift)
        seed = options.seed if options.shuffle_windows else None
        blocks = self._tokenize(buffers, start)
        for block, offset, position in cut_windows(blocks, start, length, shift, seed):
            window = {
                "input_ids": block.tokens[offset : offset + length].copy(),
                "targets": block.tokens[offset + shift : offset + length + shift].copy(),
            }
            if options.return_cu_seqlens:
                window["cu_seqlens"] = self._cu_seqlens(block.ends, offset)
            yield window, position

    def _tokenize(
        self, buffers: Iterable[DocumentBuffer], start: WindowPosition
    ) -> Iterator[tuple[DocumentBuffer, TokenBlock]]:
        """Yield each buffer with its tokens, and refuse an epoch that has none."""
        has_tokens = start.row > 0
        for buffer, block in parallel_map(self.encoder, buffers, self.options.num_workers):
            has_tokens = has_tokens or len(block.tokens) > 0
            if buffer.ends_epoch:
                if not has_tokens:
                    raise self._empty_epoch_error(buffer.epoch)
                has_tokens = False
            yield buffer, block

    def _cu_seqlens(self, ends: Any, offset: int) -> Any:
        """Return the bounds of a window's documents, which are also cut every `seqlen_cap` tokens."""
        length = self.options.seq_length
        cap = self.options.seqlen_cap or length
        inside = ends[np.searchsorted(ends, offset, "right") : np.searchsorted(ends, offset + length)]
        documents = itertools.pairwise([0, *(inside - offset).tolist(), length])
        cuts = [cut for first, last in documents for cut in range(first, last, cap)]
        return np.array([*cuts, length], np.int32)

    def _empty_epoch_error(self, epoch: int) -> InputError:
        if epoch and isinstance(self._data, Iterator):
            fix = "Give a list, or a stream that can start again."
            return InputError(f"The data can be read only once. {fix}")
        return InputError(
            f"A pass over the data gave no tokens: {self.counts['empty']} rows were empty and "
            f"{self.counts['discarded']} discarded. Check the split, `content_field` and "
            "`source_datasets_to_discard`."
        )


class DocumentEncoder:
    """Tokenizes and augments buffers of documents. It can be sent to a worker process.

    The tokenizer needs only to take a list of texts and to have an `eos_token_id`.
    """

    def __init__(self, tokenizer: Any, options: WindowOptions) -> None:
        self.tokenizer = tokenizer
        if getattr(tokenizer, "eos_token_id", None) is None:
            raise InputError(
                "The tokenizer has no `eos_token_id` to end a document with. Set its `eos_token`."
            )
        self._eos = np.array([tokenizer.eos_token_id], np.int64)
        self._bos = getattr(tokenizer, "bos_token_id", None)
        fim_rate, spm_rate = options.fim_rate, options.fim_spm_rate
        sentinels = Sentinels.find(vocabulary(tokenizer).get, spm_rate) if fim_rate else None
        self._augment = Augmenter(options.seed, self._bos, options.bos_rate, sentinels, fim_rate, spm_rate)

    def __call__(self, buffer: DocumentBuffer) -> tuple[DocumentBuffer, TokenBlock]:
        """Return the buffer without its documents, and their tokens."""
        documents = []
        for first in range(0, len(buffer.documents), _BATCH_SIZE):
            batch = buffer.documents[first : first + _BATCH_SIZE]
            encoded = iter(_encode(self.tokenizer, [text for _, text in batch if isinstance(text, str)]))
            for row, content in batch:
                tokens = self._with_one_bos(content, next(encoded)) if isinstance(content, str) else content
                if len(tokens):
                    documents.append([self._augment(tokens, buffer.epoch, row)])
        return buffer._replace(documents=[]), join_documents(documents, self._eos)

    def would_double_bos(self, text: str) -> bool:
        """Tell whether the text opens with a BOS, as many chat templates do, and the tokenizer adds one."""
        bos = getattr(self.tokenizer, "bos_token", None)
        return bool(bos) and text.lstrip().startswith(str(bos)) and self._adds_bos

    def _with_one_bos(self, text: str, ids: Sequence[int]) -> Tokens:
        # A tokenizer need not show how its BOS is spelt.
        is_doubled = list(ids[:2]) == [self._bos] * 2 and self._adds_bos
        return np.asarray(ids[1:] if is_doubled or self.would_double_bos(text) else ids, np.int64)

    @cached_property
    def _adds_bos(self) -> bool:
        return list(_encode(self.tokenizer, [""])[0][:1]) == [self._bos]


def _encode(tokenizer: Any, texts: list[str]) -> Sequence[Sequence[int]]:
    # Transformers warns of texts that are longer than the model's context, which are cut later.
    quiet = {"verbose": False} if _is_of_transformers(tokenizer) else {}
    return tokenizer(texts, **quiet)["input_ids"] if texts else []


def vocabulary(tokenizer: Any) -> Mapping[str, int]:
    """Return a tokenizer's vocabulary, which is empty if the tokenizer does not show it."""
    return tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "vocab", {})


def vocabulary_sha256(tokenizer: Any) -> str:
    """Return a hash of what a tokenizer's ids mean. This is a stored format."""
    return sha256_of_json([dict(vocabulary(tokenizer)), getattr(tokenizer, "eos_token_id", None)])


def tokenizer_sha256(tokenizer: Any) -> str:
    """Return a hash of the vocabulary, and of all that a tokenizer shows of how it finds a text's ids."""
    rules: Any = None
    if hasattr(tokenizer, "backend_tokenizer"):  # Each call sets padding and truncation anew.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    elif _is_of_transformers(tokenizer):
        rules = [_encode(tokenizer, [_PROBE]), list(getattr(tokenizer, "bpe_ranks", ()))]
    names = ("bos_token_id", "chat_template", "split_special_tokens", "add_bos_token", "add_eos_token")
    shown = [getattr(tokenizer, name, None) for name in names]
    return sha256_of_json([type(tokenizer).__name__, vocabulary_sha256(tokenizer), rules, shown])


def _is_of_transformers(tokenizer: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(tokenizer).__mro__)
