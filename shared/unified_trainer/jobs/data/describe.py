"""Describes a config's data as a model will get it, for the `data` command."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import SourceRows, concat_rows, open_corpus
from unified_trainer.data.order import Position
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.packing.windows import ConcatRows, TokenRows
from unified_trainer.data.portable import StoredSource, check_free, write_portable
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.stream import Stream
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.jobs.data.given import check_has_data
from unified_trainer.jobs.data.objectives import prompt_sources
from unified_trainer.jobs.data.opening import build_feed, build_reader, is_mixture
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.objectives.prompts import PromptCache, Prompts, PromptSources, questions_in
from unified_trainer.utils.errors import InputError

Runs = list[tuple[str, bool]]
"""Runs of text, and whether each is trained on."""
DecodedRow = list[Runs]
"""A row's documents."""


class DecodedPair(NamedTuple):
    prompt: Runs
    chosen: Runs
    rejected: Runs


@dataclass(frozen=True)
class DataDescription:
    facts: dict[str, Any]
    """The counts and lengths, as strict JSON."""
    summary: str
    samples: list[DecodedRow]
    pairs: Sequence[DecodedPair] = ()
    """The first pairs, in place of `samples`, if the objective reads pairs."""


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
    continued = newest.config if newest else None
    prompts: PromptCache = {}
    config = resolve_data_defaults(config, continued, progress=progress, prompts=prompts)
    reader = build_reader(config, progress=progress)
    if out and (reads := config.objective.reads) != "tokens":
        raise InputError(f"`-o` writes no store of {reads}. Remove it, and copy their file as it is.")
    if config.objective.reads == "prompts":
        return _describe_prompts(config, prompt_sources(config, reader.tokenizer, prompts), samples)
    train, validation = open_corpus(reader)
    if reader.reads_pairs:
        return _describe_pairs(train, validation, reader, config.training.batch_size, samples)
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


def _describe_prompts(config: RunConfig, sources: PromptSources, samples: int) -> DataDescription:
    train, validation = sources.open()
    questions = questions_in(train)
    steps = -(-len(questions) // config.training.batch_size) * sources.settings.num_iterations
    facts = _prompt_facts(train) | {"seq_len": config.data.seq_len, "steps_in_an_epoch": steps}
    facts["validation"] = _prompt_facts(validation) if validation else None
    rows = [[[(one.prompt.text, False), ("(a sampled completion)", True)]] for one in questions[:samples]]
    return DataDescription(facts, f"{len(questions):,} prompts, {steps} steps in an epoch", rows)


def _prompt_facts(sources: list[Prompts]) -> dict[str, Any]:
    described: list[dict[str, Any]] = []
    for source, questions, dropped in sources:
        lengths = np.array([len(question.prompt.tokens) for question in questions])
        answered = sum(question.reference is not None for question in questions)
        described.append(
            {
                "name": source.name or str(source.path),
                "prompts": len(questions),
                "tokens": int(lengths.sum()),
                "notes": {"with a right answer": answered},
                "dropped": dropped.total(),
                "dropped_by_reason": dict(dropped),
                "lengths": _spread(lengths),
            }
        )
    totals = {name: sum(one[name] for one in described) for name in ("prompts", "tokens", "dropped")}
    return totals | {"sources": described}


def _describe_pairs(
    train: list[SourceRows], validation: list[SourceRows], reader: SourceReader, batch_size: int, samples: int
) -> DataDescription:
    rows = concat_rows(train)
    steps = -(-len(rows) // batch_size)
    facts = _pair_facts(train) | {"seq_len": reader.config.seq_len, "steps_in_an_epoch": steps}
    facts["validation"] = _pair_facts(validation) if validation else None
    first = rows.segments(np.arange(min(samples, len(rows))))
    summary = f"{rows.counts.tokens:,} tokens in {len(rows):,} pairs, {steps} steps in an epoch"
    return DataDescription(facts, summary, [], [_decode_pair(sides, reader.tokenizer) for sides in first])


def _pair_facts(sources: list[SourceRows]) -> dict[str, Any]:
    """Return a split's facts, with the lengths of prompts and replies. A step's pairs decide its padding."""
    facts = _split_facts(sources)
    for part in (facts, *facts["sources"]):
        part |= {"pairs": part["documents"], "padding": None}
    for source, opened in zip(facts["sources"], sources, strict=True):
        rows = opened.known_rows
        chunks = np.array_split(np.arange(len(rows)), 1 + len(rows) // 4096)
        lengths = [_part_lengths(sides) for chunk in chunks for sides in rows.segments(chunk)]
        source["part_lengths"] = dict(
            zip(DecodedPair._fields, map(_spread, np.transpose(lengths)), strict=True)
        )
    return facts


def _part_lengths(sides: list[Segment]) -> tuple[int, ...]:
    """Return the numbers of tokens in a pair's prompt and in each of its replies."""
    assert sides[0].trained is not None
    prompt = int(sides[0].trained.argmax())
    return prompt, *(len(side.tokens) - prompt for side in sides)


def _decode_pair(sides: list[Segment], tokenizer: Tokenizer) -> DecodedPair:
    start = _part_lengths(sides)[0]
    replies = (
        _decode_runs(tokens[start:], np.asarray(trained, bool)[start:], tokenizer)
        for tokens, trained in sides
    )
    return DecodedPair([(tokenizer.decode(sides[0].tokens[:start].tolist()), False)], *replies)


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
        facts["lengths"] = _spread(lengths[lengths > 0])
        facts["skipped"] = dict(opened.store.skipped)
    return facts


def _spread(lengths: NDArray[Any]) -> dict[str, int]:
    values = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("min", "median", "p95", "max"), values, strict=True))


def _decode_runs(tokens: NDArray[Any], trained: NDArray[Any], tokenizer: Tokenizer) -> Runs:
    runs = itertools.groupby(zip(tokens.tolist(), trained.tolist(), strict=False), lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), flag) for flag, run in runs]


def _decode_rows(batch: Any, tokenizer: Tokenizer) -> Iterator[DecodedRow]:
    """Yield the text of each row of a batch that a model gets, up to each document's last target."""
    for index, (inputs, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        segments = batch["segment_ids"][index] if "segment_ids" in batch else np.ones(len(inputs), int)
        documents = []
        for segment in range(1, segments.max() + 1):
            targets = np.append(NO_TARGET, labels[segments == segment])
            trained = np.trim_zeros(targets != NO_TARGET, "b")
            tokens = np.where(targets != NO_TARGET, targets, np.append(inputs[segments == segment], 0))
            if texts := _decode_runs(tokens, trained, tokenizer):
                documents.append(texts)
        if documents:
            yield documents
