from importlib.util import find_spec

import pytest

from unified_trainer.backends import all_backends

MISSING = [name for backend in all_backends().values() for name in backend.missing()]
MISSING += [name for name in ("transformers", "tensorboard", "wandb") if not find_spec(name)]


class Skipped(pytest.Module):
    def collect(self):
        pytest.skip(f"needs the `all` extra; missing: {', '.join(MISSING)}")


def pytest_pycollect_makemodule(module_path, parent):
    return Skipped.from_parent(parent, path=module_path) if MISSING else None
