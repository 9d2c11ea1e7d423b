"""What a run does at each evaluation: it measures the validation loss, scores its tasks, and samples."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from unified_trainer.config.evaluation import LOSS, STDERR
from unified_trainer.config.schema import RunConfig
from unified_trainer.dataflow import global_rng
from unified_trainer.distributed.world import World
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.engine.protocol import Engine, LanguageEngine
from unified_trainer.evaluation.losses import merge_metrics, with_eval_prefix
from unified_trainer.evaluation.samples import Samples
from unified_trainer.evaluation.sharing import SharedDecoding, SharedFailure, Work
from unified_trainer.evaluation.tasks import Task, summarize
from unified_trainer.jobs.data.opening import RunData, Validation
from unified_trainer.jobs.memory.estimate import DecodeLoad
from unified_trainer.jobs.prompting import Prompting
from unified_trainer.jobs.train.checkpoint_files import prompting_texts
from unified_trainer.loggers.base import Row
from unified_trainer.loop.best import Best, direction_of
from unified_trainer.loop.bookkeeper import Listener
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer.utils.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """All that a run is evaluated on, read and checked."""

    config: RunConfig
    validation: Validation | None
    tasks: Sequence[Task] = ()
    samples: Samples | None = None

    @classmethod
    def open(cls, config: RunConfig, data: RunData, saved: SavedModel | None) -> "Evaluation":
        """Read the tasks and import their metrics. `saved` is the model that the run starts from."""
        settings = config.evaluation
        if not (settings.tasks or settings.samples):
            return cls(config, data.validation)
        assert config.model.type != "custom" and data.tokenizer is not None
        texts, system = prompting_texts(config, data, saved), data.findings.system_prompt
        prompting = Prompting.of_run(config, texts, system, has_replies=data.has_replies)
        prompter = prompting.prompter(config.model, data.tokenizer)
        tasks = [
            Task(task, prompter, f"evaluation.tasks.{index}.{{}}".format)
            for index, task in enumerate(settings.tasks)
        ]
        samples = Samples(settings.samples, prompter, settings.sample_tokens) if settings.samples else None
        return cls(config, data.validation, tasks, samples)

    @property
    def has_metrics(self) -> bool:
        return bool(self.validation or self.tasks)

    def no_best_yet(self) -> Best | None:
        """Return what the best model is chosen by, or None if nothing is measured."""
        metric, greater_is_better = self.config.deciding_metric, self.config.evaluation.greater_is_better
        for task in self.tasks:
            if task.config.log_name == metric:
                if greater_is_better is None:  # A task may well be named `errors`.
                    greater_is_better = direction_of(task.config.metric_name) is not False
                return Best(metric, greater_is_better, task.identity)
        if self.config.objective.type == "grpo" and greater_is_better is None:  # Whatever a reward is named
            greater_is_better = True
        return Best.of(metric, greater_is_better, self.validation.identity) if self.validation else None

    def loads(self) -> list[DecodeLoad]:
        loads = [DecodeLoad(task.sequences, task.longest) for task in self.tasks]
        return (
            [*loads, DecodeLoad(len(self.samples.prompts), self.samples.longest)] if self.samples else loads
        )

    def notes(self) -> Iterator[str]:
        """Yield what a user should know of the evaluations before they start."""
        for task in self.tasks:
            yield f"`{task.config.log_name}` is scored on {task.count:,} records."
        if self.tasks and not self.validation and self.config.evaluation.metric_for_best_model == LOSS:
            yield f"There is no `{LOSS}` without validation data, so the first task decides the best model."


class Evaluator:
    """Evaluates an engine between its steps. Every process makes the same calls, and gets the same results.

    An error in a task or a sample is kept in `failure`, so that the loop can save before the run ends.
    """

    def __init__(self, evaluation: Evaluation, engine: Engine, world: World, *, is_sharded: bool) -> None:
        self._evaluation, self._engine = evaluation, engine
        self._settings = evaluation.config.evaluation
        self._decoding = SharedDecoding(
            lambda rows: cast(LanguageEngine, engine).decoder(rows), world, is_sharded
        )
        self._noted: set[tuple[str, str]] = set()
        self.failure: Exception | None = None

    def has_failed(self) -> bool:
        return self.failure is not None

    def show_baseline(self, state: LoopState, listener: Listener) -> None:
        """Log what the model gives before its first step. Nothing is trained yet, so an error is raised."""
        score = self.metrics if self._evaluation.config.objective.type == "grpo" else self._scores
        if self._settings.score_at_start and (scores := score(state)):
            listener.evaluated(state, scores)
        if rows := self.samples(state):
            listener.sampled(rows)
        if self.failure:
            raise self.failure

    def metrics(self, state: LoopState) -> dict[str, float]:
        """Return the losses and the scores, but for those of a task that has failed."""
        return merge_metrics(self._validation_metrics(state), self._scores(state))

    def samples(self, state: LoopState) -> list[Row]:
        """Return a row for each sample. A model whose output is not finite has no `completion`."""
        if (samples := self._evaluation.samples) is None:
            return []

        def answers(new_decoder: NewDecoder, rank: int, ranks: int) -> Iterator[tuple[str, bool]]:
            for one in samples.complete(new_decoder, self._settings.decode_batch_size, rank, ranks):
                yield one.text, one.is_cut_off

        try:
            results = self._decoding.results(answers) or [(None, False)] * len(samples.prompts)
        except SharedFailure as failure:
            self.failure = self.failure or failure.error
            return []
        return [
            {"step": state.step, "prompt": prompt, "completion": text, "is_cut_off": is_cut_off}
            for prompt, (text, is_cut_off) in zip(samples.prompts, results, strict=True)
        ]

    def error_after_saving(self, step: int, *, is_finished: bool) -> Exception:
        """Return the failure, with what has become of the run."""
        assert self.failure is not None
        saved = f"The run is saved at step {step}, where its evaluation is incomplete"
        then = "Correct that, and run it again to continue"
        if is_finished:
            then = f"It has no step left, so score `checkpoint-{step}` with `eval`"
        return with_outcome(self.failure, f"{saved}. {then}.")

    def _validation_metrics(self, state: LoopState) -> dict[str, float]:
        if (validation := self._evaluation.validation) is None:
            return {}
        try:
            return with_eval_prefix(validation.metrics(self._engine, state.epoch))
        except SharedFailure as failure:  # A reward has failed.
            self.failure = self.failure or failure.error
            return {}

    def _scores(self, state: LoopState) -> dict[str, float]:
        scores: dict[str, float] = {}
        for task in self._evaluation.tasks:
            name = task.config.log_name
            seed = derive_seed(self._evaluation.config.seed, name, state.step)
            try:
                with global_rng.seeded(seed):  # A user's metric may draw from them, and again after a resume.
                    results = self._decoding.results(self._work_of(task)) or []
            except SharedFailure as failure:
                self.failure = self.failure or failure.error
            else:
                summary = summarize(score for score, _ in results)
                scores |= {name: summary.mean, name + STDERR: summary.stderr}
                if cut_off := sum(is_cut_off for _, is_cut_off in results):
                    self._note_once(task, "had its `max_tokens` cut off the answer to", cut_off, state.step)
                if skipped := len(results) - summary.scored:
                    self._note_once(task, "leaves out, as its metric gave None,", skipped, state.step)
        return scores

    def _note_once(self, task: Task, what: str, count: int, step: int) -> None:
        if (key := (task.config.log_name, what)) not in self._noted:
            self._noted.add(key)
            log.warning(
                "At step %d, `%s` %s %d of %d records. This is said once.", step, *key, count, task.count
            )

    def _work_of(self, task: Task) -> Work:
        def scores(new_decoder: NewDecoder, rank: int, ranks: int) -> Iterator[tuple[float | None, bool]]:
            predictions = task.predict(new_decoder, self._settings.decode_batch_size, rank=rank, ranks=ranks)
            return ((prediction.score, prediction.is_cut_off) for prediction in predictions)

        return scores


def with_outcome(failure: Exception, outcome: str) -> Exception:
    """Return an error that also says what has become of the run. Of an unexpected one, that is logged."""
    if not isinstance(failure, InputError | RunError):
        log.warning("%s", outcome)
        return failure
    error = (InputError if isinstance(failure, InputError) else RunError)(f"{failure} {outcome}")
    error.__cause__ = failure.__cause__
    return error
