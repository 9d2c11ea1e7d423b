"""`generate`: samples a saved model, for one prompt, for several, or for each record of a file."""

import hashlib
import itertools
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.data.layouts import is_chat
from unified_trainer.data.readers.in_memory import records_in
from unified_trainer.data.readers.records import Record
from unified_trainer.data.readers.whole import whole_records
from unified_trainer.generation.batching import BATCH_SIZE, BatchGenerator, Request
from unified_trainer.generation.output import CompletionsFile, json_line
from unified_trainer.generation.prompts import Prompt
from unified_trainer.generation.sampling import Sampler, sample_seed
from unified_trainer.jobs.model_loading import load_engine, open_for_command
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.schema.checking import check_path, check_value
from unified_trainer.schema.types import Flag, StrictCount, StrictNonNegative, StrictNonNegativeInt
from unified_trainer.utils.console import count_progress, shows_progress
from unified_trainer.utils.encoding import is_encoding
from unified_trainer.utils.errors import InputError, option_name, prefix_errors

log = logging.getLogger(__name__)

MAX_TOKENS, TEMPERATURE = 256, 0.8
"""The defaults."""


@dataclass(frozen=True)
class SampleSettings:
    """All that decides a sample, besides the model, the prompt and its place."""

    max_tokens: int
    sampler: Sampler
    seed: int | None = None
    stop: Sequence[str] = ()
    chat: bool | None = None
    system: str | None = None
    prompt_field: str | None = None
    precision: str = "fp32"
    ema: bool = False


class Sample(NamedTuple):
    """The text that follows a prompt, in chunks that are computed as they are asked for."""

    prompt: str
    """The text that it goes on from. It is empty if the sample is a reply."""
    chunks: Iterator[str]


