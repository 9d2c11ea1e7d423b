"""What torch would do on a GPU or a Mac, shown on the meta device and on a CPU."""

import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from objective_cases import replies_to
from support import EVERY_LAYER, MODELS, SIZES, inference_recipe, language_engine, random_batch
from torch_ranks import PACKED, packed_engine
from unified_trainer import InputError
from unified_trainer.config.objective import DpoConfig
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.engine.protocol import Step, StepBatch
from unified_trainer.engine.recipe import Recipe
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.models import specs
from unified_trainer.models.families import LlamaConfig
from unified_trainer.models.lora import LoraConfig
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer_torch import backend, device, loss, rng
from unified_trainer_torch.decoding import readout
from unified_trainer_torch.kernels import unpack_operator
from unified_trainer_torch.layers import dispatch

LORA = {"pretrained": "base", "frozen_dtype": "bf16", "lora": LoraConfig(rank=8)}
PARTITIONED = "aot_eager_decomp_partition"
"""The backend that chooses what to keep as Inductor does, but builds no kernels."""


@pytest.fixture(autouse=True)
def compiling_quickly():
    torch.compiler.reset()
    device._trial_failure.cache_clear()
    with torch.compiler.set_stance(force_backend=PARTITIONED):
        yield
    device._trial_failure.cache_clear()


@pytest.fixture
def on_meta(monkeypatch):
    """Tensors on the meta device have no values, so reading one raises, as does mixing it with a CPU's."""
    for name, module in list(sys.modules.items()):
        if name.startswith("unified_trainer_torch") and hasattr(module, "best_device"):
            monkeypatch.setattr(module, "best_device", lambda: torch.device("meta"))
    monkeypatch.setattr(device, "_trial_failure", lambda _: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # It has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.append((func.overloadpacket.__name__, args, result))
        return result

    def tensors(self):
        return [x for _, _, result in self.calls for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


def packed_batch(length, document=50, used=None):
    batch = random_batch(2, length)
    batch["position_ids"], batch["segment_ids"] = np.zeros((2, 2, length), np.int32)
    batch["segment_ids"][:], batch["position_ids"][:] = np.divmod(np.arange(length), document)
    batch["labels"][:, used or length :] = -100
    return batch


def attention_layers(model):
    return [block.mixer for block in model.architecture().blocks if isinstance(block.mixer, specs.Attention)]


def step_on(engine, *batches):
    return engine.step(Step(1, StepBatch(batches, 100), 0.1, [0] * len(batches)))


def training_engine(model, **training):
    recipe = Recipe.create(model.trained(), OptimizerConfig(), TrainingConfig(precision="fp32", **training))
    return backend.build_engine(model, recipe)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "unfused"])
@pytest.mark.parametrize("name", [*EVERY_LAYER, "lora"])
def test_a_step_on_a_device_reads_nothing_back_and_has_no_float64(on_meta, monkeypatch, name, kernel):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    model = MODELS["llama"].model_copy(update=LORA) if name == "lora" else MODELS[name]
    engine = training_engine(model, ema_decay=0.9, loss_scale="dynamic")
    with Calls() as calls:
        result = step_on(engine, packed_batch(16, 5), random_batch())
    assert result.loss.is_meta and result.grad_norm.is_meta
    assert not any(x.dtype == torch.float64 and x.is_meta for x in calls.tensors())


def test_replies_that_share_a_prompt_get_a_mask_on_a_device_and_read_nothing_back(on_meta, monkeypatch):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: "flash")
    engine = training_engine(MODELS["smollm3-unlike"])
    engine.use_objective(Dpo(DpoConfig()))
    [batch] = ReplyBatcher(1, True).batches([Row(replies_to(6, 9, 4), of_row={REFERENCE: np.zeros(2)})])
    assert engine.attention_path(batch) == "efficient masked"
    assert step_on(engine, batch).loss.is_meta


