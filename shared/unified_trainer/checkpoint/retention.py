"""Decides which checkpoints stay."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    limit: int | None = None
    keep_every: int | None = None


def steps_to_remove(
    saved: Collection[int],
    *,
    best: int | None,
    limit: int | None,
    keep_every: int | None = None,
    best_counts: bool = True,
) -> list[int]:
    """Return the oldest steps beyond the limit. The newest and the best always stay.

    Multiples of `keep_every` stay too, and do not count. Without `best_counts`, nor does an old best.
    """
    if limit is None or not saved:
        return []
    if not best_counts and best not in sorted(saved)[-limit:]:
        saved = [step for step in saved if step != best]
    counted = sorted(step for step in saved if not (keep_every and step % keep_every == 0))
    always_kept = max(saved), best
    others = [step for step in counted if step not in always_kept]
    room = max(0, limit - (len(counted) - len(others)))
    return others[: max(0, len(others) - room)]
