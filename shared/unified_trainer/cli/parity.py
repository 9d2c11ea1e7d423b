"""The command `parity`."""

from typing import Annotated

from typer import Exit, Option

from unified_trainer.cli.options import Config, Overrides
from unified_trainer.jobs.parity import compare_backends
from unified_trainer.jobs.resolve import load_config
from unified_trainer.utils.terminal import show


def command(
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
