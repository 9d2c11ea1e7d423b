from pathlib import Path
from typing import Annotated

from typer import Argument

from unified_trainer.cli.options import Ema, Model
from unified_trainer.jobs.compress import code_file
from unified_trainer.utils.terminal import show


def command(
    model: Model,
    source: Annotated[Path, Argument(metavar="IN", help="An archive that was made with this model.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new file.")],
    ema: Ema = False,
) -> None:
    """Restore a file from its archive."""
    plain, _ = code_file("decompress", model, source, out, ema=ema)
    show(f"Restored {plain:,} bytes: {out}")
