"""Engines of torch as the ranks of a run, with compiled blocks or without."""

import itertools
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import distributed
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from decoding import decoded_logits
from packed_models import FORMATS, random_packed
from support import MODELS, lively_weights, random_batch
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.data.feed import make_step_batch
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.world import launched_rank
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Step
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.model_loading import language_engine
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.restore import write_model
from unified_trainer.models.lora import LoraConfig
from unified_trainer.plugins.backends import find_backend
from unified_trainer_torch.backend import build_engine, init_distributed

LLAMA = MODELS["llama"].model_copy(update={"ffn_width": 48})
ADAPTED = LLAMA.model_copy(update={"lora": LoraConfig(rank=2), "frozen_dtype": "bf16"})


def _adapted(name, lora, **sizes):
    settings = {"width": 64, "pretrained": "base", "lora": LoraConfig(rank=2, **lora), **sizes}
    return type(MODELS[name]).model_validate(MODELS[name].model_dump() | settings)


PACKED = {
    "llama": _adapted("llama-grouped-tied", {"variant": "dora", "train_tokens": (3, 200)}, ffn_width=96),
    "experts": _adapted("gpt_oss-all", {"targets": ("q_proj", "down_proj")}, expert_width=32),
}
"""Models that are wide enough for every format."""


def engine_for(model, assignment, packed={}, **training):  # noqa: B006
    recipe = Recipe.create(model.trained(), OptimizerConfig(), TrainingConfig(**training), assignment)
    engine = build_engine(model, replace(recipe, packed={name: one.format for name, one in packed.items()}))
    write_model(engine, (lively_weights(model) | {name: one.rows for name, one in packed.items()}).items())
    write_model(engine, ((one.name, one.initial_value(0) + 0.1) for one in model.trained()))
    return engine


def packed_matrices(model):
    matrices = (one for one in model.parameters() if one.role and one.shape[-1] % 32 == 0)
    formats = zip(matrices, itertools.cycle(FORMATS.values()))
    return {one.name: random_packed(format, one.shape) for one, format in formats}


def packed_engine(model, assignment=SINGLE_DEVICE, **training):
    return engine_for(model, assignment, packed_matrices(model), **training)


def step_of(*batches):
    return Step(1, make_step_batch(list(batches), None), 1e-2, [0] * len(batches))


@contextmanager
def compiling_each_block_as_one_graph():
    """Inductor would take minutes. All blocks share one program."""
    torch.compiler.reset()
    counters.clear()
    compiler = CompileCounterWithBackend("aot_eager")
    with torch.compiler.set_stance(force_backend=compiler):
        yield
    assert not counters["graph_break"], counters["graph_break"]
    of_blocks = [graph for graph in compiler.graphs if "layernorm" in graph.code]
    assert of_blocks and all("q_proj" in graph.code and "down_proj" in graph.code for graph in of_blocks)


def losses_of(engine, step):
    return [float(number) for _ in range(3) for number in engine.step(step)[:2]]


def _whole_and_own_step(assignment):
    batch = random_batch(rows=assignment.devices)
    whole = step_of(batch)
    own = [{name: rows[assignment.first :][:1] for name, rows in batch.items()}]
    return whole, whole._replace(batch=replace(whole.batch, micro_batches=own))


def compare_packed_ranks_with_one_device():
    rank_info = launched_rank()
    replicated, sharded = (DeviceAssignment(2, rank_info.rank, shard_size=size) for size in (1, 2))
    world, (whole, step) = init_distributed(rank_info, replicated), _whole_and_own_step(replicated)
    for model in PACKED.values():
        packed, expected = packed_matrices(model), losses_of(packed_engine(model), whole)
        assert expected[-2] != expected[0]
        for assignment in (replicated, sharded):
            engine = packed_engine(model, assignment, activation_checkpointing=model is PACKED["experts"])
            assert losses_of(engine, step) == pytest.approx(expected, rel=1e-4)
            assert all((engine.read(BUFFERS, name) == one.rows).all() for name, one in packed.items())
            held = sum(engine._tensor(BUFFERS, name).untyped_storage().nbytes() for name in packed)
            total = sum(one.rows.nbytes for one in packed.values())
            assert held == pytest.approx(total / assignment.shard_size, rel=0.1)
    world.shutdown()


