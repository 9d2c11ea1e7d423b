"""`fit`, on MLX and on torch."""

import json
import math

import numpy as np
import pytest

from kits import batches, shuffled_batches
from unified_trainer import DataflowError, InputError


def scripted(*values):
    return {"epochs": len(values), "monitor": "error", "metric": lambda epoch: values[epoch]}


def test_the_report_follows_from_arithmetic(kit):
    trainer = kit.linear()
    report = trainer.fit_report(
        batches([1, 1, 1], [4]), epochs=2, validation_data=batches(2), monitor="validation_loss"
    )
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report.pop("losses") == pytest.approx([1, 3.6, 0.5, 1.6])
    counts = {"batches": 2, "validation_batches": 1, "improved": True, "stale_epochs": 0}
    assert report.pop("epochs") == [
        pytest.approx({"epoch": 0, "epoch_loss": 1.65, "val_loss": 1, "monitor_value": 1, **counts}),
        pytest.approx(
            {"epoch": 1, "epoch_loss": 0.775, "val_loss": 0, "monitor_value": 0, **counts}, abs=1e-6
        ),
    ]
    assert report.pop("artifact_policy") == trainer.artifact_policy()
    assert report == {
        **{"losses_kept": True, "monitor_name": "validation_loss", "best_metric": pytest.approx(0, abs=1e-6)},
        **{"stopped_early": False, "epochs_target": 2, "epochs_ran": 2, "epochs_completed": 2},
        **{"start_epoch": 0, "resume_from": None, "resumed_from_epoch": None},
    }


def test_fit_gives_floats_and_an_epoch_without_batches_has_no_loss(kit):
    assert [type(loss) for loss in kit.linear().fit(batches(1, 1))] == [float, float]
    report = kit.linear().fit_report(batches(1), epochs=2, limit=lambda epoch: epoch, keep_losses=False)
    assert ([row["epoch_loss"] for row in report["epochs"]], report["losses"]) == ([None, 1], [])


@pytest.mark.parametrize(
    ("values", "options", "ran", "best"),
    [
        ((3, 2, 2.5, 2.4, 1), {"patience": 2}, 4, 2),
        ((3, 3, 1), {"patience": 0}, 2, 3),
        ((math.nan, 3, 2), {}, 3, 2),
        ((3, 2.6, 2.5, 1), {"patience": 2, "min_delta": 0.5}, 3, 3),
        ((1, 2, 1.5, 3), {"patience": 1, "monitor_mode": "max"}, 3, 2),
    ],
)
def test_patience_and_the_best(kit, values, options, ran, best):
    report = kit.linear().fit_report(batches(1), **scripted(*values), **options)
    assert (report["epochs_ran"], report["best_metric"], report["stopped_early"]) == (
        ran,
        best,
        ran < len(values),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "accuracy"}, "`monitor` 'accuracy'.*`epoch_loss`, `val_loss`"),
        ({"metric": "f1"}, "`metric` 'f1'.*`perplexity`"),
        ({"monitor": "val_loss"}, "no `validation_data`"),
        ({"monitor": "val_accuracy"}, "no `validation_data`"),
        ({"max_steps": 0}, "`max_steps` is 0"),
        ({"precision": "half"}, "`precision` 'half'.*`bf16`"),
        ({"loggers": ["csv"]}, "Give `output_dir`"),
        ({"loggers": ["tsv"], "output_dir": "a"}, "Did you mean `csv`"),
        ({"epoch": 2}, "Did you mean `epochs`"),
        ({"epochs": 1.5}, "`epochs` is 1.5"),
        ({"min_delta": -1}, "`min_delta` is -1"),
        ({"save_best": True}, "Give `checkpoint_path`"),
        ({"checkpoint_path": "a-{step}"}, "'step'.*`next_epoch`"),
        ({"checkpoint_path": "a", "metadata": {"when": object()}}, "`metadata.when`"),
        ({"resume_from": "latest"}, "Give `checkpoint_path`"),
    ],
)
def test_a_bad_option_fails_before_the_first_step(kit, options, message):
    trainer = kit.linear()
    with pytest.raises(InputError, match=message):
        trainer.fit(batches(1), **options)
    assert trainer.model.weight.item() == 1


