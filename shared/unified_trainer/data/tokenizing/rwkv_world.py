"""The tokenizer of RWKV's World models: at each place, the longest piece of the vocabulary that fits."""

import ast
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError, install_command

_IN_A_CHECKPOINT, _IN_THE_PACKAGE = "tokenizer_rwkv_world.txt", "rwkv_vocab_v20230424.txt"
_SHA256 = "e6dee3d4e31b4d5c40ac99508ac6c701ceef4bed681bf2167ce9a908552bca89"
"""Of the vocabulary with LF line ends. Stored runs depend on its ids, so no other will do."""
_BLOCK_BYTES = 1 << 20


class WorldTokenizer(Tokenizer):
    end_of_document: int | None = 0
    special_ids = frozenset([0])
    special_tokens = {"eos_token": "<|rwkv_tokenizer_end_of_text|>"}  # noqa: RUF012

    def __init__(self, vocabulary: str) -> None:
        self._vocabulary = vocabulary
        # A line is an id, counted from 1, then a Python literal, then its length in bytes.
        lines = vocabulary.split("\n")[:-1]
        literals = ast.literal_eval(
            f"[{','.join(line[line.index(' ') : line.rindex(' ')] for line in lines)}]"
        )
        self.pieces: Sequence[bytes] = [b"", *(x.encode() if isinstance(x, str) else x for x in literals)]
        self._ids = {piece: index for index, piece in enumerate(self.pieces)}
        lengths: dict[bytes, set[int]] = defaultdict(set)
        for piece in self.pieces[1:]:
            lengths[piece[:2]] |= {len(piece), 1}
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        self._longest = max(map(len, self.pieces))

    @staticmethod
    def find(near: Iterable[Path]) -> "WorldTokenizer":
        """From the `rwkv` package, which is not imported, or else from a checkpoint."""
        package = find_spec("rwkv")
        installed = [
            Path(folder, _IN_THE_PACKAGE) for folder in (package and package.submodule_search_locations) or ()
        ]
        copies = (
            path
            for folder in near
            for where in ("", "checkpoint-*/")
            for path in folder.glob(where + _IN_A_CHECKPOINT)
        )
        for path in itertools.chain(installed, copies):
            text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
            if hashlib.sha256(text.encode()).hexdigest() == _SHA256:
                return _parsed(text)
        raise InputError(
            f"`rwkv_world` takes its vocabulary from the `rwkv` package. Run {install_command('rwkv')}."
        )

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        ids, lengths, start = self._ids, self._lengths, 0
        while start < len(text):
            block, tokens, at = text[start : start + _BLOCK_BYTES + self._longest].tobytes(), [], 0
            end = min(_BLOCK_BYTES, len(block))
            while at < end:
                for length in lengths.get(block[at : at + 2], (1,)):
                    if (piece := block[at : at + length]) in ids:
                        break
                tokens.append(ids[piece])
                at += len(piece)
            start += at
            yield np.array(tokens, "<u2")

    def files(self, context_length: int | None) -> dict[str, str]:
        return {_IN_A_CHECKPOINT: self._vocabulary}


_parsed = functools.cache(WorldTokenizer)
