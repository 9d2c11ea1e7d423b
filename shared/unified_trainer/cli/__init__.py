"""The `unified-trainer` command. Results go to standard output, and progress to standard error."""

import logging
import signal
import sys
from typing import Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from unified_trainer.cli import checks, doctor, evaluate, experiment, generate, models, train
from unified_trainer.jobs.memory.refusals import OUT_OF_MEMORY_ADVICE
from unified_trainer.utils.allocator import tune_gc, tune_malloc
from unified_trainer.utils.console import log_to_console, print_message
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.memory import is_out_of_memory
from unified_trainer.utils.signals import Stopped, exit_on_signals
from unified_trainer.utils.terminal import escape_tracebacks_and_warnings, escaped


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run a command. Typer's usage errors quote its arguments, which a glob may have filled in."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):  # Typer's releases differ in where they keep the class.
                vars(error)["message"] = escaped(vars(error)["message"])
            raise


app = typer.Typer(
    cls=_Commands,
    help="Describe a run once, train it on JAX, PyTorch, Lightning or MLX, and continue it on any other.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(train.demo_command)
app.command("init")(train.init_command)
app.command("train")(train.train_command)
app.command("data")(checks.data_command)
app.command("eval")(evaluate.eval_command)
app.command("generate")(generate.generate_command)
app.command("parity")(checks.parity_command)
app.command("export")(models.export_command)
app.command("compress")(models.compress_command)
app.command("decompress")(models.decompress_command)
app.command("experiment")(experiment.experiment_command)
app.command("predict")(experiment.predict_command)
app.command("report")(experiment.report_command)
app.command("schema")(train.schema_command)
app.command("doctor")(doctor.doctor_command)


def main() -> None:
    """Run a command. Exit with 0 if done, 2 for bad input, 128 + the signal after saving on one, or 1."""
    tune_malloc()
    tune_gc()
    escape_tracebacks_and_warnings()
    log_to_console(logging.INFO)
    with exit_on_signals() as request:
        try:
            get_command(app)(prog_name="unified-trainer")  # `app()` would replace our `excepthook`.
        except Interrupted as stop:
            name = stop.signal.name
            print_message(f"Stopped by {name} and saved at step {stop.step}. Run it again to continue.")
            raise
        except (InputError, RunError) as error:
            print_message(f"Error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if request.signal_number:  # It has also killed a helper process, or has cut an import short.
                name, kind = signal.Signals(request.signal_number).name, type(error).__name__
                print_message(f"Stopped by {name} without a new checkpoint ({kind}: {cause}).")
                raise Stopped(request.signal_number) from None
            if isinstance(error, OSError):
                advice = f". {OUT_OF_MEMORY_ADVICE}" if is_out_of_memory(error) else ""
                print_message(f"Error: {error}{advice}")
            elif is_out_of_memory(error):
                print_message(f"Error: Out of memory ({cause}). {OUT_OF_MEMORY_ADVICE}")
            else:
                raise
            sys.exit(1)
