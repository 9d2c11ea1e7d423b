"""RWKV-7, one byte at a time in fixed arithmetic: in NumPy, which defines the format, and in C++."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unified_trainer.kernels.build import SOURCES, Unavailable
from unified_trainer.kernels.compilers import VECTOR_FLAGS
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.kernels.native import Argument, cpu_library, pack, vector_flags
from unified_trainer_torch.rwkv.compressor import arithmetic as fixed
from unified_trainer_torch.rwkv.compressor.arithmetic import Floats, Rounded, product, sigmoid

log = logging.getLogger("unified_trainer.torch")

Predictor = Callable[[NDArray[np.int32]], NDArray[np.float64]]
"""A function that takes each segment's last byte, advances its state, and gives the next's frequencies."""

SOURCE = SOURCES / "predictor.cpp"
_LOW_RANK = ("w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2")
_COLUMNS = 16
_VECTORS = ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a", "r_k")
_MATRICES = [f"{name}.weight" for name in ("receptance", "key", "value", "output")]
_MATRICES += [f"{name}{factor}" for name in "wavg" for factor in "12"]
"""The names of a layer's tensors, in the order of `struct Layer`."""


class FixedModel:
    """The weights in fixed arithmetic. Matrices are rounded, as [out, in], and all other tensors are flat."""

    def __init__(self, config: RWKV7Config, weights: Mapping[str, Floats]) -> None:
        self.config = config
        self.tensors: dict[str, Any] = {}
        digest = hashlib.sha256(np.array([config.norm_eps, config.group_norm_eps], "<f4").tobytes())
        for name, tensor in sorted(weights.items()):
            if not np.isfinite(tensor).all():
                raise InputError(
                    f"The model's {name} is not finite: its training diverged. Name an earlier one."
                )
            digest.update(f"{name} {' '.join(map(str, tensor.shape))}\n".encode())
            digest.update(tensor.astype("<f4").tobytes())
            if name.endswith(_LOW_RANK):
                self.tensors[name] = Rounded.from_floats(tensor.T)
            elif name.endswith(".weight") and tensor.ndim == 2 and name != "emb.weight":
                self.tensors[name] = Rounded.from_floats(tensor)
            else:
                self.tensors[name] = tensor.ravel()
        self.fingerprint = digest.digest()[:8]
        self.embeddings = self.norm("blocks.0.ln0", weights["emb.weight"])

    def norm(self, name: str, x: Floats) -> Floats:
        normal = fixed.standardize(x, self.config.norm_eps)
        return normal * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def within(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


class NumpyPredictor:
    """The predictor that defines the format. `predictor.cpp` gives the same bits, much faster."""

    def __init__(self, model: FixedModel, segments: int) -> None:
        config = model.config
        self._model = model
        self._by_head = (segments, config.width // config.head_size, config.head_size)
        self._inputs = np.zeros((config.layers, 2, segments, config.width), np.float32)
        self._states = np.zeros((config.layers, *self._by_head, config.head_size), np.float32)  # [key, value]

    @np.errstate(all="ignore")
    def __call__(self, tokens: NDArray[np.int32]) -> NDArray[np.float64]:
        model = self._model
        x, first = model.embeddings[tokens], None
        for layer in range(model.config.layers):
            mixed, first = self._time_mix(layer, model.norm(f"blocks.{layer}.ln1", x), first)
            x = x + mixed
            x = x + self._channel_mix(layer, model.norm(f"blocks.{layer}.ln2", x))
        return fixed.frequencies(product(model.norm("ln_out", x), model.tensors["head.weight"]))

    def _time_mix(self, layer: int, x: Floats, first: Floats | None) -> tuple[Floats, Floats]:
        p, change = self._model.within(f"blocks.{layer}.att."), self._inputs[layer, 0] - x
        self._inputs[layer, 0] = x
        xr, xw, xk, xv, xa, xg = (x + p[f"x_{name}"] * change for name in "rwkvag")
        r, key = product(xr, p["receptance.weight"]), product(xk, p["key.weight"])
        z = p["w0"] + product(fixed.tanh(product(xw, p["w1"])), p["w2"])
        d = fixed.exp(np.float32(-0.60653066) * sigmoid(z))
        a = sigmoid(p["a0"] + product(product(xa, p["a1"]), p["a2"]))
        g = product(sigmoid(product(xg, p["g1"])), p["g2"])
        v = product(xv, p["value.weight"])
        if first is None:
            first = v
        else:
            v = v + (first - v) * sigmoid(p["v0"] + product(product(xv, p["v1"]), p["v2"]))
        k = key * (1 + (a - 1) * p["k_a"])
        r, d, k, v, a, scaled, bonus = (
            y.reshape(self._by_head) for y in (r, d, k, v, a, key * p["k_k"], r * k * p["r_k"])
        )
        unit, state = fixed.unit_length(scaled), self._states[layer]
        u = fixed.in_order(state * -unit[..., None], -2)
        kept = state * d[..., None] + (unit * a)[..., None] * u[..., None, :]
        state[...] = kept + k[..., None] * v[..., None, :]
        y = fixed.standardize(fixed.in_order(state * r[..., None], -2), self._model.config.group_norm_eps)
        normed = y.reshape(x.shape) * p["ln_x.weight"] + p["ln_x.bias"]
        out = normed + (fixed.total(bonus) * v).reshape(x.shape)
        return product(out * g, p["output.weight"]), first

    def _channel_mix(self, layer: int, x: Floats) -> Floats:
        p, change = self._model.within(f"blocks.{layer}.ffn."), self._inputs[layer, 1] - x
        self._inputs[layer, 1] = x
        hidden = np.maximum(product(x + p["x_k"] * change, p["key.weight"]), 0)
        return product(hidden * hidden, p["value.weight"])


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
    """The weights as `predictor.cpp` takes them."""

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