def test_a_generator_serves_one_epoch_unless_it_may_go_on(kit):
    trainer, stream = kit.linear(rate=0.0), iter(batches(1, 2, 3))
    with pytest.raises(DataflowError, match=r"`data`.*only once.*factory"):
        trainer.fit(stream, epochs=2)
    assert trainer.fit(stream, epochs=2, limit=2, strict_data_reuse=False) == [1, 2, 3]
    with pytest.raises(DataflowError, match="train batch 0 of epoch 0: `data` is spent"):
        trainer.fit(stream)
    assert trainer.fit(lambda epoch: iter(batches(epoch)), epochs=2) == [0, 1]


def test_a_metric_sees_the_epoch(kit):
    seen = []
    trainer = kit.linear(lambda model, x: ((model.weight[0, 0] * x).mean(), {"top": x.max()}), rate=0.0)
    trainer.register_metric("top", lambda context: seen.append(context) or context["val_metrics"]["top"])
    report = trainer.fit_report(
        batches(1, 2), validation_data=batches([3, 5], 1), metric="top", monitor="peak"
    )
    assert (report["monitor_name"], report["best_metric"]) == ("peak", pytest.approx(11 / 3))
    assert seen == [
        {"epoch": 0, "epoch_loss": 1.5, "epoch_losses": [1, 2], "losses": [1, 2], "batches": 2}
        | {"val_loss": 3, "validation_losses": [4, 1], "validation_batches": 2, "metrics": {"top": 1.5}}
        | {
            "val_metrics": {"top": report["best_metric"]},
            "model": trainer.model,
            "optimizer": trainer.optimizer,
        }
    ]


def test_events_come_in_order_with_their_keys(kit, tmp_path):
    step, batch = "epoch step args kwargs", "epoch batch_index loss loss_value metrics"
    expected = {
        "before_fit": "epochs start_epoch resume_from best_metric dataset_size validation_size",
        "before_epoch": "epoch",
        "before_step": step,
        "after_backward": f"{step} loss grads",
        "after_step": f"{step} loss grads grad_norm",
        "after_batch": batch,
        "before_validation": "epoch monitor_name",
        "after_validation_batch": batch,
        "after_validation": "epoch val_loss validation_batches",
        "checkpoint": "epoch path monitor_value improved",
        "after_epoch": "epoch batches epoch_loss val_loss validation_batches monitor_value improved "
        "stale_epochs best_metric checkpoint_saved",
        "after_fit": "report best_metric stopped_early",
    }
    trainer, seen = kit.linear(clip_grad_norm=1), []
    for event in expected:
        assert trainer.on(event, lambda context, event=event: seen.append((event, context))) is trainer
    trainer.fit(batches(4), validation_data=batches(1), checkpoint_path=tmp_path / "c")
    assert [(event, set(context)) for event, context in seen] == [
        (event, {"model", *keys.split()}) for event, keys in expected.items()
    ]
    seen = dict(seen)
    assert (seen["after_step"]["grad_norm"].item(), seen["after_batch"]["loss_value"]) == (4, 4)
    assert seen["after_validation"]["val_loss"] == pytest.approx(0.9)
    assert (seen["before_fit"]["dataset_size"], seen["after_epoch"]["checkpoint_saved"]) == (1, True)


def test_hooks_are_ordered_thinned_and_packed(kit):
    trainer, seen = kit.linear(), []
    trainer.on("before_step", lambda step: seen.append(("third", step)), every=3)
    trainer.on(
        "before_step", lambda step: seen.append(("once", step)), -1, once=True, when=lambda c: c["step"] > 3
    )
    trainer.register_hook_pack("end", lambda trainer, word: trainer.after_fit(lambda: seen.append(word)))

    @trainer.use_hook_pack("end", word="done").after_epoch(priority=1)
    def late():
        seen.append("late")

    @trainer.after_epoch
    def early(context):
        seen.append(context["batches"])

    trainer.fit(batches(*[1] * 7))
    assert seen == [("third", 1), ("once", 4), ("third", 4), ("third", 7), 7, "late", "done"]
    with pytest.raises(InputError, match="Did you mean `after_epoch`"):
        trainer.on("after_epochs", print)


