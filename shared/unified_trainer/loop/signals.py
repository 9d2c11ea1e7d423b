"""SIGTERM and Ctrl-C ask the loop to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_ECHO_SECONDS = 1.0
"""A wrapper that passes Ctrl-C on makes one key press arrive twice, within this time."""


@dataclass
class StopRequest:
    signal_number: int | None = None
    _since: float = 0.0

    def __call__(self) -> bool:
        return self.signal_number is not None

    def handle(self, number: int, _frame: FrameType | None) -> None:
        """The first signal asks for a stop. A later Ctrl-C does not wait for the save."""
        if self.signal_number is None:
            self.signal_number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Only the main thread receives signals, so elsewhere the request is never made."""
    request = StopRequest()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
