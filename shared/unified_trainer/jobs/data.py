"""What a config's data comes to, before any model sees it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import Part, open_corpus
from unified_trainer.data.order import Position
from unified_trainer.data.packing.windows import Counts, Joined, TokenRows
from unified_trainer.data.portable import check_free, write_portable
from unified_trainer.data.stream import Stream
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.jobs.run_data import feed_of, is_mixture, reader_of
from unified_trainer.jobs.settle import settle
from unified_trainer.utils.errors import InputError

Sample = list[list[tuple[str, bool]]]
"""A row: for each of its documents, runs of text, and whether each is trained on."""


@dataclass(frozen=True)
class Description:
    facts: dict[str, Any]
    """Strict JSON."""
    summary: str
    samples: list[Sample]


def describe_data(
    config: RunConfig, out: Path | None = None, *, samples: int = 2, progress: bool = True
) -> Description:
    """Prepares the data. With `out`, it also writes a portable store."""
    if config.data.train is None:
        raise InputError("`data` describes what `data.train` names, but here a function gives the data.")
    if out:
        check_free(out)
        if any(source.streaming for source in config.data.sources("train")):
            raise InputError("`-o` writes all of the data, so it takes no stream. Remove `streaming`.")
    newest = RunFolder(config.output_dir).newest_manifest()
    config = settle(config, newest.config if newest else None, progress=progress)
    reader = reader_of(config, progress=progress)
    corpus = open_corpus(reader)
    if out:
        if not all(part.store for part in corpus.train + corpus.validation):
            raise InputError("`-o` writes tokens, so it takes no images. Copy their folder as it is.")
        roles = {"train": corpus.train, "validation": corpus.validation if config.data.validation else []}
        write_portable(
            out,
            reader,
            {role: [(one.source, one.store) for one in parts if one.store] for role, parts in roles.items()},
        )
    feed, facts = feed_of(corpus.train, config), _facts(corpus.train)
    facts["seq_len"] = config.data.seq_len
    facts["validation"] = _facts(corpus.validation) if corpus.validation else None
    facts["steps_in_an_epoch"] = None if is_mixture(corpus.train) else feed.steps_until(Position(), 1)
    rows = (
        row
        for step_batch in feed.step_batches(Position())
        for batch in step_batch.micro_batches
        for row in _rows(batch, reader.tokenizer)
    )
    return Description(facts, feed.summary(), list(itertools.islice(rows, min(samples, facts["rows"]))))


def _sample(part: Part) -> TokenRows:
    return part.rows.first if isinstance(part.rows, Stream) else part.rows


def _facts(parts: list[Part]) -> dict[str, Any]:
    return _totals(Joined(list(map(_sample, parts)))) | {"sources": [_of_source(part) for part in parts]}


def _totals(rows: TokenRows) -> dict[str, Any]:
    counts: Counts = rows.counts
    return {
        "documents": counts.documents,
        "tokens": counts.tokens,
        "targets": counts.targets,
        "dropped": counts.dropped.total(),
        "dropped_by_reason": dict(counts.dropped),
        "cut": dict(counts.cut),
        "rows": len(rows),
        "padding": 1 - counts.places / (len(rows) * rows.seq_len),
    }


def _of_source(part: Part) -> dict[str, Any]:
    facts = {
        "name": part.label,
        "weight": part.source.weight,
        "first_buffer_only": isinstance(part.rows, Stream),
        "layouts": dict(part.findings.layouts),
        "unused_columns": part.findings.unused_columns,
        "notes": dict(+part.findings.notes),
        **_totals(_sample(part)),
    }
    if part.store:
        start, end, _ = part.span.indices(len(part.store.tokens))
        lengths = np.diff(np.clip(part.store.ends, start, end), prepend=start)
        lengths = lengths[lengths > 0]
        shares = {"min": 0, "median": 50, "p95": 95, "max": 100}
        facts["lengths"] = {
            name: int(np.percentile(lengths, share, method="nearest")) for name, share in shares.items()
        }
        facts["skipped"] = dict(Counter(part.store.skipped))
    return facts


def _rows(batch: Any, tokenizer: Tokenizer) -> Iterator[Sample]:
    """From the very batches that a model gets."""
    for index, (inputs, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        segments = batch["segment_ids"][index] if "segment_ids" in batch else np.ones(len(inputs), int)
        documents = []
        for segment in range(1, segments.max() + 1):
            own, targets = inputs[segments == segment], labels[segments == segment]
            if not len(places := np.flatnonzero(targets != NO_TARGET)):
                continue
            trained = np.append(False, targets != NO_TARGET)[: places[-1] + 2]
            tokens = np.where(
                trained, np.append(0, targets)[: len(trained)], np.append(own, 0)[: len(trained)]
            )
            runs = itertools.groupby(
                zip(tokens.tolist(), trained.tolist(), strict=True), lambda pair: pair[1]
            )
            documents.append(
                [(tokenizer.decode([token for token, _ in run]), is_trained) for is_trained, run in runs]
            )
        if documents:
            yield documents
