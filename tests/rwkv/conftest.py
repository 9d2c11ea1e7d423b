from importlib.util import find_spec

import pytest

from support import SkippedModule


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("torch") else SkippedModule.because("needs the torch extra", module_path, parent)


@pytest.fixture
def fresh_choice(monkeypatch):
    """The choice of a path is made anew, with whatever the test has changed, and forgotten afterwards."""
    from unified_trainer_torch.kernels import native
    from unified_trainer_torch.rwkv import paths

    caches = (paths._choose, paths._log_once, native.cpu_kernels)
    for cache in caches:
        cache.cache_clear()
    yield paths
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def path(request, monkeypatch):
    """Makes `wkv7` take the path that the test is parametrised with."""
    from kernel_paths import cuda_on_the_cpu
    from unified_trainer_torch.kernels import wkv7_paths
    from unified_trainer_torch.rwkv import paths

    monkeypatch.setitem(wkv7_paths.KERNELS, "cuda", cuda_on_the_cpu)
    monkeypatch.setattr(paths, "kernel_paths", lambda device, dtype: ["triton", "cuda", "cpu"])
    monkeypatch.setenv("UNIFIED_TRAINER_WKV7", request.param)
    return request.param
