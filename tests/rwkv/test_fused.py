"""RWKV-7's layers through the C++ kernels, against their plain formulas in float64."""

import copy

import pytest
import torch

from kernel_paths import needs_compiler
from unified_trainer.kernels import compilers
from unified_trainer.models import rwkv7_specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import LOOKBACK_FIELDS
from unified_trainer.models.wkv7 import RecurrentState
from unified_trainer_torch.kernels import native
from unified_trainer_torch.layers import rwkv7
from unified_trainer_torch.layers.lookback import build_lookback

pytestmark = needs_compiler

WIDTH, HEAD_SIZE = 96, 32


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randomized(layer):
    for seed, (name, parameter) in enumerate(layer.named_parameters()):
        is_matrix = parameter.ndim == 2 and name != "r_k"
        parameter.data = draw(*parameter.shape, seed=seed) * (0.15 if is_matrix else 0.7)
    return layer


def time_mix(index=1, **options):
    ranks = {"decay_rank": 32, "a_rank": 8, "v_rank": 40, "g_rank": 64}
    sizes = {"index": index, "layers": 2, "head_size": HEAD_SIZE, "group_norm_eps": 1e-3, **ranks}
    return randomized(rwkv7.TimeMix(rwkv7_specs.TimeMix("att", WIDTH, **sizes, **options)))


def channel_mix(inner_width):
    return randomized(
        rwkv7.ChannelMix(
            rwkv7_specs.ChannelMix("ffn", WIDTH, inner_width, index=1, layers=2, head_size=HEAD_SIZE)
        )
    )


def documents(rows, tokens):
    """Resets come in a row, and on both sides of the kernels' borders at 32 and 64 tokens."""
    starts = torch.zeros(rows, tokens, dtype=torch.long)
    starts[0, [5, 6, 31, 32, 64]] = starts[-1, [33, tokens - 1]] = 1
    return {"segment_ids": starts.cumsum(1)}


def shared_prefix(rows, tokens):
    """Two replies follow a prefix of 20 tokens, and the second starts at token 45."""
    index = torch.arange(tokens)
    sources = torch.cat([index[:45], index[:20], index[45:]])
    spread = torch.stack([sources, (sources == 0).long()], -1)
    fields = spread, index + 20 * (index >= 45), torch.where(index == 45, 19, index - 1)
    return {name: x.expand(rows, *x.shape) for name, x in zip(LOOKBACK_FIELDS, fields, strict=True)}


def one_document(rows, tokens):
    return {}


def results(layer, dtype, fields, *, has_past, rows=3, tokens=71):
    """Return the outputs of a layer, and the gradients of its inputs and parameters, by name."""
    layer = copy.deepcopy(layer).to(dtype)
    shapes = {"x": (rows, tokens, WIDTH)} | ({"before": (rows, 1, WIDTH)} if has_past else {})
    if is_time_mix := isinstance(layer, rwkv7.TimeMix):
        shapes |= {"v_first": shapes["x"]} if hasattr(layer, "v0") else {}
        shapes |= {"state": (rows, *layer.r_k.shape, HEAD_SIZE)} if has_past else {}
    inputs = {name: draw(*shape, seed=len(name)).to(dtype).requires_grad_() for name, shape in shapes.items()}
    batch = {"input_ids": torch.zeros(rows, tokens), **fields(rows, tokens)}
    lookback = build_lookback(BatchContext(batch, None))
    cache = RecurrentState(inputs["before"], inputs.get("state")) if has_past else None
    y, _ = layer(inputs["x"], *[inputs.get("v_first")] * is_time_mix, lookback, cache)
    outputs = {"y": y} | ({"last state": cache.matrix} if has_past and is_time_mix else {})
    inputs |= {name: x for name, x in layer.named_parameters() if x.requires_grad}
    upstream = [draw(*x.shape, seed=9).to(x.dtype) for x in outputs.values()]
    gradients = torch.autograd.grad([*outputs.values()], [*inputs.values()], upstream)
    return outputs | dict(zip(inputs, gradients, strict=True))


def assert_as_plain(layer, fields=one_document, tolerance=2e-5, autocast=False, **options):
    expected = results(layer, torch.float64, fields, **options)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert rwkv7._kernels_for(torch.ones(1), HEAD_SIZE)
        found = results(layer, torch.float32, fields, **options)
    errors = {
        name: float((found[name] - x).detach().norm() / x.detach().norm()) for name, x in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


CASES = [(one_document, False), (one_document, True), (documents, True), (shared_prefix, False)]


@pytest.mark.parametrize(("fields", "has_past"), CASES)
@pytest.mark.parametrize(
    "options", [{"index": 0}, {}, {"initial_state": True}], ids=["first", "later", "tuned"]
)
def test_the_time_mix_is_its_plain_formulas(options, fields, has_past):
    assert_as_plain(time_mix(**options), fields, has_past=has_past)


@pytest.mark.parametrize(("fields", "has_past"), CASES)
@pytest.mark.parametrize("inner_width", [128, 50])
def test_the_channel_mix_is_its_plain_formulas(inner_width, fields, has_past):
    assert_as_plain(channel_mix(inner_width), fields, has_past=has_past)


@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (70, 1), (3, 64)])
def test_rows_may_end_anywhere_in_a_block(rows, tokens):
    assert_as_plain(time_mix(), has_past=True, rows=rows, tokens=tokens)


def test_some_factors_may_be_frozen():
    layer = time_mix()
    for name in ("w1", "a2", "g1", "g2", "x_v", "k_k"):
        getattr(layer, name).requires_grad_(False)
    assert_as_plain(layer, has_past=False)


def test_bf16_is_close():
    assert_as_plain(time_mix(), documents, 0.03, autocast=True, has_past=True)
    assert_as_plain(channel_mix(128), documents, 0.03, autocast=True, has_past=True)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_vector_widths_of_other_cpus_give_the_same_numbers(monkeypatch, lanes):
    flags = [*compilers.rwkv7_flags(HEAD_SIZE, "float32"), f"-DLANES={lanes}", "-O0", "-w"]
    library = native.cpu_library(compilers.RWKV7_SOURCES, flags)
    monkeypatch.setattr(rwkv7, "cpu_kernels", lambda size, dtype: library)
    assert_as_plain(time_mix(), documents, has_past=True)


def test_the_number_of_threads_changes_no_bit():
    layer, found = time_mix(initial_state=True), []
    for name in ("receptance", "key", "value", "output"):  # torch's products do depend on it.
        setattr(layer, name, torch.nn.Identity())
    for threads in (3, 1):
        torch.set_num_threads(threads)
        found.append(results(layer, torch.float32, documents, has_past=True))
    assert all(torch.equal(x, found[1][name]) for name, x in found[0].items())
