"""Unless a test says otherwise: w = 1, the loss is mean(w x), and SGD at 0.1."""

import dataclasses
import math

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.metrics import roc_auc_score

from jax_runs import build, linear, logged, noisy_model, squared_error, trained, untimed, values, w
from kits import batches, shuffled_batches
from unified_trainer_jax import (
    DatasetConfig,
    TensorBoardCallback,
    TrainerCallback,
    TrainingConfig,
    WandbCallback,
)

NAN = math.nan
approx = pytest.approx
DEFAULTS = {
    **{"max_steps": None, "learning_rate": 1e-3, "schedule": None, "optimizer": None, "weight_decay": 0.0},
    **{"log_interval": 10, "seed": 42, "jit_compile": True, "output_dir": None, "save_steps": None},
    **{"save_total_limit": None, "save_at_end": False, "save_optimizer_state": True, "save_async": False},
    **{
        "eval_strategy": "no",
        "eval_steps": None,
        "metric_for_best_model": "eval_loss",
        "greater_is_better": None,
    },
    **{"load_best_model_at_end": False, "gradient_accumulation_steps": 1, "max_grad_norm": None},
    **{"compute_grad_norm": True, "skip_non_finite": True, "ema_decay": None, "loss_scale": None},
    **{"initial_loss_scale": 32768.0, "loss_scale_growth_interval": 2000},
}


def hook(**methods):
    return type("Hook", (), {name: staticmethod(method) for name, method in methods.items()})()


def test_the_configs_have_their_fields_in_order_and_are_frozen():
    assert list(dataclasses.asdict(TrainingConfig()).items()) == list(DEFAULTS.items())
    assert dataclasses.astuple(DatasetConfig([1])) == ([1], None, None, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        TrainingConfig().seed = 1


@pytest.mark.parametrize(
    ("error", "cases"),
    [
        (
            ValueError,
            {"max_steps": [0, 2.5], "learning_rate": [-1], "log_interval": [True], "save_steps": [True, 1]},
        ),
        (ValueError, {"save_total_limit": [0], "save_at_end": [True], "eval_strategy": ["steps", "daily"]}),
        (
            ValueError,
            {"eval_steps": [1.0], "load_best_model_at_end": [True], "gradient_accumulation_steps": [None]},
        ),
        (ValueError, {"max_grad_norm": [NAN, 0], "ema_decay": [1], "loss_scale": [True, "auto", 0]}),
        (ValueError, {"initial_loss_scale": ["8"], "loss_scale_growth_interval": [0]}),
        (
            TypeError,
            {"schedule": [0.1], "seed": [True, 1.0], "metric_for_best_model": [""], "save_async": [1]},
        ),
    ],
)
def test_a_bad_value_is_refused_by_name(error, cases):
    for name, value in ((name, value) for name, bad in cases.items() for value in bad):
        with pytest.raises(error, match=f"`{name}`"):
            TrainingConfig(**{name: value})


def test_bad_loaders_and_idle_fields_are_named(caplog):
    for loaders, name in (((), "train"), (("text",), "train"), (([1], 3), "validation")):
        with pytest.raises(TypeError, match=f"`{name}_dataloader`"):
            DatasetConfig(*loaders)
    with pytest.raises(ValueError, match="`prefetch_size`"):
        DatasetConfig([1], prefetch_size=-1)
    with pytest.raises(ValueError, match="`train_dataloader` has no batch"):
        trained()
    with pytest.raises(ValueError, match="needs a `validation_dataloader`"):
        trained(1, eval_strategy="epoch")
    with pytest.raises(ValueError, match="`validation_dataloader` has no batch"):
        linear(1, validation_dataloader=[], learning_rate=0.5).evaluate()
    assert "`learning_rate` has no effect" in caplog.text


class Scale(nnx.Module):
    def __init__(self):
        self.w, self.buffer = nnx.Param(jnp.ones(())), nnx.Variable(jnp.ones(()))
        self.fixed, self.whole = nnx.Param(jnp.ones(()), trainable=False), nnx.Param(jnp.ones((), int))
        self.small = nnx.Param(jnp.ones((), jnp.float8_e4m3fn))

    def numbers(self):
        return [one[...].astype(float) for one in (self.w, self.buffer, self.fixed, self.whole, self.small)]


@pytest.mark.parametrize("jit_compile", [True, False])
def test_a_dict_and_an_nnx_module_train_in_place_but_for_frozen_leaves(jit_compile):
    model, module = {"w": jnp.ones(())}, Scale()
    trained(1, model=model, jit_compile=jit_compile)
    trained(1, model=module, loss=lambda model, x: sum(model.numbers()) * x.mean(), jit_compile=jit_compile)
    assert [model["w"], *module.numbers()] == approx([0.9, 0.9, 1, 1, 1, 1])


def test_batch_norm_statistics_update_in_linen_and_nnx():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.BatchNorm(not train, momentum=0.5)(x), self.param("w", linen.initializers.ones, ())

    def loss(variables, x, train):
        (_, weight), updates = Net().apply(variables, x, train, mutable=["batch_stats"])
        return weight, updates

    x = np.float32([[1], [3]])
    variables, norm = (
        Net().init(jax.random.key(0), x, False),
        nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)),
    )
    trained(model=variables, loss=loss, data=[x], validation_dataloader=[x], eval_strategy="epoch")
    trained(
        model=norm,
        loss=lambda model, x: model(x).mean(),
        data=[x],
        validation_dataloader=[x],
        eval_strategy="epoch",
    )
    assert variables["params"]["w"] == approx(0.9)
    assert variables["batch_stats"]["BatchNorm_0"]["mean"].item() == norm.mean[...].item() == 1


