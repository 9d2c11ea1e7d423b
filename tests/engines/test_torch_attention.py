"""Each path of torch's attention against the definition, and what each keeps for the backward pass."""

import itertools
from functools import cache

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from unified_trainer.engine.targets import SHARED
from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.layers import dispatch
from unified_trainer_torch.layers.kv_cache import PLACEMENT, CachedPlan, KVCache, Placement
from unified_trainer_torch.layers.mask import BLOCK
from unified_trainer_torch.layers.varlen import Varlen

LENGTH = 2 * BLOCK + 77


def segments(*rows, length=LENGTH, prefix=0):
    """Each row repeats its lengths of documents, after the prefix that they share."""
    ids = np.stack([np.repeat(np.arange(length) + 1, np.resize(row, length))[:length] for row in rows])
    ids[np.arange(length) < np.resize(prefix, (len(rows), 1))] = SHARED
    return ids.astype(np.int32)


def positions_of(segment_ids):
    """Each token's place in its own copy of the prefix and its document."""
    return np.tril(in_sight(segment_ids)).sum(-1) - 1


def in_sight(segment_ids):
    of_key = segment_ids[:, None]
    return (segment_ids[..., None] == of_key) | (of_key == SHARED)


def plan_for(segment_ids, window, length=LENGTH, rows=2, has_sinks=False):
    batch = {"input_ids": torch.zeros(rows, length, dtype=torch.int32)}
    if segment_ids is not None:
        batch["segment_ids"] = torch.from_numpy(segment_ids)
        if window:
            batch["position_ids"] = torch.from_numpy(positions_of(segment_ids))
    return dispatch.Plan.of(BatchContext(batch, None), window, 8, has_sinks)


def inputs(length=LENGTH, rows=2, size=8):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(rows, length, heads, size, generator=generator).requires_grad_() for heads in (4, 2, 2)
    ]


def by_definition(q, k, v, segment_ids, window, sinks=None):
    q, k, v = q.double(), k.double().repeat_interleave(2, 2), v.double().repeat_interleave(2, 2)
    allowed = np.tri(q.shape[1], dtype=bool)[None]
    if segment_ids is not None:
        allowed = allowed & in_sight(segment_ids)
    if window:  # The last so many of the keys that it would otherwise see
        allowed = allowed & (allowed[..., ::-1].cumsum(-1)[..., ::-1] <= window)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~torch.from_numpy(allowed)[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : q.shape[1]]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2).float()


MASKS = {
    "causal": (None, None),
    "window": (None, 100),
    "short documents": (segments([3, 20], [40, 1]), None),
    "long documents": (segments([700, 90], [BLOCK]), None),
    "documents in a window": (segments([700, 90], [30]), 600),
    "a prefix before short documents": (segments([30], [25], prefix=12), None),
    "a prefix before long documents": (segments([400, 600], [LENGTH], prefix=12), None),
    "a window that reaches into a prefix": (segments([30], [200], prefix=[BLOCK + 70, BLOCK + 50]), 45),
}


def with_gradients(output, tensors):
    return [output, *torch.autograd.grad(output, tensors, tensors[0].detach().flatten(2))]


@cache
def expected(name):
    tensors = inputs()
    return with_gradients(by_definition(*tensors, *MASKS[name]), tensors)


@pytest.mark.parametrize("kernel", ["cpu", "efficient", "unfused"])
@pytest.mark.parametrize("name", MASKS)
def test_each_path_has_the_values_and_gradients_of_the_definition(monkeypatch, name, kernel):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    tensors = inputs()
    output = dispatch.attend(*tensors, plan_for(*MASKS[name]))
    torch.testing.assert_close(with_gradients(output, tensors), expected(name), atol=5e-5, rtol=1e-4)


SINKS = [-4.0, 0.0, 2.5, 6.0]