def lively_engine(model, assignment=SINGLE_DEVICE, **training):
    """An engine in whose logits every token and weight shows. The models of `PACKED` get a packed base."""
    is_packed = any(model.lora == one.lora for one in PACKED.values())
    engine = engine_for(model, assignment, packed_matrices(model) if is_packed else {}, **training)
    random, lively = np.random.RandomState(0), lively_weights(model)
    for one in model.trained():
        drawn = random.normal(size=one.shape).astype(np.float32)
        engine.write(WEIGHTS, one.name, lively.get(one.name, 0.2 * drawn + (drawn.ndim == 1)))
    return engine


def sample(engine):
    """Logits of two rows, after a prefill."""
    return decoded_logits(engine, random_batch(2, 6)["input_ids"], 4)


def train_and_decode(engine, step, decodes):
    """The losses, norms and last weights of three steps, and what is decoded before each."""
    numbers, samples = [], []
    for _ in range(3):
        samples += [sample(engine)] if decodes else []
        numbers += [float(number) for number in engine.step(step)[:2]]
    return numbers + [engine.read(WEIGHTS, x).tobytes() for x in engine.layouts()[WEIGHTS].stored], samples


def compare_decoding_ranks_with_one_device():
    rank_info = launched_rank()
    replicated, sharded = (DeviceAssignment(2, rank_info.rank, shard_size=size) for size in (1, 2))
    world, (_, step) = init_distributed(rank_info, replicated), _whole_and_own_step(replicated)
    for model, assignments in (
        (MODELS["qwen3_5_moe-all"], [sharded]),
        (PACKED["llama"], [replicated, sharded]),
    ):
        alone = lively_engine(model)
        for assignment in assignments:
            engine, other = lively_engine(model, assignment), lively_engine(model, assignment)
            trained, samples = train_and_decode(engine, step, True)
            assert trained == train_and_decode(other, step, False)[0]
            write_model(alone, ((one.name, engine.read(WEIGHTS, one.name)) for one in model.trained()))
            assert_allclose(sample(engine), sample(alone), atol=1e-4)
            assert not np.allclose(samples[-1], sample(alone), atol=1e-2)
    world.shutdown()


def compare_decoding_shards_with_the_library(folder, ids, expected):
    rank_info = launched_rank()
    assignment = DeviceAssignment(2, rank_info.rank, shard_size=2)
    world, saved = init_distributed(rank_info, assignment), open_model(folder)
    settings = OptimizerConfig(), TrainingConfig(precision="fp32", activation_checkpointing=True), assignment
    first, second = (language_engine(saved.config, find_backend("torch"), saved, *settings) for _ in range(2))
    assert_allclose(decoded_logits(first, ids, 3), expected[:, 3:], atol=1e-4)
    step = step_of(random_batch())
    assert train_and_decode(first, step, True)[0] == train_and_decode(second, step, False)[0]
    trained = second.logits(ids)
    assert np.abs(trained - expected).max() > 0.01
    assert_allclose(decoded_logits(first, ids, 3), trained[:, 3:], atol=1e-4)
    world.shutdown()


def compare_compiled_ranks_with_one_device(models, shard_size, checkpointing=False):
    rank_info = launched_rank()
    assignment = DeviceAssignment(rank_info.processes, rank_info.rank, shard_size=shard_size)
    world = init_distributed(rank_info, assignment)
    whole, step = _whole_and_own_step(assignment)
    for model in models:
        with compiling_each_block_as_one_graph():
            engine = engine_for(model, assignment, jit_compile=True, activation_checkpointing=checkpointing)
            losses = losses_of(engine, step)
        assert losses == pytest.approx(losses_of(engine_for(model, DeviceAssignment()), whole), rel=1e-3)
    world.shutdown()


class Collectives(TorchDispatchMode):
    """Notes the dtype and the size of the first tensor of each."""

    def __init__(self):
        super().__init__()
        self.seen = {"allgather": [], "reduce_scatter": [], "allreduce": []}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for kind in (kind for kind in self.seen if func.namespace == "c10d" and kind in func.__name__):
            tensor = args[0][0] if isinstance(args[0], list) else args[0]
            self.seen[kind].append((tensor.dtype, tensor.numel()))
        return func(*args, **kwargs or {})


@contextmanager
def first_of_two_fake_groups():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        yield DeviceAssignment(4, shard_size=2)
    finally:
        distributed.destroy_process_group()
