"""Asks llama.cpp's own programs what they make of a GGUF file. None is a server, and none goes online."""

import itertools
import json
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import numpy as np
from gguf import GGUFValueType, TokenType

from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import RunError
from unified_trainer_hf.gguf.container import GgufFile

PROGRAMS = ("llama-results", "llama-completion", "llama-tokenize")
_ON_THE_CPU = ("--offline", "--device", "none", "--fit", "off")
_EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-repack")
_CHAT_CONTEXT = 4096
_CHAT_STARTS = re.compile(rb"sampler seed: |generate: n_ctx = |Running in interactive mode")
_PATIENCE = 60
"""The seconds after which a chat is told that no input will come."""


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(name)]


def tokenize(model: Path, text: str, *, add_bos: bool = True) -> list[int]:
    """Return the ids of a text, in which control tokens may be spelt out. The file decides on a BOS."""
    flags = ["--ids", "--stdin", "--no-escape", *["--no-bos"] * (not add_bos)]
    output, _ = _run("llama-tokenize", model, *flags, stdin=text)
    return json.loads(output.strip().splitlines()[-1])


def stop_ids(model: Path) -> set[int]:
    """Return the ids at which generation ends: those that the file names, and those known by their text."""
    _, log = _run("llama-tokenize", model, "--ids", "--prompt", "a")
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
    settings = "".join(f"{{% set {name} = {_literal(value)} %}}" for name, value in values.items())
    with _scratch() as folder:
        # The last expression keeps the template's first line break from being trimmed after a block.
        (file := folder / "template.jinja").write_bytes(f"{settings}{{{{ '' }}}}{template}".encode())
        chat = ("--jinja", "--chat-template-file", file, "--skip-chat-parsing", "--conversation")
        once = ("--prompt", "a", "--predict", 0, "--no-warmup", "--verbose-prompt", "--simple-io")
        log = _log_of_the_start("llama-completion", model, *_common(_CHAT_CONTEXT), *chat, *once)
    count = re.search(r"number of tokens in prompt = (\d+)", log)
    ids = re.findall(r"^(?:[\d.]+ I )? *(\d+) -> '", log[count.end() :], re.MULTILINE) if count else []
    if not count or len(ids) < int(count[1]):
        raise RunError(f"llama-completion did not list its prompt: {_last_words(log)}")
    return [int(token) for token in ids[: int(count[1])]]


def text_logits(model: Path, text: str, adapter: Path | None = None) -> tuple[list[int], Array]:
    """Return the ids of a plain text, and the logits [tokens, vocabulary] after each."""
    return _results(model, text, len(text.encode()) + 2, adapter)


def logits(model: Path, ids: Sequence[int], adapter: Path | None = None) -> Array:
    """Return the logits [tokens, vocabulary] after each id.

    The programs take only text, so this reads a temporary copy of the model, whose tokens are numerals.
    """
    ids = [int(token) for token in ids]
    with _scratch() as folder:
        _copy_with_numerals(model, copy := folder / "model.gguf", set(ids))
        seen, scores = _results(copy, "".join(map(_numeral, ids)), len(ids), adapter)
    if seen != ids:
        raise RunError(f"llama-results read other ids than it was given, with {model}.")
    return scores


def widen(model: Path, copy: Path) -> None:
    """Write a copy in fp32, with the same values and metadata. It needs `llama-quantize`."""
    _run("llama-quantize", None, "--allow-requantize", model.resolve(), copy, "F32", *_threads())


def _results(model: Path, text: str, most_tokens: int, adapter: Path | None) -> tuple[list[int], Array]:
    with _scratch() as folder:
        (prompt := folder / "prompt.txt").write_bytes(text.encode())
        files: list[str | Path] = ["--binary-file", prompt, "--output", folder / "results.gguf"]
        if adapter:  # A comma in its path would be taken to start the next adapter.
            files += ["--lora", shutil.copyfile(adapter, folder / "adapter.gguf")]
        _run("llama-results", model, *_common(most_tokens), *_EXACT, *files)
        tensors = GgufFile.open(folder / "results.gguf").tensors
        tokens, scores = tensors["tokens"], tensors["logits"]
        ids = np.fromfile(tokens.file, np.int32, tokens.shape[0], offset=tokens.start)
        return ids.tolist(), np.asarray(scores.read()).reshape(len(ids), -1)


