"""These tests run llama.cpp's own programs, and never its server."""

import shutil
from importlib.util import find_spec

from support import SkippedModule

PROGRAMS = ("llama-results", "llama-completion", "llama-tokenize", "llama-quantize")
MISSING = [name for name in PROGRAMS if not shutil.which(name)]
MISSING += [name for name in ("torch", "transformers", "gguf") if not find_spec(name)]


def pytest_pycollect_makemodule(module_path, parent):
    reason = (
        "needs the torch and hf extras, and llama.cpp: micromamba create -p DIR -c conda-forge llama.cpp; "
        f"missing: {', '.join(MISSING)}"
    )
    return SkippedModule.because(reason, module_path, parent) if MISSING else None
