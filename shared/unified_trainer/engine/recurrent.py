"""The names under which the stock LSTM and GRU of Flax and MLX are stored: those of torch's.

All order their gates alike: input, forget, cell and output, or reset, update and new. torch has two biases
for each gate. Where it only adds them, the others have one, which is stored as the first.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

FIRST_BIAS, SECOND_BIAS = "bias_ih", "bias_hh"


class TorchLocation(NamedTuple):
    """Where one of a layer's tensors lies among torch's."""

    name: str
    part: int | None
    folded_rows: int
    """For a first bias, how many of the stored tensor's rows stand for torch's second bias too."""


class _Cell(NamedTuple):
    """One framework's layer. Each field lists the tensors that make up torch's tensor of that name."""

    gates: int
    weight_ih: list[str]
    weight_hh: list[str]
    bias_ih: list[str]
    bias_hh: list[str]

    @property
    def tensors(self) -> dict[str, list[str]]:
        return dict(zip(self._fields[1:], self[1:], strict=True))


def _each(layers: str, leaf: str) -> list[str]:
    return [f"{layer}.{leaf}" for layer in layers.split()]


_LSTM, _GRU = 4, 3
_CELLS = [
    # MLX's
    _Cell(_LSTM, ["Wx"], ["Wh"], ["bias"], []),
    _Cell(_LSTM, ["Wx"], ["Wh"], [], []),
    _Cell(_GRU, ["Wx"], ["Wh"], ["b"], ["bhn"]),
    _Cell(_GRU, ["Wx"], ["Wh"], [], []),
    # NNX's `OptimizedLSTMCell` and `GRUCell`
    _Cell(_LSTM, ["dense_i.weight"], ["dense_h.weight"], ["dense_h.bias"], []),
    _Cell(_GRU, ["dense_i.weight"], ["dense_h.weight"], ["dense_i.bias"], []),
    # Linen's two LSTM cells, and NNX's `LSTMCell`
    *(
        _Cell(
            _LSTM, _each(inputs, "weight"), _each("hi hf hg ho", "weight"), _each("hi hf hg ho", "bias"), []
        )
        for inputs in ("ii if ig io", "ii if_ ig io")
    ),
    # Linen's `GRUCell`
    _Cell(
        _GRU, _each("ir iz in", "weight"), _each("hr hz hn", "weight"), _each("ir iz in", "bias"), ["hn.bias"]
    ),
]
_OF_ANY_CELL = {name for cell in _CELLS for names in cell.tensors.values() for name in names}
_IS_REVERSE = {"forward_rnn": False, "backward_rnn": True, "reverse": True}
_OF_TORCH = re.compile(r"(?:(.*)\.)?((?:weight|bias)_(?:ih|hh|hr))(?:_l(\d+))?(_reverse)?")
_OF_OTHERS = re.compile(r"(?:(.*)\.)?(?:Wh|Whh|(?:dense_h|h|hh|hf|hn)\.weight)")


def torch_locations(
    shapes: Mapping[str, tuple[int, ...]], all_names: Collection[str]
) -> dict[str, TorchLocation]:
    """Find the stock cells among some of a model's tensors, and return the places of their tensors."""
    places = {}
    for layer in {found[1] or "" for name in shapes if (found := _OF_OTHERS.fullmatch(name))}:
        prefix = f"{layer}." if layer else ""
        inside = {name: shapes[prefix + name] for name in _OF_ANY_CELL if prefix + name in shapes}
        if not (found_cell := _recognised(inside)):
            continue
        (cell, width), (outer, suffix) = found_cell, _as_in_torch(layer, all_names)
        folded_rows = width * (_LSTM if cell.gates == _LSTM else 2)
        for stem, names in cell.tensors.items():
            for part, name in enumerate(names):
                places[prefix + name] = TorchLocation(
                    ".".join([*outer, stem + suffix]),
                    part if len(names) > 1 else None,
                    folded_rows if stem == FIRST_BIAS else 0,
                )
    return places


