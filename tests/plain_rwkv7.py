"""RWKV-7 token by token in float64, which shares no code with the product, and files of states for it."""

import numpy as np
from safetensors.numpy import save_file


def random_states(seed=0, layers=2, shape=(2, 32, 32)):
    """By default, they fit the official tiny model."""
    random = np.random.RandomState(seed)
    return {f"blocks.{x}.att.time_state": np.float32(random.normal(0, 0.3, shape)) for x in range(layers)}


def save_states(path, states):
    save_file(states, path)
    return path


def _standardized(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _shift(x):
    return np.vstack([np.zeros_like(x[:1]), x[:-1]]) - x


def plain_logits(weights, ids):
    weights = {name: np.float64(x[0, 0] if x.shape[:2] == (1, 1) else x) for name, x in weights.items()}

    def within(prefix):
        return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}

    def norm(x, name):
        return _standardized(x, 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, first_values = norm(weights["emb.weight"][ids], "blocks.0.ln0"), None
    for block in range(sum(name.endswith(".r_k") for name in weights)):
        y, first_values = _time_mix(
            within(f"blocks.{block}.att."), norm(x, f"blocks.{block}.ln1"), first_values
        )
        x = x + y
        p, y = within(f"blocks.{block}.ffn."), norm(x, f"blocks.{block}.ln2")
        x = x + np.maximum((y + _shift(y) * p["x_k"]) @ p["key.weight"].T, 0) ** 2 @ p["value.weight"].T
    return norm(x, "ln_out") @ weights["head.weight"].T


def _time_mix(p, x, first_values):
    xr, xw, xk, xv, xa, xg = (x + _shift(x) * p[f"x_{name}"] for name in "rwkvag")
    r, k, v = xr @ p["receptance.weight"].T, xk @ p["key.weight"].T, xv @ p["value.weight"].T
    decay = np.exp(-np.exp(-0.5) * _sigmoid(p["w0"] + np.tanh(xw @ p["w1"]) @ p["w2"]))
    rate = _sigmoid(p["a0"] + xa @ p["a1"] @ p["a2"])
    if first_values is None:
        first_values = v
    else:
        v = v + (first_values - v) * _sigmoid(p["v0"] + xv @ p["v1"] @ p["v2"])
    heads, size = p["r_k"].shape
    each = (r, k * (1 + (rate - 1) * p["k_a"]), v, decay, rate, k * p["k_k"])
    r, k, v, decay, rate, unit = (one.reshape(-1, heads, size) for one in each)
    unit = unit / np.linalg.norm(unit, axis=-1, keepdims=True)
    state, outputs = p.get("time_state", np.zeros((heads, size, size))), []
    for t in range(len(x)):
        removed = np.einsum("hvk,hk,hj->hvj", state, unit[t], unit[t] * rate[t])
        state = state * decay[t, :, None] - removed + np.einsum("hv,hk->hvk", v[t], k[t])
        outputs.append(np.einsum("hvk,hk->hv", state, r[t]))
    y = _standardized(np.array(outputs), 64e-5).reshape(x.shape) * p["ln_x.weight"] + p["ln_x.bias"]
    y = y + ((r * k * p["r_k"]).sum(-1, keepdims=True) * v).reshape(x.shape)
    return (y * (_sigmoid(xg @ p["g1"]) @ p["g2"])) @ p["output.weight"].T, first_values