def test_the_default_optimizer_is_adamw_with_the_given_decay():
    trainer = trained(1, optimizer=None, learning_rate=0.1, weight_decay=0.5)
    assert (w(trainer), logged(trainer, "learning_rate")) == (approx(0.85), [0.1])


def test_a_nan_gradient_is_skipped_without_the_norm_and_applied_on_request():
    root = {"loss": lambda model, x: jnp.sqrt(model["w"] * x).mean(), "compute_grad_norm": False}
    trainer = trained(0, **root)
    assert (w(trainer), trainer.skipped_updates, trainer.last_update_skipped) == (1, 1, True)
    assert logged(trained(1, **root), "grad_norm") == [None]
    assert math.isnan(w(trained(0, **root, skip_non_finite=False)))


def test_the_logged_rate_is_the_one_that_was_used():
    schedule = lambda updates: 0.1 * (updates + 1)  # noqa: E731
    trainer = trained(1, NAN, 1, optimizer=optax.sgd(schedule), schedule=schedule)
    assert (logged(trainer, "learning_rate"), w(trainer)) == (approx([0.1, 0.2, 0.2]), approx(0.7))


def test_records():
    steps = []
    trainer = trained(
        *(4, NAN, 2, 1),
        loss=lambda model, x: ((model["w"] * x).mean(), {"top": x.max()}),
        loss_has_aux=True,
        log_interval=3,
        max_grad_norm=1.0,
        callbacks=hook(on_step_end=lambda trainer, logs: steps.append(logs)),
    )
    usual = {"learning_rate": None, "loss_scale": 1, "skipped_update": False}
    assert steps[0] == {"step": 1, "loss": 4, "grad_norm": 4, "top": 4, **usual}
    assert steps[1] == usual | {
        "step": 2,
        "loss": None,
        "grad_norm": None,
        "top": None,
        "skipped_update": True,
    }
    assert untimed(trainer) == [steps[2] | {"loss": approx((4 + 1.8) / 2)}, steps[3]]
    assert (len(logged(trainer, "seconds_per_step")), trainer.last_grad_norm, w(trainer)) == (
        2,
        1,
        approx(0.7),
    )


