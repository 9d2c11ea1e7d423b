"""Builds arrays on an `Accelerator`'s main process and hands them to the others."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_trainer.utils.errors import InputError, RunError
from unified_trainer_hf.loaders.windows import Arrays


def from_the_main_process(accelerator: Any, build: Callable[[], Arrays]) -> Arrays:
    """If it fails there, all processes raise, so that none is left waiting."""
    if accelerator is None or accelerator.num_processes == 1:
        return build()
    if not accelerator.is_main_process:
        arrays = _exchange(accelerator, {})
        if "error" in arrays:
            kind = InputError if arrays["bad_input"] else RunError
            raise kind(f"The main process could not build the validation data: {arrays['error']}")
        return arrays
    try:
        arrays = build()
    except Exception as error:
        _exchange(accelerator, {"error": str(error), "bad_input": isinstance(error, ValueError)})
        raise
    return _exchange(accelerator, arrays)


def _exchange(accelerator: Any, arrays: Arrays) -> Arrays:
    """As bytes in a tensor, since objects would be pickled."""
    import torch
    from accelerate.utils import broadcast

    np.savez(file := io.BytesIO(), **arrays)
    size = int(broadcast(torch.tensor([file.tell()], device=accelerator.device)))
    if accelerator.is_main_process:
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    else:
        data = torch.empty(size, dtype=torch.uint8)
    received = broadcast(data.to(accelerator.device)).cpu().numpy()
    return dict(np.load(io.BytesIO(received.tobytes()), allow_pickle=False))
