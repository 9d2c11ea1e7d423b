"""Text as people save it: with a byte-order mark, in UTF-16, with any line ends, compressed."""

import codecs
import gzip
import io
import itertools
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import webencodings

from unified_trainer.utils.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".gzip": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}

_CHUNK_BYTES = 1 << 20


def is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def is_utf32(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-32")


def read_text(path: Path) -> str:
    """Return the text of a small file of settings, such as a config or a template."""
    text = "".join(DecodedFile(path))
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is no text. Save it as UTF-8.")
    return text


@dataclass
class DecodedFile:
    """A file's text in chunks, with LF line ends. The mark of UTF-8 or UTF-16 overrules `encoding`."""

    path: Path
    encoding: str = "utf-8"
    fix: str = "Save it as UTF-8."
    """The end of the message about a file that cannot be decoded."""
    bytes_read: int = field(default=0, init=False)

    def __iter__(self) -> Iterator[str]:
        codec = codecs.lookup(self.encoding)
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        try:
            for text in map(newlines.decode, self._decode(codec)):
                line += text.count("\n")
                yield text
        except UnicodeError as error:
            problem = codec.name.upper()
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                name = codec.name if error.encoding == "charmap" else error.encoding
                problem = f"{name.upper()} ({error.reason})"
            raise InputError(f"{self.path}, line {line}: not valid {problem}. {self.fix}") from None
        yield newlines.decode("", final=True)

    def _decode(self, codec: codecs.CodecInfo) -> Iterator[str]:
        if is_utf32(codec.name):  # The web has no UTF-32, so `webencodings` would take its mark for UTF-16's.
            texts = codecs.iterdecode(self._read(), codec.name)
            return itertools.chain([next(texts, "").removeprefix("\ufeff")], texts)
        return webencodings.iter_decode(self._read(), webencodings.Encoding(codec.name, codec), "strict")[0]

    def _read(self) -> Iterator[bytes]:
        decompress = COMPRESSED.get(self.path.suffix.lower())
        with self.path.open("rb") as stored:
            file = decompress(stored) if decompress else stored
            try:
                while chunk := file.read(_CHUNK_BYTES):
                    self.bytes_read = stored.tell()
                    yield chunk
            except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
                fix = "Copy or download it again."
                raise InputError(f"{self.path} cannot be decompressed: {error}. {fix}") from None
