"""A step that is too large, in a process whose memory is limited."""

import os
import sys

import pytest

from support import ON_CPU, run_python, write_text

LIMITED = """\
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
from unified_trainer.cli import main
main()
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, whose limit covers all memory")


def train_too_large(runs, *overrides):
    """The embeddings of the batch alone take 4 GiB, so the first large allocation fails."""
    text = write_text(runs.folder / "long.txt", 2**20 + 1, ["a" * 99])
    sizes = "model.width=1024", "model.ffn_width=8", "data.seq_len=256", "training.batch_size=4096"
    arguments = runs.arguments("run", f"data.train={text}", *sizes, *overrides)
    return run_python("-c", LIMITED, "train", *arguments, env=os.environ | ON_CPU)


def test_a_run_beyond_the_limit_is_refused_with_a_smaller_micro_batch(runs):
    done = train_too_large(runs)
    assert done.returncode == 2
    assert "The run cannot fit in memory" in done.stderr and "Training" not in done.stderr
    assert "by `ulimit`, has 3.00 GiB. It would fit with `training.micro_batch_size=" in done.stderr


def test_running_out_of_memory_names_the_settings(runs, backend):
    done = train_too_large(runs, "training.check_memory=false")
    assert "The run cannot fit in memory" in done.stderr
    assert "Traceback" not in done.stderr
    if backend != "mlx":  # On a CPU it does not check an allocation, and crashes.
        last = done.stderr.partition("nanobind: leaked")[0].splitlines()[-1]  # Triton may add that at exit.
        assert done.returncode == 1
        assert last.startswith("Error: Out of memory") and "`training.micro_batch_size`" in last
