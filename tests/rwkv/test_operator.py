"""`wkv7` on every path. The reference is itself held to the official outputs."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.checkpoint import checkpoint

from golden import OPERATOR, assert_gradients
from kernel_paths import PATHS, needs_compiler
from unified_trainer_torch.kernels import wkv7_paths
from unified_trainer_torch.kernels.wkv7_paths import random_inputs
from unified_trainer_torch.rwkv import wkv7

CPU = torch.device("cpu")
on_every_path = pytest.mark.parametrize("path", PATHS, indirect=True)


def case(tokens, size=32, dtype=torch.float32, rows=2, heads=2):
    state = random_inputs((rows, heads, size, size), torch.float32, CPU)[2]
    return [*random_inputs((rows, tokens, heads, size), dtype, CPU), state]


def with_gradients(outputs, inputs):
    upstream = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0].dtype) for x in outputs
    ]
    return [
        *outputs,
        *torch.autograd.grad(
            outputs, inputs, [g.to(x.dtype) for g, x in zip(upstream, outputs, strict=True)]
        ),
    ]


def assert_as_in_float64(inputs, tolerance=1e-5, reset=None):
    """Of each tensor's largest magnitude."""
    found = with_gradients(wkv7(*inputs, reset=reset), inputs)
    exact = with_gradients(
        wkv7_paths.reference([x.double() for x in inputs[:6]], inputs[6].double(), reset), inputs
    )
    for name, x, y in zip(["y", "state", *"rwkvab", "state in"], found, exact, strict=True):
        assert x.shape == y.shape
        assert (x.double() - y.double()).abs().max() <= tolerance * y.abs().max(), name
    return found


@on_every_path
def test_the_official_outputs_and_gradients(path):
    inputs = {name: torch.tensor(OPERATOR[name], requires_grad=True) for name in (*"rwkvab", "state0")}
    y, state = wkv7(*inputs.values())
    ((y * torch.tensor(OPERATOR["dy"])).sum() + (state * torch.tensor(OPERATOR["dstate"])).sum()).backward()
    assert_allclose(y.detach(), OPERATOR["y"], rtol=0, atol=1e-4)
    assert_allclose(state.detach(), OPERATOR["state"], rtol=0, atol=1e-4)
    assert_gradients({name: x.grad for name, x in inputs.items()}, OPERATOR)


@on_every_path
@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 33])
def test_any_length(path, tokens):
    assert_as_in_float64(case(tokens))


@on_every_path
def test_head_sizes_one_after_another(path):
    for size in (32, 64, 128, 32):
        assert_as_in_float64(case(18, size, rows=1))


@on_every_path
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)], ids=str)
def test_half_inputs_keep_an_fp32_state(path, dtype, tolerance):
    """The tolerance is one unit in the type's last place: only the results are rounded."""
    inputs = case(35, dtype=dtype)
    y, state, *_ = assert_as_in_float64(inputs, tolerance)
    assert (y.dtype, state.dtype) == (dtype, torch.float32)
    assert_allclose(state.detach(), wkv7_paths.reference(inputs[:6], inputs[6], None)[1].detach(), atol=2e-5)


@on_every_path
def test_a_reset_starts_a_new_document(path):
    inputs, reset = case(40), torch.zeros(2, 40, dtype=torch.bool)
    reset[0, [5, 15, 16, 17, 39]] = reset[1, [0, 32]] = True
    y, state, *gradients = assert_as_in_float64(inputs, reset=reset)
    alone, state_alone = wkv7(*(x[1:, 32:] for x in inputs[:6]))
    assert_allclose(y[1:, 32:].detach(), alone.detach(), atol=2e-5)
    assert_allclose(state[1:].detach(), state_alone.detach(), atol=2e-5)
    assert not gradients[-1][1].any()


@on_every_path
@pytest.mark.parametrize("w", [-0.5, -9.0], ids=["strongest", "slow"])
def test_gradients_are_exact_over_200_steps(path, w):
    """Undoing steps by dividing by the decay would be off by 1e-4 at the strongest."""
    inputs = case(200, rows=1, heads=1)
    inputs[1] = torch.full_like(inputs[1], w, requires_grad=True)
    assert_as_in_float64(inputs, 2e-5)


