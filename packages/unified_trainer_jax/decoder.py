"""The JAX decoder. It pads each call to one of a few shapes, and passes it through the compiled blocks."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.decoder import Decoder, Readout, cache_capacity, ceil_power_of_two
from unified_trainer.models.forward import LAYER_INPUT, PerLayer
from unified_trainer_jax import device
from unified_trainer_jax.layers.cache import Placement
from unified_trainer_jax.programs import Programs
from unified_trainer_jax.tensors import Tensors

SMALLEST_CAPACITY = 256
"""The fewest tokens in a cache. Each capacity needs its own programs, while unused room costs no time."""
SHORTEST_PASS, LONGEST_PASS = 16, 256
"""A prompt is computed in passes whose tokens are the powers of two in this range."""
CPU_FREE_WORK = 2**22
"""The tokens x weights that a CPU computes of a block in about the time that it takes to start it."""
ACCELERATOR_FREE_TOKENS = 128
"""An accelerator multiplies so many tokens in the time that it takes to read the weights."""


class JaxDecoder(Decoder):
    """A decoder whose caches are donated to each program, which updates them in place."""

    def __init__(self, programs: Programs, tensors: Tensors, rows: int) -> None:
        self._programs, self._rows, self._capacity = programs, ceil_power_of_two(rows), 0
        tensors = programs.with_gains(tensors)
        self._outer = {name: tensors[name] for name in programs.outer_names}
        self._weights = [{key: tensors[name] for key, name in one.names.items()} for one in programs.blocks]
        self._caches: list[PerLayer] = jax.tree.map(
            lambda spec: programs.grow(np.zeros(spec.shape, spec.dtype), self._rows, spec.shape[1]),
            programs.empty_caches,
        )
        on_cpu = device.device_info().kind == "cpu"
        free = CPU_FREE_WORK // programs.weights_per_block if on_cpu else ACCELERATOR_FREE_TOKENS
        self._free_tokens = ceil_power_of_two(free + 1) // 2
        """The tokens to which a smaller call is padded. That costs no time, and saves a program."""

    def reserve(self, length: int) -> None:
        if length <= self._capacity:
            return
        self._capacity = max(SMALLEST_CAPACITY, cache_capacity(length))

        def grown(spec: jax.ShapeDtypeStruct, array: jax.Array) -> jax.Array:
            return array if spec.size else self._programs.grow(array, self._rows, self._capacity)

        for index, specs in enumerate(self._programs.empty_caches):  # So only one block's exist twice.
            self._caches[index] = jax.tree.map(grown, specs, self._caches[index])

    def save(self, row: int, length: int) -> list[PerLayer]:
        return [self._programs.take_row(caches, np.int32(row)) for caches in self._caches]

    def load(self, row: int, state: list[PerLayer] | None) -> None:
        """Give a row a state. None needs no work, since a call that starts at 0 ignores what a row holds."""
        for index, saved in enumerate(state or ()):
            self._caches[index] = self._programs.put_row(self._caches[index], saved, np.int32(row))

    def prefill(self, row: int, start: int, tokens: NDArray[Any]) -> None:
        self.reserve(start + len(tokens))
        last = max(block.cache for block in self._programs.blocks)  # Any later ones keep nothing.
        done = 0
        for size in _passes(len(tokens), self._free_tokens):
            part = tokens[done : done + size]
            placement = Placement(np.int32(row), *np.array([[start + done], [len(part)]], np.int32))
            self._advance(np.pad(part, (0, size - len(part)))[None], placement, last + 1)
            done += size

    def step(
        self, starts: NDArray[Any], tokens: NDArray[Any], readout: Readout, *arrays: NDArray[Any]
    ) -> NDArray[Any]:
        rows, count = tokens.shape
        self.reserve(int(starts.max()) + count)
        is_padded = count > 1 and self._rows * SHORTEST_PASS <= self._free_tokens
        length = max(count, SHORTEST_PASS) if is_padded else count
        size = min(self._rows, max(ceil_power_of_two(rows), self._free_tokens // length))
        filled = np.minimum(np.arange(size), rows - 1)  # The last row stands in for idle ones.
        counts = np.where(np.arange(size) < rows, count, 0).astype(np.int32)
        placement = Placement(np.int32(0), starts[filled].astype(np.int32), counts)
        padded = np.pad(tokens[filled], [(0, 0), (0, length - count)])
        x = self._advance(padded, placement, len(self._weights))
        result = self._programs.read_out(readout, count, self._outer, x, *(array[filled] for array in arrays))
        return np.array(np.asarray(result)[:rows])

    def _advance(self, tokens: NDArray[Any], placement: Placement, blocks: int) -> jax.Array:
        """Return the states of these tokens after so many blocks."""
        programs, caches, carry = self._programs, self._caches, None
        x, layer_inputs, inputs, placement = programs.embed(self._outer, tokens.astype(np.int32), placement)
        for index, (kind, cache, _) in enumerate(programs.blocks[:blocks]):
            if layer_inputs:
                carry = {**(carry or {}), LAYER_INPUT: layer_inputs[index]}
            arguments = self._weights[index], x, carry, inputs[kind], placement
            caches[cache], x, carry = programs.run_block(kind, caches[cache], *arguments)
        return x


def _passes(tokens: int, free: int) -> Iterator[int]:
    """Yield the sizes of the passes over a prompt. The last is padded where that costs less than one more."""
    shortest = min(max(SHORTEST_PASS, free), LONGEST_PASS)
    while tokens > 0:
        size = min(max(shortest, ceil_power_of_two(tokens)), LONGEST_PASS)
        if size - tokens >= max(shortest, size // 4):
            size //= 2
        yield size
        tokens -= size
