"""What fine-tuning needs to know of a language model's layers, whoever builds it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unified_trainer.models.parameter import Parameter


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A model's tensors, the layers that can take an adapter, and those that have a row for each token."""

    parameters: Mapping[str, Parameter]
    """All tensors by name, without a tied head's matrix."""
    layers: Mapping[str, tuple[int, ...]]
    """The shape of each linear layer but the head, as [out, in]. Stacked experts are [experts, out, in]."""
    optional: frozenset[str] = frozenset()
    """The layers, such as routers, that are no default target."""
    bare: frozenset[str] = frozenset()
    """The layers whose matrix is a parameter of another kind of module in Transformers."""
    transposed: frozenset[str] = frozenset()
    """The layers whose matrix this model holds as [in, out]."""
    embeddings: tuple[str, ...] = ()
    """The embedding of tokens, and any further one, such as Gemma 4's for each block."""
    head: str = "lm_head"
    is_tied: bool = False
    zero_if_absent: tuple[str, ...] = ()
    """The tensors that a base may lack, such as RWKV-7's initial states."""

    @property
    def tables(self) -> tuple[str, ...]:
        """The layers that have a matrix of their own with a row for each token."""
        layers = self.embeddings if self.is_tied else (*self.embeddings, self.head)
        return tuple(layer for layer in layers if f"{layer}.weight" in self.parameters)

    @property
    def head_table(self) -> str:
        """The layer whose matrix gives the logits."""
        return self.embeddings[0] if self.is_tied else self.head

    def matrix_of(self, layer: str) -> str:
        """Return the name of a layer's matrix. Transformers' stacked experts have no `weight` in theirs."""
        return layer if layer in self.parameters else f"{layer}.weight"

    def resized(self, vocab_size: int, *, untie: bool) -> Self:
        """Return the outline with at least so many rows for tokens, and with `untie` a head of its own."""
        parameters = dict(self.parameters)
        if untie and self.is_tied:
            name = f"{self.head}.weight"
            parameters[name] = replace(parameters[f"{self.embeddings[0]}.weight"], name=name)
        if vocab_size > parameters[f"{self.embeddings[0]}.weight"].shape[0]:
            for name in self._by_token() & parameters.keys():
                rows, *others = parameters[name].shape
                parameters[name] = replace(parameters[name], shape=(max(rows, vocab_size), *others))
        return replace(self, parameters=parameters, is_tied=self.is_tied and not untie)

    def fitted(
        self, tensors: Iterable[tuple[str, NDArray[Any]]], stored: Collection[str]
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the tensors of a base, whose names are `stored`. It may have fewer tokens or tensors."""
        by_token, head = self._by_token(), f"{self.head}.weight"
        for name, tensor in tensors:
            if name in by_token and name in self.parameters:
                tensor = grown(tensor, self.parameters[name].shape[0])
            yield name, tensor
            if name == f"{self.embeddings[0]}.weight" and not self.is_tied and head not in stored:
                yield head, tensor
        for name in self.zero_if_absent:
            if name not in stored:
                yield name, np.zeros(self.parameters[name].shape, np.float32)

    def _by_token(self) -> set[str]:
        return {*(f"{layer}.weight" for layer in (*self.embeddings, self.head)), f"{self.head}.bias"}


def grown(tensor: NDArray[Any], rows: int) -> NDArray[Any]:
    """Return a matrix filled up with rows of zeros. A bias is filled up with its mean, as in Transformers."""
    if len(tensor) >= rows:
        return tensor
    value = tensor.astype(np.float32).mean() if tensor.ndim == 1 else 0
    return np.concatenate([tensor, np.full((rows - len(tensor), *tensor.shape[1:]), value, tensor.dtype)])


def block_of(name: str) -> tuple[str, int] | None:
    """Return the name of a layer's stack of blocks, and its block's number there."""
    found = re.match(r"(.*?)\.(\d+)\.", name)
    return (found[1], int(found[2])) if found else None
