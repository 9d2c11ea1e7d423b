"""The tokenizer of RWKV's World models, which always takes the longest piece of the vocabulary that fits."""

import ast
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import WORLD
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.utils.errors import InputError, install_command

_IN_A_CHECKPOINT = "tokenizer_rwkv_world.txt"
_IN_THE_PACKAGE = "rwkv_vocab_v20230424.txt"
_SHA256 = "e6dee3d4e31b4d5c40ac99508ac6c701ceef4bed681bf2167ce9a908552bca89"
"""The hash of the vocabulary with LF line ends. Stored runs depend on its ids, so no other will do."""
_BLOCK_BYTES = 1 << 20


class WorldTokenizer(Tokenizer):
    end_of_document: int | None = 0
    chat_format = WORLD
    special_ids = frozenset([0])
    special_tokens = {"eos_token": "<|rwkv_tokenizer_end_of_text|>"}  # noqa: RUF012

    def __init__(self, vocabulary: str) -> None:
        self._vocabulary = vocabulary
        # A line is an id, counted from 1, then a Python literal, then its length in bytes.
        lines = vocabulary.split("\n")[:-1]
        literals = ",".join(line[line.index(" ") : line.rindex(" ")] for line in lines)
        parsed = ast.literal_eval(f"[{literals}]")
        self.pieces = [b"", *(piece.encode() if isinstance(piece, str) else piece for piece in parsed)]
        self._ids = {piece: index for index, piece in enumerate(self.pieces)}
        lengths: dict[bytes, set[int]] = defaultdict(set)
        for piece in self.pieces[1:]:
            lengths[piece[:2]] |= {len(piece), 1}
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        self._longest = max(map(len, self.pieces))

    @staticmethod
    def find(near: Iterable[Path]) -> "WorldTokenizer":
        """Load the vocabulary from the `rwkv` package, without importing that, or else from a checkpoint."""
        package = find_spec("rwkv")
        locations = package.submodule_search_locations if package else None
        installed = [Path(folder, _IN_THE_PACKAGE) for folder in locations or ()]
        patterns = (_IN_A_CHECKPOINT, f"checkpoint-*/{_IN_A_CHECKPOINT}")
        copies = (path for folder in near for pattern in patterns for path in folder.glob(pattern))
        for path in itertools.chain(installed, copies):
            text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
            if hashlib.sha256(text.encode()).hexdigest() == _SHA256:
                return _parsed(text)
        raise InputError(
            f"`rwkv_world` takes its vocabulary from the `rwkv` package. Run {install_command('rwkv')}."
        )

    def encode(self, text: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        ids, lengths = self._ids, self._lengths
        start = 0
        while start < len(text):
            block = text[start : start + _BLOCK_BYTES + self._longest].tobytes()
            tokens = []
            offset = 0
            end = min(_BLOCK_BYTES, len(block))
            while offset < end:
                for length in lengths.get(block[offset : offset + 2], (1,)):
                    if (piece := block[offset : offset + length]) in ids:
                        break
                tokens.append(ids[piece])
                offset += len(piece)
            start += offset
            yield np.array(tokens, "<u2")

    def decode(self, ids: Iterable[int]) -> str:
        eos = self.special_tokens["eos_token"].encode()
        return b"".join(self.pieces[token] or eos for token in ids).decode(errors="replace")

    def files(self, context_length: int | None) -> dict[str, str]:
        return {_IN_A_CHECKPOINT: self._vocabulary}


_parsed = functools.cache(WorldTokenizer)
