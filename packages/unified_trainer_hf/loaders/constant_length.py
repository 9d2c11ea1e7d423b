"""`ConstantLengthDataset`. Importing this imports torch if it is installed, for its base class."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from unified_trainer.data.packing.constant_length import WindowPosition
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.feed import ResumableBatches, Shard, process_group
from unified_trainer_hf.loaders.windows import DatasetWindows

try:
    import torch
except ModuleNotFoundError:
    torch = None  # type: ignore[assignment]

if TYPE_CHECKING:
    _Base = torch.utils.data.IterableDataset[Arrays]
else:
    _Base = torch.utils.data.IterableDataset if torch else object


class ConstantLengthDataset(ResumableBatches, _Base):
    """Windows of `seq_length` tokens of joined documents. It needs no torch, and also fits a `DataLoader`.

    A window has the NumPy arrays `input_ids`, `targets`, which run one token ahead, and on request
    `cu_seqlens`.
    """

    def __init__(
        self,
        tokenizer: Any,
        dataset: Any,
        infinite: bool = False,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        chars_per_token: float = 3.6,
        content_field: str = "content",
        fim_rate: float = 0.5,
        fim_spm_rate: float = 0.5,
        seed: int = 0,
        label_shift: bool = True,
        max_sample_length: int | None = None,
        tokens_field: str = "token_ids",
        source_datasets_to_discard: Iterable[str] | None = (),
        bos_rate: float = 1.0,
        return_cu_seqlens: bool = False,
        seqlen_cap: int | None = None,
    ) -> None:
        super().__init__(DatasetWindows(tokenizer, dataset, WindowOptions.from_arguments(locals())), None)
        self._parent_shard: Shard | None = None
        # Whether a DataLoader's workers have read on from the state, and the seed of that iteration.
        self._worker_state: Any = torch.zeros(2, dtype=torch.int64).share_memory_() if torch else [False, 0]

    def __iter__(self) -> Iterator[Arrays]:
        worker = torch.utils.data.get_worker_info() if torch else None
        if worker is None:
            if self._was_read_by_workers:
                self._start = WindowPosition()
            self._worker_state[0] = False
            return super().__iter__()
        seed = worker.seed - worker.id
        if not self._was_read_by_workers:
            self._worker_state[1] = seed
            self._worker_state[0] = True
        elif self._worker_state[1] != seed:  # A loaded state is for one iteration only.
            self._start = WindowPosition()
        return self._worker_windows(super().__iter__(), worker.id, worker.num_workers)

    @staticmethod
    def _worker_windows(windows: Iterator[Arrays], index: int, count: int) -> Iterator[Arrays]:
        """Read one window for each worker before yielding, so that any worker's state fits all of them."""
        while group := list(itertools.islice(windows, count)):
            yield from group[index : index + 1]

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON values. The process that owns a `DataLoader` with workers cannot give them."""
        if self._was_read_by_workers and not torch.utils.data.get_worker_info():
            raise InputError(
                "A DataLoader's workers have read this data set, so its position is unknown here. Set "
                "`num_workers=0`, or use `create_train_dataloader`, which has workers and a state."
            )
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._worker_state[0] = False

    @property
    def _was_read_by_workers(self) -> bool:
        return bool(self._worker_state[0])

    def __getstate__(self) -> dict[str, Any]:
        """Add the shard, since a worker that is spawned has no process group to ask."""
        return vars(self) | {"_parent_shard": self._shard()}

    def _shard(self) -> Shard:
        if self._parent_shard and torch and torch.utils.data.get_worker_info() and not process_group():
            return self._parent_shard
        return super()._shard()
