"""Measures what an export's rounding costs, as the loss before and after it."""

import logging
from collections.abc import Iterator

import numpy as np

from unified_trainer.data.corpus import concat_rows, open_corpus, open_evaluation
from unified_trainer.data.packing.windows import TokenRows, Windows
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.protocol import Batch
from unified_trainer.evaluation.losses import score
from unified_trainer.jobs.export.engines import backend_for, engine_of, open_written
from unified_trainer.jobs.export.questions import TEXT, plain_ids
from unified_trainer.jobs.export.rounding import expected_engine, rounding_of
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

POSITIONS = 2048
"""Rows are scored until they have so many positions."""


def cost_of_rounding(job: Export) -> Iterator[str]:
    """Yield the lines that say what a written export lost. If it rounds nothing, there are none."""
    if not (cause := rounding_of(job)):
        return
    try:
        yield from _measured(job, cause)
    except Exception as error:  # The export is whole, whatever goes wrong here.
        yield f"The cost of {cause} was not measured: {first_line(error) or type(error).__name__}."


def _measured(job: Export, cause: str) -> Iterator[str]:
    backend_for(job)  # Without one, no data need be read.
    log.info("The export is whole. Scoring it on the run's held-out data, which Ctrl-C skips.")
    saved, tokenizer = job.saved, tokenizer_of(job.saved)
    try:
        rows, kind = _held_out(saved, tokenizer), "held-out tokens"
    except (InputError, OSError) as error:
        yield f"A built-in text stands in for held-out data: {first_line(error)}."
        ids = np.array(plain_ids(TEXT, tokenizer)[:POSITIONS], np.int32)
        length = min(len(ids) - 1, saved.config.context_length or POSITIONS)
        rows, kind = Windows(ids, length, "built-in"), "tokens of that text"
    batches = _sample(rows)
    before = score(engine_of(saved, job), batches, 0)
    # Opened as it is, an adapter would round its base again as in training, which its consumer does not.
    engine = expected_engine(job) if job.is_adapter else engine_of(open_written(job.out, job), job)
    after = score(engine, batches, 0)
    yield (
        f"With {cause}, the loss on {before.tokens:,} {kind} goes from {before.loss:.4f} to "
        f"{after.loss:.4f} ({after.loss - before.loss:+.4f})."
    )


def _held_out(saved: SavedModel, tokenizer: Tokenizer) -> TokenRows:
    """Return the rows that the run was evaluated on, or say in an `InputError` why there are none."""
    if not (run := saved.run):
        raise InputError(f"{saved.path} is not a run")
    if run.objective.reads == "prompts":
        raise InputError("the run had only prompts")
    folder = (lambda: saved.folder) if saved.config.type == "transformers" else None
    reader = SourceReader(
        run.data,
        tokenizer,
        run.seed,
        model_folder=folder,
        vocab_size=saved.config.vocab_size,
        reads_pairs=run.objective.reads == "pairs",
    )
    if sources := run.data.sources("validation"):
        opened = open_evaluation(reader, sources, "data.validation")
    else:
        opened = open_corpus(reader)[1] if run.data.validation_fraction else []
    if not opened:
        raise InputError("the run held none out")
    return concat_rows(opened)


def _sample(rows: TokenRows) -> list[Batch]:
    """Return a batch for each of a few rows, which come from all over the data."""
    batches, positions = [], 0
    for row in np.random.default_rng(0).permutation(len(rows))[:, None]:
        batches.append(rows.batch(row, 1))
        positions += sum(len(segment.tokens) for segment in rows.segments(row)[0])
        if positions >= POSITIONS:
            break
    return batches
