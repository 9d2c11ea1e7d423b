"""All ranks check, upload and fetch, and rank 0 decides."""

import threading
from contextlib import ExitStack, closing

import pytest

from rank_threads import FileNotes, with_helpers
from ranks import as_slurm_would, command_of, finish, running
from support import DEADLINE
from unified_trainer import RunError
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.shared_folder import SharedRunFolder

SETTINGS = "backend=torch", "checkpoint.save_steps=2"
HELPERS_FILE = "optimizer.exp_avg.safetensors"
"""The second of three equal files, which the second rank gets."""


@pytest.mark.slow
def test_each_process_handles_its_part_of_the_bytes_whatever_wrote_them(runs, monkeypatch):
    notes, mirror = FileNotes(runs.folder, monkeypatch), runs.folder / "mirror"
    settings = *SETTINGS, "checkpoint.save_total_limit=1", f"checkpoint.mirror={mirror}"
    finish(runs, "first", *settings, "parallel={devices: 2, strategy: fsdp}", "--stop-at=4")
    finish(runs, "second", *settings, "parallel.devices=3", "--stop-at=4")
    sizes = {path.name: path.stat().st_size for path in (mirror / "checkpoint-4").glob("*.safetensors")}

    def fractions(action, folder):
        return [size / sum(sizes.values()) for size in notes.bytes_by_rank(action, folder, sizes)]

    halves, thirds = pytest.approx([1 / 2] * 2, rel=0.02), pytest.approx([1 / 3] * 3, rel=0.02)
    assert fractions("hashed", runs.folder / "first" / "checkpoint-2") == halves  # Before it was pruned
    assert fractions("wrote", mirror / "checkpoint-4") == halves
    assert fractions("wrote", runs.folder / "second" / ".checkpoint-4.partial") == thirds
    assert fractions("hashed", runs.folder / "second" / ".checkpoint-4.partial") == thirds
    assert fractions("hashed", runs.folder / "second" / "checkpoint-4") == thirds
    runs.assert_identical("first", "second", 4)


def test_a_rank_that_sees_no_mirror_takes_the_stored_settings_from_rank_0(runs):
    settings = *SETTINGS, "training.precision=auto"
    mirrors = [f"checkpoint.mirror={runs.folder / name}" for name in ("mirror", "its-own")]
    runs.train("first", *settings, mirrors[0], "training.precision=bf16", stop_at=2)
    with ExitStack() as stack:
        processes = []
        for mirror, environment in zip(mirrors, as_slurm_would(runs.folder, 2), strict=True):
            command = command_of(runs, "second", *settings, mirror, "parallel.devices=2", "--stop-at=3")
            processes.append(stack.enter_context(running(command, runs.folder / "log", env=environment)))
        assert [process.wait(DEADLINE) for process in processes] == [0, 0], (runs.folder / "log").read_text()
    assert runs.manifest("second", 3)["config"]["training"]["precision"] == "bf16"


def open_mirror(runs, name, url, peers):
    folder = SharedRunFolder(runs.folder / name, peers)
    mirror = Mirror(runs.config(name, *SETTINGS, f"checkpoint.mirror={url}"), folder=folder)
    folder.path.mkdir(exist_ok=True)
    mirror.fetch()
    return folder, mirror


def test_ranks_send_and_fetch_and_a_damaged_part_gives_way(runs, url, caplog):
    runs.train("run", *SETTINGS, stop_at=4)
    with with_helpers((runs.folder / "run", url)) as peers:
        open_mirror(runs, "run", url, peers)[1].finish(4)
    assert "could not" not in caplog.text
    RemoteFolder(url).write_atomically(f"checkpoint-4/{HELPERS_FILE}", b"damaged")
    with with_helpers((runs.folder / "new", url)) as peers:
        folder, _ = open_mirror(runs, "new", url, peers)
    assert "checkpoint-4 in the mirror is damaged" in caplog.text and "could not" not in caplog.text
    assert folder.saved_steps() == [2]
    Checkpoint(folder.checkpoint_path(2)).verify()


def test_a_mirror_on_a_disk_that_only_rank_0_has_is_whole(runs, caplog):
    runs.train("run", *SETTINGS, stop_at=2)
    with with_helpers((runs.folder / "run", str(runs.folder / "its-own"))) as peers:
        open_mirror(runs, "run", runs.folder / "mirror", peers)[1].finish(2)
    assert "Rank 1 could not upload its part of checkpoint-2" in caplog.text
    assert not (runs.folder / "its-own").exists()
    Checkpoint(runs.folder / "mirror" / "checkpoint-2").verify()


def before_writing(monkeypatch, name, action):
    write = RemoteFolder.write

    def writing(self, path, source):
        if path == name:
            action()
        write(self, path, source)

    monkeypatch.setattr(RemoteFolder, "write", writing)


def test_a_part_that_no_rank_can_upload_is_reported_and_leaves_no_manifest(runs, monkeypatch):
    def refuse():
        tried_on.append(threading.current_thread().name)
        raise OSError("refused")

    runs.train("run", *SETTINGS, stop_at=4)
    url, tried_on = runs.folder / "mirror", []
    before_writing(monkeypatch, f"checkpoint-4/{HELPERS_FILE}", refuse)
    with with_helpers((runs.folder / "run", str(url))) as peers:
        _, mirror = open_mirror(runs, "run", url, peers)
        with pytest.raises(RunError, match="refused"):
            mirror.finish(4)
        assert tried_on == ["task", "MainThread"]
        assert [path.parent.name for path in url.glob("*/manifest.json")] == ["checkpoint-2"]
        monkeypatch.undo()
        mirror.finish(4)
    Checkpoint(url / "checkpoint-4").verify()


def test_a_checkpoint_is_neither_pruned_nor_complete_while_a_rank_uploads_it(runs, monkeypatch):
    runs.train("run", *SETTINGS, stop_at=4)
    url, has_begun, may_end = runs.folder / "mirror", threading.Event(), threading.Event()
    before_writing(monkeypatch, f"checkpoint-2/{HELPERS_FILE}", lambda: has_begun.set() or may_end.wait(30))
    with with_helpers((runs.folder / "run", str(url))) as peers:
        folder, mirror = open_mirror(runs, "run", url, peers)
        with closing(mirror):
            mirror.request([2], 2)
            assert has_begun.wait(30)
            for _ in range(2):
                assert folder.prune(None, Retention(1), 4) == [4]
            Checkpoint(folder.checkpoint_path(2)).verify()
            assert not list(url.glob("*/manifest.json"))
            may_end.set()
            mirror.finish(4)
    assert (runs.saved("run"), runs.saved("mirror")) == ([4], [2, 4])
    Checkpoint(url / "checkpoint-2").verify()
