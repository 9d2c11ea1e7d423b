"""The cache folder, which holds only what can be made again."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger(__name__)

CACHE_ENV = "UNIFIED_TRAINER_CACHE"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_ENV) or user_cache_path("unified-trainer"))


def compile_cache_dir(framework: str) -> Path | None:
    """Return a folder for a framework's compilation cache, or None if it cannot be written."""
    folder = cache_folder() / "compiled" / framework
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    log.warning("Cannot keep compiled programs in %s. Set %s to another folder.", folder, CACHE_ENV)
    return None