@on_every_path
def test_the_last_output_depends_on_the_first_value(path):
    r, w, k, v, a, b, _ = case(200, rows=1, heads=1)
    [dv] = torch.autograd.grad(wkv7(r, w - 8, k, v, a, b)[0][:, -1].sum(), v)
    assert dv[:, 0].abs().min() > 1e-3


@on_every_path
def test_a_key_that_repeats_is_solved_exactly(path):
    r, w, k, v, a, _, state = case(32, rows=1, heads=1)
    a = a[:, :1].expand_as(r)
    assert_as_in_float64([r, w - 8, k, v, a, -a, state], 1e-4)


@pytest.mark.parametrize("fastest", ["chunked", pytest.param("cpu", marks=needs_compiler)])
def test_a_decay_beyond_the_models_range(fastest, fresh_choice, monkeypatch):
    if fastest == "chunked":
        monkeypatch.setattr(fresh_choice, "kernel_paths", lambda device, dtype: [])
    inputs = case(40)
    inputs[1] = inputs[1] + 5 * torch.rand(inputs[1].shape, generator=torch.Generator().manual_seed(0))
    assert_as_in_float64(inputs, 1e-4)


def test_strided_inputs_and_no_gradient():
    inputs = case(20)
    strided = [x.detach().transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    for x, y in zip(wkv7(*strided), wkv7(*inputs), strict=True):
        assert_allclose(x, y.detach(), atol=1e-6)


def test_no_tokens_leave_the_state():
    inputs = case(0)
    y, state = wkv7(*inputs)
    assert y.shape == (2, 0, 2, 32)
    assert torch.equal(state, inputs[6])


def test_float64_passes_gradcheck():
    assert torch.autograd.gradcheck(wkv7, [x.double() for x in case(18, 2, rows=1, heads=1)])


def test_autocast_rounds_all_but_w_and_the_state():
    inputs = case(20)
    with torch.autocast("cpu", torch.bfloat16):
        y, state = wkv7(*inputs)
    rounded = [x if index in (1, 6) else x.bfloat16() for index, x in enumerate(inputs)]
    assert y.dtype == torch.bfloat16
    assert torch.equal(state, wkv7(*rounded)[1])
    assert {x.dtype for x in torch.autograd.grad(y.sum(), inputs)} == {torch.float32}


@needs_compiler
def test_it_is_registered_as_torch_requires():
    *inputs, state = case(20)
    torch.library.opcheck(torch.ops.unified_trainer.wkv7, (*inputs, None, state, "cpu", True))


@needs_compiler
def test_it_compiles_into_one_graph(fresh_choice):
    inputs = case(20)
    compiled = torch.compile(lambda *x: wkv7(x[0] * 2, *x[1:]), fullgraph=True)
    eager = with_gradients(wkv7(inputs[0] * 2, *inputs[1:]), inputs)
    for x, y in zip(with_gradients(compiled(*inputs), inputs), eager, strict=True):
        assert torch.equal(x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": torch.zeros(2, 5, 64)}, r"`r` is .*\[rows, tokens, heads, head size\]"),
        ({"k": torch.zeros(2, 4, 2, 32)}, r"`k` is \[2, 4, 2, 32\]"),
        ({"v": torch.zeros(2, 5, 2, 32, device="meta")}, r"`v` .* on meta"),
        ({"state": torch.zeros(1, 2, 32, 32)}, r"`state` .* needs \[2, 2, 32, 32\]"),
        ({"reset": torch.zeros(2, 5)}, "`reset` is torch.float32"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        wkv7(**dict(zip([*"rwkvab", "state"], case(5), strict=True)) | change)


@needs_compiler
@pytest.mark.parametrize("context", ["checkpoint", "inference", "export"])
def test_the_first_call_may_come_from_within_anything(fresh_choice, context):
    inputs = case(20)
    if context == "checkpoint":
        checkpoint(wkv7, *inputs, use_reentrant=False)[0].sum().backward()
    elif context == "inference":
        with torch.inference_mode():
            wkv7(*inputs)
    else:
        module = type("Module", (torch.nn.Module,), {"forward": lambda self, *x: wkv7(*x)})()
        torch.export.export(module, tuple(inputs))
    assert fresh_choice.select_path(CPU, torch.float32, 32).path == "cpu"


@needs_compiler
def test_it_compiles_with_sizes_that_change():
    compiled = torch.compile(wkv7, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (case(20), case(35, 64)):
        assert torch.equal(compiled(*inputs)[0], wkv7(*inputs)[0])
