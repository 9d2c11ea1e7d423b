"""The command `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.cli.options import Base, Ema, Model, TrustCode
from unified_trainer.jobs.export import export
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.terminal import show


def command(
    model: Model,
    out: Annotated[
        Path, Argument(metavar="OUT", help="A new folder, or for rwkv a new .pth or .safetensors file.")
    ],
    format: Annotated[
        str, Option(help="hf for Transformers, with any adapter merged; peft for the adapter alone; or rwkv.")
    ] = "hf",
    dtype: Annotated[
        str, Option(help="fp32, bf16 or fp16. auto rounds nothing: it is fp32 for whatever was trained.")
    ] = "auto",
    ema: Ema = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model in another library's format."""
    options = LoadOptions(base=base, trust_code=trust_code)
    show(f"Exported {export(model, out, format=format, dtype=dtype, ema=ema, options=options)} to {out}")
