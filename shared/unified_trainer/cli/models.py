"""The commands that use a saved model: `eval`, `generate`, `export`, `compress` and `decompress`."""

import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.cli.options import Backend, Base, Ema, Model, TrustCode
from unified_trainer.config.overrides import unescape_newlines
from unified_trainer.jobs.compress import MAX_SEGMENT_BYTES, SEGMENT_BYTES, code_file
from unified_trainer.jobs.evaluate import evaluate
from unified_trainer.jobs.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.loggers.base import finite_or_null
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.terminal import escaped, show


def eval_command(
    model: Model,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or records to score. Your own model has its validation data."),
    ] = None,
    seq_len: Annotated[
        int | None,
        Option(
            min=1, help="Tokens in a window. By default 1024, or what the examples need, within the context."
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Windows at a time. By default, as trained.")
    ] = None,
    encoding: Annotated[str | None, Option(help="Like data.encoding. By default, as trained.")] = None,
    content_field: Annotated[
        str | None, Option(help="Like data.content_field. By default, as trained.")
    ] = None,
    prompt_field: Annotated[str | None, Option(help="Like data.prompt_field.")] = None,
    response_field: Annotated[str | None, Option(help="Like data.response_field.")] = None,
    prompt_template: Annotated[str | None, Option(help="Like data.prompt_template.")] = None,
    response_template: Annotated[str | None, Option(help="Like data.response_template.")] = None,
    drop: Annotated[str | None, Option(help="Like data.drop. By default, as trained.")] = None,
    backend: Backend = "auto",
    ema: Ema = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte on a text, or your own model's metrics."""
    fields = {"content_field": content_field, "prompt_field": prompt_field, "response_field": response_field}
    fields |= {"prompt_template": prompt_template, "response_template": response_template, "drop": drop}
    fields |= {name: unescape_newlines(text) for name, text in fields.items() if text and "template" in name}
    given = {name: value for name, value in fields.items() if value is not None}
    options = LoadOptions(base=base, trust_code=trust_code)
    scores = evaluate(model, data, seq_len, batch_size, encoding, backend, ema, options, given)
    if as_json:
        show(json.dumps(finite_or_null(scores)))
        return
    for name, value in scores.items():
        show(f"{name:<14} {value}" if isinstance(value, int) else f"{name:<14} {value:.6f}")


def generate_command(
    model: Model,
    prompt: Annotated[str, Option(help="What to ask, or the text to go on from.")],
    max_tokens: Annotated[int, Option(min=1, help="How many tokens to add.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token each time.")] = 0.8,
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens with this total mass.")] = 1.0,
    chat: Annotated[
        bool | None,
        Option("--chat/--no-chat", help="Apply the chat template. By default, if the model has one."),
    ] = None,
    system: Annotated[
        str | None, Option(help="A system message. By default, the one that all training examples had.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the sample repeatable.")] = None,
    backend: Backend = "auto",
    ema: Ema = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Stream a sample from a model."""
    options = LoadOptions(base=base, trust_code=trust_code)
    sample = generate(
        model, prompt, max_tokens, temperature, top_k, top_p, seed, chat, system, backend, ema, options
    )
    print_sample("" if sample.is_reply else sample.prompt, sample)


def print_sample(prompt: str, chunks: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for chunk in itertools.chain([prompt], chunks, ["\n"]):
        # A model can write any byte. A terminal would obey it, and a file or a program needs it as it is.
        text = escaped(chunk) if sys.stdout.isatty() else chunk
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)  # noqa: T201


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
            "adapter alone; or rwkv. By default hf, or gguf if OUT ends in .gguf."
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
        bool, Option("--adapter", help="Write the adapter alone: not merged, and with no copy of its base.")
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
    options = LoadOptions(base=base, trust_code=trust_code)
    export(
        model,
        out,
        format=format,
        dtype=dtype,
        adapter=adapter,
        ema=ema,
        options=options,
        verify=verify,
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
