"""Messages and progress bars on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import IO, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from unified_trainer.utils.signals import guard_stream
from unified_trainer.utils.terminal import escaped

ShowProgress = Callable[[int, int | None], None]
"""A function to call with how much is done, and with the total if that is known."""


class _Console(Console):
    @property
    def file(self) -> IO[str]:
        return guard_stream(cast(TextIO, super().file))

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        self._file = new_file


console = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_message(message: str) -> None:
    """Print a message on standard error, above the bar, with its control characters written out."""
    console.print(escaped(message))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_message(prefix + record.getMessage())


def log_to_console(level: int) -> None:
    """Send our log to standard error. Only a process that we started may call this."""
    log = logging.getLogger("unified_trainer")
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(level)


@contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    """Set a logger's level while the block runs."""
    log = logging.getLogger(name)
    before = log.level
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(before)


def shows_progress(asked: bool | None) -> bool:
    """Return whether a `Trainer` shows progress. Unless asked, it does so only where someone is watching."""
    return (console.is_interactive or console.is_jupyter) if asked is None else asked


@contextmanager
def count_progress(unit: str, first: int = 0, *, shown: bool = True) -> Iterator[ShowProgress]:
    """Show a progress bar while the block runs, and yield the function that advances it from `first`."""
    if not shown:
        yield lambda done, total: None
        return
    columns = (BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("starting", total=None)
    start = last_shown = time.perf_counter()

    def advance(done: int, total: int | None) -> None:
        nonlocal last_shown
        now = time.perf_counter()
        if done != total and now - last_shown < (0.1 if console.is_interactive else 5):
            return
        last_shown, speed = now, max(done - first, 1) / (now - start)
        text = f"{done:,} {unit}  {speed:,.{0 if speed >= 10 else 2}f} {unit}/s"
        if total:
            left = timedelta(seconds=round(max(0, total - done) / speed))
            text = f"{done / total:.0%}  {text}  {left} left"
        bar.update(task, completed=done, total=total, description=text)
        if not console.is_interactive:
            console.print(text)

    with bar if console.is_interactive else nullcontext():
        yield advance


def log_only_on_main(is_main: bool) -> AbstractContextManager[None]:
    """Silence all but errors on the other ranks, so that each message appears once."""
    return nullcontext() if is_main else log_level("unified_trainer", logging.ERROR)
