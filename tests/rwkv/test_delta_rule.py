"""torch's gated delta rule, through WKV7's kernel and in chunks, against its definition in fp64."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F

from kernel_paths import needs_compiler
from unified_trainer.kernels.wkv7 import PATH_ENV
from unified_trainer_torch.kernels.delta_rule import gated_delta_rule, kernel_path

ROWS, TOKENS, HEADS = 2, 70, 2
DECAYS = {"weak": (1e-6, 0.1), "mixed": (1e-3, 55), "strong": (5, 55), "extreme": (1e-3, 1e4)}
"""The range of -g. Its logarithm is drawn evenly."""


def by_definition(q, k, v, g, rate, state, reset):
    outputs = []
    for t in range(q.shape[1]):
        state = state * (g[:, t].exp() * ~reset[:, t, None])[..., None, None]
        error = v[:, t] - torch.einsum("bhvk,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhv,bhk->bhvk", rate[:, t], error, k[:, t])
        outputs.append(torch.einsum("bhvk,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("path", [pytest.param("cpu", marks=needs_compiler), "chunked"])
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize(("key_size", "value_size", "starts"), [(32, 32, []), (8, 24, [0, 5, 6, 32, 69])])
def test_values_and_gradients_at_any_decay(monkeypatch, path, decay, key_size, value_size, starts):
    monkeypatch.setenv(PATH_ENV, path)
    assert kernel_path(torch.device("cpu"), 32) == (None if path == "chunked" else path)
    generator, steps = torch.Generator().manual_seed(0), (ROWS, TOKENS, HEADS)

    def drawn(*shape):
        return torch.randn(shape, generator=generator)

    q, k = F.normalize(drawn(2, *steps, key_size), dim=-1)
    g = -torch.empty(steps).uniform_(*torch.tensor(DECAYS[decay]).log(), generator=generator).exp()
    v, state = drawn(*steps, value_size), drawn(ROWS, HEADS, value_size, key_size)
    inputs, upstream = (q, k, v, g, drawn(*steps).sigmoid(), state), (drawn(*v.shape), drawn(*state.shape))
    reset = torch.zeros(ROWS, TOKENS, dtype=torch.bool)
    reset[1, starts] = True

    def results(function, dtype, reset):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves, reset)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [x.to(dtype) for x in upstream])]

    ours = results(gated_delta_rule, torch.float32, reset if starts else None)
    names = "y", "last state", "q", "k", "v", "g", "rate", "state"
    expected = dict(zip(names, results(by_definition, torch.float64, reset), strict=True))
    for x, (name, y) in zip(ours, expected.items(), strict=True):
        # The kernel finds g's gradient as a running sum of terms as large as k's, and rounds as those do.
        floor = 1e-6 * expected["k"].abs().max() if (name, path) == ("g", "cpu") else 0
        assert (x - y).abs().max() <= floor + 1e-5 * y.abs().max(), name
