"""A run that dies on several processes."""

import pytest

from support import cli

pytestmark = pytest.mark.slow

DOOMED = (
    "optimizer.weight_decay=3e3",
    "training.max_steps=60",
    "checkpoint={save_steps: 1, save_total_limit: 1}",
)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_all_processes_of_a_run_that_has_died_stop_together(runs, strategy):
    if (runs.backend, strategy) == ("mlx", "fsdp"):
        pytest.skip("MLX does not shard")
    several = f"parallel={{devices: 2, strategy: {strategy}}}", "checkpoint.save_async=true"
    done = cli("train", *runs.arguments("run", *DOOMED, *several))
    assert (done.returncode, done.stderr.count("has died"), "Traceback" in done.stderr) == (1, 1, False)
    failed = runs.failures("run")
    assert runs.saved("run") == [failed.index(True) - 1]
