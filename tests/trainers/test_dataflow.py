"""The dataflow through a real run of each trainer."""

import numpy as np
import pytest

from dataflow_cases import CASES, ERR, registered
from kits import INSTALLED, Kit, batches
from unified_trainer import Data, Dataflow


class Interface:
    """`loss` gets the weight in place of the model. The rate is 0, so that weight stays 1."""

    def __init__(self, name):
        self.name = name

    def run(self, loss, data, epochs=1, steps=None, validation=None, setup=None, **options):
        """Returns the last reduced training loss and validation loss."""
        if self.name != "jax":
            trainer = registered(Kit(self.name).linear(loss(lambda model: model.weight.sum()), rate=0.0))
            (setup or id)(trainer)
            row = trainer.fit_report(data, epochs=epochs, validation_data=validation, **options)["epochs"][-1]
            return row["epoch_loss"], row["val_loss"]
        from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig

        (setup or id)(flow := registered(Dataflow()))
        config = TrainingConfig(
            steps, 0.0, log_interval=100, jit_compile=False, eval_strategy="epoch" if validation else "no"
        )
        loaders = DatasetConfig(Data.from_(data) if callable(data) else data, validation, prefetch_size=0)
        trainer = Trainer(
            {"w": 1.0}, config, loaders, loss_fn=loss(lambda model: model["w"]), dataflow=flow, **options
        )
        trainer.train()
        rows = {key: value for row in trainer.log_history for key, value in row.items()}
        return rows["loss"], rows.get("eval_loss")


@pytest.fixture(params=INSTALLED)
def interface(request):
    return Interface(request.param)


def mean_of_x(weight):
    return lambda model, x: (weight(model) * x).mean()


@pytest.mark.parametrize("name", CASES)
def test_the_loss_gets_what_the_table_says(interface, name):
    case, seen = CASES[name], []

    def loss(weight):
        def note(model, given):
            seen.append(given)
            return weight(model)

        if "bind" not in case.options or "collate" in case.options:
            return lambda model, *args, rng=None, **kwargs: note(
                model, kwargs or (args if len(args) > 1 else args[0])
            )
        return {
            "x, y": lambda model, x, y: note(model, {"x": x, "y": y}),
            "u, v": lambda model, u, v: note(model, {"u": u, "v": v}),
            "x, mask=None": lambda model, x, mask=None: note(model, {"x": x} if mask is None else mask),
        }[case.loss]

    def run():
        # Only the last epoch has batches, since an uncompiled step of JAX is slow.
        options = {"limit": lambda epoch: 6 * (epoch == 2)} | case.options
        if case.kind == "train":
            return interface.run(loss, [case.batch] * 6, 3, 6, setup=case.setup, **options)
        if "validation_bind" in options:  # The names are read from the loss, which training has to meet too.
            options["train_transform"] = lambda batch: (0, 0)
            named = lambda weight: lambda model, x, y: seen.append({"x": x, "y": y}) or weight(model)  # noqa: E731
            return interface.run(named, [0], 3, 1, [case.batch], **options)
        own = (0, 0, 0, 0) if options["collate"] == "auto" else (0, 0)
        return interface.run(loss, [own], 3, 1, [case.batch], case.setup, **options)

    if case.expected is ERR:
        with pytest.raises(ERR):
            run()
        assert not seen
    else:
        run()
        assert seen[-1] == case.expected


def test_a_function_limits_each_epoch(interface):
    epochs = []
    note = {"train_transform": lambda batch, epoch: epochs.append(epoch) or batch}
    interface.run(mean_of_x, batches(1, 1, 1), 4, 8, limit=lambda e: e * 2, **note)
    assert [epochs.count(epoch) for epoch in range(4)] == [0, 2, 3, 3]


def test_a_profile_limits_both_splits_and_reads_no_batch_too_many(interface):
    read = []

    def source(kind):
        return ((read.append(kind), (x, x))[1] for x in batches(*range(9)))

    options = registered(Dataflow()).use_dataflow("q")
    losses = interface.run(
        lambda weight: lambda model, x, y: (weight(model) * y).mean(),
        source,
        validation=Data.from_(source),
        **options,
    )
    assert read == ["train"] * 2 + ["validation"] * 4
    assert losses == (0.5, 1.5)


@pytest.mark.parametrize(("reduce", "expected"), [("mean", 1.75), ("sum", 5), ("last", 4), (min, 1)])
def test_validation_inherits_how_losses_are_reduced(interface, reduce, expected):
    data = batches([1, 1, 1], [4])
    train, validation = interface.run(mean_of_x, data, validation=data, reduce=reduce)
    assert validation == expected
    # The JAX trainer's log is a window of steps, which count alike.
    assert train == (2.5 if (interface.name, reduce) == ("jax", "mean") else expected)


def test_a_loss_may_report_its_weight(interface):
    data = [(np.float32([x]), np.float32(count)) for x, count in ((1, 1), (np.nan, 0), (5, 3))]
    weighted = lambda weight: lambda model, x, count: ((weight(model) * x).mean(), {"weight": count})  # noqa: E731
    assert interface.run(weighted, data, validation=data)[1] == 4


def test_a_wrong_key_says_where_and_what_there_was(interface):
    data = [{"image": np.ones(1, np.float32)}, {"picture": 1, "id": 2}]
    with pytest.raises(ERR, match=r"train batch 1 of epoch 0.*'image'.*keys `picture`, `id`"):
        interface.run(mean_of_x, data, collate={"x": "image"})
    with pytest.raises(ERR, match=r"train batch 0 of epoch 0.*needs `x`.*keys `image`"):
        interface.run(lambda weight: lambda model, x, y: weight(model), data)


def test_a_loss_of_the_wrong_shape_says_where_and_what_it_was(interface):
    with pytest.raises(ERR, match=r"train batch 0 of epoch 0.*must return a scalar.*shape \(3,\)"):
        interface.run(lambda weight: lambda model, x: weight(model) * x, batches([1, 2, 3]))


def test_a_spent_validation_generator_is_named(interface):
    with pytest.raises(ERR, match=r"`validation_data(loader)?` is.*(spent|only once).*Give a list"):
        interface.run(mean_of_x, batches(1), 2, 2, (x for x in batches(1)))