def test_the_ema_of_bf16_weights_does_not_stall():
    to_two = optax.stateless(lambda _, weights: jax.tree.map(lambda weight: 2 - weight, weights))
    trainer = linear(
        1, model={"w": jnp.ones((), jnp.bfloat16)}, optimizer=to_two, ema_decay=0.999, max_steps=100
    )
    with pytest.raises(RuntimeError, match="before `train`"):
        _ = trainer.ema
    trainer.train()
    trainer.ema["w"].delete()
    assert trainer.ema["w"] == approx(2 - 0.999**100, abs=1e-5)


def test_a_dynamic_scale_grows_and_halves():
    trainer = trained(1, 1, NAN, 1, loss_scale="dynamic", initial_loss_scale=8, loss_scale_growth_interval=2)
    assert (logged(trainer, "loss_scale"), trainer.loss_scale, w(trainer)) == ([8, 16, 8, 8], 8, approx(0.7))


def test_fp16_neither_underflows_nor_overflows():
    def half(x, **settings):
        return trained(model={"w": jnp.ones((), jnp.float16)}, data=[np.float16([x])], **settings)

    in_fp32 = lambda model, x: (model["w"].astype(jnp.float32) * x).mean()  # noqa: E731
    assert w(half(0.001, optimizer=optax.sgd(100), loss_scale=65536, loss=in_fp32)) == approx(0.9, abs=1e-3)
    assert w(half(0.001, optimizer=optax.sgd(100), loss_scale=65536)) == approx(0.9, abs=1e-3)
    trainer = half(300)
    assert (trainer.last_grad_norm, w(trainer)) == (300, -29)


def test_accumulation_weighs_rows_and_a_short_group_is_a_step():
    trainer = trained([1, 1, 1], [5], 1, gradient_accumulation_steps=2)
    assert (logged(trainer, "loss"), trainer.global_step, trainer.micro_step) == (approx([2, 0.8]), 2, 3)
    masked = lambda model, x: ((model["w"] * x).sum() / x.sum(), {"weight": x.sum()})  # noqa: E731
    assert w(trained(0, 3, loss=masked, gradient_accumulation_steps=2)) == approx(0.9)


def test_the_host_reads_the_device_once_for_each_log(monkeypatch):
    trainer = linear(
        1, max_steps=20, log_interval=10, ema_decay=0.9, loss_scale="dynamic", callbacks=TrainerCallback()
    )
    trainer._prepare()
    fetches, array, get = [], type(jnp.ones(())), jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: fetches.append("a tree") or get(tree))
    for name in ("__float__", "__int__", "__bool__", "item"):
        monkeypatch.setattr(array, name, lambda _: fetches.append("a scalar"))
    trainer.train()
    assert fetches == ["a tree"] * 2


def scripted(*scores):
    scores = iter(scores)
    return {
        "validation_dataloader": batches(1),
        "compute_metrics": lambda model, batch: {"own_loss": next(scores)},
        "metric_for_best_model": "own_loss",
        "eval_strategy": "epoch",
    }


def test_nan_is_never_the_best_and_patience_survives_a_resume(tmp_path):
    assert trained(1, max_steps=3, **scripted(NAN, 2, 1)).best_metric == 1
    with pytest.raises(ValueError, match="no best checkpoint"):
        trained(1, **scripted(NAN), load_best_model_at_end=True, output_dir=tmp_path / "none")
    settings = {"patience": 2, "output_dir": tmp_path, "save_at_end": True, **scripted(3, 2, 2.5, 2.4, 1)}
    trained(1, max_steps=3, **settings)
    (trainer := linear(1, max_steps=5, **settings)).train("latest")
    assert (trainer.global_step, trainer.best_metric) == (4, 2)


def test_an_unknown_monitor_says_what_there_was():
    with pytest.raises(ValueError, match=r"`eval_f1`.*step 1.*`eval_loss`, `eval_own_loss`"):
        trained(1, **scripted(1) | {"metric_for_best_model": "f1"})


