"""What `fit` saves, keeps and resumes, on MLX and on torch."""

import json
import shutil

import pytest

from kits import batches, shuffled_batches
from support import FIXTURES, flip_a_byte, run_python, snapshot
from unified_trainer import InputError, RunError, load_weights
from unified_trainer.checkpoint import writer

RESUME = """
import json, sys
from kits import Kit, shuffled_batches

kit, results = Kit(sys.argv[1]), []
bundle = json.load(open("run.json"))
for source in ("latest", "best", "saved/e1", "run.json", bundle, lambda: "saved/e1"):
    trainer = kit.noisy(seed=99, compile=kit.is_mlx)
    trainer.artifact_policy(checkpoint={"path": "saved/e{epoch}", "every": 99})
    options = {"epochs": 4, "validation_data": shuffled_batches(), "metric": lambda epoch: -epoch}
    report = trainer.fit_report(shuffled_batches(), resume_from=source, **options)
    results.append([report["losses"], report["epochs"], kit.tensors(trainer.model)])
print(json.dumps(results))
"""


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def scores(*values):
    return {"epochs": len(values), "metric": lambda epoch: values[epoch]}


def test_two_epochs_and_two_in_a_new_process_equal_four_from_every_source(kit, with_helpers):
    options = {"validation_data": shuffled_batches(), "metric": lambda epoch: -epoch}
    whole = kit.noisy(compile=kit.is_mlx)
    report = whole.fit_report(shuffled_batches(), epochs=4, **options)
    half = kit.noisy(compile=kit.is_mlx).artifact_policy(run_bundle={"path": "run.json"})
    first = half.fit_report(shuffled_batches(), epochs=2, checkpoint_path="saved/e{epoch}", **options)
    assert (first["losses"], first["run_bundle_path"]) == (report["losses"][:6], "run.json")
    done = run_python("-c", RESUME, kit.name, env=with_helpers)
    assert done.returncode == 0, done.stderr
    assert (
        json.loads(done.stdout)
        == [[report["losses"][6:], report["epochs"][2:], kit.tensors(whole.model)]] * 6
    )


def test_retention_keeps_the_last_two_the_best_and_foreign_files(kit, tmp_path):
    (tmp_path / "e9").mkdir()
    trainer = kit.linear().artifact_policy(
        checkpoint={"path": "e{epoch}"}, retention={"keep_last_n": 2}, resume="latest"
    )
    trainer.on("checkpoint", lambda: (tmp_path / "e0" / "notes.txt").write_text("mine"), once=True)
    trainer.fit(batches(1), **scores(5, 1, 3))
    report = trainer.fit_report(batches(1), **scores(5, 1, 3, 4, 2))
    assert (
        report["start_epoch"],
        report["resumed_from_epoch"],
        report["epochs_ran"],
        report["epochs_completed"],
    ) == (3, 2, 2, 5)
    assert (names(tmp_path), names(tmp_path / "e0")) == (["e0", "e1", "e3", "e4", "e9"], ["notes.txt"])
    assert kit.linear().fit(batches(1), checkpoint_path="e{epoch}", resume_from="best", epochs=3) == [
        pytest.approx(0.8)
    ]


def test_strategies_and_the_fields_of_a_path(kit, tmp_path):
    path = "best/{next_epoch}-{monitor_name}-{monitor:.1f}-{epoch_loss:.1f}-{improved}"
    kit.linear().fit(batches(1), checkpoint_path=path, save_best=True, **scores(3, 4, 2))
    assert names(tmp_path / "best") == ["1-epoch_loss-3.0-1.0-True", "3-epoch_loss-2.0-0.8-True"]
    policy = {"path": lambda context: f"some/{context['epoch']}/at", "strategy": "every", "every": 2}
    kit.linear().artifact_policy(checkpoint=policy).fit(batches(1), epochs=5)
    assert names(tmp_path / "some") == ["1", "3"]
    assert (
        kit.linear()
        .artifact_policy(checkpoint=policy)
        .fit_report(batches(1), epochs=5, resume_from="latest")["start_epoch"]
        == 4
    )


