"""The `unified-trainer` command. Results go to standard output, and progress to standard error."""

import logging
import signal
import sys

import typer

from unified_trainer.allocator import collect_old_objects_rarely, keep_freed_memory
from unified_trainer.cli import (
    compress,
    data,
    decompress,
    demo,
    doctor,
    evaluate,
    experiment,
    export,
    generate,
    init,
    parity,
    predict,
    report,
    schema,
    train,
)
from unified_trainer.errors import InputError, Interrupted, RunError
from unified_trainer.jobs import memory
from unified_trainer.loggers.progress import console, log_to_console

app = typer.Typer(
    help="Describe a run once, train it on JAX, PyTorch, Lightning or MLX, and continue it on any other.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.command)
app.command("init")(init.command)
app.command("train")(train.command)
app.command("data")(data.command)
app.command("eval")(evaluate.command)
app.command("generate")(generate.command)
app.command("parity")(parity.command)
app.command("export")(export.command)
app.command("compress")(compress.command)
app.command("decompress")(decompress.command)
app.command("experiment")(experiment.command)
app.command("predict")(predict.command)
app.command("report")(report.command)
app.command("schema")(schema.command)
app.command("doctor")(doctor.command)


def main() -> None:
    """Exit codes: 0 done, 2 bad config or input, 128 + the signal after saving on one, and else 1."""
    keep_freed_memory()
    collect_old_objects_rarely()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that scratch files go
    log_to_console(logging.INFO)
    try:
        app(prog_name="unified-trainer")
    except (InputError, RunError, OSError) as error:
        is_memory = isinstance(error, OSError) and memory.is_out_of_memory(error)
        console.print(f"Error: {error}" + f". {memory.ADVICE}" * is_memory)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Interrupted as stop:
        console.print(
            f"Stopped by {stop.signal.name} and saved at step {stop.step}. Run it again to continue."
        )
        raise
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        console.print(f"Error: Out of memory ({cause}). {memory.ADVICE}")
        sys.exit(1)
