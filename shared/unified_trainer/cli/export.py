from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.cli.options import Ema, Model
from unified_trainer.jobs.export import export


def command(
    model: Model,
    out: Annotated[
        Path, Argument(metavar="OUT", help="A new folder, or for rwkv a new .pth or .safetensors file.")
    ],
    format: Annotated[str, Option(help="hf, for Transformers' from_pretrained, or rwkv.")] = "hf",
    dtype: Annotated[str, Option(help="fp32, bf16 or fp16.")] = "fp32",
    ema: Ema = False,
) -> None:
    """Write a model in another library's format."""
    print(f"Exported {export(model, out, format=format, dtype=dtype, ema=ema)} to {out}")
