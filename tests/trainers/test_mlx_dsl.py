import re

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from kits import Kit, batches, shuffled_batches
from unified_trainer import DataflowError, InputError, load_weights
from unified_trainer_mlx import (
    Branch,
    Concat,
    Residual,
    Sum,
    Trainer,
    freeze_paths,
    load_into,
    optimizer_groups,
    stack,
    summary,
    train_step,
    unfreeze_paths,
)

KIT = Kit("mlx")


def ones(count):
    return stack(count, KIT.one_weight)


def added(model, x):
    return sum(layer.weight[0, 0] * x.mean() for layer in model.layers)


def weights(model):
    return [round(layer.weight.item(), 5) for layer in model.layers]


def test_compiled_losses_equal_eager_ones_and_fall_whenever_they_are_evaluated():
    def run(**options):
        report = KIT.noisy(**options).fit_report(
            shuffled_batches(), epochs=12, validation_data=shuffled_batches()
        )
        return report["losses"] + [row["val_loss"] for row in report["epochs"]]

    eager = run()
    assert eager[-1] < eager[-12] / 2
    for options in (
        {"compile": True},
        {"compile": {"inputs": [], "outputs": []}, "sync": "epoch"},
        {"sync": "none"},
    ):
        assert run(**options) == pytest.approx(eager, rel=1e-3)


def test_a_compiled_step_follows_masks_modes_and_frozen_weights():
    model = nn.Sequential(KIT.one_weight(), nn.Dropout(0.5))
    step = train_step(
        model, optim.SGD(0.0), lambda model, x: (model(x) * mx.arange(64)[:, None]).sum(), compile=True
    )
    x = np.ones((64, 1), np.float32)
    assert step(x).item() != step(x).item()
    model.eval()
    assert step(x).item() == sum(range(64))
    model = freeze_paths(ones(2), "layers.0")
    step = train_step(model, optim.SGD(0.1, momentum=0.5), added, compile=True)
    step(mx.ones(1))
    unfreeze_paths(model, "*")
    step(mx.ones(1))
    assert weights(model) == [0.9, 0.75]


@pytest.mark.parametrize("compile", [False, True])
def test_an_error_in_the_loss_leaves_the_model_whole(compile):
    trainer = KIT.linear(lambda model, x: (model.weight[0, 0] * x).squeeze(), compile=compile)
    with pytest.raises(DataflowError, match=r"train batch 1 of epoch 0.*shape \(2,\)"):
        trainer.fit(batches(1, [1, 2]))
    assert 0 <= mx.random.uniform().item() < 1
    assert trainer.fit(batches(1)) == [pytest.approx(0.9)]


def test_layers():
    x, double = mx.array([[1.0, 2.0]]), lambda x: 2 * x
    assert Residual(double)(x).tolist() == [[3, 6]]
    assert Residual(double, double)(x).tolist() == [[5, 10]]
    assert nn.Sequential(Branch(double, nn.Identity()), Concat())(x).tolist() == [[2, 4, 1, 2]]
    assert Concat(double, nn.Identity(), axis=0)(x).tolist() == [[2, 4], [1, 2]]
    assert Sum(double, double)(x).tolist() == Sum()([x, x, x, x]).tolist() == [[4, 8]]
    model = stack(2, lambda index: Residual(nn.Linear(2, index + 1)))
    assert summary(freeze_paths(model, "*.bias")) == {"total": 9, "trainable": 6, "frozen": 3}
    with pytest.raises(InputError, match="one module twice"):
        stack(2, lambda: model)


@pytest.mark.parametrize("pattern", ["layers.1", "*.1.w*", re.compile(r"\.1\."), lambda path: "1" in path])
def test_paths_are_frozen_by_glob_regex_or_predicate(pattern):
    model = freeze_paths(ones(3), pattern)
    Trainer(model, optim.SGD(0.1), added).fit(batches(1))
    assert weights(model) == [0.9, 1, 0.9]


def test_a_pattern_must_match_and_statistics_never_train():
    with pytest.raises(InputError, match=r"'head' matches no parameter.*`layers.0.weight`"):
        freeze_paths(ones(1), "head")
    assert summary(unfreeze_paths(nn.Sequential(nn.BatchNorm(2)).freeze(), "*"))["trainable"] == 4


def test_the_first_group_that_matches_wins_and_all_resume(tmp_path):
    def trainer():
        groups = [("layers.1", optim.SGD(0.2, momentum=0.5)), (re.compile("[12]"), optim.SGD(0.3))]
        return Trainer(ones(3), optimizer_groups(groups, default=optim.SGD(0.1)), added, compile=True)

    trainer().fit(batches(1), checkpoint_path=tmp_path / "c")
    (again := trainer()).fit(batches(1), epochs=2, resume_from=tmp_path / "c")
    assert weights(again.model) == [0.8, 0.5, 0.4]
    with pytest.raises(InputError, match=r"No group.*`layers.1.weight`"):
        Trainer(ones(2), optimizer_groups({"layers.0": optim.SGD(0.1)}), added).fit(batches(1))


def test_bf16_is_saved_as_it_is(tmp_path):
    model = KIT.one_weight()
    model.set_dtype(mx.bfloat16)
    Trainer(model, optim.Adam(0.5, bias_correction=True), KIT.linear().loss_fn).fit(
        batches(1), checkpoint_path=tmp_path
    )
    assert load_weights(tmp_path)["weight"].dtype.name == "bfloat16"
    assert (
        load_into(KIT.one_weight(), tmp_path).weight.item()
        == model.weight.item()
        == pytest.approx(0.5, abs=0.01)
    )


def test_partly_frozen_attention_and_private_arrays_resume(tmp_path):
    def trainer(seed):
        mx.random.seed(seed)
        model = freeze_paths(nn.MultiHeadAttention(4, 2), "key_proj")
        model._calls = mx.array(0)

        def loss(model, x):
            model._calls = model._calls + 1
            return model(x, x, x).square().mean()

        return Trainer(model, optim.SGD(0.1), loss)

    data = [np.random.RandomState(0).normal(size=(1, 3, 4))]
    first, second = trainer(0).fit(data, checkpoint_path=tmp_path), trainer(1)
    assert first + second.fit(data, epochs=2, resume_from=tmp_path) == trainer(0).fit(data, epochs=2)
    assert (load_weights(tmp_path)["in_proj_weight"].shape, second.model._calls.item()) == ((12, 4), 2)


def test_two_parameters_that_are_one_array_are_refused_unless_frozen():
    model = ones(3)
    model.layers[1].weight = model.layers[0].weight
    for start in (Trainer, train_step):
        with pytest.raises(InputError, match=r"`layers.0.weight` and `layers.1.weight`.*`as_linear`"):
            start(model, optim.SGD(0.1), added)
    with pytest.raises(InputError, match="one array"):
        Trainer(freeze_paths(model, "layers.0"), optim.SGD(0.1), added)
    (trainer := Trainer(freeze_paths(model, "layers.1"), optim.SGD(0.1), added)).fit(batches(1))
    assert weights(model) == [1, 1, 0.9]
    model.unfreeze()
    with pytest.raises(InputError, match="one array"):
        trainer.fit(batches(1))


def test_one_layer_used_twice_is_tied(tmp_path):
    layer = KIT.one_weight()
    Trainer(model := nn.Sequential(layer, layer), optim.SGD(0.1), added).fit(
        batches(1), checkpoint_path=tmp_path / "saved"
    )
    assert weights(model) == [0.8, 0.8]
    assert load_weights(tmp_path / "saved") == {"0.weight": pytest.approx(0.8)}
