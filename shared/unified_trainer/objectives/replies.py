"""Batches in which each row has several replies to one prompt: a pair, or completions of a group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.objective import TOKEN_WEIGHTS
from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine
from unified_trainer.engine.targets import coarse_width, share_prefixes, with_lookback, with_width


class Row(NamedTuple):
    replies: Sequence[Segment]
    """The replies, each after its own copy of the prompt. They get the segment ids 1, 2, and so on."""
    of_targets: Mapping[str, Array] = {}
    """Fields with a value for each target, in order. They become [rows, tokens]."""
    of_row: Mapping[str, Array] = {}
    """Fields that become [rows, ...]."""


def target_count(reply: Segment) -> int:
    assert reply.trained is not None
    return int(np.count_nonzero(reply.trained[1:]))


@dataclass(frozen=True)
class ReplyBatcher:
    """Divides rows among micro-batches and devices. Each process gives it all rows, so that shapes agree."""

    rows_per_device: int
    shares_prompts: bool
    """True if the model can read one copy of a row's prompt for all its replies."""
    assignment: DeviceAssignment = SINGLE_DEVICE

    def batches(self, rows: Sequence[Row]) -> Iterator[Batch]:
        """Yield this process's micro-batches."""
        return (batch for _, batch in self._placed(rows))

    def token_values(self, engine: LanguageEngine, rows: Sequence[Row]) -> Iterator[tuple[int, list[Array]]]:
        """Yield the index of each of this process's rows, with the values of each reply's targets."""
        for indices, batch in self._placed(rows):
            values, has_target = engine.token_values(batch), batch["labels"] != NO_TARGET
            for at, index in enumerate(indices):
                ends = np.cumsum([target_count(reply) for reply in rows[index].replies])
                yield index, np.split(values[at][has_target[at]], ends[:-1])

    def _placed(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Batch]]:
        """Yield each micro-batch with the indices of its rows. Rows of like length go together."""
        own = self.assignment
        order = sorted(range(len(rows)), key=lambda at: -sum(len(one.tokens) for one in rows[at].replies))
        spans, size = replace(own, first=0, local=own.devices).micro_batches(len(rows), self.rows_per_device)
        local = slice(own.first * size // own.devices, (own.first + own.local) * size // own.devices)
        for span in spans:
            batch = self._collate([rows[index] for index in order[span]], size)
            yield order[span][local], {name: array[local] for name, array in batch.items()}

    def _collate(self, rows: Sequence[Row], size: int) -> Batch:
        length = max(sum(len(reply.tokens) - 1 for reply in row.replies) for row in rows)
        batch = collate_rows([row.replies for row in rows], size, coarse_width(length), isolated=True)
        if self.shares_prompts:
            batch = share_prefixes(batch, shortest=1)
        used = np.flatnonzero((batch["labels"] != NO_TARGET).any(0))
        batch = with_lookback(with_width(batch, coarse_width(int(used.max(initial=0)) + 1)))
        has_target = batch["labels"] != NO_TARGET
        fields: dict[str, Any] = {TOKEN_WEIGHTS: has_target.astype(np.float32)}
        for name in rows[0].of_targets:
            fields[name] = np.zeros(has_target.shape, np.float32)
            fields[name][has_target] = np.concatenate([row.of_targets[name] for row in rows])
        for name, first in rows[0].of_row.items():
            fields[name] = np.zeros((size, *first.shape), np.float32)
            fields[name][: len(rows)] = [row.of_row[name] for row in rows]
        return batch | fields