def test_evaluate_weighs_rows_logs_and_leaves_the_best_alone():
    trainer = linear(
        1, validation_dataloader=batches([1, 1, 1], [5]), compute_metrics=lambda model, x: {"top": x.max()}
    )
    assert trainer.evaluate() == {"eval_loss": 2, "eval_top": 2}
    assert (trainer.log_history, trainer.best_metric) == ([{"step": 0, "eval_loss": 2, "eval_top": 2}], None)
    trainer.model["w"] = jnp.float32(3)
    assert trainer.evaluate()["eval_loss"] == 6


@pytest.mark.parametrize(
    ("compute", "error", "message"),
    [
        (lambda model, x: 1.0, TypeError, "must return a mapping"),
        (lambda model, x: {"loss": 1.0}, ValueError, "other than `loss`"),
        (lambda model, x: {"rows": x}, ValueError, "give `finalize_metrics`"),
        (lambda model, x: {f"of{len(x)}": 1.0}, ValueError, "validation batch 1.*`of2`.*`of1`"),
    ],
)
def test_metrics_that_cannot_be_averaged_are_refused(compute, error, message):
    with pytest.raises(error, match=message):
        linear(1, validation_dataloader=batches(1, [1, 2]), compute_metrics=compute).evaluate()


def test_auroc_over_the_whole_set_equals_scikit_learns():
    random = np.random.RandomState(0)
    labels = random.randint(2, size=23)
    scores = (labels + random.normal(size=23)).astype(np.float32)
    trainer = linear(
        1,
        loss=lambda model, batch: (model["w"] * batch["x"]).mean(),
        validation_dataloader=[
            {"x": scores[at : at + 5], "y": labels[at : at + 5]} for at in range(0, 23, 5)
        ],
        compute_metrics=lambda model, batch: {
            "score": model["w"] * batch["x"],
            "y": batch["y"],
            "rate": batch["y"].mean(),
        },
        finalize_metrics=lambda rows: {"auroc": roc_auc_score(rows["y"], rows["score"])},
    )
    expected = {"eval_loss": approx(scores.mean()), "eval_rate": approx(labels.mean())}
    assert trainer.evaluate() == expected | {"eval_auroc": roc_auc_score(labels, scores)}


def test_keys_follow_the_seed_and_evaluation_never_shifts_them():
    def draws(**settings):
        loss = lambda model, x, rng: model["w"] * 0 + jax.random.uniform(rng)  # noqa: E731
        return logged(trained(1, 1, 1, loss=loss, **settings), "loss")

    assert draws() == draws(validation_dataloader=batches(1), eval_strategy="steps", eval_steps=1)
    assert len({*draws(), *draws(seed=1)}) == 6


def test_dropout_is_off_in_evaluation_and_the_model_keeps_its_mode():
    trainer = build(
        noisy_model(),
        squared_error,
        shuffled_batches(),
        validation_dataloader=list(shuffled_batches().take(1)),
    )
    before, [(x, y)] = values(trainer.model), trainer.dataset_config.validation_dataloader
    loss = trainer.evaluate()["eval_loss"]
    assert (values(trainer.model), trainer.model.layers[2].deterministic) == (before, False)
    trainer.model.eval()
    assert loss == approx(float(squared_error(trainer.model, x, y)))


def test_hooks_come_in_order_and_see_live_weights(tmp_path):
    seen, model = [], {"w": jnp.ones(())}
    names = [name for name in vars(TrainerCallback) if name.startswith("on_")]
    every = hook(**{name: lambda trainer, name=name, **rest: seen.append((name, *rest)) for name in names})
    kept, ended = [], []
    others = [hook(on_step_end=lambda trainer, logs: kept.append(model["w"])), gone := hook(on_log=print)]
    trainer = linear(
        1,
        1,
        model=model,
        callbacks=[every, *others],
        log_interval=2,
        **scripted(1),
        output_dir=tmp_path,
        save_steps=2,
    )
    trainer.remove_callback(gone)
    trainer.train()
    step, log = ("on_step_end", "logs"), ("on_log", "logs")
    assert seen == [
        ("on_train_begin",),
        step,
        step,
        log,
        ("on_save", "checkpoint_path"),
        log,
        ("on_evaluate", "metrics"),
        ("on_train_end",),
    ]
    assert kept == approx([0.9, 0.8])
    trained(1, callbacks=hook(on_train_end=ended.append))
    assert len(ended) == 1
    with pytest.raises(TypeError, match="has no hook"):
        linear(1, callbacks=object())