@pytest.mark.parametrize("name", [*EVERY_LAYER, "packed"])
def test_a_decoder_on_a_device_reads_back_only_its_readout(on_meta, monkeypatch, name):
    monkeypatch.setattr(readout, "_on_host", lambda result: result)
    engine = packed_engine(PACKED["llama"]) if name == "packed" else training_engine(MODELS[name])
    decoder, ids, draw = engine.decoder(3), random_batch()["input_ids"], Draw(Sampler(0.7, 9, 0.9), 256)
    noise = np.stack([draw.noise(np.random.Philox(0))] * 2)
    with Calls() as calls:
        decoder.reserve(16)
        decoder.prefill(2, 0, ids[0, :7])
        decoder.load(0, decoder.save(2, 7))
        decoder.load(1, None)
        decoder.reserve(100)
        tokens = decoder.step(np.array([7, 0], np.int32), ids[:2, :1].copy(), draw, noise)
    assert tokens.is_meta and tokens.shape == (2,)
    assert not any(x.dtype == torch.float64 and x.is_meta for x in calls.tensors())


def test_a_packed_base_on_a_device_without_a_kernel_reads_nothing_back_and_says_so(on_meta, caplog):
    unpack_operator._warn_once.cache_clear()
    engine = packed_engine(PACKED["llama"], precision="fp32")
    with Calls() as calls:
        result = step_on(engine, random_batch())
    assert result.loss.is_meta and not any(x.dtype == torch.float64 and x.is_meta for x in calls.tensors())
    assert caplog.text.count("decoded by torch's own operators, since there is no kernel for meta") == 1


@pytest.mark.parametrize(
    ("kernel", "window", "packed", "path"),
    [
        ("flash", None, True, "flash varlen"),
        ("flash", 700, False, "flash varlen"),
        ("efficient", 700, True, "efficient blocks"),
        ("unfused", None, False, "unfused blocks"),
    ],
)
def test_no_path_makes_an_array_of_all_scores(on_meta, monkeypatch, kernel, window, packed, path):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    sizes = {"layers": 1, "width": 32, "heads": 4, "kv_heads": 2, "context_length": 2048}
    engine = training_engine(LlamaConfig(**sizes, variant="mistral", sliding_window=window))
    batch = packed_batch(2048) if packed else random_batch(2, 2048)
    with Calls() as calls:
        step_on(engine, batch)
    assert engine.attention_path(batch) == path
    assert not any(x.shape.count(2048) > 1 for x in calls.tensors())
    windows = [args[9] for name, args, _ in calls.calls if name == "_varlen_attn"]
    assert windows == ([[699 if window else -1, 0]] if kernel == "flash" else [])


@pytest.mark.parametrize(("kernel", "heads"), [("flash", 2), ("efficient", 4)])
def test_grouped_heads_are_repeated_where_flash_attention_cannot_run(monkeypatch, kernel, heads):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    engine = language_engine("torch", MODELS["llama-grouped-tied"])
    with Calls() as calls:
        engine.evaluate(random_batch())
    assert {args[1].shape[1] for name, args, _ in calls.calls if "scaled_dot_product" in name} == {heads}


@pytest.mark.parametrize(
    "model",
    [*filter(attention_layers, map(MODELS.get, EVERY_LAYER)), LlamaConfig(**SIZES, variant="qwen3", **LORA)],
)
def test_flash_attention_gets_half_precision_throughout(monkeypatch, model):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: "flash")
    engine = backend.build_engine(model, replace(inference_recipe(model), precision="bf16"))
    batch = engine._on_device(packed_batch(16, 5))
    with FakeTensorMode(allow_non_fake_inputs=True), engine._in_precision(), Calls() as calls:
        engine.model(batch)
    inputs = [args[:3] for name, args, _ in calls.calls if name == "_varlen_attn"]
    assert len(inputs) == sum(not layer.sinks for layer in attention_layers(model))
    assert all((x.dtype, x.ndim, x.is_contiguous()) == (torch.bfloat16, 3, True) for x in tree_leaves(inputs))
    masked = [args[:3] for name, args, _ in calls.calls if "scaled_dot_product" in name]  # For sinks
    assert len(inputs + masked) == len(attention_layers(model))
    assert all(x.dtype == torch.bfloat16 for x in tree_leaves(masked))


