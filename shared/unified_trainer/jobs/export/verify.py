"""`export --verify`: loads an export in the tools that it is made for, and compares those with the run."""

import json
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from os.path import commonprefix

import numpy as np

from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.export.engines import backend_for, make_room
from unified_trainer.jobs.export.questions import questions_for
from unified_trainer.jobs.export.rounding import OtherWeights, expected_engine, rounding_of
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.consumer import CONSUMERS, Answers, Consumer, LacksFamily, Questions
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.rwkv_package import rwkv_consumer
from unified_trainer.utils.errors import InputError, RunError, first_line
from unified_trainer.utils.memory import is_out_of_memory

log = logging.getLogger(__name__)

TOLERANCES = {"fp32": 0.002, "fp16": 0.02, "bf16": 0.1, "int8": 0.3}
"""How far log-probabilities may differ, by the type in which a tool computes with the same weights.

On SmolLM2-135M, llama.cpp is off by 0.00001, 0.002, 0.013 and 0.09 in these types.
"""
_LIKELIEST, _STRETCH = 8, 32


def consumers_for(job: Export) -> list[Consumer]:
    """Return the tools that read the export, or refuse a check that would prove nothing."""
    if job.format == "rwkv":
        consumers = [rwkv_consumer(job)]
    else:
        consumers = CONSUMERS.load("`--verify`").consumers_of(job.format)
    if all(consumer.missing for consumer in consumers):
        needs = " or ".join(f"{one.name} (missing: {', '.join(one.missing)})" for one in consumers)
        raise InputError(f"`--verify` needs {needs}. Install that, or leave the flag out.")
    backend_for(job)  # It refuses if there is none.
    return consumers


@dataclass
class _Row:
    cells: list[str]
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    was_compared: bool = False


