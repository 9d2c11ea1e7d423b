import itertools
import re
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Backend, Ema, Model
from unified_trainer.jobs.inference import generate

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(
    model: Model,
    prompt: Annotated[str, Option(help="The text to go on from.")],
    max_tokens: Annotated[int, Option(min=1, help="How many tokens to add.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token each time.")] = 0.8,
    seed: Annotated[int | None, Option(min=0, help="Makes the sample repeatable.")] = None,
    backend: Backend = "auto",
    ema: Ema = False,
) -> None:
    """Stream a sample from a model."""
    pieces = generate(
        model, prompt, max_tokens=max_tokens, temperature=temperature, seed=seed, backend=backend, ema=ema
    )
    print_sample(prompt, pieces)


def print_sample(prompt: str, pieces: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for piece in itertools.chain([prompt], pieces, ["\n"]):
        # A model can write any byte, and a terminal would obey its escape sequences.
        text = _CONTROL.sub("\ufffd", piece) if sys.stdout.isatty() else piece
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