@pytest.mark.parametrize(
    ("kernel", "length", "documents", "prefix", "window", "path"),
    [
        ("cpu", 60, None, 0, None, "cpu masked"),
        ("cpu", 60, [7], 0, 5, "cpu masked"),
        ("cpu", BLOCK + 9, [30], 0, 20, "cpu blocks"),
        ("cpu", 160, [70], 0, None, "cpu by document"),
        ("cpu", 300, [100], 12, None, "cpu by document"),
        ("cpu", 60, [7], [9, 3], 5, "cpu masked"),
        ("cpu", 300, [100], 70, 110, "cpu by document"),
        ("flash", 60, [7], 9, 5, "efficient masked"),
        ("flash", 60, [7], 0, None, "efficient masked"),
        ("efficient", BLOCK + 9, None, 0, None, "efficient blocks"),
        ("unfused", 60, None, 0, 20, "unfused blocks"),
    ],
)
def test_sinks_take_their_share_on_each_path(monkeypatch, kernel, length, documents, prefix, window, path):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    segment_ids = documents and segments(documents, documents, length=length, prefix=prefix)
    plan = plan_for(segment_ids, window, length, has_sinks=True)
    *qkv, sinks = tensors = [*inputs(length), torch.tensor(SINKS, requires_grad=True)]
    assert plan.describe(qkv[0], compiled=False) == path
    outputs = dispatch.attend(*qkv, plan, sinks=sinks), by_definition(*qkv, segment_ids, window, sinks)
    torch.testing.assert_close(*(with_gradients(y, tensors) for y in outputs), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("prefix", "window"), [([45, 0], None), ([64, 1], 50), ([100, 37], 7), ([150, 96], 40)]
)
def test_our_kernel_attends_to_a_shared_prefix(monkeypatch, prefix, window):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    segment_ids = segments([70, 3, 20], [33], length=203, prefix=prefix)
    plan = plan_for(segment_ids, window, 203, has_sinks=True)
    *qkv, sinks = tensors = [*inputs(203, size=32), torch.tensor(SINKS, requires_grad=True)]
    if not dispatch._own_kernels(qkv[0], plan):
        pytest.skip("needs a C++ compiler")
    outputs = dispatch.attend(*qkv, plan, sinks=sinks), by_definition(*qkv, segment_ids, window, sinks)
    torch.testing.assert_close(*(with_gradients(y, tensors) for y in outputs), atol=1e-4, rtol=1e-4)


def test_a_compiled_window_reaches_into_any_prefix_of_like_length_with_one_program():
    torch.compiler.reset()
    compiled = torch.compile(dispatch.attend, backend="eager", fullgraph=True, dynamic=False)
    length = BLOCK + 60
    tensors = inputs(length)
    for index, prefix in enumerate(([20, 300], [7, 0])):
        segment_ids = segments([9], [40], length=length, prefix=prefix)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = compiled(*tensors, plan_for(segment_ids, 30, length))
        torch.testing.assert_close(output, by_definition(*tensors, segment_ids, 30), atol=5e-5, rtol=1e-4)


def test_compiled_blocks_serve_any_documents_with_one_program():
    torch.compiler.reset()
    compiled = torch.compile(dispatch.attend, backend="aot_eager", fullgraph=True, dynamic=False)
    tensors = inputs()
    for index, name in enumerate(("short documents", "long documents", "a prefix before long documents")):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = compiled(*tensors, plan_for(*MASKS[name]))
        torch.testing.assert_close(with_gradients(output, tensors), expected(name), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["cpu", "efficient", "unfused"])
@pytest.mark.parametrize("sinks", [None, torch.tensor(SINKS)], ids=["plain", "sinks"])
@torch.no_grad()
def test_a_long_prompt_after_a_cache_sees_what_a_whole_pass_does(monkeypatch, sinks, kernel):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    q, k, v = inputs()
    cache, outputs = KVCache(specs.Attention("", 32, heads=4, kv_heads=2, head_size=8)), []
    cache.keys, cache.values = torch.zeros(2, 2, 2, 4 * BLOCK, 8)
    for start, stop in itertools.pairwise((0, 30, LENGTH - 5, LENGTH - 1, LENGTH)):
        positions, placement = torch.arange(start, stop).expand(2, -1), Placement(slice(0, 2), [start] * 2)
        context = BatchContext(
            {"input_ids": positions, "position_ids": positions, PLACEMENT: placement}, None
        )
        part = (x[:, start:stop] for x in (q, k, v))
        outputs.append(CachedPlan.of(context, 700, 8, sinks is not None).attend(*part, None, cache, sinks))
    whole = by_definition(q, k, v, None, 700, sinks)
    torch.testing.assert_close(torch.cat(outputs, 1), whole, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["cpu", "efficient", "unfused"])
@pytest.mark.parametrize(
    ("lengths", "window", "prefix"), [(None, None, 0), (None, 900, 0), ([9], None, 0), ([2000], None, 12)]
)
def test_the_backward_pass_keeps_bytes_in_proportion_to_the_tokens(
    monkeypatch, kernel, lengths, window, prefix
):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    length, kept = 4 * BLOCK, {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    tensors = inputs(length, rows=1)
    plan = plan_for(lengths and segments(lengths, length=length, prefix=prefix), window, length, rows=1)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        dispatch.attend(*tensors, plan)
    assert 0 < sum(kept.values()) < 3 * sum(x.nbytes for x in tensors)


def test_flash_attention_is_told_where_each_document_starts():
    packed = np.array([[1, 1, 1, 2, 2, 0], [1, 2, 2, 2, 2, 3]], np.int32)
    varlen = Varlen.of(plan_for(packed, None, 6).mask, 2)
    assert (varlen.starts.tolist(), varlen.starts.dtype) == ([0, 3, 5, 6, 7, 11, 12], torch.int32)
    assert (len(varlen.longest), varlen.earlier_keys) == (4, -1)
    varlen = Varlen.of(plan_for(None, 4, 6).mask, 2)
    assert (varlen.starts.tolist(), len(varlen.longest), varlen.earlier_keys) == ([0, 6, 12], 6, 3)
