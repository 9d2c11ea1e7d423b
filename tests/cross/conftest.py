from importlib.util import find_spec

import pytest

from support import SkippedModule
from unified_trainer.plugins.backends import all_backends

MISSING = [name for backend in all_backends().values() for name in backend.missing()]
MISSING += [name for name in ("transformers", "tensorboard", "wandb") if not find_spec(name)]


def pytest_pycollect_makemodule(module_path, parent):
    reason = f"needs the `all` extra; missing: {', '.join(MISSING)}"
    return SkippedModule.because(reason, module_path, parent) if MISSING else None


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    from bases import Bases

    return Bases(tmp_path_factory.mktemp("bases"))


@pytest.fixture
def tunes(tmp_path, text):
    from bases import FineTunes

    return FineTunes(tmp_path, text, "torch")


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    from quantized_bases import QuantizedBases

    return QuantizedBases(tmp_path_factory.mktemp("quantized"))
