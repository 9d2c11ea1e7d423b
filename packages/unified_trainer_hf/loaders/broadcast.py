"""Builds arrays on an `Accelerator`'s main process and hands them to the others."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_trainer.utils.errors import InputError, RunError
from unified_trainer_hf.loaders.batches import Arrays


def build_on_main_process(accelerator: Any, build: Callable[[], Arrays]) -> Arrays:
    """Return what `build` gives on the main process. If it fails, all raise, so that none is left waiting."""
    if accelerator is None or accelerator.num_processes == 1:
        return build()
    if not accelerator.is_main_process:
        arrays = _broadcast(accelerator, {})
        if "error" in arrays:
            kind = InputError if arrays["bad_input"] else RunError
            raise kind(f"The main process could not build the validation data: {arrays['error']}")
        return arrays
    try:
        arrays = build()
    except Exception as error:
        _broadcast(accelerator, {"error": str(error), "bad_input": isinstance(error, ValueError)})
        raise
    return _broadcast(accelerator, arrays)


def _broadcast(accelerator: Any, arrays: Arrays) -> Arrays:
    """Send the main process's arrays to all, as bytes in a tensor, since objects would be pickled."""
    import torch
    from accelerate.utils import broadcast

    file = io.BytesIO()
    np.savez(file, **arrays)
    size = int(broadcast(torch.tensor([file.tell()], device=accelerator.device)))
    if accelerator.is_main_process:
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    else:
        data = torch.empty(size, dtype=torch.uint8)
    received = broadcast(data.to(accelerator.device)).cpu().numpy()
    return dict(np.load(io.BytesIO(received.tobytes()), allow_pickle=False))
