"""JAX decodes between the steps of a run that spans processes, each with two CPU devices."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

pytest.importorskip("jax")

from decoding import decoded_logits
from jax_steps import assert_decodes_as_it_trains
from ranks import as_slurm_would, running
from support import DEADLINE, MODELS, ON_CPU, ROOT, inference_recipe, language_engine, random_batch
from unified_trainer.distributed.world import launched_rank
from unified_trainer_jax.backend import init_distributed

pytestmark = pytest.mark.slow


def run_rank(name, shard_size):
    rank_info, model = launched_rank(), MODELS[name]
    assignment = rank_info.assignment(4, one_device_each=False, shard_size=shard_size)
    init_distributed(rank_info, assignment)
    engine = language_engine("jax", model, replace(inference_recipe(model), assignment=assignment))
    ids = random_batch(4, 12)["input_ids"]
    if not assignment.sharded:  # The ranks differ in their prompts, and in the number of their calls.
        ids = ids[1:, :10] if rank_info.rank else ids[:1]
        if rank_info.rank:
            decoded_logits(engine, ids, 7)
    assert_decodes_as_it_trains(engine, language_engine("jax", model), ids)


@pytest.mark.parametrize(
    ("name", "shard_size"), [("llama-grouped-tied", 1), ("qwen3_5_moe-all", 4), ("rwkv7", 2)]
)
def test_each_process_decodes_the_current_weights_and_changes_nothing(tmp_path, name, shard_size):
    folders = ROOT / "tests", ROOT / "tests" / "slow", os.getenv("PYTHONPATH", "")
    settings = ON_CPU | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    code = f"import test_jax_decoding as tests; tests.run_rank({name!r}, {shard_size})"
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running([sys.executable, "-c", code], tmp_path / "log", env=env | settings))
            for env in as_slurm_would(tmp_path, 2)
        ]
        assert [process.wait(DEADLINE) for process in processes] == [0, 0], (tmp_path / "log").read_text()
