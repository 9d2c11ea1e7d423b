"""What every parser needs: a file's format, its text and lines, and the names that match wanted fields."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unified_trainer.utils.encoding import COMPRESSED, DecodedFile
from unified_trainer.utils.errors import InputError, quoted

MAX_RECORD = 1 << 26
"""The most characters that a record may have."""
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
NAME_THE_FIELD = (
    "Name yours in `data.content_field`, or in `data.prompt_field` and `data.response_field`. "
    "`data.prompt_template` joins several."
)


OpenChunks = Callable[[], Iterator[str]]
"""A function that reads a file's text from its start."""


@dataclass
class ReadContext:
    """A parser's options, and what it reports beside the records."""

    skipped: Counter[str] = field(default_factory=Counter)
    """The number of lines that hold no record, by kind."""
    report_progress: Callable[[float], None] = lambda fraction: None
    missing_field_fix: str = NAME_THE_FIELD
    """The advice if no line names a wanted field."""
    is_table: bool = False
    """True if all columns are wanted. The wider of two lines that name as many fields is then the header."""


def file_format(path: Path) -> str | None:
    return FORMATS.get(bare_suffix(path))


def bare_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def format_location(file: Path, line: int) -> str:
    """Say where a record is. A negative `line` counts the items of a list that a JSON object wraps."""
    if line < 0:
        return f"{file}, item {-line}"
    return f"{file}, {'row' if file_format(file) in (None, 'parquet') else 'line'} {line}"


def encoding_fix(field: str = "data.encoding") -> str:
    return f"Name its encoding, as in `{field}=cp1252`, `{field}=utf-16-le` or `{field}=utf-32`"


def read_chunks(
    path: Path, encoding: str | None, fix: str, context: ReadContext | None = None
) -> Iterator[str]:
    """Yield the text of a data file in chunks. `fix` ends the message about a file that is no text."""
    file = DecodedFile(path, encoding=encoding or "utf-8", fix=fix)
    size = path.stat().st_size or 1
    for index, chunk in enumerate(file):
        # Scraped text has a stray NUL now and then, which is trained like any other character.
        if index == 0 and (chunk.startswith("\0") or chunk.count("\0", 0, 4096) > min(len(chunk), 4096) // 4):
            raise InputError(
                f"{path} is full of NUL characters: it is binary, UTF-32, or UTF-16 without a mark. {fix}"
            )
        if context:
            context.report_progress(file.bytes_read / size)
        yield chunk


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Yield the lines of a text. Only LF ends a line, since a record may hold Unicode's other separators."""
    started: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if ended:
            ended[0] = "".join([*started, ended[0]])
            started = []
            number += len(ended)
            yield from ended
        started.append(rest)
        if sum(map(len, started)) > MAX_RECORD:
            raise record_too_large(path, number)
    if last := "".join(started):
        yield last


def record_too_large(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is longer than {MAX_RECORD >> 20} million characters, the limit. "
        "Check its quotes and line ends, or save it as a text file of its own."
    )


def matching_names(names: Collection[str], fields: Sequence[str], where: str) -> dict[str, str]:
    """Map each field to the name that equals it, or else differs only in letter case and spaces."""
    found = {}
    for wanted in fields:
        matches = [name for name in names if name == wanted]
        matches = matches or [name for name in names if normalize_name(name) == normalize_name(wanted)]
        if len(matches) > 1:
            raise InputError(f"{where}: {quoted(matches)} could each be `{wanted}`. Rename all but one.")
        if matches:
            found[wanted] = matches[0]
    return found


def normalize_name(name: str) -> str:
    return " ".join(name.strip("\ufeff").split()).casefold()


def list_alternatives(fields: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in fields[:3] if name != "tools")