class _Expected:
    """What the run answers. Of its logits, it keeps those of the likeliest tokens at each position."""

    def __init__(self, job: Export) -> None:
        self.tokenizer = tokenizer_of(job.saved)
        self.questions, self.ids = questions_for(job.saved, self.tokenizer)
        self._size = min(self.tokenizer.size, job.saved.config.vocab_size)  # Further rows are padding.
        logits = expected_engine(job).logits(np.array([self.questions.text_ids], np.int32))[0]
        self._tokens = [np.argpartition(-row[: self._size], _LIKELIEST)[:_LIKELIEST].copy() for row in logits]
        self._log_probabilities = self._of_likeliest(logits)

    def _of_likeliest(self, logits: Array) -> Array:
        def at(row: Array, tokens: Array) -> Array:
            row = row[: self._size] - row[: self._size].max()
            return row[tokens] - np.log(np.exp(row).sum(dtype=np.float64))

        return np.array([at(row, tokens) for row, tokens in zip(logits, self._tokens, strict=True)])

    def are_exact(self, logits: Array) -> bool:
        return self.distance(logits) <= TOLERANCES["fp32"]

    def distance(self, logits: Array) -> float:
        """Return the typical difference in the worst stretch of the text.

        A median passes over the few tokens that a near tie sends to another expert, and stretches show a
        fault that begins late, as a wrong window's does.
        """
        with np.errstate(invalid="ignore"):
            differences = np.abs(self._of_likeliest(logits) - self._log_probabilities).mean(-1)
        stretches = np.array_split(differences, max(1, len(differences) // _STRETCH))
        return float(np.max([np.median(stretch) for stretch in stretches]))


def verification(job: Export, consumers: list[Consumer]) -> Iterator[str]:
    """Yield the lines of the report, and then raise a `RunError` unless the export is shown to be right."""
    try:
        expected = _Expected(job)
    except OtherWeights as error:
        raise RunError(f"{job.out} does not have the weights of {job.saved.path}: {error}.") from None
    except RunError as error:
        raise RunError(f"{job.out} is not verified: {first_line(error)}.") from None
    rows = {consumer.name: _row(consumer, job, expected) for consumer in consumers}
    kind = "Chat" if expected.questions.messages else "Text"
    table = {"": [f"{kind} ids", "Log-probabilities", "Stop tokens"]} | {x: y.cells for x, y in rows.items()}
    for name, cells in table.items():
        padded = [cell.ljust(width) for cell, width in zip([name, *cells], (12, 10, 28, 0), strict=False)]
        yield "  ".join(padded).rstrip()
    tokens, cause = len(expected.questions.text_ids), rounding_of(job)
    yield f"Compared over {tokens:,} tokens with {job.saved.path}{f', given {cause}' if cause else ''}."
    if variables := expected.questions.variables:
        yield f"Each tool got the template variables {json.dumps(variables)}. Pass them yourself too."
    for name, row in rows.items():
        yield from (f"{name} {line}." for line in [*row.faults, *row.notes])
    if failed := [name for name, row in rows.items() if row.faults]:
        raise RunError(f"{job.out} does not behave like {job.saved.path} in {' and '.join(failed)}.")
    if not any(row.was_compared for row in rows.values()):
        raise RunError(f"{job.out} is not verified, since no tool that is installed could run it.")


def _row(consumer: Consumer, job: Export, expected: _Expected) -> _Row:
    if consumer.missing:
        return _Row([f"not installed (missing: {', '.join(consumer.missing)})"])
    try:
        make_room(job.saved, widens=consumer.widens)
    except RunError as error:
        return _Row([f"not run: {error}"])
    log.info("Loading %s in %s.", job.out, consumer.name)
    try:
        answers = consumer.ask(job, replace(expected.questions, are_exact=expected.are_exact))
    except LacksFamily as error:
        return _Row([f"cannot load this family: {error}"])
    except Exception as error:  # Each library has errors of its own.
        if is_out_of_memory(error):
            return _Row(["not run: it ran out of memory"])
        return _Row(["FAILS"], [f"fails on it: {first_line(error) or type(error).__name__}"])
    return _compared(answers, expected)


def _compared(answers: Answers, expected: _Expected) -> _Row:
    questions, tokenizer = expected.questions, expected.tokenizer
    ids = None if answers.ids is None else _other_ids(answers.ids, expected.ids, tokenizer)
    scores, fault = _other_scores(answers, expected, questions)
    stops = None if answers.stops is None else _other_stops(answers.stops, questions.stops, tokenizer)
    cells = [_cell(answers.ids, ids), scores, _cell(answers.stops, stops)]
    return _Row(cells, [line for line in (ids, fault, stops) if line], [*answers.notes], was_compared=True)


def _cell(answer: object, fault: str | None) -> str:
    return "has none" if answer is None else "DIFFER" if fault else "same"


def _other_scores(answers: Answers, expected: _Expected, questions: Questions) -> tuple[str, str | None]:
    if fault := _other_ids(answers.text_ids, questions.text_ids, expected.tokenizer):
        return "not compared", f"splits the text to score otherwise: it {fault}"
    distance, tolerance = expected.distance(answers.logits), TOLERANCES[answers.arithmetic]
    if distance <= tolerance:
        return f"within {distance:.1e} (limit {tolerance})", None
    fault = (
        f"gives log-probabilities that differ by {distance:.3g}, where computing in {answers.arithmetic} "
        f"explains {tolerance}. It has other weights than the run, or reads a setting otherwise"
    )
    return "DIFFER", fault


def _other_ids(found: list[int], own: list[int], tokenizer: Tokenizer) -> str | None:
    if found == own:
        return None
    at = len(commonprefix([found, own]))  # noqa: RUF071
    theirs, ours = (_spelt(ids[at : at + 4], tokenizer) for ids in (found, own))
    return f"has {theirs} from token {at} on, where the run has {ours}"


def _other_stops(found: frozenset[int], own: frozenset[int], tokenizer: Tokenizer) -> str | None:
    if found == own:
        return None
    theirs, ours = (_spelt(sorted(ids), tokenizer) for ids in (found, own))
    return f"stops at {theirs}, and the run at {ours}"


def _spelt(ids: Collection[int], tokenizer: Tokenizer) -> str:
    words = (f"{x} {tokenizer.spelling(x)!r}" if 0 <= x < tokenizer.size else str(x) for x in ids)
    return f"[{', '.join(words)}]"
