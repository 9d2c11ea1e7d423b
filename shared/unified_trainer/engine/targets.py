"""Prepares a language model's batch for the loss: trims padding, shares prefixes, and gathers targets."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from unified_trainer.config.schema import Precision
from unified_trainer.engine.objective import is_for_objective
from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LossOutput
from unified_trainer.models.balancing import Documents
from unified_trainer.models.forward import Auxiliary
from unified_trainer.models.lookback import LOOKBACK_FIELDS, PLACES, PREDECESSORS, SPREAD
from unified_trainer.models.specs import Architecture

Document = tuple[Array, Array]
"""The tokens and the labels of a document."""

_TOKEN_FIELDS = ("input_ids", "labels", "position_ids", "segment_ids")

SHARED = -1
"""The segment id of a shared prefix, to which every document of its row attends."""
CONTINUES = "continues"
"""The field of a chunk of long rows that further targets follow. They need the state after all its tokens."""
_MIN_PREFIX = 8
_BUCKETS = 8
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 2**23, 2**27
_SMALLEST_CHUNK = 64
_PASS_TOKENS = 1024
"""The tokens that an accelerator computes in about the time that it takes to launch a pass."""


def chunk_size(vocab_size: int, precision: Precision, *, on_cpu: bool) -> int:
    """Return how many tokens' logits exist at one time. An accelerator needs more to be kept busy."""
    elements = _CPU_CHUNK_ELEMENTS if on_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    size = max(_SMALLEST_CHUNK, elements // vocab_size // 32 * 32)
    # A chunk's gradients are summed before the loss scale applies, so the sum must fit fp16 as it is.
    return min(size, 256 if precision == "fp16" else 4096)


def trimmed(batch: Batch, multiple: int) -> Batch:
    """Return the batch without the tokens after the last target of any row, which no loss depends on."""
    if CONTINUES in batch:
        return batch
    used = np.flatnonzero((batch["labels"] != NO_TARGET).any(0))
    return with_width(batch, _rounded_up(int(used.max(initial=0)) + 1, multiple))


def with_width(batch: Batch, length: int) -> Batch:
    """Return the batch with at most so many tokens in a row."""
    shape = batch["labels"].shape
    if length >= shape[1]:
        return batch
    return {name: x[:, :length].copy() if x.shape == shape else x for name, x in batch.items()}


def coarse_width(length: int) -> int:
    """Round a row's length up to 32, 48, 64, 96, ..., so that few shapes are compiled."""
    return _leading_bits(max(32, length), 2)


def bucket_step(size: int, buckets: int) -> int:
    """Return a multiple to round up to, so that the numbers up to `size` fall into so many buckets."""
    return max(32, _rounded_up(-(-size // buckets), 8))


def bucketed(batch: Batch) -> Batch:
    """Trim a batch and add its targets, in one of a few shapes, for a device that compiles each anew."""
    batch = trimmed(batch, bucket_step(batch["labels"].shape[1], _BUCKETS))
    return with_targets(batch, bucket_step(batch["labels"].size, _BUCKETS))


def deduplicate_prefix(batch: Batch, model: Architecture) -> Batch:
    """Share the prefixes of packed rows, such as a system prompt, if the model can.

    A batch for an objective stays as it is, since its fields are laid out for its tokens.
    """
    is_packed = {"segment_ids", "position_ids"} <= batch.keys() and not is_for_objective(batch)
    # A router is balanced over each whole document.
    if is_packed and not model.has_experts and can_share_prefix(model):
        return share_prefixes(batch, _MIN_PREFIX)
    return batch


def can_share_prefix(model: Architecture) -> bool:
    """Return whether the model reads a shared prefix without the fields of `with_lookback`."""
    return all(block.mixer.can_share_prefix() for block in model.blocks)


def share_prefixes(batch: Batch, shortest: int) -> Batch:
    """Keep only one copy of the tokens without a target with which all documents of a row begin.

    The copy gets the segment `SHARED`, and the tokens that are saved become padding at the row's end.
    """
    length = batch["labels"].shape[1]
    new = {name: array.copy() if name in _TOKEN_FIELDS else array for name, array in batch.items()}
    for row, (ids, labels, positions, segments) in enumerate(
        zip(*map(batch.get, _TOKEN_FIELDS), strict=True)
    ):
        cuts = np.cumsum(document_lengths(segments[None]))[:-1]
        documents = [span for span in np.split(np.arange(length), cuts) if (labels[span] != NO_TARGET).any()]
        if len(documents) < 2:
            continue
        starts = np.stack([span[: min(map(len, documents))] for span in documents])
        is_alike = (ids[starts] == ids[starts[0]]) & (positions[starts] == positions[starts[0]])
        count = (is_alike & (labels[starts] == NO_TARGET)).all(0).argmin()
        if count >= shortest:
            kept = np.concatenate([documents[0], *(span[count:] for span in documents[1:])])
            for name, filler in zip(_TOKEN_FIELDS, (0, NO_TARGET, 0, SHARED - 1), strict=True):
                new[name][row] = filler
                new[name][row, : len(kept)] = batch[name][row, kept]
            new["segment_ids"][row, :count] = SHARED
    return new


def with_lookback(batch: Batch) -> Batch:
    """Add the fields through which recurrent layers read shared prefixes, if a row has one.

    They name no token after a row's last target, so they hold when the batch is trimmed.
    """
    segment_ids = batch["segment_ids"]
    if not (segment_ids == SHARED).any():
        return batch
    rows = list(map(_whole_documents, segment_ids, batch["labels"]))
    width = coarse_width(max(sum(map(len, documents)) for documents in rows))
    spread = np.zeros((len(rows), width, 2), np.int32)
    places, predecessors = np.zeros(segment_ids.shape, np.int32), np.full(segment_ids.shape, -1, np.int32)
    for row, documents in enumerate(rows):
        end = 0
        for indices in documents:
            start, end = end, end + len(indices)
            spread[row, start:end, 0], spread[row, start, 1] = indices, True
            places[row, indices] = np.arange(start, end)
            predecessors[row, indices[1:]] = indices[:-1]
    return {**batch, SPREAD: spread, PLACES: places, PREDECESSORS: predecessors}


def _whole_documents(segment_ids: Array, labels: Array) -> list[Array]:
    """Return the indices of each document of a row, after those of its prefix, up to the last target."""
    used = segment_ids[: np.flatnonzero(labels != NO_TARGET).max(initial=-1) + 1]
    prefix, numbers = np.flatnonzero(used == SHARED), np.unique(used[used != SHARED])
    return [np.append(prefix, np.flatnonzero(used == number)) for number in numbers]


def unshared(batch: Batch) -> Batch:
    """Return a batch with the fields of `with_lookback` as plain rows, with a prefix in each document."""
    if SPREAD not in batch:
        return batch
    sources, is_start = batch[SPREAD][..., 0], batch[SPREAD][..., 1] > 0
    rows, shape = np.arange(len(sources))[:, None], batch["labels"].shape
    fields = {name: x for name, x in batch.items() if name not in LOOKBACK_FIELDS}
    spread = {name: x[rows, sources] for name, x in fields.items() if x.shape[:2] == shape}
    is_copy = batch[PLACES][rows, sources] != np.arange(sources.shape[1])  # Of a prefix, or as padding
    for name in spread.keys() - _TOKEN_FIELDS:
        spread[name][is_copy] = 0
    spread["labels"][is_copy] = NO_TARGET
    lengths = document_lengths(is_start.cumsum(1))
    ids = np.maximum.reduceat(spread["segment_ids"].ravel(), np.cumsum([0, *lengths[:-1]]))
    return fields | spread | {"segment_ids": ids.repeat(lengths).reshape(sources.shape)}


def with_short_spread(batch: Batch) -> Batch:
    """Return the batch without the padding of its spread rows, for a device that takes any shape."""
    if SPREAD not in batch:
        return batch
    return {**batch, SPREAD: batch[SPREAD][:, : _rounded_up(int(batch[PLACES].max()) + 1, 8)].copy()}


def without_unread_fields(batch: Batch, model: Architecture) -> Batch:
    """Drop the fields of `with_lookback` unless the model reads them, since each shape is compiled anew."""
    if not can_share_prefix(model):
        return batch
    return {name: x for name, x in batch.items() if name not in LOOKBACK_FIELDS}


def with_targets(batch: Batch, multiple: int = 1) -> Batch:
    """Add `target_indices`, the flat index of each target, and `targets`, its label.

    Both are filled up to a `multiple` with tokens that have no target.
    """
    labels: Array = batch["labels"].ravel()
    is_ignored = labels == NO_TARGET
    count = _rounded_up(max(1, len(labels) - int(is_ignored.sum())), multiple)
    indices = np.argsort(is_ignored, kind="stable")[:count].astype(np.int32)
    return {**batch, "target_indices": indices, "targets": labels[indices]}


def with_documents(batch: Batch, model: Architecture) -> Batch:
    """Add the fields of `Documents` to a batch, if the model has routers to balance."""
    if not model.has_experts:
        return batch
    has_target = batch["labels"] != NO_TARGET
    lengths = document_lengths(batch.get("segment_ids", np.zeros_like(has_target)))
    starts, indices = np.cumsum([0, *lengths[:-1]]), np.indices(has_target.shape, np.int32)[1].ravel()
    first = indices[starts]
    last = np.maximum(first, np.maximum.reduceat(indices * has_target.ravel(), starts))
    weight = (np.add.reduceat(has_target.ravel(), starts) / (last - first + 1)).astype(np.float32)
    first, last, weight = (values.repeat(lengths) for values in (first, last, weight))
    documents = Documents(first, last, weight * (indices <= last))
    return {
        **batch,
        **{name: values.reshape(has_target.shape) for name, values in documents._asdict().items()},
    }


def with_aux_loss(
    xp: Any, loss: LossOutput, auxiliary: Sequence[Auxiliary], stop_gradient: Callable[[Any], Any]
) -> LossOutput:
    """Add the blocks' metrics, and the gradient of their auxiliary loss. Its value would enter the log."""
    if not auxiliary:
        return loss
    total = sum(block.loss for block in auxiliary)
    metrics = {name: xp.stack([block.metrics[name] for block in auxiliary]) for name in auxiliary[0].metrics}
    return LossOutput(loss.mean + (total - stop_gradient(total)), loss.weight, {**loss.metrics, **metrics})


def document_lengths(segment_ids: Array) -> list[int]:
    """Return the lengths of the documents of all rows, in order. Padding counts as a document."""
    starts = np.ones(segment_ids.shape, bool)
    starts[:, 1:] = segment_ids[:, 1:] != segment_ids[:, :-1]
    return np.diff(np.flatnonzero(starts), append=starts.size).tolist()


def unpacked(batch: Batch, *, on_cpu: bool = True) -> list[Batch]:
    """Return batches of like lengths, with one document in each row and none that lacks a target.

    A CPU gets many batches with little padding, and an accelerator few batches of a few shapes.
    """
    length = batch["labels"].shape[1]
    if "attention_mask" in batch and "segment_ids" not in batch:
        return [batch]
    if "segment_ids" not in batch:
        return [trimmed(batch, 1 if on_cpu else bucket_step(length, _BUCKETS))]
    cuts = np.cumsum(document_lengths(batch["segment_ids"]))[:-1]
    pairs = zip(*(np.split(batch[name].ravel(), cuts) for name in ("input_ids", "labels")), strict=True)
    documents = [(ids, labels) for ids, labels in pairs if (labels != NO_TARGET).any()]
    documents.sort(key=lambda document: -len(document[0]))
    documents = documents or [(batch["input_ids"][0, :1], batch["labels"][0, :1])]
    if on_cpu:
        return [_padded(group, len(group), len(group[0][0])) for group in _fine_groups(documents)]
    groups = _coarse_groups(documents, length, min(_PASS_TOKENS, batch["labels"].size // 4))
    return [_padded(group, _leading_bits(len(group), 3), width) for width, group in groups]


def _fine_groups(documents: list[Document]) -> list[list[Document]]:
    """Group documents, the longest first, so that padding is at most an eighth of a row."""
    groups: list[list[Document]] = []
    for document in documents:
        if not groups or 8 * len(document[0]) < 7 * len(groups[-1][0][0]):
            groups.append([])
        groups[-1].append(document)
    return groups


def _coarse_groups(documents: list[Document], length: int, spare: int) -> list[tuple[int, list[Document]]]:
    """Group documents, the longest first, in rows of 32, 48, 64, 96, ... tokens, up to `length`.

    Those of one width go into the wider rows before them, if that adds at most `spare` tokens of padding.
    """
    groups: list[tuple[int, list[Document]]] = []
    for width, run in groupby(documents, lambda pair: min(length, coarse_width(len(pair[0])))):
        alike = list(run)
        if groups and len(alike) * (groups[-1][0] - width) <= spare:
            groups[-1][1].extend(alike)
        else:
            groups.append((width, alike))
    return groups


def _padded(documents: list[Document], *shape: int) -> Batch:
    batch = {"input_ids": np.zeros(shape, np.int32), "labels": np.full(shape, NO_TARGET, np.int32)}
    for row, (ids, labels) in enumerate(documents):
        batch["input_ids"][row, : len(ids)], batch["labels"][row, : len(ids)] = ids, labels
    return batch


def _leading_bits(count: int, bits: int) -> int:
    """Round up to a number in which only the first so many bits may be set."""
    return _rounded_up(count, 1 << max(0, count.bit_length() - bits))


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
