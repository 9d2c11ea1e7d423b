"""The `generate` command."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Backend, Base, Ema, Model, TrustCode
from unified_trainer.config.overrides import unescape_newlines
from unified_trainer.generation.batching import BATCH_SIZE
from unified_trainer.generation.sampling import Sampler
from unified_trainer.jobs.generate import MAX_TOKENS, TEMPERATURE, Generation, SampleSettings, check_sources
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.terminal import escaped


def generate_command(
    model: Model,
    prompt: Annotated[str | None, Option(help="What to ask, or the text to go on from.")] = None,
    input: Annotated[Path | None, Option(metavar="FILE", help="Records with a prompt each.")] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="A new JSONL file, for each record with its completion.")
    ] = None,
    prompt_field: Annotated[
        str | None, Option(help="The field with the prompt. By default prompt or messages, or as trained.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help=f"Prompts at a time. By default {BATCH_SIZE}.")
    ] = None,
    encoding: Annotated[str | None, Option(help="That of the input. By default UTF-8.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = MAX_TOKENS,
    temperature: Annotated[float, Option(help="0 takes the likeliest token each time.")] = TEMPERATURE,
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens with this total mass.")] = 1.0,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. It may be given several times.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option("--chat/--no-chat", help="Apply the chat template. By default, if the model has one."),
    ] = None,
    system: Annotated[
        str | None, Option(help="A system message. By default, the one that all training examples had.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the samples repeatable.")] = None,
    precision: Annotated[str, Option(help="That of the products: fp32, bf16 or fp16.")] = "fp32",
    backend: Backend = "auto",
    ema: Ema = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Stream a sample from a model, or complete each prompt of a file."""
    check_sources(prompt, input, output, prompt_field=prompt_field, batch_size=batch_size, encoding=encoding)
    sampler, stop = Sampler(temperature, top_k, top_p), list(map(unescape_newlines, stop or ()))
    settings = SampleSettings(max_tokens, sampler, seed, stop, chat, system, prompt_field, precision, ema)
    generation = Generation(
        model, settings, backend, LoadOptions(base=base, trust_code=trust_code), batch_size
    )
    if input and output:
        generation.complete_file(input, output, encoding or "utf-8", progress=True)
    else:
        print_sample(*generation.stream(prompt or ""))


def print_sample(prompt: str, chunks: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for chunk in itertools.chain([prompt], chunks, ["\n"]):
        # A model can write any byte. A terminal would obey it, and a file or a program needs it as it is.
        text = escaped(chunk) if sys.stdout.isatty() else chunk
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)  # noqa: T201
