"""Real processes of each backend divide the checking of a checkpoint."""

import pytest

from rank_threads import FileNotes
from ranks import assert_alike, finish
from support import flip_a_byte

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_a_branch_and_a_resume_divide_the_checks_and_all_leave_a_damaged_one(runs, monkeypatch, backend_name):
    settings = f"backend={backend_name}", "checkpoint.save_steps=2"
    runs.train("whole", *settings)
    runs.train("run", *settings, stop_at=4)
    notes, parent = FileNotes(runs.folder, monkeypatch), runs.folder / "run" / "checkpoint-2"
    sizes = {path.name: path.stat().st_size for path in parent.glob("*.safetensors")}
    thirds = pytest.approx([sum(sizes.values()) / 3] * 3, rel=0.02)

    finish(runs, "branch", *settings, "parallel.devices=3", f"checkpoint.branch_from={parent}", "--stop-at=3")
    assert notes.bytes_by_rank("hashed", parent, sizes) == thirds
    notes.path.unlink()
    flip_a_byte(runs.folder / "run" / "checkpoint-4" / "optimizer.exp_avg_sq.safetensors")
    finish(runs, "run", *settings, "parallel.devices=3")
    assert notes.bytes_by_rank("hashed", parent, sizes) == thirds
    assert (runs.folder / "run" / "checkpoint-4.damaged").is_dir()
    assert_alike(runs, "run", "whole")
