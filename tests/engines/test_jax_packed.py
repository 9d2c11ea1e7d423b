"""A packed base on JAX: its decoder, its products, its memory, and its lowering for accelerators."""

import itertools
import re
from dataclasses import replace

import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jax_steps import engine_for, on_two_devices, pretend, temporary_bytes, trace_step
from packed_models import FORMATS, packed_twins, random_packed
from plain_attention import packed_batch
from support import lively_weights, random_batch
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.data.feed import make_step_batch
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Step
from unified_trainer.engine.recipe import Recipe
from unified_trainer.model_io.restore import write_model
from unified_trainer.models import FAMILIES
from unified_trainer_jax.backend import build_engine
from unified_trainer_jax.frozen import CPU_BLOCK, Matrix, frozen_product
from unified_trainer_jax.packed import decode

FOUR_BITS = FORMATS["4 bits"]


def adapted(family="llama", lora=None, **sizes):
    sizes = {"layers": 1, "width": 64, "heads": 2, "context_length": 16} | sizes
    return FAMILIES[family](**sizes, pretrained="base", lora={"rank": 2} | (lora or {}))


def all_packed(model):
    return {one.name: FOUR_BITS for one in model.parameters() if one.role}


def assert_close(gradients, expected, tolerance):
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert np.linalg.norm(gradient - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_the_decoder_gives_the_weights_of_the_host(format):
    packed = random_packed(format, (2, 3, 96))
    assert_array_equal(jax.jit(decode, static_argnums=0)(format, packed.rows), packed.decoded())


@pytest.mark.parametrize("form", ["packed", "rows", "kernel"])
def test_a_large_matrix_is_multiplied_in_blocks_of_which_the_last_overlaps(form):
    packed = random_packed(FOUR_BITS, (CPU_BLOCK // 256 + 3, 256))
    weights, random = packed.decoded(), np.random.RandomState(0)
    rows = jnp.asarray(weights, jnp.bfloat16)  # These need few bits.
    forms = {"packed": (packed.rows, FOUR_BITS), "rows": (rows,), "kernel": (rows.T, None, True)}
    matrix = Matrix(*forms[form])
    assert len(weights) % matrix.block_rows(jnp.float32, "cpu")
    x, grad = (random.randint(-2, 3, (3, size)).astype(np.float32) for size in weights.shape[::-1])
    with jax.default_matmul_precision("highest"):
        y, backward = jax.vjp(lambda x: frozen_product(x, matrix), x)
        assert_array_equal(y, x @ weights.T)  # No sum is rounded.
        assert_array_equal(backward(grad)[0], grad @ weights)


def test_a_large_head_gives_the_loss_of_its_decoded_weights():
    lora = {"targets": ["v_proj"], "train_tokens": (3, 200)}
    model = adapted(lora=lora, width=256, ffn_width=32, vocab_size=CPU_BLOCK // 256 + 3, tie_embeddings=True)
    packed, dense = packed_twins("jax", model, [FOUR_BITS], jit_compile=True)
    assert_close(packed.gradients(random_batch()), dense.gradients(random_batch()), 1e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", 3e-2), pytest.param("fp16", 5e-3, marks=pytest.mark.slow)]
)
def test_half_precision_and_dropout_train_as_on_the_decoded_base(precision, tolerance):
    """The tolerances are some roundings of each type, which XLA leaves out where it sees fit."""
    model = adapted(lora={"targets": ["v_proj"], "dropout": 0.3, "variant": "dora"}, ffn_width=32)

    def gradients(engine):
        def loss(weights):
            return engine._run(weights | engine.buffers, random_batch(), jax.random.key(0), "train")[0].mean

        return jax.jit(jax.grad(loss))(engine.tensors[WEIGHTS])

    assert_close(*map(gradients, packed_twins("jax", model, precision=precision)), tolerance)


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_step_keeps_no_decoded_matrix(checkpoints):
    """A block has seven matrices of one size, and at most three share an input."""
    model = adapted(lora={"targets": ["q_proj"]}, layers=2, width=512, ffn_width=512)
    engine = engine_for(model, packed=all_packed(model), activation_checkpointing=checkpoints)
    assert temporary_bytes(trace_step(engine, packed_batch(4))) < 3.5 * 4 * 512 * 512


def test_the_products_in_blocks_of_a_chain_of_layers_reuse_their_memory():
    def chain(x, matrices):
        for matrix in matrices:
            x = frozen_product(x, matrix)
        return x

    x = jax.ShapeDtypeStruct((1024, 4096), jnp.float32)
    matrix = Matrix(jax.ShapeDtypeStruct(FOUR_BITS.packed_shape((4096, 4096)), jnp.uint8), FOUR_BITS)
    few, many = (temporary_bytes(jax.jit(chain).trace(x, [matrix] * layers)) for layers in (3, 8))
    assert many < few + 4 * x.size


def test_a_compiled_step_decodes_one_expert_at_a_time():
    model = adapted("qwen3_moe", {"targets": ["q_proj"]}, width=128, experts=64, expert_width=128)
    engine = engine_for(model, packed=all_packed(model))
    assert temporary_bytes(trace_step(engine, packed_batch(4))) < 4 * 4 * (2 * 128 * 128)


@pytest.mark.parametrize(
    ("is_packed", "is_tied"),
    [(False, False), *(pytest.param(is_packed, True, marks=pytest.mark.slow) for is_packed in (False, True))],
)
def test_a_compiled_step_widens_a_large_head_only_in_blocks(is_packed, is_tied):
    sizes = {"width": 512, "ffn_width": 32, "vocab_size": 16 * CPU_BLOCK // 512, "tie_embeddings": is_tied}
    model = adapted(lora={"targets": ["v_proj"], "train_tokens": (3,)}, **sizes, frozen_dtype="bf16")
    engine = engine_for(model, packed=all_packed(model) if is_packed else {})
    assert temporary_bytes(trace_step(engine, packed_batch(4))) < 3 * 4 * CPU_BLOCK


@pytest.mark.parametrize("name", ["H100", "TPU"])
def test_a_step_lowers_for_an_accelerator_with_each_matrix_behind_a_barrier(monkeypatch, name):
    platform = pretend(monkeypatch, name)
    model = adapted("qwen3_moe", {"targets": ["q_proj"]}, experts=4, active_experts=2, expert_width=32)
    traced = trace_step(engine_for(model, "bf16", packed=all_packed(model)), packed_batch(10))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("ragged_dot" in program) == (name == "TPU")
    barriers = " ".join(re.findall(r"stablehlo.optimization_barrier.*", program))
    for one in model.parameters():
        if one.role:
            assert f"<{'x'.join(map(str, FOUR_BITS.packed_shape(one.shape)))}xui8>" in barriers, one.name


@pytest.mark.slow
def test_the_packed_experts_of_a_tpu_compute_what_the_tiles_do(monkeypatch):
    model = adapted("qwen3_moe", {"targets": ["v_proj"]}, experts=4, active_experts=2, expert_width=32)
    packed, dense = packed_twins("jax", model, [FOUR_BITS], jit_compile=True)
    expected = dense.gradients(random_batch())
    pretend(monkeypatch, "TPU")
    assert_close(packed.gradients(random_batch()), expected, 1e-4)


def compare_two_devices_with_one(shard_size, checkpoints):
    """Two devices do not divide three experts, so those are cut by rows, and the router by bytes."""
    lora = {"targets": ["q_proj", "down_proj"], "train_tokens": (3, 200)}
    model = adapted("qwen3_moe", lora, experts=3, active_experts=2, expert_width=32, tie_embeddings=True)
    matrices = zip((one for one in model.parameters() if one.role), itertools.cycle(FORMATS.values()))
    packed = {one.name: random_packed(format, one.shape) for one, format in matrices}
    step, results = Step(1, make_step_batch([random_batch(rows=2)], None), 1e-2, [0]), []
    training = TrainingConfig(precision="fp32", activation_checkpointing=checkpoints)
    for assignment in (SINGLE_DEVICE, DeviceAssignment(2, 0, 2, shard_size)):
        recipe = Recipe.create(model.trained(), OptimizerConfig(), training, assignment)
        engine = build_engine(model, replace(recipe, packed={name: x.format for name, x in packed.items()}))
        write_model(engine, (lively_weights(model) | {name: x.rows for name, x in packed.items()}).items())
        write_model(engine, ((one.name, one.initial_value(0) + 0.1) for one in model.trained()))
        results.append([float(number) for _ in range(3) for number in engine.step(step)[:2]])
    assert_allclose(*results, rtol=1e-4)
    assert results[0][-2] < results[0][0]
    for name, one in packed.items():
        assert_array_equal(engine.read(BUFFERS, name), one.rows)
        held = [shard.data.nbytes for shard in engine.buffers[name].addressable_shards]
        assert held == [one.rows.nbytes // shard_size] * 2, name


@pytest.mark.slow
@pytest.mark.parametrize(("shard_size", "checkpoints"), [(1, False), (2, False), (2, True)])
def test_two_devices_train_as_one_does_and_hold_their_share_of_the_bytes(shard_size, checkpoints):
    code = f"import test_jax_packed as tests; tests.compare_two_devices_with_one({shard_size}, {checkpoints})"
    done = on_two_devices(code)
    assert done.returncode == 0, done.stderr
