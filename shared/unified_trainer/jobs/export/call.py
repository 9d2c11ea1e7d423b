"""`unified_trainer.export`: checks the arguments of a call, and runs the export."""

import os
from collections.abc import Callable
from pathlib import Path

from unified_trainer.jobs.export import export as job
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.schema.checking import check_path, check_value
from unified_trainer.schema.types import Flag
from unified_trainer.utils.console import print_message


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: str = "auto",
    adapter: bool = False,
    verify: bool = False,
    ema: bool = False,
    base: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    say: Callable[[str], None] = print_message,
) -> Path:
    """Write a run, a checkpoint or any other model in another library's format, and return the path `out`.

    The options are those of the `export` command, and `say` gets each line that it would print. Raises
    `InputError` for a bad argument or an `out` that exists, and `RunError` if `verify` finds a difference.
    """
    flags = {"adapter": adapter, "verify": verify, "ema": ema, "trust_code": trust_code}
    for name, flag in flags.items():
        check_value(name, flag, Flag)
    check_value("format", format, str | None)
    check_value("dtype", dtype, str)
    source, target = check_path("model", model), check_path("out", out)
    options = LoadOptions(base=None if base is None else check_path("base", base), trust_code=trust_code)
    job.export(
        source,
        target,
        format=format,
        dtype=dtype,
        adapter=adapter,
        ema=ema,
        options=options,
        verify=verify,
        say=say,
    )
    return target
