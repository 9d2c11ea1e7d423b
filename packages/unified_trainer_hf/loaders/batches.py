"""Batches as the loaders give them: a fixed set, of examples that are padded or packed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe

Arrays = dict[str, Any]


@dataclass(eq=False, repr=False)
class ValidationBatches:
    """A validation set. The last batch may be short, and each is made anew, so it may be changed."""

    rows: Any
    batch_size: int
    collate: Callable[[Any], Arrays]
    counts: Counter[str] = field(default_factory=Counter)
    """The number of examples that were skipped or cut, by reason."""

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __getitem__(self, index: int) -> Arrays:
        start = range(len(self))[index] * self.batch_size
        return self.collate(self.rows[start : start + self.batch_size])

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.__getitem__, range(len(self)))


def pad_id(tokenizer: Any) -> int:
    for pad in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if pad is not None:
            return pad
    raise InputError("The tokenizer has no token to pad with. Set its `pad_token` or its `eos_token`.")


def padded_batch(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    """Return a batch of one example in each row. The mask follows from its length, as padding may be EOS."""
    batch = _int64_batch(rows, length, pad)
    del batch["position_ids"]
    batch["attention_mask"] = batch.pop("segment_ids")
    return batch


def packed_batch(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    """Return a batch of several examples in each row, with their bounds as FlashAttention takes them."""
    batch = _int64_batch(rows, length, pad)
    segments = batch["segment_ids"]
    cuts = np.append(np.flatnonzero(np.diff(segments, prepend=-1)), segments.size).astype(np.int32)
    longest = int(np.diff(cuts).max())
    return batch | {
        "_packed_seq_ids": segments.copy(),
        "cu_seq_lens_q": cuts,
        "cu_seq_lens_k": cuts.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _int64_batch(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    batch = collate_rows(rows, len(rows), length, isolated=True, pad=pad)
    return {key: np.asarray(value, np.int64) for key, value in batch.items()}


def create_padded_tensor(tensor: Any, desired_shape: Sequence[int], padding_value: float = 0) -> Any:
    """Pad a torch tensor or a NumPy array at the end of each axis. At an equal shape, return it as it is."""
    if not (isinstance(tensor, np.ndarray) or hasattr(tensor, "new_full")):
        raise InputError(f"`tensor` is {describe(tensor)}. Give a torch tensor or a NumPy array.")
    shape, desired = tuple(tensor.shape), tuple(desired_shape)
    if len(shape) != len(desired) or any(new < old for old, new in zip(shape, desired, strict=True)):
        fix = "Give as many axes, none of them shorter."
        raise InputError(f"`desired_shape` is {desired}, and the tensor's is {shape}. {fix}")
    if shape == desired:
        return tensor
    if isinstance(tensor, np.ndarray):
        result = np.full(desired, padding_value, tensor.dtype)
    else:
        result = tensor.new_full(desired, padding_value)
    result[tuple(map(slice, shape))] = tensor
    return result
