"""One of the processes that `launch` starts. It reports its result or its error in a file."""

import json
import logging
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unified_trainer.config.files import parse_config
from unified_trainer.distributed.launch import JOB, report_path
from unified_trainer.distributed.world import RENDEZVOUS
from unified_trainer.jobs import memory
from unified_trainer.jobs.train import train
from unified_trainer.utils.allocator import tune_gc, tune_malloc
from unified_trainer.utils.console import log_to_console
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.signals import Stopped, StopRequest, exit_on_signals
from unified_trainer.utils.terminal import escape_tracebacks_and_warnings


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    tune_malloc()
    tune_gc()
    folder, rank = Path(os.environ[RENDEZVOUS]), int(os.environ["RANK"])
    job = json.loads((folder / JOB).read_text())
    escape_tracebacks_and_warnings()
    log_to_console(logging.ERROR if rank else job["log_level"])
    try:
        with exit_on_signals() as request:
            report = _train(job, rank, request)
    except Stopped as stop:
        report = {Stopped.__name__: stop.signal_number}
    report_path(folder, rank).write_text(json.dumps(report, default=str))
    sys.exit(0 if "result" in report or Interrupted.__name__ in report else 1)


def _train(job: dict[str, Any], rank: int, request: StopRequest) -> dict[str, Any]:
    try:
        config = parse_config(job["config"], "The config")
        return {"result": asdict(train(config, stop_at=job["stop_at"], progress=job["progress"]))}
    except Interrupted as stop:
        return {Interrupted.__name__: [stop.signal.value, stop.step]}
    except (InputError, RunError) as error:
        return {(InputError if isinstance(error, InputError) else RunError).__name__: str(error)}
    except Exception as error:
        if memory.is_out_of_memory(error):
            return {RunError.__name__: f"Rank {rank} is out of memory. {memory.ADVICE}"}
        if request.signal_number:  # It has ended a rank that was still starting, which this one needs.
            raise Stopped(request.signal_number) from None
        raise


if __name__ == "__main__":
    main()
