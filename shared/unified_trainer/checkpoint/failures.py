"""Turns the failed writes of a run into errors that say what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.utils.errors import disk_failure


@contextmanager
def reporting_failed_save(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise disk_failure(f"save {path}", error) from error


@contextmanager
def reporting_failed_logs(folder: Path) -> Iterator[None]:
    """Report a full or failing disk. Any other `OSError` may be a user's own, and passes through."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        raise disk_failure(f"write {error.filename or f'the metrics in {folder}'}", error.strerror) from error
