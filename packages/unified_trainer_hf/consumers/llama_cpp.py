"""Asks llama.cpp's own programs what they make of a GGUF file."""

import itertools
import json
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import RunError
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.programs import failure_in, run, start, threads
from unified_trainer_hf.gguf.tokenizer_templates import jinja_literal

PROGRAMS = ("llama-results", "llama-completion", "llama-tokenize")
_ON_THE_CPU = ("--offline", "--device", "none", "--fit", "off")
_EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-repack")
_CHAT_CONTEXT = 4096
_CHAT_STARTS = re.compile(rb"sampler seed: |generate: n_ctx = |Running in interactive mode")
_CHAT_TIMEOUT = 60
"""The seconds after which a chat is told that no input will come."""


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(name)]


def tokenize(model: Path, text: str, *, add_bos: bool = True) -> list[int]:
    """Return the ids of a text, in which control tokens may be spelt out. The file decides on a BOS."""
    flags = ["--ids", "--stdin", "--no-escape"]
    if not add_bos:
        flags.append("--no-bos")
    output, _ = run("llama-tokenize", model, *flags, stdin=text)
    return json.loads(output.strip().splitlines()[-1])


def stop_ids(model: Path) -> set[int]:
    """Return the ids at which generation ends: those that the file names, and those known by their text."""
    _, log = run("llama-tokenize", model, "--ids", "--prompt", "a")
    return {int(token) for token in re.findall(r"EOG token +=\s(\d+) ", log)}


def chat_ids(
    model: Path, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
) -> list[int]:
    """Return the ids of the prompt for the next reply, as llama.cpp renders the file's template.

    Only its server takes earlier turns and variables, so they are set in front of the template.
    """
    template = GgufFile.open(model).metadata.get("tokenizer.chat_template")
    if not isinstance(template, str):
        raise RunError(f"{model} has no chat template.")
    values = {**(variables or {}), "messages": list(messages)}
    settings = "".join(f"{{% set {name} = {jinja_literal(value)} %}}" for name, value in values.items())
    with temporary_folder() as folder:
        # The last expression keeps the template's first line break from being trimmed after a block.
        (file := folder / "template.jinja").write_bytes(f"{settings}{{{{ '' }}}}{template}".encode())
        chat = ("--jinja", "--chat-template-file", file, "--skip-chat-parsing", "--conversation")
        once = ("--prompt", "a", "--predict", 0, "--no-warmup", "--verbose-prompt", "--simple-io")
        log = _log_of_the_start("llama-completion", model, *_common_flags(_CHAT_CONTEXT), *chat, *once)
    count = re.search(r"number of tokens in prompt = (\d+)", log)
    ids = re.findall(r"^(?:[\d.]+ I )? *(\d+) -> '", log[count.end() :], re.MULTILINE) if count else []
    if not count or len(ids) < int(count[1]):
        raise RunError(f"llama-completion did not list its prompt: {failure_in(log)}")
    return [int(token) for token in ids[: int(count[1])]]


def text_logits(model: Path, text: str, adapter: Path | None = None) -> tuple[list[int], Array]:
    """Return the ids of a plain text, and the logits [tokens, vocabulary] after each."""
    with temporary_folder() as folder:
        (prompt := folder / "prompt.txt").write_bytes(text.encode())
        files: list[str | Path] = ["--binary-file", prompt, "--output", folder / "results.gguf"]
        if adapter:  # A comma in its path would be taken to start the next adapter.
            files += ["--lora", shutil.copyfile(adapter, folder / "adapter.gguf")]
        run("llama-results", model, *_common_flags(len(text.encode()) + 2), *_EXACT, *files)
        tensors = GgufFile.open(folder / "results.gguf").tensors
        tokens, scores = tensors["tokens"], tensors["logits"]
        ids = np.fromfile(tokens.file, np.int32, tokens.shape[0], offset=tokens.start)
        return ids.tolist(), np.asarray(scores.read()).reshape(len(ids), -1)


def _common_flags(tokens: int) -> list[object]:
    limit = ["--threads", *threads()] if threads() else []
    return [*_ON_THE_CPU, *limit, "--ctx-size", tokens, "--batch-size", tokens]


def _log_of_the_start(program: str, model: Path, *arguments: object) -> str:
    """Return what a chat logs before it samples, and end it. One that ends by itself loses its last lines."""
    with start(program, model, *arguments, stdout=DEVNULL) as process:
        assert process.stdin and process.stderr
        deadline = threading.Timer(_CHAT_TIMEOUT, process.stdin.close)  # Another release may log other words.
        deadline.start()
        try:
            lines = itertools.takewhile(lambda line: not _CHAT_STARTS.search(line), process.stderr)
            return b"".join(lines).decode(errors="replace")
        finally:
            deadline.cancel()
            process.kill()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="unified-trainer-") as folder:
        yield Path(folder)
