"""The `evaluation` section: what is measured while a model trains, and which checkpoint is the best."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from unified_trainer.config.tasks import TaskConfig
from unified_trainer.schema.checking import parse_item
from unified_trainer.schema.section import Section, refuse
from unified_trainer.schema.types import Count, NonNegativeInt, Period

LOSS = "eval_loss"
STDERR = "_stderr"
"""What follows the name of a task's score in that of its standard error."""
_DECISIONS = {"metric_for_best_model", "greater_is_better", "patience", "load_best_model_at_end"}


class EvaluationConfig(Section):
    eval_steps: Period = 100
    """Steps between evaluations, if there are validation data, tasks or samples. The last step is evaluated
    too."""
    metric_for_best_model: str = LOSS
    """What decides the best model: `eval_loss`, `eval_perplexity`, `eval_bits_per_byte`, a named source's
    loss, a task's score, or a metric of the objective or of your own loss. For GRPO, `eval_reward` stands in
    for `eval_loss`, and without validation data the first task does.
    `eval_` may be left out. A new best is always saved."""
    greater_is_better: bool | None = None
    """Null follows the name: false for those three, a loss or an error, such as `mse`, `mae` or `error_rate`,
    and else true. Of a task, only the metric's name counts. A run that is continued keeps the direction that
    it had."""
    patience: NonNegativeInt | None = None
    """End the run after this many evaluations in a row without a new best. 0 acts as 1."""
    load_best_model_at_end: bool = False
    """Commands that open the run take its best checkpoint, not its newest."""
    tasks: tuple[TaskConfig, ...] = Field(default_factory=tuple)
    """Records that the model answers at each evaluation, for [a score](watching.md#tasks-and-samples)."""
    score_at_start: bool = False
    """Also score the tasks, and GRPO's held-out prompts, before the first step. That row has no part in the
    best model or in patience."""
    samples: tuple[Annotated[str, Field(min_length=1)], ...] = Field(default_factory=tuple)
    """Prompts that the model answers greedily before the first step and at each evaluation."""
    sample_tokens: Count = 128
    """The most tokens in the answer to one of `samples`."""
    decode_batch_size: Count = 16
    """The prompts of tasks and samples that a process decodes at a time. Fewer take less memory."""

    @field_validator("metric_for_best_model", mode="before")
    @classmethod
    def _add_prefix(cls, name: Any) -> Any:
        return f"eval_{name.removeprefix('eval_')}" if isinstance(name, str) else name

    @field_validator("samples", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _take_one_prompt(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("tasks", mode="before", json_schema_input_type=list[TaskConfig] | TaskConfig)
    @classmethod
    def _parse_tasks(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return (_parse_task(given, None),) if isinstance(given, Mapping | TaskConfig) else given
        return tuple(_parse_task(task, index) for index, task in enumerate(given))

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_unused("sample_tokens", unless=bool(self.samples), needs="`evaluation.samples`")
        either = "`evaluation.tasks` or `evaluation.samples`"
        self._refuse_unused("decode_batch_size", unless=bool(self.tasks or self.samples), needs=either)
        return self

    def decisions(self) -> list[str]:
        """Return the fields that are set, and need a metric to decide by."""
        return list(self.model_dump(exclude_defaults=True, include=_DECISIONS))

    def check_names(self, losses: list[str]) -> None:
        """Refuse a score that is logged under the name of another, or of one of these."""
        taken = set(losses)
        for index, task in enumerate(self.tasks):
            if taken & (names := {task.log_name, task.log_name + STDERR}):
                problem = f"is {task.name!r}, but `{min(taken & names)}` is logged already. Rename the task."
                raise refuse(f"evaluation.tasks.{index}.name", problem)
            taken |= names


def _parse_task(given: Any, index: int | None) -> TaskConfig:
    return parse_item(TaskConfig, given, index, "task", "`{name: NAME, path: FILE, metric: METRIC}`")
