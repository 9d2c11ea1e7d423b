"""A step that is too large, in a process whose memory is limited."""

import sys

import pytest

from support import run_python, write_text

LIMITED = """\
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
from unified_trainer.cli import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, whose limit covers all of the memory")
def test_running_out_of_memory_names_the_settings(runs, backend):
    """The embeddings of the batch alone take 4 GiB, so the first large allocation fails."""
    text = write_text(runs.folder / "long.txt", 2**20 + 1, ["a" * 99])
    sizes = "model.width=1024", "model.ffn_width=8", "data.seq_len=256", "training.batch_size=4096"
    done = run_python("-c", LIMITED, "train", *runs.arguments("run", f"data.train={text}", *sizes))
    assert "but this machine has 3.0 GiB, so the run may be killed. Lower `training.micro" in done.stderr
    assert "Traceback" not in done.stderr
    if backend != "mlx":  # On a CPU it does not check an allocation, and crashes.
        last = done.stderr.partition("nanobind: leaked")[0].splitlines()[-1]  # Triton may add that at exit.
        assert done.returncode == 1
        assert last.startswith("Error: Out of memory") and "`training.micro_batch_size`" in last
