"""A new machine goes on from the mirror."""

import fsspec
import pytest

from support import flip_a_byte, snapshot, write_text
from unified_trainer import InputError, RunError
from unified_trainer.checkpoint.locate import config_to_continue
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.loggers.starts import read_starts

SETTINGS = ("backend=torch", "checkpoint.save_steps=2", "checkpoint.save_total_limit=3", "model.dropout=0.1")
BEST_FIRST = ("data.validation_fraction=0.1", "evaluation.eval_steps=2", "evaluation.greater_is_better=true")


def whole_in(url):
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    return sorted(int(path.split("/")[-2][11:]) for path in files.glob(f"{root}/checkpoint-*/manifest.json"))


def test_an_empty_folder_goes_on_exactly_and_retention_holds_in_both(runs, url):
    settings = *SETTINGS, *BEST_FIRST, f"checkpoint.mirror={url}"
    runs.train("first", *settings, stop_at=9)
    assert whole_in(url) == runs.saved("first") == [2, 8, 9]
    assert runs.train("second", *settings).best_step == 2
    assert whole_in(url) == runs.saved("second") == [2, 10, 12]
    assert [start.step for start in read_starts(runs.folder / "second")] == [0, 9]
    runs.train("whole", *SETTINGS, *BEST_FIRST)
    runs.assert_identical("second", "whole", 12)
    runs.train("first", *settings)
    runs.assert_identical("first", "whole", 12)


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors"])
def test_a_damaged_copy_gives_way_to_the_one_before_and_is_sent_again(runs, url, name, caplog):
    settings = *SETTINGS, f"checkpoint.mirror={url}"
    runs.train("first", *settings, stop_at=4)
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    content = files.cat_file(path := f"{root}/checkpoint-4/{name}")
    files.pipe_file(path, content[:-9])
    runs.train("second", *settings, stop_at=4)
    assert "checkpoint-4 in the mirror is damaged" in caplog.text
    runs.train("third", *settings, stop_at=4)
    runs.assert_identical("first", "third", 4)


@pytest.mark.parametrize("name", ["run*", "run[12]", "what?"])
def test_a_place_that_reads_as_a_pattern_is_refused(runs, name):
    with pytest.raises(InputError, match="as patterns"):
        runs.train("run", *SETTINGS, f"checkpoint.mirror={runs.folder / name}")


def test_a_store_behind_a_file_cache_is_no_local_folder(tmp_path):
    assert RemoteFolder("filecache::memory://mirror").local_path is None
    assert RemoteFolder(f"local://{tmp_path}").local_path == tmp_path


def test_the_mirror_of_another_run_is_refused_and_untouched(runs, url):
    runs.train("first", *SETTINGS, f"checkpoint.mirror={url}", stop_at=2)
    with pytest.raises(InputError, match=r"The mirror .* settings differ: `seed`"):
        runs.train("other", *SETTINGS, f"checkpoint.mirror={url}", "seed=1")
    assert (whole_in(url), runs.saved("other")) == ([2], [])


@pytest.mark.parametrize(("other", "steps"), [("seed", 1), ("data", 1), ("data", 3)])
def test_a_folder_and_a_mirror_of_different_runs_are_never_merged(runs, other, steps):
    mirror = f"checkpoint.mirror={runs.folder / 'mirror'}"
    change = "seed=1" if other == "seed" else f"data.train={write_text(runs.folder / 'other.txt', 900)}"
    runs.train("first", *SETTINGS, mirror, stop_at=2)
    runs.train("other", *SETTINGS, change, stop_at=steps)
    before = snapshot(runs.folder / "mirror"), runs.saved("other"), runs.rows("other")
    with pytest.raises(InputError, match=r"settings differ: `seed`|on other data"):
        runs.train("other", *SETTINGS, mirror, *[change] * (steps > 2))
    assert (snapshot(runs.folder / "mirror"), runs.saved("other"), runs.rows("other")) == before


def test_the_mirror_replaces_a_folders_only_checkpoint_if_that_is_damaged(runs, url):
    settings = *SETTINGS, f"checkpoint.mirror={url}"
    runs.train("run", *settings, stop_at=2)
    flip_a_byte(runs.folder / "run" / "checkpoint-2" / "model.safetensors")
    runs.train("run", *settings, stop_at=4)
    runs.train("whole", *SETTINGS, stop_at=4)
    runs.assert_identical("run", "whole", 4)


def fail_to_send(monkeypatch, ending):
    write = RemoteFolder.write

    def failing(self, path, source):
        if path.endswith(ending):
            raise OSError("refused")
        write(self, path, source)

    monkeypatch.setattr(RemoteFolder, "write", failing)


def test_an_upload_that_fails_holds_up_no_other_and_is_made_up_for(runs, url, caplog, monkeypatch):
    settings = *SETTINGS, f"checkpoint.mirror={url}"
    fail_to_send(monkeypatch, "checkpoint-2/tokenizer.json")
    with pytest.raises(RunError, match="the same command sends them"):
        runs.train("run", *settings, stop_at=4)
    assert "tried again after the next save" in caplog.text
    assert (runs.saved("run"), whole_in(url)) == ([2, 4], [4])
    monkeypatch.undo()
    runs.train("run", *settings, stop_at=4)
    assert whole_in(url) == [2, 4]


def test_what_an_upload_that_was_cut_off_has_left_is_removed(runs, url, monkeypatch):
    settings = *SETTINGS, f"checkpoint.mirror={url}"
    fail_to_send(monkeypatch, "checkpoint-1/tokenizer.json")
    with pytest.raises(RunError):
        runs.train("first", *settings, stop_at=1)
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    assert files.find(f"{root}/checkpoint-1")
    runs.train("second", *settings, stop_at=2)
    assert (files.find(f"{root}/checkpoint-1"), whole_in(url)) == ([], [2])


@pytest.mark.parametrize("name", ["checkpoint-500/model.safetensors", "config.yaml"])
def test_another_programs_files_are_refused_and_untouched(runs, url, name):
    with fsspec.open(f"{url}/{name}", "w") as file:
        file.write("theirs")
    with pytest.raises(InputError, match="which no run of unified-trainer wrote"):
        runs.train("run", *SETTINGS, f"checkpoint.mirror={url}")
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    assert files.find(root) == [f"{root}/{name}"]


def test_a_mirror_that_cannot_be_read_starts_no_run(runs, s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
    with pytest.raises(InputError, match="might start afresh"):
        runs.train("run", *SETTINGS, "checkpoint.mirror=s3://runs/any")
    with pytest.raises(InputError, match="cannot be opened"):
        runs.train("run", *SETTINGS, "checkpoint.mirror=nosuch://runs/any")
    assert runs.saved("run") == []


def test_the_config_to_continue_is_the_folders_or_else_the_mirrors(runs, url):
    settings = *SETTINGS, f"checkpoint.mirror={url}"
    assert config_to_continue(runs.config("first", *settings)) is None
    runs.train("first", *settings, "training.log_interval=7", stop_at=2)
    for config in (runs.config("first"), runs.config("second", *settings)):
        assert config_to_continue(config).training.log_interval == 7
    assert not (runs.folder / "second").exists()