def test_compiled_flash_attention_takes_any_documents_in_four_programs(on_meta, monkeypatch):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: "flash")
    model = LlamaConfig(layers=2, width=32, heads=4, kv_heads=2, context_length=512)
    engine, graphs = training_engine(model, jit_compile=True), []

    def record(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend(PARTITIONED)(graph, inputs)

    with torch.compiler.set_stance(force_backend=record):
        for used in range(20, 513, 41):
            step_on(engine, packed_batch(512, document=used // 3, used=used))
    assert sum("varlen_attn" in graph for graph in graphs) == 4
    assert len(graphs) <= 4 + 2  # The loss, for one size and then for any


def kept_bytes(engine, batch):
    """What the backward pass keeps, besides the model's own tensors."""
    own, kept = {x.untyped_storage().data_ptr() for x in engine.model.state_dict().values()}, {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), engine._in_precision():
        mean = engine.loss_module(engine._on_device(batch)).mean
    gradients = torch.autograd.grad(mean, list(engine._parameters.values()))
    return sum(size for address, size in kept.items() if address not in own), gradients


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
def test_compiled_lora_keeps_no_copy_of_its_base_and_few_more_activations(precision, tolerance):
    model = LlamaConfig(layers=3, width=128, heads=2, kv_heads=1, context_length=128, **LORA)
    results = []
    for is_compiled in (False, True):
        recipe = replace(inference_recipe(model), precision=precision, jit_compile=is_compiled)
        engine = backend.build_engine(model, recipe)
        generator = torch.Generator().manual_seed(0)
        for tensor in engine.model.state_dict().values():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.05 + (tensor.ndim == 1))
        results.append(kept_bytes(engine, random_batch(4, 128)))
    (eager, expected), (compiled, gradients) = results
    assert compiled <= 1.2 * eager
    for gradient, reference in zip(gradients, expected, strict=True):
        assert (gradient - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("name", ["gemma4-all", "qwen3_5_moe-all", "gpt_oss-all"])
def test_compiled_experts_delta_rule_and_sinks_have_the_gradients_of_uncompiled_ones(name):
    engine, batch = language_engine("torch", MODELS[name]), packed_batch(16, 5)
    expected = kept_bytes(engine, batch)[1]
    for block in engine.model.block_list()[:2]:
        block.compile(fullgraph=True, dynamic=False)
    for gradient, reference in zip(kept_bytes(engine, batch)[1], expected, strict=True):
        assert (gradient - reference).norm() <= 1e-4 * reference.norm()


@pytest.mark.parametrize("formula", [loss.cross_entropy_in_place, loss.cross_entropy])
def test_a_chunk_of_the_loss_ignores_the_padding_of_a_bucket(formula):
    logits = torch.randn(5, 9, generator=torch.Generator().manual_seed(0)).requires_grad_()
    labels = torch.tensor([3, 0, 8, -100, -100])
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    found = formula(logits.detach().clone(), labels[:, None], True)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, logits)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a device on which compiling fails")
@pytest.mark.parametrize(("has_headers", "says"), [(True, "fails on a tiny function"), (False, "Python.h")])
def test_auto_tries_a_compilation_and_says_that_it_goes_on_without(
    monkeypatch, tmp_path, caplog, has_headers, says
):
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(device.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(device, "_missing_for_triton", lambda _: None)
    assert not device.should_compile("auto", torch.device("cuda"))
    assert "Going on uncompiled" in caplog.text and says in caplog.text
    with pytest.raises(InputError, match=rf"`training.jit_compile` is true.*{says}"):
        device.should_compile(True, torch.device("cuda"))


def test_checkpointing_repeats_the_masks_where_torch_saves_no_generator(monkeypatch):
    """The CPU's generator stands in for that of MPS, which torch passes over."""
    monkeypatch.setattr(rng, "default_generator", lambda _: torch.default_generator)
    x, options = torch.ones(256, requires_grad=True), rng.checkpoint_options(torch.device("mps"))
    y = checkpoint(torch.nn.functional.dropout, x, preserve_rng_state=False, **options)
    state = torch.get_rng_state()
    y.sum().backward()
    assert torch.equal(x.grad, y) and torch.equal(torch.get_rng_state(), state)
