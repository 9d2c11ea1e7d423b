"""Finds the tokenizer that a config names."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from unified_trainer.data.tokenizing.rwkv_world import WorldTokenizer
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer, Tokenizer
from unified_trainer.plugins.optional import Plugin
from unified_trainer.schema.types import as_user_path


class TokenizerPlugin(Protocol):
    def load(self, name: str | Path) -> Tokenizer:
        """Open the tokenizer in a folder or on the Hub."""


HF_TOKENIZERS = Plugin[TokenizerPlugin]("tokenizer", extra="hf")


def load_tokenizer(name: str, near: Iterable[Path] = (), *, only_near: bool = False) -> Tokenizer:
    """`near` are runs, checkpoints or portable stores. Their copy is taken before the Hub is asked.

    A folder that `name` names comes first, unless `only_near`: a saved model is opened with its own copy.
    """
    if name == "bytes":
        return ByteTokenizer()
    if name == "rwkv_world":
        return WorldTokenizer.find(near)
    hf = HF_TOKENIZERS.load(f"The tokenizer `{name}`, which is neither `bytes` nor `rwkv_world`,")
    if only_near:
        return hf.load(next(iter(near)))
    folder = as_user_path(Path(name))
    return hf.load(folder if folder.exists() else next(_copies(name, near), name))


def _copies(name: str, near: Iterable[Path]) -> Iterator[Path]:
    for place in near:
        for file in [*place.glob("tokenizer.json"), *sorted(place.glob("checkpoint-*[0-9]/tokenizer.json"))]:
            for described in (file.with_name("manifest.json"), file.with_name("store.json")):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    if json.loads(described.read_bytes())["config"]["data"]["tokenizer"] == name:
                        yield file.parent
