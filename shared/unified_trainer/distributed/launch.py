"""Starts a process for each device of this machine, and sees that none outlives a failure."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from unified_trainer.distributed.world import RENDEZVOUS
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.signals import Stopped, StopRequest, signals_held, stop_on_signals

JOB = "job.json"
_GRACE_SECONDS = 5.0
"""After one process has failed, the others have this long to say why they end."""


def launch(job: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Runs `worker` so many times. Returns the result of rank 0, or raises what ended the first."""
    with tempfile.TemporaryDirectory() as scratch, stop_on_signals() as request:
        (folder := Path(scratch)).joinpath(JOB).write_text(json.dumps(job))
        with _started(folder, count) as processes:
            failed = _supervise(processes, request)
        files = [outcome_path(folder, rank) for rank in range(count)]
        outcomes: list[dict[str, Any]] = [
            json.loads(file.read_text()) if file.exists() else {} for file in files
        ]
    if failed is None and "result" in outcomes[0]:
        return outcomes[0]["result"]
    for kind in (InputError, RunError):
        for outcome in outcomes:
            if kind.__name__ in outcome:
                raise kind(outcome[kind.__name__])
    if stop := outcomes[0].get(Interrupted.__name__):  # Also if the signal's copy ended them after the save
        raise Interrupted(request.signal_number or stop[0], stop[1])
    if failed is None:
        raise RunError("Rank 0 has ended without a result. Check your code for a call of `exit`.")
    if number := request.signal_number or outcomes[failed].get(Stopped.__name__):
        raise Stopped(number)  # It came before the first step, so there was nothing to save.
    code = processes[failed].returncode
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"failed with the code {code}"
    raise RunError(
        f"The process of rank {failed} {how}. Checkpoints are untouched; run it again to continue."
    )


def outcome_path(folder: Path, rank: int) -> Path:
    return folder / f"outcome-{rank}.json"


@contextmanager
def _started(folder: Path, count: int) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Each holds a pipe from this process, and ends when that closes, so a kill leaves no orphan."""
    (hosts := folder / "hosts.json").write_text(
        json.dumps([[f"127.0.0.1:{one}"] for one in _free_ports(count)])
    )
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    shared = {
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
            environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK", "MLX_RANK"), str(rank))
            command = [sys.executable, "-P", "-m", "unified_trainer.jobs.worker"]
            with signals_held():  # Until the worker has its handlers
                processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


def _supervise(processes: Sequence["subprocess.Popen[bytes]"], request: StopRequest) -> int | None:
    """Until all have ended, or the grace is over. Returns the rank that was first seen to fail."""
    failed, deadline, is_forwarded = None, float("inf"), False
    while True:
        codes = [process.poll() for process in processes]
        if failed is None and any(codes):  # A kill is the cause, if others have failed in the same moment.
            failed = min((code, rank) for rank, code in enumerate(codes) if code)[1]
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failed
        if request.signal_number is not None and not is_forwarded:
            is_forwarded = True
            for process in processes:  # A terminal sends them Ctrl-C too, and a second would skip the save.
                process.terminate()
        time.sleep(0.05)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
