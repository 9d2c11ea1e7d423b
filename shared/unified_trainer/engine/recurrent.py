"""The names under which the stock LSTM and GRU of Flax and MLX are stored: those of torch's.

All order their gates alike: input, forget, cell and output, or reset, update and new. torch has two biases
for each gate. Where it only adds them, the others have one, which is stored as the first.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

FIRST_BIAS, SECOND_BIAS = "bias_ih", "bias_hh"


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


def _weights(layers: str) -> list[str]:
    return [f"{layer}.weight" for layer in layers.split()]


_LSTM, _GRU = 4, 3
_LSTM_BIASES = ["hi.bias", "hf.bias", "hg.bias", "ho.bias"]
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
    _Cell(_LSTM, _weights("ii if ig io"), _weights("hi hf hg ho"), _LSTM_BIASES, []),
    _Cell(_LSTM, _weights("ii if_ ig io"), _weights("hi hf hg ho"), _LSTM_BIASES, []),
    # Linen's `GRUCell`
    _Cell(_GRU, _weights("ir iz in"), _weights("hr hz hn"), ["ir.bias", "iz.bias", "in.bias"], ["hn.bias"]),
]
_CELL_TENSORS = {name for cell in _CELLS for names in cell.tensors.values() for name in names}
_IS_REVERSE = {"forward_rnn": False, "backward_rnn": True, "reverse": True}
_TORCH_NAME = re.compile(r"(?:(.*)\.)?((?:weight|bias)_(?:ih|hh|hr))(?:_l(\d+))?(_reverse)?")
_OTHER_NAME = re.compile(r"(?:(.*)\.)?(?:Wh|Whh|(?:dense_h|h|hh|hf|hn)\.weight)")


def torch_locations(
    shapes: Mapping[str, tuple[int, ...]], all_names: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Find the stock cells among some tensors. Yield each of their tensors with its `StoredForm` fields."""
    for layer in {match[1] or "" for name in shapes if (match := _OTHER_NAME.fullmatch(name))}:
        prefix = f"{layer}." if layer else ""
        inside = {name: shapes[prefix + name] for name in _CELL_TENSORS if prefix + name in shapes}
        if not (found_cell := _find_cell(inside)):
            continue
        cell, width = found_cell
        outer, suffix = _torch_path(layer, all_names)
        summed_gates = _LSTM if cell.gates == _LSTM else 2  # A GRU's new gate keeps its two biases apart.
        for stem, names in cell.tensors.items():
            torch_name = ".".join([*outer, stem + suffix])
            folded_rows = width * summed_gates if stem == FIRST_BIAS else 0
            for index, name in enumerate(names):
                part = index if len(names) > 1 else None
                yield prefix + name, {"name": torch_name, "part": part, "folded_rows": folded_rows}


def _find_cell(shapes: Mapping[str, tuple[int, ...]]) -> tuple[_Cell, int] | None:
    """Return the cell that has exactly these tensors, and the width of its state."""
    for cell in _CELLS:
        if shapes.keys() == {name for names in cell.tensors.values() for name in names}:
            rows, *columns = shapes[cell.weight_hh[0]] or (0,)
            if len(columns) == 1 and rows * len(cell.weight_hh) == cell.gates * columns[0]:
                return cell, columns[0]
    return None


def _torch_path(layer: str, all_names: Collection[str]) -> tuple[list[str], str]:
    """Return a cell's path without the wrappers that torch lacks, and the suffix of its tensors."""
    path = layer.split(".") if layer else []
    if path[-1:] == ["cell"]:
        siblings = (name for name in all_names if name.startswith(layer.removesuffix("cell")))
        if all(name.startswith(f"{layer}.") for name in siblings):
            path.pop()
    is_reverse = _IS_REVERSE[path.pop()] if path and path[-1] in _IS_REVERSE else False
    return path, "_l0_reverse" if is_reverse else "_l0"


def second_bias_of(first: str) -> str:
    return SECOND_BIAS.join(first.rsplit(FIRST_BIAS, 1))


def double_bias_updates(
    xp: Any, doubled_rows: Mapping[str, int], old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the updated weights, with twice the update in the rows that stand for two of torch's biases.

    Those two get equal gradients and no weight decay, so their sum moves twice as far as either.
    """
    return dict(new) | {
        name: xp.concatenate([new[name][:rows] + (new[name] - old[name])[:rows], new[name][rows:]])
        for name, rows in doubled_rows.items()
    }


def recurrent_renames(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Return the other model's name for each recurrent tensor that it spells differently.

    `lstm.1.weight_ih_l0`, of a list of layers, is `lstm.weight_ih_l1` of a stack, and a cell's has no `_l0`.
    """
    names, others = set(names), set(others)
    sides: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, unmatched in enumerate((names - others, others - names)):
        for name in unmatched:
            if match := _TORCH_NAME.fullmatch(name):
                sides[_canonical_name(match)][side].append(name)
    return {ours[0]: theirs[0] for ours, theirs in sides.values() if len(ours) == len(theirs) == 1}


def _canonical_name(match: re.Match[str]) -> tuple[object, ...]:
    path = match[1].split(".") if match[1] else []
    is_reverse = bool(match[4]) or any(_IS_REVERSE.get(word) for word in path)
    path = [word for word in (*path, match[3] or "0") if word not in ("cell", "layers", *_IS_REVERSE)]
    while path[-1:] == ["0"]:
        path.pop()
    return *path, match[2], is_reverse


def explain_unmatched(specs: Mapping[str, tuple[int, ...]]) -> str | None:
    """Say why a recurrent layer among these tensors, which have no counterpart, cannot be converted."""
    matches = [(match, shape) for name, shape in specs.items() if (match := _TORCH_NAME.fullmatch(name))]
    for match, _ in matches:
        if match[2] == "weight_hr":
            return f"{_layer_name(match)} is an LSTM with `proj_size`, which only torch has."
    for match, shape in matches:
        if match[2] == "weight_hh" and len(set(shape)) == 1:
            return f"{_layer_name(match)} is a plain RNN, but only the LSTM and the GRU are converted."
    for name in specs:
        if other := _OTHER_NAME.fullmatch(name):
            return (
                f"{_layer_name(other)} is a recurrent layer that is not converted. Only a stock LSTM or GRU "
                "is, with sigmoid gates and tanh, and unless it is partly frozen. If an earlier release "
                "saved such a layer, first train one more step on the backend that saved it."
            )
    if matches:
        return (
            f"{_layer_name(matches[0][0])} is a recurrent layer. With `names`, the second layer of a stack "
            "`lstm` is `lstm.1`, and its backward direction `lstm.1.reverse`."
        )
    return None


def _layer_name(match: re.Match[str]) -> str:
    return f"`{match[1]}`" if match[1] else "The model"
