"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Config = Annotated[Path, Argument(metavar="CONFIG", help="A YAML, TOML or JSON config.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as backend=jax.")
]
Model = Annotated[
    Path, Argument(metavar="MODEL", help="A run folder, one of its checkpoints, or an RWKV-7 file.")
]
Backend = Annotated[str, Option(help="jax, torch, lightning or mlx. auto prefers the run's own.")]
Ema = Annotated[bool, Option("--ema", help="Use the averaged weights.")]
