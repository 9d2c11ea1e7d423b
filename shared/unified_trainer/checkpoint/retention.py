"""Decides which checkpoints stay."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    limit: int | None = None
    keep_every: int | None = None
    """Multiples of this step stay, and do not count toward the limit."""

    def steps_to_remove(self, saved: Collection[int], best: int | None) -> list[int]:
        """Return the oldest steps beyond the limit. The newest and the best count, but always stay."""
        if self.limit is None or not saved:
            return []
        counted = sorted(step for step in saved if not (self.keep_every and step % self.keep_every == 0))
        always_kept = max(saved), best
        removable = [step for step in counted if step not in always_kept]
        return removable[: max(0, len(counted) - self.limit)]
