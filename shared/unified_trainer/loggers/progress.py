"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import IO, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loop.signals import guarded
from unified_trainer.terminal import visible


class _Console(Console):
    @property
    def file(self) -> IO[str]:
        return guarded(cast(TextIO, super().file))

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        self._file = new_file


console = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def tell(message: str) -> None:
    """Print a message on standard error, above the bar, with its control characters written out."""
    console.print(visible(message))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


def log_to_console(level: int) -> None:
    """Send our log to standard error. Only a process that we started may call this."""
    log = logging.getLogger("unified_trainer")
    log.handlers, log.propagate = [_ConsoleHandler()], False
    log.setLevel(level)


class ProgressLogger(Logger):
    def __init__(self, step: int, end: int, unit: str = "tokens") -> None:
        self._unit = unit
        self._end = end
        self._weight = 0.0
        self._live = console.is_interactive
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
        self._task = self._bar.add_task("starting", completed=step, total=end)
        if self._live:
            self._bar.start()

    def advance(self, step: int, weight: float) -> None:
        self._weight = max(self._weight, weight)
        if self._live:
            self._bar.update(self._task, completed=step)

    def log(self, row: Row) -> None:
        step = f"step {row['step']}/{self._end}"
        if "loss" not in row:
            console.print(f"{step}  eval loss {row['eval_loss']:.4f}")
            return
        rate = row["tokens_per_second"]
        seconds = (self._end - row["step"]) * self._weight / max(rate, 1e-9)
        left = timedelta(seconds=round(seconds)) if seconds < 1e9 else "years"
        text = f"loss {row['loss']:.4f}  {rate:,.0f} {self._unit}/s  "
        text += f"{row['mfu']:.0%} of peak  " if "mfu" in row else ""
        text += f"{row['data_wait']:.0%} waiting for data  " if row.get("data_wait", 0) >= 0.05 else ""
        text += f"{left} left"
        if self._live:
            self._bar.update(self._task, description=text)
        else:
            console.print(f"{step}  {text}")

    def close(self) -> None:
        if self._live:
            self._bar.stop()


@contextmanager
def byte_progress() -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function to call with the bytes done, and with their total if that is known."""
    columns = (BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
    task, start = bar.add_task("starting", total=None), time.perf_counter()
    shown = start

    def show(done: int, total: int | None) -> None:
        nonlocal shown
        now = time.perf_counter()
        if done != total and now - shown < (0.1 if console.is_interactive else 5):
            return
        shown, rate = now, max(done, 1) / (now - start)
        text = f"{done:,} bytes  {rate:,.0f} bytes/s"
        if total:
            text = f"{done / total:.0%}  {text}  {timedelta(seconds=round(max(0, total - done) / rate))} left"
        bar.update(task, completed=done, total=total, description=text)
        if not console.is_interactive:
            console.print(text)

    with bar if console.is_interactive else nullcontext():
        yield show
