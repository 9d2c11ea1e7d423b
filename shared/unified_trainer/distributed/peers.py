"""What the processes of a run do beside its collectives: they take tasks from rank 0, and notice a loss."""

import atexit
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn, Self

from unified_trainer.distributed import connections
from unified_trainer.distributed.connections import Connection
from unified_trainer.utils.console import console, print_message
from unified_trainer.utils.errors import InputError, RunError

GRACE_SECONDS = 20
"""The time that a process has to end by itself once another is lost. A collective would wait far longer."""
_ROLL_CALL = None
"""The task that asks whether a rank is there. Rank 0 answers it once all others have."""


class RankLost(RunError):
    """Another process of the run has ended, or its machine no longer answers."""


class Peers:
    """The other ranks, as rank 0 sees them, or rank 0, as another sees it.

    Nothing here is a collective, so any thread may call it. Within a `with` block, the loss of any rank ends
    this process: by `RankLost` if a collective fails, and by force if it hangs.
    """

    def __init__(self, by_rank: Mapping[int, Connection] = {}) -> None:
        self._connections = by_rank
        self.helpers = sorted(rank for rank in by_rank if rank)
        """The ranks that this process can `ask`."""
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._handler: Future[Callable[[Any], Any]] = Future()
        self._loss = ""
        self._is_closed = threading.Event()

    def __enter__(self) -> Self:
        for rank in self._connections:
            threading.Thread(target=self._listen, args=(rank,), name=f"rank-{rank}", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        is_unexplained = isinstance(error, Exception) and not isinstance(error, InputError | RunError)
        follows_loss = False
        try:
            if is_unexplained and not self._is_closed.is_set():  # A collective may notice a loss first.
                self._call_the_roll(self._connections)
                follows_loss = bool(self._loss)
        finally:
            self.close()
        if follows_loss or isinstance(error, RankLost):
            atexit.register(_exit_at_once)  # A framework's own handler would wait for the lost rank.
        if follows_loss:
            raise RankLost(self._loss) from error

    def ask(self, rank: int, task: Any) -> Future[Any]:
        """Have a rank run its handler on a task. Both the task and the answer are JSON."""
        answer: Future[Any] = Future()
        with self._lock:
            if self._loss:
                raise RankLost(self._loss)
            number = next(self._numbers)
            self._answers[number] = answer
        self._connections[rank].send(number=number, task=task)
        return answer

    def serve(self, handler: Callable[[Any], Any]) -> None:
        """Answer rank 0's tasks, each on a thread of its own. The handler must not raise."""
        self._handler.set_result(handler)

    def close(self) -> None:
        """Stop watching the other ranks. Tasks that are still open fail."""
        self._is_closed.set()
        self._record_loss("The run has ended.")
        for connection in self._connections.values():
            connection.close()

    def _call_the_roll(self, ranks: Iterable[int]) -> None:
        """Wait until these ranks have answered or one is lost, but no longer than a loss takes to show."""
        with suppress(RankLost):
            wait([self.ask(rank, _ROLL_CALL) for rank in ranks], connections.SILENCE_SECONDS + GRACE_SECONDS)

    def _listen(self, rank: int) -> None:
        connection = self._connections[rank]
        who, outlook = f"Rank {rank} at {connection.address}", "Checkpoints are untouched"
        loss = f"{who} has ended, and its own output may say why. {outlook}; run it again to continue."
        try:
            for message in connection.messages():
                if "loss" in message:
                    loss = message["loss"]
                    break
                self._receive(connection, message)
        except OSError:
            loss = (
                f"{who} has not answered for {connections.SILENCE_SECONDS} seconds, so its machine or the "
                f"network is down. {outlook}; run it again to continue, on any number of devices."
            )
        if self._record_loss(loss):
            for helper in self.helpers:
                self._connections[helper].send(loss=loss)
            self._exit_unless_closed()

    def _receive(self, connection: Connection, message: dict[str, Any]) -> None:
        def answer() -> None:
            if message["task"] is _ROLL_CALL:
                self._call_the_roll(self.helpers)
                if not self._loss:  # Otherwise the loss is the answer.
                    connection.send(number=message["number"], answer=None)
            else:
                connection.send(number=message["number"], answer=self._handler.result()(message["task"]))

        if "task" in message:
            threading.Thread(target=answer, name="task", daemon=True).start()
            return
        with self._lock:
            if waiting := self._answers.pop(message["number"], None):
                waiting.set_result(message["answer"])

    def _record_loss(self, loss: str) -> bool:
        """Fail the open tasks, and return whether this loss is the first."""
        with self._lock:
            if self._loss:
                return False
            self._loss = loss
            while self._answers:
                self._answers.popitem()[1].set_exception(RankLost(loss))
        return True

    def _exit_unless_closed(self) -> None:
        if self._is_closed.wait(GRACE_SECONDS):
            return
        threading.Timer(5, os._exit, (1,)).start()  # The output may go through the link that is down.
        console.show_cursor()
        print_message(f"Error: {self._loss}")
        _exit_at_once()


def _exit_at_once() -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
