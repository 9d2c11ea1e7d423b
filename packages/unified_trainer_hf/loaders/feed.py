"""Shares windows out among ranks, and says how far they have been read."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import whole
from unified_trainer_hf.loaders.encoding import Run
from unified_trainer_hf.loaders.ranks import Shard, is_read_by_accelerate, process_group
from unified_trainer_hf.loaders.windows import Arrays, Place

STATE_VERSION = 1


class Source(Protocol):
    counts: Counter[str]
    shards_by_default: bool
    """Whether it is training data that all ranks read alike."""

    @property
    def settings(self) -> dict[str, Any]: ...

    def read(self, place: Place) -> Iterator[tuple[Arrays, Place]]: ...


class Feed:
    """Batches, or single windows if `batch_size` is None. An iteration starts at the beginning, unless a
    state has been loaded since the last one."""

    def __init__(self, source: Source, batch_size: int | None) -> None:
        self._source, self._batch_size = source, batch_size
        self._start = self._place = Place()
        self._chosen: Shard | None = None

    @property
    def counts(self) -> Counter[str]:
        """Of the rows read so far, those `discarded`, `empty` or `cut`, and the windows `left_over`."""
        return self._source.counts

    def shard(self, rank: int, world_size: int) -> Self:
        """Serve every `world_size`-th batch. All ranks get equally many.

        Without this call, endless batches follow `torch.distributed`. `shard(0, 1)` gives each rank all.
        """
        if whole("rank", rank, 0) >= whole("world_size", world_size):
            raise InputError(f"`rank` is {rank}. Give one below `world_size`, which is {world_size}.")
        self._chosen = Shard(rank, world_size)
        return self

    def _shard(self) -> Shard:
        """Decide on the shard as an iteration starts, since a process group may begin after the loader."""
        group = process_group()
        default = group if group and self._source.shards_by_default else Shard()
        shard = self._chosen or default
        return Shard() if shard == group and is_read_by_accelerate() else shard

    def __iter__(self) -> Iterator[Arrays]:
        self._place, self._start = self._start, Place()
        return self._steps(self._source.read(self._place), self._shard())

    def _steps(self, windows: Iterator[tuple[Arrays, Place]], shard: Shard) -> Iterator[Arrays]:
        size = self._batch_size or 1
        total = size * shard.world_size
        while len(step := list(itertools.islice(windows, total))) == total:
            own, self._place = [window for window, _ in step[shard.rank * size :][:size]], step[-1][1]
            yield {key: np.stack([one[key] for one in own]) for key in own[0]} if self._batch_size else own[0]
        self.counts["left_over"] += len(step)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values. All ranks have the same, and it holds at another batch size or world size."""
        epoch, row, window, tail = self._place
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
            raise InputError(
                f"The state has version {state['version']!r}, and this release reads {STATE_VERSION}. "
                "Upgrade unified-trainer."
            )
        try:
            saved = dict(state["settings"])
            epoch, row, window = (whole(key, state[key], 0) for key in ("epoch", "row", "window"))
            tail = Run(*(np.fromiter(state[key], np.int64) for key in ("tail_tokens", "tail_ends")))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The state is not whole: {error!r}. Give what `state_dict` returned.") from None
        for key, value in self._source.settings.items():
            if saved.get(key) != value:
                raise InputError(
                    f"The state was saved with `{key}` {saved.get(key)!r}, and it is {value!r} now. Change "
                    "it back, or start without the state."
                )
        self._start = self._place = Place(epoch, row, window, tail)
