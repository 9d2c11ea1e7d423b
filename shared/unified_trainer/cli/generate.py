"""The `generate` command."""

import itertools
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Backend, Base, Ema, Model, TrustCode
from unified_trainer.jobs.generate import generate
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.terminal import escaped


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
