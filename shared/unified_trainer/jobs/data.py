"""Describes a config's data as a model will get it, for the `data` command."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import SourceRows, open_corpus
from unified_trainer.data.order import Position
from unified_trainer.data.packing.windows import ConcatRows, TokenRows
from unified_trainer.data.portable import StoredSource, check_free, write_portable
from unified_trainer.data.stream import Stream
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.jobs.given_data import check_has_data
from unified_trainer.jobs.resolve_data import resolve_data_defaults
from unified_trainer.jobs.run_data import build_feed, build_reader, is_mixture
from unified_trainer.utils.errors import InputError

DecodedRow = list[list[tuple[str, bool]]]
"""A row: for each of its documents, runs of text, and whether each is trained on."""


@dataclass(frozen=True)
class DataDescription:
    facts: dict[str, Any]
    """The counts and lengths, as strict JSON."""
    summary: str
    samples: list[DecodedRow]


def describe_data(
    config: RunConfig, out: Path | None = None, *, samples: int = 2, progress: bool = True
) -> DataDescription:
    """Tokenize a config's data and describe it. With `out`, also write a portable store there."""
    check_has_data(config)
    if config.data.train is None:
        raise InputError("`data` describes what `data.train` names, but here a function gives the data.")
    if out:
        check_free(out)
        if any(source.streaming for source in config.data.sources("train")):
            raise InputError("`-o` writes all of the data, so it takes no stream. Remove `streaming`.")
    newest = RunFolder(config.output_dir).newest_manifest()
    config = resolve_data_defaults(config, newest.config if newest else None, progress=progress)
    reader = build_reader(config, progress=progress)
    train, validation = open_corpus(reader)
    if out:
        if not all(opened.store for opened in train + validation):
            raise InputError("`-o` writes tokens, so it takes no images. Copy their folder as it is.")
        named = validation if config.data.validation else []
        write_portable(out, reader, {"train": _stores(train), "validation": _stores(named)})
    feed = build_feed(train, config)
    facts = _split_facts(train)
    facts["seq_len"] = config.data.seq_len
    facts["validation"] = _split_facts(validation) if validation else None
    facts["steps_in_an_epoch"] = None if is_mixture(train) else feed.steps_until(Position(), 1)
    batches = (batch for step in feed.step_batches(Position()) for batch in step.micro_batches)
    rows = (row for batch in batches for row in _decode_rows(batch, reader.tokenizer))
    return DataDescription(facts, feed.summary(), list(itertools.islice(rows, min(samples, facts["rows"]))))


def _stores(sources: list[SourceRows]) -> list[StoredSource]:
    return [(opened.source, opened.store) for opened in sources if opened.store]


def _split_facts(sources: list[SourceRows]) -> dict[str, Any]:
    totals = _totals(ConcatRows([opened.known_rows for opened in sources]))
    return totals | {"sources": list(map(_source_facts, sources))}


def _totals(rows: TokenRows) -> dict[str, Any]:
    counts = rows.counts
    return {
        "documents": counts.documents,
        "tokens": counts.tokens,
        "targets": counts.targets,
        "dropped": counts.dropped.total(),
        "dropped_by_reason": dict(counts.dropped),
        "cut": dict(counts.cut),
        "rows": len(rows),
        "padding": 1 - counts.positions / (len(rows) * rows.seq_len),
    }


def _source_facts(opened: SourceRows) -> dict[str, Any]:
    facts = {
        "name": opened.source.name or str(opened.source.path),
        "weight": opened.source.weight,
        "first_buffer_only": isinstance(opened.rows, Stream),
        "layouts": dict(opened.findings.layouts),
        "unused_columns": opened.findings.unused_columns,
        "notes": dict(+opened.findings.notes),
        **_totals(opened.known_rows),
    }
    if opened.store:
        start, end, _ = opened.span.indices(len(opened.store.tokens))
        lengths = np.diff(np.clip(opened.store.ends, start, end), prepend=start)
        lengths = lengths[lengths > 0]
        values = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
        facts["lengths"] = dict(zip(("min", "median", "p95", "max"), values, strict=True))
        facts["skipped"] = dict(opened.store.skipped)
    return facts


def _decode_rows(batch: Any, tokenizer: Tokenizer) -> Iterator[DecodedRow]:
    """Yield the text of each row of a batch that a model gets, up to each document's last target."""
    for index, (inputs, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        segments = batch["segment_ids"][index] if "segment_ids" in batch else np.ones(len(inputs), int)
        documents = []
        for segment in range(1, segments.max() + 1):
            targets = np.append(NO_TARGET, labels[segments == segment])
            trained = np.trim_zeros(targets != NO_TARGET, "b")
            tokens = np.where(targets != NO_TARGET, targets, np.append(inputs[segments == segment], 0))
            pairs = zip(tokens.tolist(), trained.tolist(), strict=False)
            runs = itertools.groupby(pairs, lambda pair: pair[1])
            if texts := [(tokenizer.decode([token for token, _ in run]), flag) for flag, run in runs]:
                documents.append(texts)
        if documents:
            yield documents
