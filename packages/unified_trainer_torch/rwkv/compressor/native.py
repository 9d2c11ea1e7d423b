"""The predictor through `predictor.cpp`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from unified_trainer_torch.kernels.build import Argument, Unavailable, pack
from unified_trainer_torch.kernels.native import VECTOR_FLAGS, cpu_library, vector_flags
from unified_trainer_torch.rwkv.compressor.arithmetic import Rounded
from unified_trainer_torch.rwkv.compressor.predictor import FixedModel, NumpyPredictor, Predictor

log = logging.getLogger("unified_trainer.torch")

SOURCE = Path(__file__).with_name("predictor.cpp")
_COLUMNS = 16
_VECTORS = ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a", "r_k")
_MATRICES = [f"{name}.weight" for name in ("receptance", "key", "value", "output")]
_MATRICES += [f"{name}{factor}" for name in "wavg" for factor in "12"]
"""The names of a layer's tensors, in the order of `struct Layer`."""


def compiler_flags(head_size: int) -> list[str]:
    return ["-ffp-contract=off", "-fno-trapping-math", f"-DHEAD_SIZE={head_size}"]


def fastest_predictor(model: FixedModel) -> Callable[[int], Predictor]:
    """Return a factory of predictors. The kernel is used only if it gives NumPy's bits on this machine."""
    try:
        native = NativeModel(model, VECTOR_FLAGS["AVX2"] if vector_flags() else ())
        ours, definition = native.predictor(5), NumpyPredictor(model, 5)
        for tokens in np.arange(15, dtype=np.int32).reshape(3, 5) * 17:
            if not np.array_equal(ours(tokens), definition(tokens), equal_nan=True):
                raise Unavailable("its results are not those that define the format")
    except Unavailable as reason:
        log.warning("Coding with NumPy, which is slow; not the C++ kernel, since %s.", reason)
        return partial(NumpyPredictor, model)
    return native.predictor


class NativeModel:
    def __init__(self, model: FixedModel, flags: Sequence[str]) -> None:
        config = self._config = model.config
        self._call = cpu_library([SOURCE], [*compiler_flags(config.head_size), *flags])
        self._layers: list[Argument] = []  # The table below points into these.
        for layer in range(config.layers):
            p = model.within(f"blocks.{layer}.")
            vectors = [f"{norm}.{leaf}" for norm in ("ln1", "ln2", "att.ln_x") for leaf in ("weight", "bias")]
            vectors += [*(f"att.{name}" for name in _VECTORS), "ffn.x_k"]
            self._layers += [torch.tensor(p[name]) if name in p else None for name in vectors]
            for name in (*(f"att.{name}" for name in _MATRICES), "ffn.key.weight", "ffn.value.weight"):
                self._layers += _matrix(p[name]) if name in p else [None] * 4
        self._fields = [
            *(config.layers, config.width, config.norm_eps, config.group_norm_eps),
            torch.tensor(np.ascontiguousarray(model.embeddings)),
            torch.frombuffer(bytearray(pack(*self._layers)), dtype=torch.int64),
            *(torch.tensor(model.tensors[f"ln_out.{leaf}"]) for leaf in ("weight", "bias")),
            *_matrix(model.tensors["head.weight"]),
        ]

    def predictor(self, segments: int) -> Predictor:
        config, per_task = self._config, -(-segments // torch.get_num_threads())
        zeros = partial(torch.zeros, dtype=torch.float32, device="cpu")
        inputs = zeros(config.layers, 2, segments, config.width)
        states = zeros(config.layers, segments, config.width, config.head_size)

        def predict(tokens: NDArray[np.int32]) -> NDArray[np.float64]:
            counts = np.empty((segments, 256))
            given, out = torch.from_numpy(np.ascontiguousarray(tokens, np.int32)), torch.from_numpy(counts)
            self._call("predict", *self._fields, segments, per_task, given, inputs, states, out)
            return counts

        return predict


def _matrix(matrix: Rounded) -> list[Argument]:
    outputs, inputs = matrix.integers.shape
    padded = np.pad(matrix.integers, [(0, -outputs % _COLUMNS), (0, inputs % 2)])
    blocks = padded.reshape(len(padded) // _COLUMNS, _COLUMNS, -1, 2).swapaxes(1, 2)
    scales = np.pad(matrix.scales.ravel(), (0, -outputs % _COLUMNS))
    return [inputs, outputs, torch.from_numpy(np.ascontiguousarray(blocks)), torch.from_numpy(scales)]
