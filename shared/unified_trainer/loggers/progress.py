"""Progress: a live bar on a terminal or in a notebook, and plain lines on standard error elsewhere."""

import time
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from unified_trainer.config.evaluation import STDERR
from unified_trainer.dataflow.reduce import nan_if_none
from unified_trainer.loggers.base import Logger, Row, completion_of
from unified_trainer.loggers.tables import html_table
from unified_trainer.utils.console import console, print_message
from unified_trainer.utils.terminal import escape_unprintable

_FOLLOW_FROM_THE_LOSS = ("eval_perplexity", "eval_bits_per_byte")
"""Metrics that are not shown, since they say nothing that the loss does not."""
_SHOWN_BESIDE_THE_LOSS = ("reward", "margin")
_SECONDS_BETWEEN_UPDATES = 0.25
_SAMPLES_SHOWN, _PROMPT_SHOWN, _COMPLETION_SHOWN = 4, 40, 100
"""How many samples are shown, and how many characters of each. The run's folder has all."""


class ProgressLogger(Logger):
    """Shows the progress toward the step `end`, which is None if it is not known."""

    def __init__(self, step: int, end: int | None, unit: str = "tokens") -> None:
        self._unit = unit
        self._end = end
        self._weight = 0.0
        self._notebook = _NotebookOutput(step, end) if console.is_jupyter else None
        self._live = console.is_interactive and not self._notebook
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
        self._task = self._bar.add_task("starting", completed=step, total=end)
        if self._live:
            self._bar.start()

    def advance(self, step: int, weight: float) -> None:
        self._weight = max(self._weight, weight)
        if self._live:
            self._bar.tasks[0].completed = step  # The bar's own thread draws it.
        elif self._notebook:
            self._notebook.step = step
            self._notebook.show()

    def log(self, row: Row) -> None:
        is_evaluation = "loss" not in row
        text = _evaluation_text(row) if is_evaluation else self._training_text(row)
        if self._notebook and is_evaluation:
            self._notebook.evaluations.append(row)
        elif self._notebook:
            self._notebook.text = text
        elif self._live and not is_evaluation:
            self._bar.update(self._task, description=text)
        else:
            print_message(f"step {row['step']}/{self._end or '?'}  {text}")

    def log_samples(self, rows: Sequence[Row]) -> None:
        brief = [
            {
                "step": row["step"],
                "prompt": _one_line(row["prompt"], _PROMPT_SHOWN),
                "completion": _one_line(completion_of(row), _COMPLETION_SHOWN),
            }
            for row in rows[:_SAMPLES_SHOWN]
        ]
        if self._notebook:
            self._notebook.samples = brief
            return
        for row in brief:
            print_message(
                f"step {row['step']}/{self._end or '?'}  sample {row['prompt']} -> {row['completion']}"
            )

    def _training_text(self, row: Row) -> str:
        parts = [f"loss {nan_if_none(row['loss']):.4f}"]
        parts += [f"{name} {nan_if_none(row[name]):.3f}" for name in _SHOWN_BESIDE_THE_LOSS if name in row]
        if (throughput := row.get("tokens_per_second")) is None:
            seconds_per_step = row["seconds_per_step"]
        else:
            seconds_per_step = self._weight / max(throughput, 1e-9)
            parts.append(f"{throughput:,.0f} {self._unit}/s")
        if "mfu" in row:
            parts.append(f"{row['mfu']:.0%} of peak")
        if row.get("data_wait", 0) >= 0.05:
            parts.append(f"{row['data_wait']:.0%} waiting for data")
        if self._end:
            seconds = max(0, self._end - row["step"]) * seconds_per_step
            parts.append(f"{timedelta(seconds=round(seconds)) if seconds < 1e9 else 'years'} left")
        return "  ".join(parts)

    def close(self) -> None:
        if self._live:
            self._bar.stop()
        elif self._notebook:
            self._notebook.show(at_once=True)


def _evaluation_text(row: Row) -> str:
    parts = []
    for name in row:
        if name.endswith(STDERR) and name.removesuffix(STDERR) in row:
            continue
        if name.startswith("eval_") and name not in _FOLLOW_FROM_THE_LOSS:
            error = f" +/- {nan_if_none(row[name + STDERR]):.4f}" if name + STDERR in row else ""
            parts.append(f"{name.removeprefix('eval_')} {nan_if_none(row[name]):.4f}{error}")
    return "eval " + "  ".join(parts)


def _one_line(text: str, most: int) -> str:
    return escape_unprintable(text[:most]) + ("..." if len(text) > most else "")


class _NotebookOutput:
    """One output of a notebook that is updated in place: a bar, the evaluations and the latest samples."""

    def __init__(self, step: int, end: int | None) -> None:
        from IPython.display import display

        self.step, self.text = step, "starting"
        self.evaluations: list[Row] = []
        self.samples: Sequence[Row] = []
        self._end, self._shown_at = end, time.monotonic()
        self._output: Any = display(self._content(), raw=True, display_id=True)

    def show(self, *, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
            self._output.update(self._content(), raw=True)
            self._shown_at = time.monotonic()

    def _content(self) -> dict[str, str]:
        line = f"step {self.step}/{self._end or '?'}  {self.text}"
        bar = f'<progress value="{self.step}" max="{self._end}"></progress> ' if self._end else ""
        tables = "".join(html_table(rows) for rows in (self.evaluations, self.samples) if rows)
        return {"text/plain": line, "text/html": f"<div>{bar}{escape(line)}</div>{tables}"}
