"""`generate`: samples a saved model."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unified_trainer.generation.batching import Request
from unified_trainer.generation.sampling import Sampler
from unified_trainer.jobs.model_loading import load_engine, open_for_command
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """The text that follows a prompt, in chunks that are computed as they are asked for."""

    chunks: Iterator[str]
    is_reply: bool
    prompt: str = ""
    """The prompt, within the run's `data.prompt_template` if it has one."""

    def __iter__(self) -> Iterator[str]:
        return self.chunks


def generate(
    model: Path,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    backend: str = "auto",
    ema: bool = False,
    options: LoadOptions | None = None,
    stop: Sequence[str] = (),
) -> Sample:
    """Start a sample from a saved model. Bad input is refused before the first chunk is asked for."""
    sampler = Sampler(temperature, top_k, top_p)
    saved = open_for_command(model, options)
    prompter = prompter_of(saved, chat, system)
    asked, context = prompter.of_text(prompt), prompter.context
    if context and len(asked.tokens) > context:
        log.warning(
            "The prompt has %d tokens, and the model sees only the last %d.", len(asked.tokens), context
        )
    seed = derive_seed(secrets.randbits(32) if seed is None else seed, "sample", 0)
    request = Request(asked.tokens, max_tokens, prompter.ending(stop), seed)
    updates = prompter.generator(load_engine(saved, backend, ema=ema).decoder, sampler).stream([request])
    return Sample((update.text for update in updates), prompter.turns is not None, asked.text)
