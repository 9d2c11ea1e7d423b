"""Runs the cases in a process for each backend, so that no framework's memory or crash affects another."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from unified_trainer.jobs.self_check.cases import WKV7, Case, Outcome
from unified_trainer.jobs.self_check.training import write_inputs

CASE_SECONDS = 900
"""After this time, a case is taken to hang."""
_LAST_LINES = 40


class Job(BaseModel):
    """The argument of a worker."""

    backend: str
    cases: list[Case]
    folder: Path
    only_cpu: bool
    is_reference: bool = False

    @property
    def report(self) -> Path:
        return self.folder / "report.jsonl"


class Heading(NamedTuple):
    """The start of a backend's outcomes."""

    backend: str
    facts: str
    unused_accelerator: str | None = None


class _WorkerDied(Exception):
    """A worker has ended or hangs. The arguments are the cause, and the process's last output."""


def reference_file(folder: Path, case: Case) -> Path:
    return folder / f"{case.reference}.safetensors"


def check(
    backends: Sequence[str], cases: Sequence[Case], *, only_cpu: bool = False
) -> Generator[Heading | Outcome, None, None]:
    """Yield the outcomes as they come. The first backend makes the references, or the next if it fails."""
    with tempfile.TemporaryDirectory(prefix="unified-trainer-") as scratch:
        write_inputs(folder := Path(scratch))
        references = dict.fromkeys(case.reference for case in cases if case.model != WKV7)
        for backend in backends:
            missing = [case for case in references if not reference_file(folder, case).exists()]
            job = Job(backend=backend, cases=missing, folder=folder, only_cpu=True, is_reference=True)
            failures = [found for found in _run(job) if isinstance(found, Outcome)]
            yield from _run(Job(backend=backend, cases=list(cases), folder=folder, only_cpu=only_cpu))
            for failure in failures:
                yield failure._replace(name=f"reference: {failure.name}")


def _run(job: Job) -> Iterator[Heading | Outcome]:
    """Yield the heading and each outcome of a job. After a failure, a new process takes the cases left."""
    left, has_heading = list(job.cases), False
    while left:
        has_started = False
        try:
            with closing(_reports(job.model_copy(update={"cases": left}))) as reports:
                heading, has_started = Heading(job.backend, *next(reports)), True
                if not has_heading:
                    has_heading = True
                    yield heading
                while left:
                    outcomes = [Outcome(*fields) for fields in next(reports)]
                    left.pop(0)
                    yield from outcomes
                    if any(outcome.status == "FAILED" for outcome in outcomes):
                        break
        except _WorkerDied as death:
            if not has_heading:
                yield Heading(job.backend, "it does not start")
            cause, output = death.args
            yield Outcome(str(left.pop(0)) if has_started else "start", "FAILED", cause, details=output)
            if not has_started:
                return


def _reports(job: Job) -> Generator[Any, None, None]:
    """Start a worker, and yield each line that it reports. Raises `_WorkerDied` if no further one comes."""
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or JAX would fail on a GPU that something else is using.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),  # With `-P`, it imports what this process would.
    }
    command = [sys.executable, "-P", "-m", f"{__package__}.worker", job.model_dump_json()]
    job.report.write_bytes(b"")
    with (log := job.folder / "output").open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        count, deadline = 0, time.monotonic() + CASE_SECONDS
        while True:
            code = process.poll()
            for line in job.report.read_bytes().split(b"\n")[count:-1]:
                yield json.loads(line)
                count, deadline = count + 1, time.monotonic() + CASE_SECONDS
            if code is not None or time.monotonic() > deadline:
                lines = log.read_text(errors="replace").splitlines()
                raise _WorkerDied(_cause(code), "\n".join(lines[-_LAST_LINES:]))
            time.sleep(0.2)
    finally:
        process.kill()
        process.wait()


def _cause(code: int | None) -> str:
    if code is None:
        return f"it gave no result in {CASE_SECONDS} s"
    if code < 0:
        return f"the process was ended by {signal.Signals(-code).name}"
    return f"the process ended with the code {code}"
