"""One of the processes that `launch` starts. It tells its outcome in a file."""

import json
import logging
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unified_trainer.allocator import collect_old_objects_rarely, keep_freed_memory
from unified_trainer.config.files import parse_config
from unified_trainer.errors import InputError, Interrupted, RunError
from unified_trainer.jobs import memory
from unified_trainer.jobs.train import train
from unified_trainer.loggers.progress import log_to_console
from unified_trainer.parallel.launch import JOB, outcome_path
from unified_trainer.parallel.world import RENDEZVOUS


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    keep_freed_memory()
    collect_old_objects_rarely()
    folder, rank = Path(os.environ[RENDEZVOUS]), int(os.environ["RANK"])
    job = json.loads((folder / JOB).read_text())
    log_to_console(logging.ERROR if rank else job["log_level"])
    outcome: dict[str, Any]
    try:
        config = parse_config(job["config"], "The config", resolved=True)
        outcome = {"result": asdict(train(config, stop_at=job["stop_at"], progress=job["progress"]))}
    except Interrupted as stop:
        outcome = {Interrupted.__name__: [stop.signal.value, stop.step]}
    except (InputError, RunError) as error:
        outcome = {(InputError if isinstance(error, InputError) else RunError).__name__: str(error)}
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        outcome = {RunError.__name__: f"Rank {rank} is out of memory. {memory.ADVICE}"}
    outcome_path(folder, rank).write_text(json.dumps(outcome, default=str))
    sys.exit(int(not outcome.keys().isdisjoint((InputError.__name__, RunError.__name__))))


if __name__ == "__main__":
    main()
