"""The commands that check the backends: `doctor` and `parity`."""

import platform
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

from typer import Exit, Option

from unified_trainer.cli.options import Config, Overrides
from unified_trainer.jobs.parity import compare_backends
from unified_trainer.jobs.resolve import load_config
from unified_trainer.plugins.backends import Backend, all_backends, installed_backends
from unified_trainer.utils.errors import install_command
from unified_trainer.utils.terminal import show

_EXTRAS = {"transformers": "hf", "matplotlib": "report", "s3fs": "s3"}
"""The extras that are not named after their module."""


def doctor_command() -> None:
    """Show the backends, devices and kernels in use, and how to add what is missing."""
    system = platform.platform()
    show(f"unified-trainer {version('unified-trainer')}, Python {platform.python_version()} on {system}")
    for name, backend in all_backends().items():
        show(f"\n{name}: {_report(backend)}")
    show()
    for module in ("transformers", "tensorboard", "wandb", "rwkv", "matplotlib", "s3fs", "xgboost"):
        fix = install_command(_EXTRAS.get(module, module))
        show(f"{module}: installed" if find_spec(module) else f"{module}: not installed. Run {fix}.")
    if installed := installed_backends():
        show(f"\n`backend: auto` starts a new run on {installed[0].name}.")


def _report(backend: Backend) -> str:
    if backend.missing():
        return f"not installed. Run {install_command(backend.name)}."
    try:
        facts = backend.load().describe() | backend.load().describe_kernels()
    except Exception as error:  # A framework with a broken driver can raise anything.
        return f"broken. {error}"
    return "ready" + "".join(f"\n  {name}: {value}" for name, value in facts.items())


def parity_command(
    config: Config,
    overrides: Overrides = None,
    backends: Annotated[
        str | None, Option(metavar="A,B", help="Each is compared with the first. By default, all installed.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="How many steps' losses to compare.")] = 10,
) -> None:
    """Check that backends compute the same numbers, or name the first difference."""
    names = None if backends is None else [name.strip() for name in backends.split(",")]
    failures = []
    for comparison in compare_backends(load_config(config, *overrides or ()), names, steps):
        pair, found = " and ".join(comparison.backends), comparison.difference
        status = "DIFFERENT" if found.too_large else "same"
        show(f"{pair:<20} {comparison.phase:<10} {status:<10} {found.size:.1e} (limit {found.tolerance:.0e})")
        if found.too_large:
            failures.append(f"{pair} first differ in {found.where} ({comparison.phase}).")
    show("\n".join(failures) or "The backends agree.")
    if failures:
        raise Exit(1)
