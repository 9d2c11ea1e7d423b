"""Where what can be made again is kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path

CACHE_SWITCH = "UNIFIED_TRAINER_CACHE"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_SWITCH) or user_cache_path("unified-trainer"))