def test_a_hook_may_change_the_model_and_an_error_leaves_it_trained():
    def reset(trainer, logs):
        trainer.model["w"] = jnp.float32(5)

    assert logged(trained(1, 1, callbacks=hook(on_step_end=reset)), "loss") == [1, 5]
    trainer = linear(data=(batches(1 / n)[0] for n in (1, 1, 0)))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert w(trainer) == approx(0.8)


def test_passes_are_announced_and_batches_are_read_ahead_as_copies(tmp_path):
    epochs, ahead = [], []

    class Loader:
        set_epoch, given = staticmethod(epochs.append), 0

        def __iter__(self):
            reused = np.zeros(1, np.float32)
            for reused[0] in (1, 2):
                self.given += 1
                yield reused

    note = hook(on_step_end=lambda trainer, logs: ahead.append(loader.given - logs["step"]))
    settings = {
        "data": (loader := Loader()),
        "output_dir": tmp_path,
        "save_at_end": True,
        "checkpoint_format": "safetensors",
    }
    assert w(trained(max_steps=5, prefetch_size=1, callbacks=note, **settings)) == approx(0.3)
    linear(max_steps=7, **settings).train("latest")
    assert (epochs, ahead) == ([0, 1, 2, 2, 3], [1, 0, 1, 0, 1])


def test_a_spent_generator_ends_the_run_with_a_warning():
    with pytest.warns(UserWarning, match="`train_dataloader` has no batch left after step 2"):
        assert trained(data=iter(batches(1, 1)), max_steps=5).global_step == 2


def test_a_second_call_keeps_the_optimizer():
    (trainer := trained(1, 1, optimizer=optax.sgd(0.1, 0.9))).train()
    assert w(trainer) == approx(0.0951, abs=1e-6)


def test_an_optimizer_sees_the_models_structure_and_may_search_a_line():
    labels = optax.partition({"fast": optax.sgd(0.5), "off": optax.set_to_zero()}, {"w": "fast", "v": "off"})
    both = {"w": 1.0, "v": 1.0}
    trained(1, model=both, loss=lambda model, x: model["w"] + model["v"], optimizer=labels)
    assert both == {"w": 0.5, "v": 1}
    assert w(
        trained(1, loss=lambda model, x: (model["w"] - 3) ** 2, optimizer=optax.lbfgs(), max_steps=3)
    ) == approx(3)


def test_reporters_write_to_what_they_are_given_and_leave_it_open():
    seen = []
    writer = hook(add_scalar=lambda tag, value, step: seen.append((tag, step)), close=lambda: seen.clear())
    run = hook(
        log=lambda values, step: seen.extend((f"wandb {tag}", step) for tag in values),
        finish=lambda: seen.clear(),
    )
    trained(1, callbacks=[TensorBoardCallback(writer=writer), WandbCallback("p", run=run)], **scripted(1))
    assert {("train/loss", 1), ("eval/own_loss", 1), ("wandb train/loss", 1), ("wandb eval/loss", 1)} < set(
        seen
    )


def test_how_small_steps_fall_into_bursts_changes_no_bit_and_the_loss_is_traced_once():
    def run(**settings):
        traces = []
        loss = lambda model, x, y: traces.append(len(x)) or squared_error(model, x, y)  # noqa: E731
        (trainer := build(noisy_model(), loss, shuffled_batches().take(2).repeat(20), **settings)).train()
        return values(trainer.model), untimed(trainer), traces

    each = run(log_interval=25, callbacks=hook(on_step_end=lambda trainer, logs: None))
    assert run(log_interval=25) == each
    assert (len(each[1]), each[2]) == (2, [8])


