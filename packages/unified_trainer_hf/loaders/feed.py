"""Training batches of joined documents, which are divided among ranks and can be resumed."""

import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from unified_trainer.data.packing.constant_length import WindowPosition
from unified_trainer.data.tokenizing.documents import TokenBlock
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictCount, StrictInteger, StrictNonNegativeInt
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.sources import LoadDataset, load_from_disk_fn, open_split
from unified_trainer_hf.loaders.token_cache import TokenCache
from unified_trainer_hf.loaders.windows import DatasetWindows, WindowStream

STATE_VERSION = 1


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1


class ResumableBatches:
    """Batches, or single windows if `batch_size` is None.

    An iteration starts at the beginning, unless a state has been loaded since the last one.
    """

    def __init__(self, source: DatasetWindows | TokenCache, batch_size: int | None) -> None:
        self._source = source
        self._batch_size = batch_size
        self._start = self._position = WindowPosition()
        self._chosen_shard: Shard | None = None

    @property
    def counts(self) -> Counter[str]:
        """The rows so far that were `discarded`, `empty` or `cut`, and the windows `left_over`."""
        return self._source.counts

    def shard(self, rank: int, world_size: int) -> Self:
        """Serve every `world_size`-th batch. All ranks get equally many.

        Without this call, endless batches follow `torch.distributed`. `shard(0, 1)` gives each rank all.
        """
        check_value("rank", rank, StrictNonNegativeInt)
        check_value("world_size", world_size, StrictCount)
        if rank >= world_size:
            raise InputError(f"`rank` is {rank}. Give one below `world_size`, which is {world_size}.")
        self._chosen_shard = Shard(rank, world_size)
        return self

    def _shard(self) -> Shard:
        """Decide on the shard as an iteration starts, since a process group may begin after the loader."""
        group = process_group()
        default = group if group and self._source.shards_by_default else Shard()
        shard = self._chosen_shard or default
        return Shard() if shard == group and _is_read_by_accelerate() else shard

    def __iter__(self) -> Iterator[Arrays]:
        self._position, self._start = self._start, WindowPosition()
        return self._batches(self._source.read(self._position), self._shard())

    def _batches(self, windows: WindowStream, shard: Shard) -> Iterator[Arrays]:
        size = self._batch_size or 1
        total = size * shard.world_size
        while len(step := list(itertools.islice(windows, total))) == total:
            self._position = step[-1][1]
            rows = [window for window, _ in step[shard.rank * size :][:size]]
            if self._batch_size is None:
                yield rows[0]
            else:
                yield {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        self.counts["left_over"] += len(step)

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON values, which are the same on all ranks and hold at any batch or world size."""
        epoch, row, window, tail = self._position
        return {
            "version": STATE_VERSION,
            "settings": dict(self._source.settings),
            "epoch": epoch,
            "row": row,
            "window": window,
            "tail_tokens": tail.tokens.tolist(),
            "tail_ends": tail.ends.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            problem = f"The state has version {state['version']!r}, and this release reads {STATE_VERSION}"
            raise InputError(f"{problem}. Upgrade unified-trainer.")
        try:
            saved = dict(state["settings"])
            counters = ("epoch", "row", "window")
            epoch, row, window = (check_value(key, state[key], StrictNonNegativeInt) for key in counters)
            tokens, ends = (np.fromiter(state[key], np.int64) for key in ("tail_tokens", "tail_ends"))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The state is not whole: {error!r}. Give what `state_dict` returned.") from None
        for key, value in self._source.settings.items():
            if saved.get(key) != value:
                raise InputError(
                    f"The state was saved with `{key}` {saved.get(key)!r}, and it is {value!r} now. Change "
                    "it back, or start without the state."
                )
        self._start = self._position = WindowPosition(epoch, row, window, TokenBlock(tokens, ends))


def create_train_batches(
    seed: int,
    tokenizer: Any,
    block_size: int,
    dataset_path: Any,
    content_field: str,
    fim_rate: float,
    fim_spm_rate: float,
    micro_batch_size: int,
    load_dataset_fn: LoadDataset = load_from_disk_fn,
    dataset_name: str = "train",
    keep_in_memory: bool = False,
    shuffle_seed: int | None = None,
    source_datasets_to_discard: Iterable[str] | None = (),
    bos_rate: float = 1.0,
    num_workers: int = 0,
    packed_token_cache_path: str | Path | None = None,
) -> ResumableBatches:
    """Return endless batches of `input_ids` and of `targets`, which are already shifted.

    The result has `shard`, `state_dict` and `load_state_dict`.
    """
    size = check_value("micro_batch_size", micro_batch_size, StrictCount)
    length = check_value("block_size", block_size, StrictCount)
    if packed_token_cache_path:
        name, value = ("seed", seed) if shuffle_seed is None else ("shuffle_seed", shuffle_seed)
        order_seed = check_value(name, value, StrictInteger)
        return ResumableBatches(TokenCache(packed_token_cache_path, length, tokenizer, order_seed), size)
    options = WindowOptions.from_arguments(locals(), seq_length=length, infinite=True)
    data = open_split(dataset_path, dataset_name, content_field, load_dataset_fn, keep_in_memory)
    return ResumableBatches(DatasetWindows(tokenizer, data, options), size)


def process_group() -> Shard | None:
    """Return this process's rank in `torch.distributed`, or None if that has not been started."""
    group = sys.modules.get("torch.distributed")
    if group is None or not (group.is_available() and group.is_initialized()):
        return None
    return Shard(group.get_rank(), group.get_world_size())


def _is_read_by_accelerate() -> bool:
    """Tell whether a loader from `Accelerator.prepare`, which divides what it reads, is among the callers.

    `prepare` puts the data set into a new loader and leaves no mark on it, so only the call stack can tell.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame, _ in frames)
