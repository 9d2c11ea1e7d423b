"""Holds back what the harness prints and logs, so that it reaches the terminal as text, or not at all."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from unified_trainer.utils.errors import InputError

log = logging.getLogger("unified_trainer.harness")

_LIBRARIES = ("lm_eval", "datasets", "evaluate", "huggingface_hub")


class Transcript(logging.Handler):
    """The output of the harness and of a task's own code. It is shown once, if the step succeeds."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._streams = sys.stdout, sys.stderr
        self._printed = io.StringIO()
        self._warnings: list[str] = []
        self._shown: set[str] = set()
        self._is_paused = False

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    @contextmanager
    def recording(self, failure: str, fix: str) -> Iterator[None]:
        """Run a step of the harness. Any error of its own becomes one message, between these two parts."""
        with ExitStack() as stack:
            for logger in map(logging.getLogger, _LIBRARIES):
                stack.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
                logger.handlers, logger.propagate = [self], False
            stack.enter_context(redirect_stdout(self._printed))
            stack.enter_context(redirect_stderr(self._printed))
            try:
                yield
            except Exception as error:  # A task's data, templates and code can raise anything.
                if self._is_paused or isinstance(error, InputError | MemoryError):
                    raise
                raise InputError(f"{failure}: {_cause(error)}. {fix}") from error
        self._show()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Give the terminal back for our own work, whose errors pass as they are."""
        with redirect_stdout(self._streams[0]), redirect_stderr(self._streams[1]):
            self._show()
            self._is_paused = True
            yield
            self._is_paused = False

    def _show(self) -> None:
        lines = [line for line in self._printed.getvalue().split("\n") if "\r" not in line]  # No bars
        for level, texts in ((logging.INFO, lines), (logging.WARNING, self._warnings)):
            for text in texts:
                if text.strip() and text not in self._shown:
                    self._shown.add(text)
                    log.log(level, "lm-eval: %s", text)
        self._printed.seek(0)
        self._printed.truncate()


def _cause(error: BaseException) -> str:
    """Return an error in one line, with the one that it came from."""
    errors = (one for one in (error, error.__cause__) if one)
    texts = (f"{type(one).__name__}: {' '.join(str(one).split())[:400]}".rstrip(".: ") for one in errors)
    return ", from ".join(texts)
