"""The command `doctor`, which describes this machine's backends."""

import os
import platform
from importlib.util import find_spec

from unified_trainer.plugins.backends import Backend, all_backends, installed_backends
from unified_trainer.utils import installation
from unified_trainer.utils.errors import install_command
from unified_trainer.utils.terminal import show

_EXTRAS = {"transformers": "hf", "matplotlib": "report", "s3fs": "s3"}
"""The extras that are not named after their module."""


def doctor_command() -> None:
    """Show the backends, devices and kernels in use, and how to add what is missing."""
    # JAX would take most of a GPU's memory, from the other backends and from any run that uses it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    system = platform.platform()
    show(f"unified-trainer {installation.version()}, Python {platform.python_version()} on {system}")
    for name, backend in all_backends().items():
        show(f"\n{name}: {_report(backend)}")
    show()
    for module in ("transformers", "tensorboard", "wandb", "rwkv", "matplotlib", "s3fs", "xgboost"):
        fix = install_command(_EXTRAS.get(module, module))
        show(f"{module}: installed" if find_spec(module) else f"{module}: not installed. Run {fix}.")
    if installed := installed_backends():
        show(f"\n`backend: auto` starts a new run on {installed[0].name}.")


def _report(backend: Backend) -> str:
    if backend.missing():
        return f"not installed. Run {install_command(backend.extra())}."
    try:
        facts = backend.load().describe() | backend.load().describe_kernels()
        unused = backend.unused_accelerator()
    except Exception as error:  # A framework with a broken driver can raise anything.
        return f"broken. {error}" + (f"\n  {cause}" if (cause := backend.known_obstacle()) else "")
    lines = [f"{name}: {value}" for name, value in facts.items()]
    if unused:
        lines.append(unused)
    return "\n  ".join(["ready", *lines])
