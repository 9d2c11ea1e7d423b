"""What this package offers the core. Importing this imports no framework."""

from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend

BACKEND = Backend(
    "torch",
    "unified_trainer_torch.backend",
    requires=("torch",),
    preference=lambda: 30,
    runs_transformers=True,
    sharded_optimizers=("adamw", "sgd"),
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.jobs.compress import CompressorPlugin
    from unified_trainer.model_io.rwkv_file import PthPlugin
    from unified_trainer.model_io.transformers_model import TransformersPlugin
    from unified_trainer.plugins.backends import TransformersBackendModule
    from unified_trainer_torch import backend, pth
    from unified_trainer_torch.rwkv.compressor import coder
    from unified_trainer_torch.transformers_model import loading

    _backend: TransformersBackendModule = backend
    _pth: PthPlugin = pth
    _compressor: CompressorPlugin = coder
    _transformers: TransformersPlugin = loading