def test_the_latest_is_never_left_over_from_an_earlier_run(kit):
    kit.linear().fit(batches(1), checkpoint_path="e{epoch}", **scores(3, 2, 1))
    kit.linear().fit(batches(2), checkpoint_path="e{epoch}", **scores(5))
    for which in ("latest", "best"):
        assert kit.linear().fit_report([], checkpoint_path="e{epoch}", resume_from=which)["best_metric"] == 5


def test_a_failed_save_leaves_the_previous_one(kit, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    trainer = kit.linear()
    trainer.checkpoint(lambda: monkeypatch.setattr(writer, "write_manifest", fail))
    with pytest.raises(RunError, match="No space left"):
        trainer.fit(batches(1), epochs=2, checkpoint_path="last", metadata={"by": "me"})
    assert names(tmp_path) == ["last"]
    assert load_weights("last")["weight"].item() == pytest.approx(0.9)
    assert json.loads((tmp_path / "last/manifest.json").read_text())["trainer"]["state"]["metadata"] == {
        "by": "me"
    }


def test_a_kill_between_two_moves_and_a_damaged_checkpoint_lose_one_epoch_at_most(kit, tmp_path, caplog):
    kit.linear().fit(batches(1), epochs=3, checkpoint_path="e{epoch}")
    (tmp_path / "e1").rename(tmp_path / ".e1.replaced")
    flip_a_byte(tmp_path / "e2" / "model.safetensors")
    losses = kit.linear().fit(batches(1), epochs=3, checkpoint_path="e{epoch}", resume_from="latest")
    assert losses == [pytest.approx(0.8)]
    assert "e2 is damaged" in caplog.text


def test_patience_survives_a_resume(kit):
    options = {"checkpoint_path": "last", "patience": 2}
    kit.linear().fit(batches(1), **scores(3, 2, 2.5), **options)
    report = kit.linear().fit_report(batches(1), **scores(3, 2, 2.5, 2.4, 1), resume_from="last", **options)
    assert (report["epochs_ran"], report["stopped_early"], report["best_metric"]) == (1, True, 2)


def test_what_does_not_fit_is_refused_and_nothing_changes(kit, tmp_path):
    kit.linear().fit(batches(1), checkpoint_path="last")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.json").write_text("{}")
    before, trainer = snapshot(tmp_path), kit.linear()
    adam = kit.Trainer(trainer.model, kit.optimizer(trainer.model, "Adam"), trainer.loss_fn)
    for fitter, options, error, message in [
        (
            trainer,
            {"resume_from": "last", "monitor": "other", "metric": len},
            InputError,
            "`epoch_loss`.*`other`",
        ),
        (adam, {"resume_from": "last"}, InputError, "SGD.*Adam"),
        (trainer, {"resume_from": "gone"}, FileNotFoundError, "no checkpoint at gone"),
        (trainer, {"resume_from": "latest", "checkpoint_path": "new"}, FileNotFoundError, "artifact_policy"),
        (trainer, {"resume_from": "mine/thesis.json"}, InputError, "no run bundle"),
        (trainer, {"checkpoint_path": "mine"}, InputError, "holds files"),
        (
            trainer.with_fit_defaults().artifact_policy(run_bundle={"path": "mine/thesis.json"}),
            {},
            InputError,
            "there already",
        ),
    ]:
        with pytest.raises(error, match=message):
            fitter.fit(batches(1), epochs=2, **options)
    assert (snapshot(tmp_path), trainer.model.weight.item()) == (before, 1)
    assert trainer.fit(batches(1), resume_from=lambda: None) == [1]


def test_a_frozen_bundle_and_its_checkpoint_resume_wherever_they_lie(kit, tmp_path):
    """It has had one step of x = 1 with momentum 0.9, so the next takes 0.19."""
    shutil.copytree(FIXTURES / f"fit-v1-{kit.name}", tmp_path / "moved")
    model = kit.one_weight()
    trainer = kit.Trainer(model, kit.optimizer(model, momentum=0.9), kit.linear().loss_fn)
    assert trainer.fit(batches(1), epochs=3, resume_from="moved/run.json") == pytest.approx([0.9, 0.71])