def test_a_hook_may_change_the_gradients(kit):
    trainer = kit.linear(compile=kit.is_mlx)
    trainer.after_backward(lambda context: context.update(grads={"weight": context["grads"]["weight"] * 5}))
    assert trainer.fit(batches(1, 1)) == [1, 0.5]


def test_validation_is_in_eval_mode_and_each_layer_gets_its_mode_back(kit):
    trainer, modes = kit.noisy(), []
    norm = next(layer for layer in trainer.model.modules() if "Norm" in type(layer).__name__)
    norm.eval()
    for event in ("after_batch", "after_validation_batch"):
        trainer.on(event, lambda model: modes.append((model.training, norm.training)))
    trainer.on("after_validation_batch", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(shuffled_batches(), limit=1, validation_data=shuffled_batches())
    assert [*modes, (trainer.model.training, norm.training)] == [(True, False), (False, False), (True, False)]


def test_a_batch_of_weight_zero_changes_nothing(kit):
    def loss(model, x):
        return (model.weight[0, 0] * x).sum() / x.sum(), {"weight": x.sum()}

    model = kit.one_weight()
    kit.Trainer(model, kit.optimizer(model, momentum=0.9), loss, compile=kit.is_mlx).fit(batches(1, 0, 1))
    assert model.weight.item() == pytest.approx(1 - 0.1 - 0.19)


def test_a_call_wins_over_a_preset_and_that_over_the_defaults(kit):
    base = kit.linear(rate=0.0)
    trainer = base.with_fit_defaults(epochs=2, limit=1).register_fit_preset("long", epochs=3)
    data = batches(1, 2)
    assert trainer.model is base.model
    assert (base.fit(data), trainer.fit(data), trainer.fit_with("long", data)) == ([1, 2], [1, 1], [1, 1, 1])
    assert trainer.fit_report_with("long", data, epochs=1, train={"limit": None})["losses"] == [1, 2]
    with pytest.raises(InputError, match="Unknown preset 'long'"):
        base.fit_with("long", data)


def test_tasks(kit):
    trainer = kit.linear(lambda model, y, x: (model.weight[0, 0] * x).mean(), rate=0.0)
    data, held_out = [batches(1, 7)], [batches(2, 7)]
    assert trainer.fit_task("classification", data) == trainer.fit_task("regression", data) == [1]
    assert trainer.fit_task_report("language_modeling", data)["best_metric"] == pytest.approx(math.e)
    report = trainer.fit_task_report("language_modeling", data, validation_data=held_out)
    assert (report["monitor_name"], report["best_metric"]) == ("perplexity", pytest.approx(math.e**2))
    assert trainer.register_task("swapped", collate={"x": 1, "y": 0}).fit_task("swapped", data) == [7]


def test_train_step_clips_and_updates(kit):
    model = kit.one_weight()
    step = kit.package.train_step(model, kit.optimizer(model), lambda x: (model.weight[0, 0] * x).mean(), 2.0)
    assert [step(np.float32([4])).item(), step(x=np.float32([1])).item()] == pytest.approx([4, 0.8])
    with pytest.raises(InputError, match="knows of no epochs"):
        kit.package.train_step(model, kit.optimizer(model), print, sync="epoch")


def test_an_experiment_builds_once(kit, tmp_path):
    built = []
    experiment = kit.package.Experiment(
        "tiny",
        lambda: built.append(1) or kit.one_weight(),
        lambda model: kit.optimizer(model),
        lambda model, x: (model.weight[0, 0] * x).mean(),
        batches(4),
        batches(1),
        clip_grad_norm=1,
        epochs=2,
    )
    assert not built
    assert experiment.run() == pytest.approx([4, 3.6])
    assert experiment.report()["epochs"][-1]["val_loss"] == pytest.approx(0.8)
    assert experiment.report(epochs=1)["losses"] == pytest.approx([3.2])
    experiment.save_run_bundle(tmp_path / "run.json")
    bundle = json.loads((tmp_path / "run.json").read_text())
    assert bundle["config"] == {"name": "tiny", "options": {"clip_grad_norm": 1, "epochs": 1}}
    assert (bundle["report"], built) == (experiment.report(), [1])
