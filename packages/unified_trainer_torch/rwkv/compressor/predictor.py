"""RWKV-7, one byte at a time in fixed arithmetic. This defines an archive's probabilities."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.rwkv.compressor import arithmetic as fixed
from unified_trainer_torch.rwkv.compressor.arithmetic import Floats, Rounded, product, sigmoid

Predictor = Callable[[NDArray[np.int32]], NDArray[np.float64]]
"""A function that takes each segment's last byte, advances its state, and gives the next's frequencies."""

_LOW_RANK = ("w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2")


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
        state[...] = (
            state * d[..., None] + (unit * a)[..., None] * u[..., None, :] + k[..., None] * v[..., None, :]
        )
        y = fixed.standardize(fixed.in_order(state * r[..., None], -2), self._model.config.group_norm_eps)
        out = (
            y.reshape(x.shape) * p["ln_x.weight"] + p["ln_x.bias"] + (fixed.total(bonus) * v).reshape(x.shape)
        )
        return product(out * g, p["output.weight"]), first

    def _channel_mix(self, layer: int, x: Floats) -> Floats:
        p, change = self._model.within(f"blocks.{layer}.ffn."), self._inputs[layer, 1] - x
        self._inputs[layer, 1] = x
        hidden = np.maximum(product(x + p["x_k"] * change, p["key.weight"]), 0)
        return product(hidden * hidden, p["value.weight"])
