"""Progress in a notebook: one output that is updated in place, with a bar and a table of evaluations."""

import time
from html import escape
from typing import Any

from unified_trainer.loggers.base import Row
from unified_trainer.loggers.tables import html_table

_SECONDS_BETWEEN_UPDATES = 0.25


class NotebookProgress:
    def __init__(self, step: int, end: int | None) -> None:
        from IPython.display import display

        self.step, self.text = step, "starting"
        self.evaluations: list[Row] = []
        self._end, self._shown_at = end, time.monotonic()
        self._output: Any = display(self._content(), raw=True, display_id=True)

    def show(self, *, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
            self._output.update(self._content(), raw=True)
            self._shown_at = time.monotonic()

    def _content(self) -> dict[str, str]:
        line = f"step {self.step}/{self._end or '?'}  {self.text}"
        bar = f'<progress value="{self.step}" max="{self._end}"></progress> ' if self._end else ""
        table = html_table(self.evaluations) if self.evaluations else ""
        return {"text/plain": line, "text/html": f"<div>{bar}{escape(line)}</div>{table}"}
