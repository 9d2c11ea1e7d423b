"""What the `eval` extra's adapter for lm-evaluation-harness is given, and what it returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.generation.prompts import Prompter
from unified_trainer.plugins.optional import Plugin


class HarnessOptions(NamedTuple):
    tasks: Sequence[str]
    """The names of tasks, groups and tags."""
    include_path: Path | None
    limit: int | None
    num_fewshot: int | None
    batch_size: int
    trust_code: bool
    progress: bool
    keeps_predictions: bool


class HarnessResult(NamedTuple):
    scores: dict[str, dict[str, Any]]
    """For each task and group, its metrics, their standard errors and its `count`."""
    predictions: list[dict[str, Any]]


class HarnessPlugin(Protocol):
    def run_tasks(
        self, prompter: Prompter, new_decoder: NewDecoder, options: HarnessOptions
    ) -> HarnessResult:
        """Score a model. No decoder is asked for until all tasks have their data and their prompts."""


HARNESS = Plugin[HarnessPlugin]("harness", extra="eval")
