"""What this package offers the core. Importing this imports no framework."""

import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import install_command
from unified_trainer.utils.hardware import Accelerator
from unified_trainer.utils.installation import pip_command

_CUDA_ON_PYPI = 13
"""The major version of CUDA that PyPI's torch for Linux is built for."""


def _cuda_of_build() -> int:
    """Return the major version of CUDA that the installed torch is built for, or 0, without importing it."""
    spec = find_spec("torch")
    with suppress(OSError):
        source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        if found := re.search(r"^cuda\b.*= ['\"](\d+)", source, re.MULTILINE):
            return int(found[1])
    return 0


def obstacle(accelerator: Accelerator) -> str | None:
    if accelerator.kind == "TPU":
        return "only JAX can. Choose jax"
    if accelerator.kind == "Apple GPU":
        return None
    built, driver = _cuda_of_build(), accelerator.cuda
    another = f"replace torch with a build for CUDA {driver} from https://pytorch.org/get-started"
    if built > driver:
        problem = f"torch is built for CUDA {built}, but the driver runs only CUDA {driver}"
        return f"{problem}. Update the driver, or {another}"
    if built:
        return None
    if sys.platform != "linux" or driver < _CUDA_ON_PYPI:
        return f"torch is built without CUDA, so {another}"
    removal = pip_command("uninstall", "torch")
    return f"torch is built without CUDA. Run `{removal}` and then {install_command('torch')}"


BACKEND = Backend(
    "torch",
    "unified_trainer_torch.backend",
    requires=("torch",),
    preference=lambda: 30,
    obstacle=obstacle,
    runs_transformers=True,
    sharded_optimizers=("adamw", "sgd"),
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.jobs.compress import CompressorPlugin
    from unified_trainer.model_io.tensor_file import PthPlugin
    from unified_trainer.model_io.transformers_model import TransformersPlugin
    from unified_trainer.plugins.backends import TransformersBackendModule
    from unified_trainer_torch import backend, pth
    from unified_trainer_torch.rwkv.compressor import coder
    from unified_trainer_torch.transformers_model import loading

    _backend: TransformersBackendModule = backend
    _pth: PthPlugin = pth
    _compressor: CompressorPlugin = coder
    _transformers: TransformersPlugin = loading
