"""These tests run llama.cpp's own programs, and never its server."""

import shutil
from importlib.util import find_spec

import pytest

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


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    from bases import Bases

    return Bases(tmp_path_factory.mktemp("bases"))


@pytest.fixture
def tunes(tmp_path, text):
    from bases import FineTunes

    return FineTunes(tmp_path, text, "torch")
