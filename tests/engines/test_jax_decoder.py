"""What is JAX's own in decoding: its programs, their memory, and several devices."""

import math
import re
from dataclasses import replace

import pytest

jax = pytest.importorskip("jax")

import numpy as np
from numpy.testing import assert_allclose

from decoding import all_logits, decoded_logits
from jax_steps import assert_decodes_as_it_trains, engine_for, on_two_devices, pretend, record_programs
from packed_models import FORMATS, random_packed
from support import MODELS, inference_recipe, language_engine, random_batch
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS
from unified_trainer.generation.batching import BatchGenerator, Request
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.models import FAMILIES
from unified_trainer.models.families import LlamaConfig
from unified_trainer_jax import decoder as jax_decoder
from unified_trainer_jax.few_rows import cpu_product
from unified_trainer_jax.frozen import Matrix

GREEDY = Draw(Sampler(), 256)


@pytest.fixture
def compilations():
    """The name of each program that XLA is asked for from now on, whether or not a cache on disk has it."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def sample(engine, lengths, batch_size):
    requests = [Request([at] * length, 1 + at % 5) for at, length in enumerate(lengths)]
    generator = BatchGenerator(engine.decoder, GREEDY, ByteTokenizer.pieces, None, batch_size)
    return list(generator.complete(requests))


def test_the_programs_are_few_and_serve_every_block_prompt_and_decoder(monkeypatch, compilations):
    monkeypatch.setattr(jax_decoder, "CPU_FREE_WORK", 0)  # As for a large model
    monkeypatch.setattr(jax_decoder, "LONGEST_PASS", 32)
    engine = engine_for(LlamaConfig(layers=3, width=16, heads=2, context_length=256))
    sample(engine, [12, 30, 7], batch_size=2)
    # Passes of 16 and 32 tokens, and steps of one row and of two
    assert [sum(name in one for one in compilations) for name in ("run_block", "embed", "read_out")] == [
        4,
        4,
        2,
    ]
    compilations.clear()
    engine.write(WEIGHTS, "model.norm.weight", np.ones(16))
    assert len(sample(engine, range(1, 250, 7), batch_size=2)) == 36
    assert [name for name in compilations if "_row" not in name] == []


def test_blocks_of_rwkv_share_a_program_though_each_starts_from_its_own_values():
    blocks = engine_for(FAMILIES["rwkv7"](layers=4, width=64))._programs.blocks
    assert [block.kind for block in blocks] == [0, 1, 1, 1]


@pytest.mark.parametrize("free", [0, 64])
def test_the_passes_over_a_prompt_cover_it_with_little_padding(free):
    for length in range(1, 600):
        sizes = list(jax_decoder._passes(length, free))
        assert sum(sizes[:-1]) < length <= sum(sizes) < length + max(16, free, length // 3 + 1)
        assert set(sizes) <= {16, 32, 64, 128, 256} and len(sizes) <= 3 + length // 256


def test_rows_keep_their_states_as_the_cache_grows_and_a_prompt_takes_several_passes(monkeypatch):
    monkeypatch.setattr(jax_decoder, "LONGEST_PASS", 128)
    model = FAMILIES["qwen3_5"](layers=2, width=16, heads=2, full_layers=[1], context_length=300)
    engine, ids = language_engine("jax", model), random_batch(3, 300)["input_ids"]
    decoder, starts = engine.decoder(3), np.int32([299, 150, 70])
    decoder.prefill(0, 0, ids[2, :70])
    saved = decoder.save(0, 70)
    decoder.prefill(1, 0, ids[1, :150])
    decoder.load(0, None)
    decoder.prefill(0, 0, ids[0, :299])
    decoder.load(2, saved)
    logits = decoder.step(starts, ids[range(3), starts, None], all_logits)
    assert_allclose(logits[:, 0], engine.logits(ids)[range(3), starts], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [("gpt_oss-all", "fp32", 1e-4), ("llama", "bf16", 0.1), ("gpt2", "fp16", 0.02)],
)
def test_frozen_matrices_decode_as_plain_ones_do(name, precision, tolerance):
    """Half precision rounds each product, and the logits reach about 4."""
    model, ids = MODELS[name].model_copy(update={"frozen_dtype": "bf16"}), random_batch(1, 9)["input_ids"]
    frozen = language_engine("jax", model, replace(inference_recipe(model), precision=precision))
    plain = language_engine("jax", MODELS[name])
    for matrix in frozen.layouts()[BUFFERS].stored:
        plain.write(WEIGHTS, matrix, frozen.read(BUFFERS, matrix).astype(np.float32))
    assert_allclose(decoded_logits(frozen, ids, 7), plain.logits(ids)[:, 7:], atol=tolerance)


def advance(engine, monkeypatch, length):
    """Prefill one of 16 rows, step two of them, and return the traces of the programs."""
    monkeypatch.setattr(jax_decoder, "CPU_FREE_WORK", 0)
    decoder, traces = engine.decoder(16), record_programs(engine, monkeypatch, runs=False)
    decoder.reserve(length)
    decoder.prefill(1, 0, np.ones(9, np.int32))
    decoder.step(np.int32([0, 9]), np.ones((2, 1), np.int32), GREEDY, np.ones((2, 1), np.float32))
    return traces


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (LlamaConfig(layers=1, width=32, heads=2), "bf16"),
        pytest.param(LlamaConfig(layers=1, width=32, heads=2), "fp32", marks=pytest.mark.slow),
        pytest.param(MODELS["gemma4-all"], "fp16", marks=pytest.mark.slow),
    ],
)
def test_no_program_copies_a_cache(monkeypatch, model, precision):
    traces = advance(engine_for(model, precision), monkeypatch, 8192)
    for traced in traces["run_block"]:
        keys = traced.args_info[0][0].mixer["keys"]
        size = np.prod(keys.shape) * keys.dtype.itemsize
        memory = traced.lower().compile({"xla_backend_optimization_level": 3}).memory_analysis()
        assert memory.alias_size_in_bytes == 2 * size and memory.temp_size_in_bytes < size / 16


@pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param(model, name, marks=() if model == "qwen3_5_moe-all" else pytest.mark.slow)
        for model in ("gemma4-all", "qwen3_5_moe-all", "gpt_oss-all", "rwkv7")
        for name in ("H100", "TPU")
    ],
)
def test_the_programs_lower_for_accelerators_and_donate_the_caches(monkeypatch, name, model):
    platform, engine = pretend(monkeypatch, name), engine_for(MODELS[model], "bf16")
    traces = advance(engine, monkeypatch, 4096)
    for traced in [*traces["embed"], *traces["read_out"]]:
        traced.lower(lowering_platforms=(platform,))
    for traced in traces["run_block"]:
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert program.count("tf.aliasing_output") == len(jax.tree.leaves(traced.args_info[0][0])) > 0


def test_decoding_follows_an_adapter_as_it_trains_and_changes_nothing():
    lora = {"rank": 2, "variant": "dora", "dropout": 0.5, "targets": ["v_proj"]}
    model = LlamaConfig(layers=1, width=16, heads=2, pretrained="base", frozen_dtype="bf16", lora=lora)
    engine = language_engine("jax", model)
    for one in model.trained():
        engine.write(WEIGHTS, one.name, np.random.RandomState(0).normal(0, 0.5, one.shape))
    assert_decodes_as_it_trains(engine, engine, random_batch(2, 9)["input_ids"])


def exchange_on_two_devices():
    """Print the most elements that a collective gives, with replicated weights and then with sharded ones."""
    jax_decoder.CPU_FREE_WORK = 0
    model, ids = LlamaConfig(layers=1, width=64, heads=2, context_length=16), random_batch(2, 2)["input_ids"]
    expected = language_engine("jax", model).logits(ids)
    for shard_size in (1, 2):
        recipe = replace(inference_recipe(model), assignment=DeviceAssignment(2, 0, 2, shard_size))
        engine = language_engine("jax", model, recipe)
        traces = record_programs(engine, pytest.MonkeyPatch())
        assert_allclose(decoded_logits(engine, ids, 0), expected, atol=1e-4)
        programs = "".join(traced.lower().compile().as_text() for own in traces.values() for traced in own)
        results = re.findall(r"= (.*) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", programs)
        shapes = re.findall(r"\[([\d,]+)\]", "".join(results))
        print(max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0))


def test_replicated_weights_need_no_collective_and_sharded_ones_stay_where_they_are():
    done = on_two_devices("import test_jax_decoder as tests; tests.exchange_on_two_devices()")
    assert done.returncode == 0, done.stderr
    replicated, sharded = map(int, done.stdout.split())
    assert replicated == 0 < sharded < 64 * 64 / 2  # Less than a shard of the smallest matrix, or of a cache


def matrices(shape):
    """Yield matrices in each form, with their weights."""
    weights = np.random.RandomState(0).normal(size=shape).astype(jax.numpy.bfloat16)
    packed = random_packed(FORMATS["4 bits"], shape)
    yield Matrix(weights), weights
    yield Matrix(weights.T, is_transposed=True), weights
    yield Matrix(packed.rows, packed.format), packed.decoded()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_product_of_few_rows_widens_only_a_block_and_is_the_plain_one(rows):
    """The blocks divide neither side."""
    x = np.random.RandomState(1).normal(size=(rows, 448)).astype(np.float32)
    for matrix, weights in matrices((500, 448)):
        traced = cpu_product.trace(x, matrix, 40_000)
        compiled = traced.lower().compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4 * weights.size / 2
        assert_allclose(compiled(x, matrix), x.astype(float) @ weights.astype(float).T, atol=1e-4)
