"""The update rule in `fit`: skipped steps, accumulation, `max_steps` and precision."""

import math

import numpy as np
import pytest
from pytest import approx

from kits import batches, shuffled_batches
from unified_trainer import DataflowError, InputError, RunError, load_weights


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_nan_batch_leaves_the_only_checkpoint_sound(kit, caplog):
    report = kit.linear().fit_report(batches(1, math.nan, 2), epochs=2, checkpoint_path="last")
    assert report["losses"] == approx([1, None, 1.8, 0.7, None, 1.2])
    assert [row["epoch_loss"] for row in report["epochs"]] == approx([1.4, 0.95])
    assert (report["skipped_steps"], load_weights("last")["weight"].item()) == (2, approx(0.4))
    assert "Skipped 1 more non-finite steps" in caplog.text


@pytest.mark.parametrize(("accumulation", "hooked"), [(1, False), (1, True), (2, False)])
def test_a_skipped_step_leaves_no_trace_in_buffers_optimizer_or_schedule(kit, accumulation, hooked):
    def fit(data):
        trainer = kit.noisy(compile=kit.is_mlx)
        next(layer for layer in trainer.model.modules() if "Dropout" in type(layer).__name__).eval()
        if hooked:
            trainer.after_backward(lambda: None)
        trainer.fit(data, gradient_accumulation_steps=accumulation)
        return kit.tensors(trainer.model)

    good = list(shuffled_batches().epoch(0))[:2] * 2
    bad = [*good[: accumulation - 1], (good[0][0] * np.nan, good[0][1])]
    assert fit([*bad, *good[:2], *bad, *good[2:]]) == fit(good)


def test_a_finite_loss_with_a_nan_gradient_is_skipped_by_train_step_too(kit):
    model = kit.one_weight()
    step = kit.package.train_step(
        model, kit.optimizer(model), lambda x: kit.xp.sqrt(model.weight[0, 0] * x).sum()
    )
    assert [step(x).item() for x in batches(0, 4)] == [0, 2]
    assert model.weight.item() == approx(0.9)


@pytest.mark.parametrize("later_steps", [0, 3])
def test_weights_that_an_update_has_ruined_never_replace_the_checkpoint(kit, later_steps):
    trainer = kit.linear(rate=1e30)
    with pytest.raises(RunError, match=r"has died.*last checkpoint is .*last"):
        trainer.fit(
            lambda epoch: batches(*[1e10] * (later_steps + 1)) if epoch else batches(1e-30),
            epochs=3,
            checkpoint_path="last",
        )
    assert load_weights("last")["weight"].item() == approx(0, abs=1e-6)


@pytest.mark.parametrize("compile", [False, True])
def test_accumulated_batches_equal_one_large_batch_however_their_weights_differ(kit, compile):
    def loss(model, x, mask):
        return (model(x)[:, 0] ** 2 * mask).sum() / mask.sum(), {"weight": mask.sum()}

    def fit(data, **options):
        kit.seed(0)
        model = kit.nn.Linear(3, 1)
        trainer = kit.Trainer(model, kit.optimizer(model, momentum=0.9), loss, 0.5, compile and kit.is_mlx)
        report = trainer.fit_report(data, epochs=2, **options)
        return [
            *np.concatenate([np.ravel(value) for value in kit.tensors(model).values()]),
            report["best_metric"],
        ]

    x = np.random.RandomState(0).normal(size=(10, 3)).astype(np.float32)
    mask = np.float32([1, 1, 1, 0, 0, 1, 0, 0, 1, 1])
    parts = [(x[rows], mask[rows]) for rows in np.split(np.arange(10), [3, 5, 8])]
    large = [(x[:8], mask[:8]), (x[8:], mask[8:])]
    assert fit(parts, gradient_accumulation_steps=3) == approx(fit(large), abs=1e-6)


def test_hooks_see_each_batch_and_the_steps_mean_gradient(kit):
    trainer, seen = kit.linear(), []
    trainer.after_step(
        lambda step, loss, grads, grad_norm: seen.append(
            [step, loss.item(), grads["weight"].item(), grad_norm.item()]
        )
    )
    trainer.after_batch(lambda batch_index: seen.append(batch_index))
    assert trainer.fit(batches([1, 1, 1], 5, 4), gradient_accumulation_steps=2) == approx([1, 5, 3.2])
    assert seen == [[1, 2, 2, 2], 0, 1, [2, approx(3.2), 4, 4], 2]


def test_max_steps_takes_as_many_epochs_as_it_needs_unless_epochs_end_first(kit):
    report = kit.linear(rate=0.0).fit_report(batches(1, 2), max_steps=5, validation_data=batches(7))
    assert (report["losses"], [row["val_loss"] for row in report["epochs"]]) == ([1, 2, 1, 2, 1], [7] * 3)
    assert (report["steps"], report["epochs_completed"], report["stopped_early"]) == (5, 2, False)
    assert kit.linear().fit_report(batches(1, 2), max_steps=4)["epochs_completed"] == 2
    assert len(kit.linear().fit(batches(1, 2), max_steps=5, epochs=1)) == 2


def test_max_steps_ends_when_the_data_does(kit):
    with pytest.warns(UserWarning, match="no batch left after step 2"):
        assert len(kit.linear().fit(iter(batches(1, 2)), max_steps=5)) == 2
    with pytest.raises(DataflowError, match="`data` has no batch"):
        kit.linear().fit([], max_steps=5)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_run_that_max_steps_has_ended_goes_on_bit_for_bit_with_its_accumulation(kit, stop):
    whole, resumed = kit.noisy(), kit.noisy(seed=9)
    options = {"validation_data": shuffled_batches(), "checkpoint_path": "last"}
    whole.fit(shuffled_batches(), seed=0, max_steps=6, gradient_accumulation_steps=2)
    kit.noisy().fit(shuffled_batches(), seed=0, max_steps=stop, gradient_accumulation_steps=2, **options)
    assert resumed.fit(shuffled_batches(), max_steps=stop, resume_from="latest", **options) == []
    resumed.fit(shuffled_batches(), max_steps=6, resume_from="latest", **options)
    assert kit.tensors(resumed.model) == kit.tensors(whole.model)


def test_a_precision_is_autocast_on_torch_and_refused_on_mlx(kit):
    types = []
    trainer = kit.linear(lambda model, x: types.append((y := model(x[None])).dtype) or y.float().mean())
    if kit.is_mlx:
        with pytest.raises(InputError, match=r"`precision` is bf16.*set_dtype"):
            trainer.fit(batches(1), precision="bf16")
        return
    assert trainer.fit(batches(1, 1), precision="bf16", validation_data=batches(1)) == [1, 0.8984375]
    assert (types, trainer.model.weight.dtype) == ([kit.xp.bfloat16] * 3, kit.xp.float32)
