"""Refuses the settings and the kinds of sources that pairs cannot have."""

from collections.abc import Sequence

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.portable import is_portable
from unified_trainer.data.readers.base import memory_origin
from unified_trainer.data.readers.files import data_files, file_kind, is_dataset
from unified_trainer.data.reading import SourceReader
from unified_trainer.utils.errors import InputError

_FOR_ONE_REPLY = ("content_field", "response_field", "response_template")
_UNUSED = (*_FOR_ONE_REPLY, "packing", "isolate_documents", "fim_rate", "fim_spm_rate", "bos_rate")
_KINDS = {"text": "plain text", "tokens": "a token file"}


def check_pair_sources(reader: SourceReader, sources: Sequence[SourceConfig]) -> None:
    changed = reader.config.non_default_fields()
    if name := next((name for name in _UNUSED if name in changed), None):
        raise InputError(f"`data.{name}` has no effect on pairs. Remove it.")
    for source in sources:
        if name := next((name for name in _FOR_ONE_REPLY if getattr(source, name)), None):
            raise InputError(f"{source.path} has `{name}`, which has no effect on pairs. Remove it.")
        if source.streaming:
            raise InputError(f"{source.path} has `streaming`, but pairs are read whole. Remove it.")
        if source.weight:
            raise InputError(
                f"{source.path} has a `weight`, but pairs are not mixed by weight. Remove it, and the "
                "sources are read as one."
            )
        if kind := _other_kind(source, reader.config.encoding):
            raise InputError(
                f"{source.path} is {kind}, but the objective needs pairs. Name records with `chosen` and "
                "`rejected`, as in a JSONL file."
            )


def _other_kind(source: SourceConfig, encoding: str) -> str | None:
    """Say what a source is, unless it is records."""
    if is_portable(source.path):
        return "a token store"
    if memory_origin(source.path) or is_dataset(source):
        return None
    files, _ = data_files(source.path, encoding)
    return next(filter(None, (_KINDS.get(file_kind(file, encoding)) for file in files)), None)