class Generation:
    """A saved model with the settings to sample it. Bad input is refused before its weights are loaded."""

    def __init__(
        self,
        model: Path,
        settings: SampleSettings,
        backend: str = "auto",
        options: LoadOptions | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._batch_size = BATCH_SIZE if batch_size is None else batch_size
        self._settings, self._backend = settings, backend
        self._saved = open_for_command(model, options)
        self._prompter = prompter_of(self._saved, settings.chat, settings.system).with_field(
            settings.prompt_field
        )
        self._ending = self._prompter.ending(settings.stop)
        self._fields = self._prompter.reader.fields
        self._seed = secrets.randbits(32) if settings.seed is None else settings.seed

    def stream(self, text: str) -> Sample:
        """Start the sample of one prompt, which is that of a file's first record."""
        prompt = self._prompter.of_text(text)
        self._prompter.warn_if_cut(prompt, "The prompt")
        updates = self._generator().stream([self._request(0, prompt)])
        return Sample("" if self._prompter.turns else prompt.text, (update.text for update in updates))

    def complete(self, items: Any, *, progress: bool) -> list[str]:
        """Return the completions of texts, conversations or records in memory."""
        prompts = list(map(self._prompt, records_in(items, "prompt", self._fields)))
        return list(self._completions(prompts, range(len(prompts)), progress)) if prompts else []

    def complete_file(self, source: Path, output: Path, encoding: str = "utf-8", *, progress: bool) -> None:
        """Write each record again with its `completion`, going on from where an earlier attempt stopped."""
        if not is_encoding(encoding):
            raise InputError(f"`--encoding` is {encoding!r}. Give an encoding, such as cp1252.")
        if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
            raise InputError(f"`--output` lies within {source}, where it would be read. Name another place.")
        file, checked = CompletionsFile(output), hashlib.sha256()
        count = 0
        for record in _hashed(whole_records(source, self._fields, encoding), checked):
            self._prompt(record)
            count += 1
        if not count:
            raise InputError(f"{source} has no records. Name a file of prompts.")
        with file.writing(self._job(checked.hexdigest()), self._seed):
            self._seed, done, read = file.seed, file.count, hashlib.sha256()
            if done:
                log.info("Going on after %s of %s records.", f"{done:,}", f"{count:,}")
            left = itertools.islice(_hashed(whole_records(source, self._fields, encoding), read), done, None)
            records, asked = itertools.tee(left)
            texts = self._completions(map(self._prompt, asked), range(done, count), progress)
            for text, record in zip(texts, records, strict=True):
                file.add(record.values, text)
            if read.digest() != checked.digest():
                raise InputError(f"{source} was changed while it was being read. Run the command again.")
        log.info("Wrote %s records to %s.", f"{count:,}", output)

    def _job(self, records_sha256: str) -> dict[str, Any]:
        """Return what must be the same for an output to be continued, by the names of the options."""
        settings = asdict(self._settings)
        weights = [one.fingerprint for one in (self._saved, self._saved.base) if one]
        options = settings.pop("sampler") | settings
        named = {option_name(name): value for name, value in options.items()}
        return {"MODEL": weights, "--input": records_sha256, **named}

    def _prompt(self, record: Record) -> Prompt:
        return self._prompter.of_record(record)[0]

    def _request(self, place: int, prompt: Prompt) -> Request:
        seed = sample_seed(self._seed, place)
        return Request(prompt.tokens, self._settings.max_tokens, self._ending, seed)

    def _generator(self) -> BatchGenerator:
        settings = self._settings
        engine = load_engine(self._saved, self._backend, ema=settings.ema, precision=settings.precision)
        return self._prompter.generator(engine.decoder, settings.sampler, self._batch_size)

    def _completions(self, prompts: Iterable[Prompt], places: range, progress: bool) -> Iterator[str]:
        completions = self._generator().complete(
            itertools.starmap(self._request, enumerate(prompts, places.start))
        )
        cut_off = 0
        with count_progress("prompts", places.start, shown=progress) as show:
            for done, completion in enumerate(completions, places.start + 1):
                yield completion.text
                cut_off += completion.is_cut_off
                show(done, places.stop)
        if cut_off and self._prompter.turns:
            log.info("`--max-tokens` cut off %s of %s replies.", f"{cut_off:,}", f"{len(places):,}")


def _hashed(records: Iterable[Record], digest: "hashlib._Hash") -> Iterator[Record]:
    for record in records:
        with prefix_errors(record.location):
            digest.update(json_line(record.values))
        yield record


def check_sources(prompt: object, input: object, output: object, **record_options: object) -> None:
    """Require a prompt, or else an input and an output. A single text takes none of `record_options`."""
    if (prompt is None) == (input is None):
        raise InputError("Give either `--prompt`, or `--input` with `--output`.")
    if (input is None) != (output is None):
        raise InputError("`--input` and `--output` go together. Give both, or `--prompt` alone.")
    if isinstance(prompt, str) and (given := [name for name, x in record_options.items() if x is not None]):
        raise InputError(f"`{option_name(given[0])}` is for `--input`. Leave it out.")


def generate(
    model: str | os.PathLike[str],
    prompt: str | Iterable[Any] | None = None,
    *,
    input: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    max_tokens: int = MAX_TOKENS,
    temperature: float = TEMPERATURE,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    chat: bool | None = None,
    system: str | None = None,
    prompt_field: str | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    precision: str = "fp32",
    backend: str = "auto",
    ema: bool = False,
    base: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    progress: bool | None = None,
) -> Any:
    """Sample a model, as the command `generate` does with these options.

    A text, or one list of messages, gives the text that follows it. Several texts, conversations or records,
    such as a `datasets.Dataset`, give a list of texts. `input` and `output` name files, and the path of the
    output is returned. Raises `InputError` for bad input, before anything is sampled.
    """
    check_sources(prompt, input, output, prompt_field=prompt_field, batch_size=batch_size, encoding=encoding)
    if prompt is not None and encoding:
        raise InputError("`encoding` is for `input`. Leave it out.")
    sampler = Sampler(
        check_value("temperature", temperature, StrictNonNegative),
        check_value("top_k", top_k, int | None),
        check_value("top_p", top_p, float),
    )
    settings = SampleSettings(
        check_value("max_tokens", max_tokens, StrictCount),
        sampler,
        check_value("seed", seed, StrictNonNegativeInt | None),
        check_value("stop", [stop] if isinstance(stop, str) else stop or (), list[str]),
        check_value("chat", chat, Flag | None),
        check_value("system", system, str | None),
        check_value("prompt_field", prompt_field, str | None),
        precision,
        ema,
    )
    options = LoadOptions(base=None if base is None else check_path("base", base), trust_code=trust_code)
    rows, progress = check_value("batch_size", batch_size, StrictCount | None), shows_progress(progress)
    generation = Generation(check_path("model", model), settings, backend, options, rows)
    if input is not None:
        source, written = check_path("input", input), check_path("output", output)
        generation.complete_file(source, written, encoding or "utf-8", progress=progress)
        return written
    if isinstance(prompt, str):
        return "".join(generation.stream(prompt).chunks)
    if isinstance(prompt, os.PathLike):
        raise InputError("`prompt` is a path. A file goes in `input`.")
    if isinstance(prompt, list) and is_chat(prompt) and "role" in prompt[0] and not prompt_field:
        return generation.complete([prompt], progress=False)[0]
    return generation.complete(list(prompt) if isinstance(prompt, Iterator) else prompt, progress=progress)
