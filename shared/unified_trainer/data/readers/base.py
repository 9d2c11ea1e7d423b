"""What every parser needs: a file's format, its lines, and which of its names are the wanted fields."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unified_trainer.utils.encoding import COMPRESSED, DecodedFile
from unified_trainer.utils.errors import InputError, listed

MAX_RECORD = 1 << 26
"""In characters."""
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
NAME_IT = (
    "Name yours in `data.content_field`, or in `data.prompt_field` and `data.response_field`. "
    "`data.prompt_template` joins several."
)


Chunks = Callable[[], Iterator[str]]
"""Starts a pass over a file's text."""


@dataclass
class Reading:
    """What a reader has to know and to tell, besides the records."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Lines that hold no record, by kind."""
    advance: Callable[[float], None] = lambda share: None
    """Called with the share of the file that is done."""
    name_it: str = NAME_IT
    """The fix if no line names a field."""
    is_table: bool = False
    """Whether all columns are wanted. Of two lines that name as many fields, the header is then the wider."""


def format_of(path: Path) -> str | None:
    return FORMATS.get(bare_suffix(path))


def bare_suffix(path: Path) -> str:
    """Without that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def place_of(file: Path, line: int) -> str:
    if line < 0:
        return f"{file}, item {-line}"
    return f"{file}, {'row' if format_of(file) in (None, 'parquet') else 'line'} {line}"


def encoding_fix(field: str = "data.encoding") -> str:
    return f"Name its encoding, as in `{field}=cp1252` or `{field}=utf-16-le`"


def chunks_of(path: Path, encoding: str | None, reading: Reading, fix: str) -> Chunks:
    file = DecodedFile(path, encoding=encoding or "utf-8", fix=fix)

    def chunks() -> Iterator[str]:
        size = path.stat().st_size or 1
        for chunk in file:
            reading.advance(file.done / size)
            yield chunk

    return chunks


def lines_of(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Only LF ends one: a text may hold Unicode's other separators."""
    started: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if ended:
            ended[0], started = "".join([*started, ended[0]]), []
            number += len(ended)
            yield from ended
        started.append(rest)
        if sum(map(len, started)) > MAX_RECORD:
            raise too_large(path, number)
    if last := "".join(started):
        yield last


def too_large(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is longer than {MAX_RECORD >> 20} million characters, the limit. "
        "Check its quotes and line ends, or save it as a text file of its own."
    )


def matching_names(names: Iterable[str], fields: Sequence[str], place: str) -> dict[str, str]:
    """For each field, the name that is it, exactly or but for letter case and spaces around."""
    names, found = list(names), {}
    for wanted in fields:
        alike = [name for name in names if name == wanted] or [
            name for name in names if folded(name) == folded(wanted)
        ]
        if len(alike) > 1:
            raise InputError(f"{place}: {listed(alike)} could each be `{wanted}`. Rename all but one.")
        if alike:
            found[wanted] = alike[0]
    return found


def folded(name: str) -> str:
    return " ".join(name.strip("\ufeff").split()).casefold()


def either(fields: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in fields[:3] if name != "tools")
