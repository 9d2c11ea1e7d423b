from importlib.util import find_spec

from support import SkippedModule
from unified_trainer.plugins.backends import all_backends

MISSING = [name for backend in all_backends().values() for name in backend.missing()]
MISSING += [name for name in ("transformers", "tensorboard", "wandb") if not find_spec(name)]


def pytest_pycollect_makemodule(module_path, parent):
    reason = f"needs the `all` extra; missing: {', '.join(MISSING)}"
    return SkippedModule.because(reason, module_path, parent) if MISSING else None
