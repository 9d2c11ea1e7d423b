from importlib.util import find_spec

import pytest

from support import SkippedModule
from unified_trainer.kernels.wkv7 import log_once


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("torch") else SkippedModule.because("needs the torch extra", module_path, parent)


@pytest.fixture
def fresh_choice(monkeypatch):
    """The choice of a path is made anew, with whatever the test has changed, and forgotten afterwards."""
    from unified_trainer_torch.kernels import native, wkv7_operator

    caches = (wkv7_operator._choose, log_once, native.cpu_kernels)
    for cache in caches:
        cache.cache_clear()
    yield wkv7_operator
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def path(request, monkeypatch):
    """Makes `wkv7` take the path that the test is parametrised with."""
    from kernel_paths import cuda_on_the_cpu
    from unified_trainer_torch.kernels import wkv7_operator, wkv7_paths

    monkeypatch.setitem(wkv7_paths.KERNELS, "cuda", cuda_on_the_cpu)
    monkeypatch.setattr(wkv7_operator, "kernel_paths", lambda device, dtype: ["triton", "cuda", "cpu"])
    monkeypatch.setenv("UNIFIED_TRAINER_WKV7", request.param)
    return request.param
