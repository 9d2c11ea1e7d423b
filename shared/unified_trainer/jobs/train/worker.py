"""One of the processes that `launch` starts. It reports its result or its error in a file."""

import _thread
import json
import logging
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unified_trainer.config.files import parse_config
from unified_trainer.distributed.launch import JOB, report_path
from unified_trainer.distributed.peers import RankLost
from unified_trainer.distributed.world import RENDEZVOUS
from unified_trainer.jobs.memory.refusals import OUT_OF_MEMORY_ADVICE
from unified_trainer.jobs.train.callback_relay import relay_for
from unified_trainer.jobs.train.train import train
from unified_trainer.utils.allocator import tune_gc, tune_malloc
from unified_trainer.utils.console import log_to_console
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.memory import is_out_of_memory
from unified_trainer.utils.signals import Stopped, StopRequest, exit_on_signals
from unified_trainer.utils.terminal import escape_tracebacks_and_warnings


def _follow_the_launcher() -> None:
    """Turn a byte from the launcher into SIGTERM, and end when its pipe closes. Call it with handlers set."""
    # On Windows, whatever else touches standard input would hang while a thread reads it.
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def follow() -> None:
        while os.read(pipe, 1):  # Not SIGINT: a terminal sends that too, and a second would skip the save.
            if hasattr(signal, "pthread_kill"):  # This also ends a wait in the system.
                signal.pthread_kill(main_thread, signal.SIGTERM)
            else:
                _thread.interrupt_main(signal.SIGTERM)
        os._exit(1)

    main_thread = threading.get_ident()
    threading.Thread(target=follow, daemon=True).start()


def main() -> None:
    tune_malloc()
    tune_gc()
    folder, rank = Path(os.environ[RENDEZVOUS]), int(os.environ["RANK"])
    job = json.loads((folder / JOB).read_text())
    escape_tracebacks_and_warnings()
    log_to_console(logging.ERROR if rank else job["log_level"])
    try:
        with exit_on_signals() as request:
            _follow_the_launcher()
            report = _train(job, rank, request)
    except Stopped as stop:
        report = {Stopped.__name__: stop.signal_number}
    report_path(folder, rank).write_text(json.dumps(report, default=str))
    sys.exit(0 if "result" in report or Interrupted.__name__ in report else 1)


def _train(job: dict[str, Any], rank: int, request: StopRequest) -> dict[str, Any]:
    try:
        config = parse_config(job["config"], "The config")
        callbacks = relay_for(job["events"], Path(os.environ[RENDEZVOUS]))
        result = train(config, callbacks=callbacks, stop_at=job["stop_at"], progress=job["progress"])
        return {"result": asdict(result)}
    except Interrupted as stop:
        return {Interrupted.__name__: [stop.signal.value, stop.step]}
    except RankLost as error:  # The launcher reports the rank that was lost.
        return {RankLost.__name__: str(error)}
    except (InputError, RunError) as error:
        return {(InputError if isinstance(error, InputError) else RunError).__name__: str(error)}
    except Exception as error:
        if is_out_of_memory(error):
            return {RunError.__name__: f"Rank {rank} is out of memory. {OUT_OF_MEMORY_ADVICE}"}
        if request.signal_number:  # It has ended a rank that was still starting, which this one needs.
            raise Stopped(request.signal_number) from None
        raise


if __name__ == "__main__":
    main()
