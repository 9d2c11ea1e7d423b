"""What every parser needs: a file's format, its text and lines, and the names that match wanted fields."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unified_trainer.utils.encoding import COMPRESSED, DecodedFile
from unified_trainer.utils.errors import InputError, quoted

MAX_RECORD = 1 << 26
"""The most characters that a record may have."""
_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")
_IN_MEMORY = re.compile(r"<(\w+) ?([0-9a-f]*)>")
NAME_THE_FIELD = (
    "Name yours in `data.content_field`, or in `data.prompt_field` and `data.response_field`. "
    "`data.prompt_template` joins several."
)


@dataclass
class ReadReport:
    """The counts and the progress that a parser reports beside the records."""

    skipped: Counter[str] = field(default_factory=Counter)
    """The number of lines that hold no record, by kind."""
    progress: Callable[[float], None] = lambda fraction: None


@dataclass
class DataFile(DecodedFile):
    """A file of data, with the options of its parser. Each iteration reads its text from the start."""

    report: ReadReport = field(default_factory=ReadReport)
    missing_field_fix: str = NAME_THE_FIELD
    """The advice if no line names a wanted field."""
    is_table: bool = False
    """True if all columns are wanted. The wider of two lines that name as many fields is then the header."""

    @property
    def format(self) -> str | None:
        return file_format(self.path)

    def __iter__(self) -> Iterator[str]:
        size = self.path.stat().st_size or 1
        for index, chunk in enumerate(super().__iter__()):
            head = "" if index else chunk[:4096]
            # Scraped text has a stray NUL now and then, which is trained like any other character.
            if head.startswith("\0") or head.count("\0") > len(head) // 4:
                problem = "is full of NUL characters: it is binary, UTF-32, or UTF-16 without a mark"
                raise InputError(f"{self.path} {problem}. {self.fix}")
            self.report.progress(self.bytes_read / size)
            yield chunk

    def lines(self) -> Iterator[str]:
        """Yield the lines. Only LF ends one, since a record may hold Unicode's other separators."""
        started: list[str] = []
        number = 1
        for chunk in self:
            *ended, rest = chunk.split("\n")
            if ended:
                ended[0] = "".join([*started, ended[0]])
                started = []
                number += len(ended)
                yield from ended
            started.append(rest)
            if sum(map(len, started)) > MAX_RECORD:
                raise self.too_large_error(number)
        if last := "".join(started):
            yield last

    def locate(self, line: int) -> str:
        return format_location(self.path, line)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.locate(line)}: {problem}")

    def too_large_error(self, line: int) -> InputError:
        problem = f"a record is longer than {MAX_RECORD >> 20} million characters, the limit"
        fix = "Check its quotes and line ends, or save it as a text file of its own."
        return self.error(line, f"{problem}. {fix}")


def file_format(path: Path) -> str | None:
    name = bare_suffix(path).removeprefix(".").replace("ndjson", "jsonl")
    return name if name in _FORMATS else None


def bare_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def memory_path(name: str, digest: str = "") -> Path:
    """Return what stands for a file if records come from the Python argument `name`. Configs store it."""
    return Path(f"<{name} {digest}>" if digest else f"<{name}>")


def memory_origin(path: Path) -> tuple[str, str] | None:
    """Return the name and the hash in a `memory_path`, or None for any other path."""
    return (found[1], found[2]) if (found := _IN_MEMORY.fullmatch(str(path))) else None


def format_location(file: Path, line: int) -> str:
    """Say where a record is. A negative `line` counts the items of a list that a JSON object wraps."""
    if origin := memory_origin(file):
        return f"{origin[0]}[{line - 1}]"
    if line < 0:
        return f"{file}, item {-line}"
    return f"{file}, {'row' if file_format(file) in (None, 'parquet') else 'line'} {line}"


def encoding_fix(field: str = "data.encoding") -> str:
    return f"Name its encoding, as in `{field}=cp1252`, `{field}=utf-16-le` or `{field}=utf-32`"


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


def with_hint_of_pairs(fix: str, names: Iterable[str]) -> str:
    """Return the advice for data that was not understood, and more if its columns are those of pairs."""
    if not {"chosen", "rejected"} <= set(map(normalize_name, names)):
        return fix
    return (
        f"These look like preference pairs: only a run with `objective.type: dpo` reads those. Or else: {fix}"
    )


def no_column_error(path: Path, fields: Sequence[str], names: Iterable[str], fix: str) -> InputError:
    names = list(names)
    if fix == NAME_THE_FIELD:
        fix = with_hint_of_pairs(fix, names)
    wanted = " or ".join(f"`{name}`" for name in fields[:3] if name != "tools")
    return InputError(f"{path} has no column {wanted}, only {quoted(names)}. {fix}")