def _recognised(shapes: Mapping[str, tuple[int, ...]]) -> tuple[_Cell, int] | None:
    """Return the cell that has exactly these tensors, and the width of its state."""
    for cell in _CELLS:
        if shapes.keys() == {name for names in cell.tensors.values() for name in names}:
            rows, *columns = shapes[cell.weight_hh[0]] or (0,)
            if len(columns) == 1 and rows * len(cell.weight_hh) == cell.gates * columns[0]:
                return cell, columns[0]
    return None


def _as_in_torch(layer: str, all_names: Collection[str]) -> tuple[list[str], str]:
    """Return a cell's path without the wrappers that torch lacks, and the suffix of its tensors."""
    path = layer.split(".") if layer else []
    if path[-1:] == ["cell"]:
        siblings = (name for name in all_names if name.startswith(layer.removesuffix("cell")))
        if all(name.startswith(f"{layer}.") for name in siblings):
            path.pop()
    is_reverse = bool(path) and path[-1] in _IS_REVERSE and _IS_REVERSE[path.pop()]
    return path, "_l0_reverse" if is_reverse else "_l0"


def second_bias_of(first: str) -> str:
    return SECOND_BIAS.join(first.rsplit(FIRST_BIAS, 1))


def moved_twice(
    xp: Any, doubled_rows: Mapping[str, int], old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the updated weights, with twice the update in the rows that stand for two of torch's biases.

    Those two get equal gradients and no weight decay, so their sum moves twice as far as either.
    """
    return dict(new) | {
        name: xp.concatenate([new[name][:rows] + (new[name] - old[name])[:rows], new[name][rows:]])
        for name, rows in doubled_rows.items()
    }


def counterparts(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Return the other model's name for each recurrent tensor that it spells differently.

    `lstm.1.weight_ih_l0`, of a list of layers, is `lstm.weight_ih_l1` of a stack, and a cell's has no `_l0`.
    """
    names, others = set(names), set(others)
    sides: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, unmatched in enumerate((names - others, others - names)):
        for name in unmatched:
            if found := _OF_TORCH.fullmatch(name):
                sides[_meaning(found)][side].append(name)
    return {own[0]: other[0] for own, other in sides.values() if len(own) == len(other) == 1}


def _meaning(found: re.Match[str]) -> tuple[object, ...]:
    path = found[1].split(".") if found[1] else []
    is_reverse = bool(found[4]) or any(_IS_REVERSE.get(word) for word in path)
    path = [word for word in (*path, found[3] or "0") if word not in ("cell", "layers", *_IS_REVERSE)]
    while path[-1:] == ["0"]:
        path.pop()
    return *path, found[2], is_reverse


def why_unmatched(specs: Mapping[str, tuple[int, ...]]) -> str | None:
    """Say why a recurrent layer among these tensors, which have no counterpart, cannot be converted."""
    of_torch = [(found, shape) for name, shape in specs.items() if (found := _OF_TORCH.fullmatch(name))]
    for found, _ in of_torch:
        if found[2] == "weight_hr":
            return f"{_layer(found)} is an LSTM with `proj_size`, which only torch has."
    for found, shape in of_torch:
        if found[2] == "weight_hh" and len(set(shape)) == 1:
            return f"{_layer(found)} is a plain RNN, but only the LSTM and the GRU are converted."
    for name in specs:
        if other := _OF_OTHERS.fullmatch(name):
            return (
                f"{_layer(other)} is a recurrent layer that is not converted. Only a stock LSTM or GRU is, "
                "with sigmoid gates and tanh, and unless it is partly frozen. If an earlier release saved "
                "such a layer, first train one more step on the backend that saved it."
            )
    if of_torch:
        return (
            f"{_layer(of_torch[0][0])} is a recurrent layer. With `names`, the second layer of a stack "
            "`lstm` is `lstm.1`, and its backward direction `lstm.1.reverse`."
        )
    return None


def _layer(found: re.Match[str]) -> str:
    return f"`{found[1]}`" if found[1] else "The model"