def _copy_with_numerals(model: Path, copy: Path, ids: set[int]) -> None:
    """Copy a model with another vocabulary. The old one stays under other keys, so no tensor moves."""
    file = GgufFile.open(model)
    size = len(file.metadata["tokenizer.ggml.tokens"])
    kinds = [TokenType.USER_DEFINED if token in ids else TokenType.NORMAL for token in range(size)]
    numerals = b"".join(_text(_numeral(token)) for token in range(size))
    values = {
        "model": (GGUFValueType.STRING, _text("llama")),
        "add_bos_token": (GGUFValueType.BOOL, b"\0"),
        "tokens": (GGUFValueType.ARRAY, struct.pack("<IQ", GGUFValueType.STRING, size) + numerals),
        "token_type": (GGUFValueType.ARRAY, struct.pack(f"<IQ{size}i", GGUFValueType.INT32, size, *kinds)),
    }
    entries = b"".join(
        _text(f"tokenizer.ggml.{key}") + struct.pack("<I", kind) + value
        for key, (kind, value) in values.items()
    )
    entries += _text("padding") + struct.pack("<I", GGUFValueType.STRING)
    entries += _text(" " * (-(len(entries) + 8) % file.metadata.get("general.alignment", 32)))
    with model.open("rb") as source, copy.open("wb") as target:
        header = source.read(min(tensor.start for tensor in file.tensors.values()))
        count = struct.pack("<Q", struct.unpack_from("<Q", header, 16)[0] + len(values) + 1)
        old = header[24:].replace(b"tokenizer.ggml.", b"tokenizer.none.")
        target.write(header[:16] + count + entries + old)
        shutil.copyfileobj(source, target)


def _numeral(token: int) -> str:
    return f"[{token}]"


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode("ascii")


def _literal(value: Any) -> str:
    """Return a value of JSON as Jinja spells it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(one)}" for key, one in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _threads() -> list[str]:
    return [count] if (count := os.environ.get("OMP_NUM_THREADS", "")).isdigit() else []


def _common(tokens: int) -> list[object]:
    threads = ["--threads", *_threads()] if _threads() else []
    return [*_ON_THE_CPU, *threads, "--ctx-size", tokens, "--batch-size", tokens]


def _start(program: str, model: Path | None, *arguments: object, stdout: int) -> subprocess.Popen[bytes]:
    """Start a program without llama.cpp's variables, which would act as flags."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    naming = ["--model", os.fspath(model.resolve())] if model else []
    command = [shutil.which(program) or program, *naming, *map(str, arguments)]
    try:
        return subprocess.Popen(command, stdin=PIPE, stdout=stdout, stderr=PIPE, env=environment)
    except OSError as error:
        raise RunError(f"{program} did not start: {error}") from error


def _log_of_the_start(program: str, model: Path, *arguments: object) -> str:
    """Return what a chat logs before it samples, and end it. One that ends by itself loses its last lines."""
    with _start(program, model, *arguments, stdout=DEVNULL) as process:
        assert process.stdin and process.stderr
        deadline = threading.Timer(_PATIENCE, process.stdin.close)  # Another release may log other words.
        deadline.start()
        try:
            lines = itertools.takewhile(lambda line: not _CHAT_STARTS.search(line), process.stderr)
            return b"".join(lines).decode(errors="replace")
        finally:
            deadline.cancel()
            process.kill()


def _run(program: str, model: Path | None, *arguments: object, stdin: str = "") -> tuple[str, str]:
    """Return a program's output and its log."""
    with _start(program, model, *arguments, stdout=PIPE) as process:
        try:
            output, log = (part.decode(errors="replace") for part in process.communicate(stdin.encode()))
        finally:
            process.kill()
    if process.returncode:
        raise RunError(f"{program} failed: {_last_words(log)}")
    return output, log


def _last_words(log: str) -> str:
    """Return the first error in a log, or else its last line."""
    lines = [re.sub(r"^[\d.]+ [DIWE] ", "", line) for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"error|failed|GGML_ASSERT|what\(\)", line, re.IGNORECASE)]
    return errors[0] if errors else lines[-1] if lines else "it gave no reason"


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="unified-trainer-") as folder:
        yield Path(folder)
