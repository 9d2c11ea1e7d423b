"""Refuses data that leaves nothing to learn from, and data settings that have no effect."""

import logging
from collections.abc import Sequence
from pathlib import Path

from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.packing.packed import LENGTH_REASONS, TOO_LONG
from unified_trainer.data.packing.windows import Counts, TokenRows, Windows
from unified_trainer.data.portable import is_portable
from unified_trainer.data.readers.base import with_hint_of_pairs
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.store import TokenStore
from unified_trainer.utils.errors import InputError, in_words, quoted

log = logging.getLogger(__name__)

MAX_DROPPED = 0.05
"""The fraction of a source's examples that may be too long for a row, unless `data.overlong` is set."""


def check_few_are_dropped(path: Path, counts: Counts, config: DataConfig) -> None:
    dropped = counts.dropped[TOO_LONG]
    total = counts.documents + dropped
    if config.overlong is None and dropped > MAX_DROPPED * total:
        raise InputError(
            f"{dropped:,} of the {total:,} examples of {path} ({dropped / total:.0%}) are longer than a row "
            f"of {config.seq_len:,} tokens. Raise `data.seq_len` if the model's context allows it, or set "
            "`data.overlong` to drop or truncate."
        )


def check_fills_a_row(source: SourceConfig, store: TokenStore, rows: TokenRows, reader: SourceReader) -> None:
    is_one_text = len(store.ends) == 1 and store.trained is None
    if is_one_text and rows.counts.tokens <= rows.seq_len and not reader.has_records(source):
        held_out = len(store.tokens) - rows.counts.tokens
        note = f", and {held_out} of them are held out" if held_out else ""
        raise InputError(
            f"{source.path} is too short. One row needs {rows.seq_len + 1} tokens, but it has "
            f"{len(store.tokens)}{note}. Use a longer file, or lower `data.seq_len`."
        )


def check_held_out(path: Path, store: TokenStore, rows: TokenRows) -> None:
    if not len(rows):
        is_text = isinstance(rows, Windows)
        what = f"only 1 of the {len(store.tokens)} tokens" if is_text else "no example that fits a row"
        fix = "Raise it, or `data.seq_len`" if _dropped_for_length(rows) else "Raise it"
        raise InputError(f"`data.validation_fraction` holds out {what} of {path}. {fix}.")
    if rows.counts.dropped:
        log.warning("Of what %s holds out, dropped: %s.", path, in_words(rows.counts.dropped))


def check_not_empty(path: Path, store: TokenStore, rows: TokenRows) -> None:
    """Refuse a source that gives no row, and else log what it lost on the way."""
    dropped = rows.counts.dropped
    if not len(rows):
        reason = "all is held out" if len(store.ends) else "it has no record"
        if dropped:
            reason = f"dropped {in_words(dropped)}"
        fix = "Raise `data.seq_len`." if _dropped_for_length(rows) else "Check the data and its fields."
        fix = with_hint_of_pairs(fix, store.findings.unused_columns)
        raise InputError(f"{path} has nothing to learn from: {reason}. {fix}")
    if dropped:
        log.warning("Of %s, dropped: %s.", path, in_words(dropped))
    if count := rows.counts.cut["short"]:
        log.warning("Of %s, cut %s examples short.", path, f"{count:,}")
    if skipped := {reason: count for reason, count in store.skipped.items() if reason != "files"}:
        log.info("Of %s, skipped: %s.", path, in_words(skipped))
    if store.trained is not None and store.findings.unused_columns:
        log.info("Of %s, these columns are not used: %s.", path, quoted(store.findings.unused_columns))


def _dropped_for_length(rows: TokenRows) -> bool:
    return any(reason in LENGTH_REASONS for reason in rows.counts.dropped)


def check_has_responses(config: DataConfig) -> None:
    """Refuse the fields that only pairs or prompts can have, for a reader of single examples."""
    try:
        config.check_for_examples("data.")
    except ValueError as error:
        raise InputError(str(error)) from None


def check_settings_apply(reader: SourceReader, train: Sequence[SourceConfig], *, is_plain_text: bool) -> None:
    """Refuse settings that have no effect on the data. `is_plain_text` speaks of the sources in `train`."""
    config = reader.config
    sources = [*train, *config.sources("validation")]

    def has_records(source: SourceConfig) -> bool:
        return is_portable(source.path) or reader.has_records(source)

    for name in config.non_default_fields():
        if name in (*RecordFields._fields, "overlong", "drop") and not any(map(has_records, sources)):
            raise InputError(
                f"`data.{name}` is for records, but the data is plain text. Remove it, or name a .jsonl file."
            )
    for source in sources:
        named = list(source.model_dump(exclude_none=True, include=set(RecordFields._fields)))
        if named and not has_records(source):
            raise InputError(f"{source.path} is plain text, on which `{named[0]}` has no effect. Remove it.")
    if "overlong" in config.non_default_fields() and is_plain_text:
        log.warning("`data.overlong` is for examples with replies. Plain text is cut into windows.")
    if config.bos_rate != 1 and not reader.tokenizer.beginning:
        raise InputError(f"`data.bos_rate` has no effect, since `{config.tokenizer}` adds no BOS. Remove it.")
    if config.chat_template_kwargs and not ChatFormatter(reader.tokenizer, config).template:
        raise InputError(
            "`data.chat_template_kwargs` has no effect without a chat template. Set one, or remove it."
        )