def test_what_is_no_weight_never_trains_however_the_model_is_held():
    with pytest.raises(TypeError, match=r"dict of NNX modules.*`nnx.Dict`"):
        trained(1, model={"inner": Scale()})
    state = nnx.state(Scale())
    trained(
        1, model=state, loss=lambda state, x: state["w"][...] + state["buffer"][...] + state["fixed"][...]
    )
    assert [state[name][...] for name in ("w", "buffer", "fixed")] == approx([0.9, 1, 1])
    model = nnx.Dict({"1": noisy_model(), "a": Scale()})
    model["1"].layers[1].use_running_average = True
    build(model, lambda model, x, y: squared_error(model["1"], x, y), shuffled_batches().take(1)).train()
    assert not model["1"].layers[1].mean[...].any()
    alike = {"kernel": 1.0, "embedding": 1.0}
    assert trained(1, model=alike, loss=lambda model, x: model["kernel"]).model == approx(
        {"kernel": 0.9, "embedding": 1}
    )


def test_a_setting_of_the_model_may_change_between_steps_but_not_what_trains():
    (model := Scale()).factor = 1.0

    def anneal(trainer, logs):
        model.factor = 0.5
        trainer.evaluate()

    loss = lambda model, x: model.w[...] * model.factor  # noqa: E731
    trainer = trained(
        1, 1, model=model, loss=loss, callbacks=hook(on_log=anneal), validation_dataloader=batches(1)
    )
    assert logged(trainer, "loss") == approx([1, 0.45])
    model.fixed.set_metadata(trainable=True)
    with pytest.raises(ValueError, match="Make a new `Trainer`"):
        trainer.train()


class Classifier(nnx.Module):
    """As in Flax's tutorial, dropout gets its streams with each call."""

    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(2, 16, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.2)

    def __call__(self, x, rngs=None):
        return self.head(self.dropout(nnx.relu(self.hidden(x)), rngs=rngs))


@pytest.mark.parametrize("settings", [{}, {"loss_has_aux": True}])
def test_the_loss_of_flaxs_tutorial_trains(settings):
    def loss_fn(model: Classifier, rngs: nnx.Rngs, batch):
        logits = model(batch["image"], rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), logits

    x = np.random.RandomState(0).normal(size=(64, 2)).astype(np.float32)
    data = [{"image": x, "label": (x[:, 0] > 0).astype(np.int32)}]
    settings |= {"max_steps": 60, "learning_rate": 0.05, "validation_dataloader": data}
    trainer = build(Classifier(nnx.Rngs(0)), loss_fn, data, **settings)
    trainer.train()
    assert trainer.evaluate() == {"eval_loss": approx(0, abs=0.1)}


def test_linen_gets_streams_that_differ_at_each_step():
    def loss(variables, x, rngs):
        dropped = linen.Dropout(0.5, deterministic=False).apply({}, x, rngs=rngs)
        return (variables["w"] * dropped).sum()

    trainer = trained(*[2.0 ** np.arange(12)] * 3, loss=loss, optimizer=optax.sgd(0.0))
    assert len(set(logged(trainer, "loss"))) == 3


def test_a_second_number_without_a_name_is_not_dropped_silently():
    with pytest.raises(ValueError, match=r"a tuple of 2.*\{name: scalar\}"):
        trained(1, loss=lambda model, x: (model["w"] * x.sum(), x.mean()))


def test_finalize_metrics_gets_only_what_compute_metrics_gave():
    trainer = linear(
        1,
        loss=lambda model, x: ((model["w"] * x).mean(), {"size": x.size}),
        validation_dataloader=batches([1, 3]),
        compute_metrics=lambda model, x: {"x": x},
        finalize_metrics=lambda rows: {f"{name}_max": values.max() for name, values in rows.items()},
    )
    assert trainer.evaluate() == {"eval_loss": 2, "eval_size": 2, "eval_x_max": 3}


def test_a_fresh_run_sets_the_logs_of_one_without_a_checkpoint_aside(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(rows := '{"step": 1, "backend": "jax"}\n')
    trained(1, output_dir=tmp_path, save_at_end=True)
    assert (tmp_path / "earlier-1" / "metrics.jsonl").read_text() == rows
