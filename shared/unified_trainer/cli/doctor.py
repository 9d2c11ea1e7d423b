"""The command `doctor`, which describes this machine's backends, or checks them."""

import os
import platform
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Annotated

from typer import Exit, Option

from unified_trainer.jobs.self_check import supervisor
from unified_trainer.jobs.self_check.cases import TOLERANCES, Case, Outcome, select
from unified_trainer.plugins.backends import (
    Backend,
    all_backends,
    choose_backend,
    installed_backends,
)
from unified_trainer.utils import installation
from unified_trainer.utils.errors import InputError, install_command
from unified_trainer.utils.terminal import show

_EXTRAS = {"transformers": "hf", "matplotlib": "report", "s3fs": "s3", "lm_eval": "eval"}
"""The extras that are not named after their module."""
_ROW = "  {:<35} {:<27} {:>9} {:>10} {:>7} {:>7}  {}"


def doctor_command(
    check: Annotated[
        bool, Option("--check", help="Train tiny models on each backend, and compare them with a CPU.")
    ] = False,
    backend: Annotated[
        str | None, Option(metavar="A,B", help="Check only these backends. By default, all installed.")
    ] = None,
    case: Annotated[
        str | None, Option(metavar="WORDS", help='Check only the cases with these words, as in "bf16 lora".')
    ] = None,
    cpu: Annotated[bool, Option("--cpu", help="Check the CPU, although there is an accelerator.")] = False,
) -> None:
    """Show the backends, devices and kernels in use, and how to add what is missing."""
    if check:
        _check(backend, select(case or ""), only_cpu=cpu)
    elif backend is not None or case is not None or cpu:
        raise InputError("`--backend`, `--case` and `--cpu` have no effect without `--check`. Add that.")
    else:
        _describe()


def _show_versions() -> None:
    system = platform.platform()
    show(f"unified-trainer {installation.version()}, Python {platform.python_version()} on {system}")


def _describe() -> None:
    # JAX would take most of a GPU's memory, from the other backends and from any run that uses it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _show_versions()
    for name, backend in all_backends().items():
        show(f"\n{name}: {_report(backend)}")
    show()
    for module in (
        "transformers",
        "lm_eval",
        "tensorboard",
        "wandb",
        "rwkv",
        "matplotlib",
        "s3fs",
        "xgboost",
    ):
        fix = install_command(_EXTRAS.get(module, module))
        show(f"{module}: installed" if find_spec(module) else f"{module}: not installed. Run {fix}.")
    if installed := installed_backends():
        show(f"\n`backend: auto` starts a new run on {installed[0].name}.")


def _report(backend: Backend) -> str:
    if backend.missing():
        return f"not installed. Run {install_command(backend.extra())}."
    try:
        facts = backend.load().describe() | backend.load().describe_kernels()
        unused = backend.unused_accelerator()
    except Exception as error:  # A framework with a broken driver can raise anything.
        return f"broken. {error}" + (f"\n  {cause}" if (cause := backend.known_obstacle()) else "")
    lines = [f"{name}: {value}" for name, value in facts.items()]
    if unused:
        lines.append(unused)
    return "\n  ".join(["ready", *lines])


def _check(names: str | None, cases: Sequence[Case], *, only_cpu: bool) -> None:
    if names is None:
        backends = installed_backends() or [choose_backend("auto")]  # That says how to install one.
    else:
        backends = [choose_backend(name.strip()) for name in names.split(",")]
    _show_versions()
    limits = (f"{loss:.0e} and {tensors:.0e} in {name}" for name, (loss, tensors) in TOLERANCES.items())
    show(f"Against fp32 on the CPU, a loss and a tensor may be off by {', '.join(limits)}.")
    for name, backend in all_backends().items():
        if names is None and (missing := ", ".join(backend.missing())):
            show(f"Skipping {name}, which lacks {missing}. Run {install_command(backend.extra())}.")

    start, counts, failures = time.monotonic(), Counter[str](), []
    chosen = list(dict.fromkeys(backend.name for backend in backends))
    with closing(supervisor.check(chosen, cases, only_cpu=only_cpu)) as results:
        for result in results:
            if isinstance(result, supervisor.Heading):
                heading = result
                show(f"\n{heading.backend} ({heading.facts})")
                if heading.unused_accelerator:
                    show(f"  {heading.unused_accelerator}")
                show(_ROW.format("case", "path", "tokens/s", "peak", "loss", "tensors", "result"))
                continue
            show(_row(result))
            counts[result.status] += 1
            if result.details:
                failures.append(f"{heading.backend}, {result.name}:\n{textwrap.indent(result.details, '  ')}")
    for failure in failures:
        show(f"\n{failure.rstrip()}")
    summary = f"{counts['ok']} ok, {counts['DIFFERENT']} different, {counts['FAILED']} failed"
    show(f"\n{summary} and {counts['skipped']} skipped, in {time.monotonic() - start:.0f} s.")
    if counts["DIFFERENT"] or counts["FAILED"]:
        raise Exit(1)
    if not counts["ok"]:
        raise InputError("Every case was skipped, so nothing was checked. Choose others with `--case`.")


def _row(outcome: Outcome) -> str:
    def cell(number: float | None, form: str) -> str:
        return "-" if number is None else format(number, form)

    peak = "-"
    if outcome.peak_memory is not None:
        peak = f"{'<=' if outcome.peak_is_earlier else ''}{outcome.peak_memory / 2**20:,.0f} MiB"
    errors = (cell(error, ".1e") for error in (outcome.loss_error, outcome.tensor_error))
    result = f"{outcome.status}: {outcome.note}" if outcome.note else outcome.status
    speed = cell(outcome.tokens_per_second, ",.0f")
    return _ROW.format(outcome.name, outcome.path or "-", speed, peak, *errors, result)
