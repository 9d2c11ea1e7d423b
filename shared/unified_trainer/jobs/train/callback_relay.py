"""Brings the events of a launched run from rank 0 to the callbacks, which stay in the calling process.

Rank 0 leaves each event as a file in the launcher's folder and waits for the answer. So a callback sees and
stops the same steps as in one process.
"""

import json
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unified_trainer.config.files import parse_config
from unified_trainer.jobs.train.callbacks import Callbacks, RunControl

_EVENT, _ANSWER = "event.json", "answer.json"
_POLL_SECONDS = 0.002


def relay_for(events: Collection[str], folder: Path) -> list[object]:
    """Return the callbacks of a launched process, for the events that the caller has hooks for."""
    wanted = {"on_train_begin", *events} - {"on_train_end"}  # The caller knows when all have ended.
    return [SimpleNamespace(**{event: partial(_send, folder, event) for event in wanted})] if events else []


def answer_event(callbacks: Callbacks, folder: Path) -> None:
    """Call the callbacks for the event that is waiting, if there is one."""
    if (message := _take(folder / _EVENT)) is None:
        return
    event, values = message["event"], message["values"]
    if event == "on_train_begin":
        callbacks.begin(parse_config(values[0], "The config"), message["step"], message["last_step"])
    else:
        callbacks.run.step = message["step"]
        callbacks.call(event, *(map(Path, values) if event == "on_save" else values))
    _leave(folder / _ANSWER, {"stop": callbacks.run.is_stopping})


def _send(folder: Path, event: str, run: RunControl, *values: Any) -> bool:
    """Wait until the caller has handled an event, and return whether to stop. Its end ends this process."""
    if event == "on_train_begin":
        values = (run.config.model_dump(mode="json"),)
    _leave(folder / _EVENT, {"event": event, "step": run.step, "last_step": run.last_step, "values": values})
    while (answer := _take(folder / _ANSWER)) is None:
        time.sleep(_POLL_SECONDS)
    return answer["stop"]


def _leave(path: Path, message: dict[str, Any]) -> None:
    scratch = path.with_suffix(".partial")
    scratch.write_text(json.dumps(message, default=str))
    scratch.replace(path)


def _take(path: Path) -> Any:
    if not path.exists():
        return None
    message = json.loads(path.read_text())
    path.unlink()
    return message
