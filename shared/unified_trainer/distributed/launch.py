"""Starts a process for each device of this machine, and sees that none outlives a failure."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from unified_trainer.distributed.peers import RankLost
from unified_trainer.distributed.world import RENDEZVOUS
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.platform import core_count
from unified_trainer.utils.signals import Stopped, StopRequest, signals_blocked, stop_on_signals

JOB = "job.json"
_GRACE_SECONDS = 5.0
"""The time that the other processes have to report why they end, after one has failed."""
_WITHOUT_CTRL_C = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
"""Windows cannot hold a signal back while a worker starts, so there a stop comes only through the pipe."""


def launch(job: Mapping[str, Any], count: int, serve: Callable[[Path], None] | None = None) -> dict[str, Any]:
    """Run `jobs.train.worker` `count` times. Return rank 0's result, or raise the error that ended them.

    Meanwhile `serve` is called again and again with the folder that they share.
    """
    with tempfile.TemporaryDirectory() as scratch, stop_on_signals() as request:
        folder = Path(scratch)
        (folder / JOB).write_text(json.dumps(job))
        with _start_workers(folder, count) as processes:
            failed = _supervise(processes, request, folder, serve)
        reports = [_read_report(folder, rank) for rank in range(count)]
    if failed is None and "result" in reports[0]:
        return reports[0]["result"]
    for error_type in (InputError, RunError):
        for report in reports:
            if error_type.__name__ in report:
                raise error_type(report[error_type.__name__])
    if Interrupted.__name__ in reports[0]:  # Also if a second copy of the signal ended them after the save
        number, step = reports[0][Interrupted.__name__]
        raise Interrupted(request.signal_number or number, step)
    if failed is None:
        rank = next((rank for rank, report in enumerate(reports) if not report), 0)
        raise RunError(f"Rank {rank} has ended without a result. Check your code for a call of `exit`.")
    if number := request.signal_number or reports[failed].get(Stopped.__name__):
        raise Stopped(number)  # It came before the first step, so there was nothing to save.
    code = processes[failed].returncode
    cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"failed with the code {code}"
    raise RunError(
        f"The process of rank {failed} {cause}. Checkpoints are untouched; run it again to continue."
    )


def report_path(folder: Path, rank: int) -> Path:
    """Return the file in which a worker leaves its result or its error, keyed by the error's class."""
    return folder / f"report-{rank}.json"


def _read_report(folder: Path, rank: int) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):  # A kill may have come before it, or cut it short.
        return dict(json.loads(report_path(folder, rank).read_text()))
    return {}


@contextmanager
def _start_workers(folder: Path, count: int) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Start the workers, each with a pipe from this process.

    A byte in it asks the worker to save and stop. It ends when the pipe closes, so a kill leaves no orphan.
    """
    hosts = folder / "hosts.json"
    with ExitStack() as stack:  # All are open at once, so that they get different free ports.
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        hosts.write_text(json.dumps([[f"127.0.0.1:{server.getsockname()[1]}"] for server in servers]))
    defaults = {"OMP_NUM_THREADS": str(max(1, core_count() // count))}
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    common = {
        **defaults,
        **os.environ,
        RENDEZVOUS: str(folder),
        "WORLD_SIZE": str(count),
        "MLX_HOSTFILE": str(hosts),
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),  # With `-P`, they import what this process would.
    }
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(count):
            environment = common | dict.fromkeys(("RANK", "LOCAL_RANK", "MLX_RANK"), str(rank))
            command = [sys.executable, "-P", "-m", "unified_trainer.jobs.train.worker"]
            with signals_blocked():  # Until the worker has its handlers
                processes.append(
                    subprocess.Popen(
                        command,
                        bufsize=0,
                        stdin=subprocess.PIPE,
                        env=environment,
                        creationflags=_WITHOUT_CTRL_C,
                    )
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


def _supervise(
    processes: Sequence["subprocess.Popen[bytes]"],
    request: StopRequest,
    folder: Path,
    serve: Callable[[Path], None] | None,
) -> int | None:
    """Wait until all have ended, or the grace period is over. Return the first rank that failed by itself."""
    failed, deadline = None, float("inf")
    is_forwarded = False
    while True:
        codes = [process.poll() for process in processes]
        if failed is None and any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            ended = sorted((code, rank) for rank, code in enumerate(codes) if code)  # A kill comes first.
            causes = (rank for _, rank in ended if RankLost.__name__ not in _read_report(folder, rank))
            failed = next(causes, None)
        if None not in codes or time.monotonic() > deadline:
            return failed
        if request.signal_number is not None and not is_forwarded:
            is_forwarded = True
            for process in processes:  # `terminate` would be a kill on Windows.
                assert process.stdin is not None
                with suppress(OSError):  # It has ended.
                    process.stdin.write(b"\n")
        if serve:
            serve(folder)
        time.sleep(0.005 if serve else 0.05)
