"""The commands that make files with a saved model: `export`, `compress` and `decompress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.cli.options import Base, Ema, Model, TrustCode
from unified_trainer.jobs.compress import MAX_SEGMENT_BYTES, SEGMENT_BYTES, code_file
from unified_trainer.jobs.export.call import export
from unified_trainer.utils.terminal import show


def export_command(
    model: Model,
    out: Annotated[
        Path,
        Argument(metavar="OUT", help="A new folder, a new .gguf file, or for rwkv a .pth or .safetensors."),
    ],
    format: Annotated[
        str | None,
        Option(
            help="hf for Transformers or gguf for llama.cpp, with any adapter merged; peft or mlx for the "
            "adapter alone; or rwkv. By default hf, or gguf or rwkv if OUT ends in .gguf or .pth."
        ),
    ] = None,
    dtype: Annotated[
        str,
        Option(
            help="fp32, bf16 or fp16; for gguf also q8_0, q4_0, or a K-quant such as q4_k_m. auto rounds "
            "nothing: it is fp32 for whatever was trained."
        ),
    ] = "auto",
    adapter: Annotated[
        bool, Option("--adapter", help="Write the adapter or the tuned state alone, without its base.")
    ] = False,
    verify: Annotated[
        bool,
        Option(
            "--verify",
            help="Load the export in the tools that it is for, and exit 1 if one differs from MODEL. An OUT "
            "that exists is only checked.",
        ),
    ] = False,
    ema: Ema = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model in another library's format."""
    export(
        model,
        out,
        format=format,
        dtype=dtype,
        adapter=adapter,
        verify=verify,
        ema=ema,
        base=base,
        trust_code=trust_code,
        say=show,
    )


def compress_command(
    model: Model,
    source: Annotated[Path, Argument(metavar="IN", help="Any file. Its bytes are taken as they are.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new file, for the archive.")],
    segment_bytes: Annotated[
        int,
        Option(
            min=16,
            max=MAX_SEGMENT_BYTES,
            help="Each segment starts from a zero state; 64 are coded at a time.",
        ),
    ] = SEGMENT_BYTES,
    ema: Ema = False,
) -> None:
    """Compress a file without loss, with an RWKV-7 byte model."""
    plain, archive = code_file("compress", model, source, out, ema=ema, segment_bytes=segment_bytes)
    ratio = f", {8 * archive / plain:.3f} bits per byte" if plain else ""
    show(f"Compressed {plain:,} bytes to {archive:,}{ratio}: {out}")


def decompress_command(
    model: Model,
    source: Annotated[Path, Argument(metavar="IN", help="An archive that was made with this model.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new file.")],
    ema: Ema = False,
) -> None:
    """Restore a file from its archive."""
    plain, _ = code_file("decompress", model, source, out, ema=ema)
    show(f"Restored {plain:,} bytes: {out}")
