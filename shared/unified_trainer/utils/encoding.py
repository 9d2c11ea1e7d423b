"""Text as people save it: with a byte-order mark, in UTF-16, with any line ends, compressed."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unified_trainer.utils.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED = {".gz": gzip.open, ".gzip": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}

_CHUNK_BYTES = 1 << 20
_MARKS = (  # The mark of UTF-32 starts with that of UTF-16, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


class DecodedFile:
    """Yields a file's text in chunks, with LF line ends. A byte-order mark overrules `encoding`.

    After a pass, `changes` says how the text differs from the file's bytes. `fix` ends the message
    about a file that cannot be decoded.
    """

    def __init__(self, path: Path, *, encoding: str = "utf-8", fix: str = "Save it as UTF-8.") -> None:
        self._path = path
        self._fix = fix
        self.changes: list[str] = []
        self.done = 0
        """The bytes of the file that a pass has read."""
        with self._opened() as (file, _):
            head = file.read(4096)
        named = codecs.lookup(encoding).name
        self._codec = next((codec for mark, codec in _MARKS if head.startswith(mark)), named)
        if self._codec == "utf-8" and head.count(0) > len(head) // 4:
            raise InputError(f"{path} is full of zero bytes: it is binary, or UTF-16 without a mark. {fix}")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        decompress: Any = COMPRESSED.get(self._path.suffix.lower())
        with self._path.open("rb") as stored:
            try:
                yield decompress(stored) if decompress else stored, stored
            except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
                raise InputError(
                    f"{self._path} cannot be decompressed: {error}. Copy or download it again."
                ) from None

    def __iter__(self) -> Iterator[str]:
        characters = codecs.getincrementaldecoder(self._codec)()
        lines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        with self._opened() as (file, stored):
            while chunk := file.read(_CHUNK_BYTES):
                self.done = stored.tell()
                try:
                    text = lines.decode(characters.decode(chunk))
                except UnicodeError as error:
                    if isinstance(error, UnicodeDecodeError):
                        line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                    name = self._codec.removesuffix("-sig").upper()
                    raise InputError(f"{self._path}, line {line}: not valid {name}. {self._fix}") from None
                line += text.count("\n")
                yield text
        yield lines.decode("", final=True)
        found = {
            "decompressed it": self._path.suffix.lower() in COMPRESSED,
            "dropped the byte-order mark": self._codec == "utf-8-sig",
            f"converted {self._codec.upper()} to UTF-8": not self._codec.startswith("utf-8"),
            "made the line ends LF": lines.newlines not in (None, "\n"),
            "dropped a cut-off last character": bool(characters.getstate()[0]),
        }
        self.changes = [change for change, happened in found.items() if happened]
