"""Each `*_dataloader` function is its `*_batches` twin, with torch tensors from a `DataLoader`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from unified_trainer.utils.errors import install_command
from unified_trainer_hf.loaders.batches import ValidationBatches
from unified_trainer_hf.loaders.chat_batches import prepare_automodel_text_validation_batches
from unified_trainer_hf.loaders.feed import ResumableBatches, create_train_batches
from unified_trainer_hf.loaders.image_batches import prepare_multimodal_validation_batches
from unified_trainer_hf.loaders.prepared import prepare_validation_batches
from unified_trainer_hf.loaders.validation import create_validation_batches

P = ParamSpec("P")


def _with_torch(twin: Callable[P, ResumableBatches | ValidationBatches]) -> Callable[P, Any]:
    name = twin.__name__.replace("_batches", "_dataloader")

    @functools.wraps(twin)
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            from unified_trainer_hf.loaders.torch_loaders import to_dataloader
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"`{name}` needs torch. Run {install_command('hf,torch')}, or call `{twin.__name__}`, which "
                "gives NumPy arrays.",
                name=error.name,
            ) from error
        return to_dataloader(twin(*args, **kwargs))

    function.__name__ = function.__qualname__ = name
    function.__module__ = __name__
    function.__doc__ = f"{twin.__doc__}\n\nThe batches are torch tensors, from a `DataLoader`."
    vars(function)["__signature__"] = inspect.signature(twin).replace(return_annotation="DataLoader")
    return function


create_train_dataloader = _with_torch(create_train_batches)
create_validation_dataloader = _with_torch(create_validation_batches)
prepare_validation_dataloader = _with_torch(prepare_validation_batches)
prepare_automodel_text_validation_dataloader = _with_torch(prepare_automodel_text_validation_batches)
prepare_multimodal_validation_dataloader = _with_torch(prepare_multimodal_validation_batches)
