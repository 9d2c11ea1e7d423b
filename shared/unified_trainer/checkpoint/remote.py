"""The files at a mirror's URL, in a folder or in a bucket."""

import io
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from unified_trainer.utils.errors import InputError, install_command


class RemoteFolder:
    """Reads, writes and removes files by their names below the URL, and never looks above it."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            import fsspec
            from fsspec.implementations.local import LocalFileSystem

            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"`checkpoint.mirror` is {url}, which cannot be opened: {error}. Check it. For S3, run "
                f"{install_command('s3')}."
            ) from None
        if set(self._root) & set("*?["):
            raise InputError(
                f"`checkpoint.mirror` is {url}, but a store reads *, ? and [ as patterns, and might "
                "remove other files. Name a place without them."
            )
        self.local_path = Path(self._root) if isinstance(self._files, LocalFileSystem) else None
        if self.local_path and re.match(r"\w\w+:/(?!/)", url) and not url.startswith("file:"):
            raise InputError(f"`checkpoint.mirror` is {url}, which would be a local folder. A URL has `://`.")
        if self.local_path and self.local_path.is_file():
            raise InputError(f"`checkpoint.mirror` is {url}, which is a file. Name a folder.")
        self.in_bucket = not (self.local_path or self._root.startswith("/"))
        """True for a bucket: it has no real folders, `makedirs` would create it, and writes are atomic."""

    def names(self, folder: str = "") -> set[str]:
        """Return the names directly in a folder, or none if it is missing."""
        with suppress(FileNotFoundError):
            return {PurePosixPath(path).name for path in self._files.ls(self._path(folder), detail=False)}
        return set()

    def all_files(self) -> list[str]:
        """Return the names of all files, at any depth. A bucket lists 1,000 for each request."""
        return [path.removeprefix(self._path("")).lstrip("/") for path in self._files.find(self._root)]

    def check_bucket_exists(self) -> None:
        if not self.in_bucket:
            return
        bucket = self._root.partition("/")[0]
        try:
            self._files.info(bucket)
        except FileNotFoundError:
            raise InputError(
                f"`checkpoint.mirror` is {self.url}, but there is no bucket named {bucket}. Correct the "
                "name, or create the bucket."
            ) from None
        except OSError:
            pass  # Keys that are limited to a prefix may not ask about the bucket itself.

    def exists(self, name: str) -> bool:
        return bool(self._files.exists(self._path(name)))

    def read(self, name: str) -> bytes:
        """Return a file's content, which is empty if the file is missing."""
        with suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(name)))
        return b""

    def download(self, name: str, target: Path) -> None:
        self._files.get_file(self._path(name), str(target))

    def write(self, name: str, source: IO[bytes]) -> None:
        if not self.in_bucket:
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        with self._files.open(self._path(name), "wb") as target:
            shutil.copyfileobj(source, target, 1 << 22)

    def write_atomically(self, name: str, source: IO[bytes] | bytes) -> None:
        """Write a file so that no reader sees a part of it."""
        source = io.BytesIO(source) if isinstance(source, bytes) else source
        if self.in_bucket:
            self.write(name, source)
            return
        path = PurePosixPath(name)
        scratch = str(path.with_name(f".{path.name}.partial"))
        self.write(scratch, source)
        self.rename(scratch, name)

    def rename(self, name: str, new_name: str) -> None:
        """Rename a file. In a bucket `mv` would delete in bulk, which keys for a prefix may not do."""
        if self.in_bucket:
            self._files.cp_file(self._path(name), self._path(new_name))
            self._files.rm_file(self._path(name))
        else:
            self._files.mv(self._path(name), self._path(new_name))

    def remove(self, names: Iterable[str]) -> None:
        """Remove these files in order, and then the folders that this has left empty."""
        names = list(names)
        for name in names:
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))
        if not self.in_bucket:
            folders = {str(folder) for name in names for folder in PurePosixPath(name).parents[:-1]}
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):
                    self._files.rmdir(self._path(folder))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")
