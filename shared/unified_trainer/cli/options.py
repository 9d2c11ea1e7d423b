"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Config = Annotated[Path, Argument(metavar="CONFIG", help="A YAML, TOML or JSON config, or a run folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as backend=jax.")
]
Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A run, a checkpoint, a Hub name, a model's or adapter's folder, or an RWKV-7 file.",
    ),
]
Backend = Annotated[str, Option(help="jax, torch, lightning or mlx. auto prefers the run's own.")]
Ema = Annotated[bool, Option("--ema", help="Use the averaged weights.")]
Base = Annotated[
    Path | None,
    Option(metavar="MODEL", help="The base of an adapter that has moved, or of a file of RWKV-7's states."),
]
TrustCode = Annotated[bool, Option("--trust-code", help="Import and run the code that the model names.")]
TrustObjective = Annotated[
    bool, Option("--trust-code", help="Import the code that a run's folder names, such as a reward.")
]
