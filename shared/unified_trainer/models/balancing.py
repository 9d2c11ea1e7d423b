"""The loss that balances a router, and the experts' load, on the arrays of any framework.

For one document and one layer of E experts, the loss is E x the sum over experts of f x P. f is the fraction
of the document's tokens that go to the expert, and P the mean probability that the router gives it. An even
router scores `top_k`. A document counts by its targets, as it does in the loss of the next token, and ends
with its last target. So neither padding, packing, micro-batches nor devices change a step's loss.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.models.expert_specs import Experts
from unified_trainer.models.forward import Array, Auxiliary, BatchContext

BALANCE_LOSS, EXPERT_LOAD = "balance_loss", "expert_load"


class Documents(NamedTuple):
    """Three fields of a batch in training, each as [rows, tokens]."""

    document_first: Array
    """The index, in its row, of the first token of each token's document."""
    document_last: Array
    """The index of the document's last token with a target."""
    document_weight: Array
    """The document's targets over its tokens, or 0 after its last target."""

    @classmethod
    def of(cls, context: BatchContext) -> "Documents | None":
        batch = context.batch
        return cls(*(batch[name] for name in cls._fields)) if cls._fields[0] in batch else None


def balance(
    spec: Experts, probabilities: Array, chosen: Array, documents: Documents, arange: Callable[[int], Array]
) -> Auxiliary:
    """Return the loss and the load, from [rows, tokens, experts] and the indices [rows, tokens, top k]."""
    first, last, weight = documents
    rows, weight = arange(len(weight))[:, None], weight[..., None]
    is_chosen = (chosen[..., None] == arange(spec.count)).sum(-2)
    so_far = is_chosen.cumsum(1)
    counts = so_far[rows, last] - so_far[rows, first] + is_chosen[rows, first]
    targets = weight.sum()
    weight = weight * (spec.count / (targets + (targets == 0)))
    loss = (probabilities * (counts * (weight / (last - first + 1)[..., None]))).sum()
    load = (is_chosen * weight).sum((0, 1)) / spec.top_k
    return Auxiliary(spec.balance_weight * loss, {BALANCE_LOSS: loss, EXPERT_LOAD: load})


def summarized(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's metrics for the log, with a few numbers in place of those of each layer and expert."""
    others = dict(metrics)
    if getattr(others.get(EXPERT_LOAD), "ndim", 0) != 2:
        return others
    losses, load = (np.array(others.pop(name).tolist()) for name in (BALANCE_LOSS, EXPERT_LOAD))
    return others | {
        BALANCE_LOSS: losses.mean(),
        "expert_load_max": load.max(),
        "expert_load_min": load.min(),
    }
