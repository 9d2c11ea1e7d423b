"""Finds the tokenizer that a config names."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from unified_trainer.data.tokenizing.rwkv_world import WorldTokenizer
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer, Tokenizer
from unified_trainer.plugins.optional import Plugin
from unified_trainer.schema.types import as_user_path


class TokenizerPlugin(Protocol):
    def load(self, name: str | Path, added: Sequence[str] = ()) -> Tokenizer:
        """Open the tokenizer in a folder or on the Hub, and give it those of the tokens that it lacks."""


HF_TOKENIZERS = Plugin[TokenizerPlugin]("tokenizer", extra="hf")


def load_tokenizer(
    name: str, near: Iterable[Path] = (), *, only_near: bool = False, added: Sequence[str] = ()
) -> Tokenizer:
    """Return the tokenizer that `data.tokenizer` names.

    A folder of that name comes first, then a copy in the runs, checkpoints or portable stores `near`, and
    then the Hub. With `only_near`, a saved model is opened with its copy alone. Only a tokenizer
    of Transformers takes `added` tokens.
    """
    if name == "bytes":
        return ByteTokenizer()
    if name == "rwkv_world":
        return WorldTokenizer.find(near)
    hf = HF_TOKENIZERS.load(f"The tokenizer `{name}`, which is neither `bytes` nor `rwkv_world`,")
    if only_near:
        return hf.load(next(iter(near)))
    folder = as_user_path(Path(name))
    return hf.load(folder if folder.exists() else next(_copies(name, near), name), added)


def _copies(name: str, near: Iterable[Path]) -> Iterator[Path]:
    for folder in near:
        in_checkpoints = sorted(folder.glob("checkpoint-*[0-9]/tokenizer.json"))
        for file in [*folder.glob("tokenizer.json"), *in_checkpoints]:
            for description in (file.with_name("manifest.json"), file.with_name("store.json")):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    if json.loads(description.read_bytes())["config"]["data"]["tokenizer"] == name:
                        yield file.parent
