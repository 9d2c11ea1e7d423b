"""How a recurrent layer finds the tokens before each token, also in rows whose replies share a prefix.

A state cannot go on from one prefix in several ways. So a convolution or a recurrence reads such a row
spread out, with a copy of the prefix before each reply, and all else reads it as it is:

    the row     p q a b c d        `sources`  0 1 2 3 0 1 4 5
    spread      p q a b p q c d    `places`   0 1 2 3 6 7
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unified_trainer.models.forward import Array, BatchContext
from unified_trainer.models.wkv7 import token_shift

SPREAD, PLACES, PREDECESSORS = LOOKBACK_FIELDS = "spread", "spread_places", "predecessors"
"""The fields of a batch with shared prefixes. `SPREAD` is [rows, spread tokens, 2]: `sources` and `reset`.

With its third axis, nothing that trims the fields of [rows, tokens] takes it for one of them.
"""

Take = Callable[[Array, Array], Array]
"""Returns the tokens of each row of [rows, tokens, ...] that the indices [rows, count] name."""
Wkv7 = Callable[[Sequence[Array], Array, Array | None], tuple[Array, Array]]
"""Takes r, w, k, v, a and b, the state and the resets. Returns y and the last state."""
CarryInitial = Callable[[Sequence[Array], Array, Array], tuple[Array, Array]]
"""A backend's `carry_initial_state`, in true fp32. It takes the last three arguments of that function."""


@dataclass(frozen=True)
class Lookback:
    """What a recurrent layer prepares. Without a shared prefix, spreading and gathering change nothing."""

    take: Take
    carry_initial: CarryInitial
    reset: Array | None
    """[rows, spread tokens], true where a layer starts from its initial state."""
    sources: Array | None = None
    """The index in its row of each spread token."""
    places: Array | None = None
    """The index of each token among the spread ones."""
    predecessors: Array | None = None
    """The index in its row of the token before each token, or -1 at a document's start."""

    @classmethod
    def of(cls, context: BatchContext, xp: Any, take: Take, carry_initial: CarryInitial) -> "Lookback":
        if SPREAD not in context.batch:
            return cls(take, carry_initial, context.document_starts(xp))
        spread, places, predecessors = (context.batch[name] for name in LOOKBACK_FIELDS)
        return cls(take, carry_initial, spread[..., 1] > 0, spread[..., 0], places, predecessors)

    def spread(self, x: Array) -> Array:
        """Return [rows, tokens, ...] with a copy of the prefix before each reply."""
        return x if self.sources is None else self.take(x, self.sources)

    def gather(self, x: Array) -> Array:
        """Undo `spread`."""
        return x if self.places is None else self.take(x, self.places)

    def recur(
        self, xp: Any, wkv7: Wkv7, inputs: Sequence[Array], state: Array, initial: Array | None
    ) -> tuple[Array, Array]:
        """Run RWKV-7's recurrence over [rows, tokens, heads, head size], and return y and the last state.

        `initial` is a layer's tuned state, if it has one. The state that goes in and out is the difference
        from it, so that a cache of zeros is always that of a row which has seen nothing.
        """
        inputs = [self.spread(x) for x in inputs]
        if initial is None:
            y, end = wkv7(inputs, state, self.reset)
            return self.gather(y), end
        if self.reset is None:
            y, end = wkv7(inputs, state + initial, None)
            return y, end - initial
        r, w, _, _, a, b = inputs
        y, end = wkv7(inputs, state, self.reset)
        added, added_at_end = self.carry_initial((r, w, a, b), initial, self.reset)
        return self.gather(y + added), end + added_at_end - initial

    def token_shift(self, xp: Any, x: Array, before: Array | None) -> Array:
        """Return each token's predecessor minus itself. This needs no spreading."""
        if self.predecessors is None:
            return token_shift(xp, x, before, self.reset)
        has_one = self.predecessors >= 0
        return xp.where(has_one[..., None], self.take(x, self.predecessors * has_one), 0) - x
