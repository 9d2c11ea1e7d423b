import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from kits import Kit, batches, shuffled_batches
from unified_trainer import Data, InputError
from unified_trainer_torch import Trainer, train_step
from unified_trainer_torch.trainer import learner
from unified_trainer_torch.trainer.updates import DeviceUpdater, Updater

KIT = Kit("torch")


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_data_loader_resumes_exactly(tmp_path, own_generator):
    def fit(seed, **options):
        trainer, x = KIT.noisy(seed), torch.arange(60.0).reshape(20, 3)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        return trainer.fit(
            DataLoader(TensorDataset(x, x[:, :1]), 5, shuffle=True, generator=generator), **options
        )

    first = fit(0, checkpoint_path=tmp_path)
    assert first + fit(1, epochs=3, resume_from=tmp_path) == fit(0, epochs=3)


def test_a_compiled_loss_gives_the_same_steps():
    assert KIT.linear(compile={"backend": "aot_eager"}).fit(batches(1, 2)) == pytest.approx([1, 1.8])
    with pytest.raises(InputError, match=r"'shapeless'.*`fullgraph`"):
        KIT.linear(compile={"shapeless": True})


def test_an_optimizer_that_needs_a_closure_and_a_scheduler_that_needs_the_monitor():
    model = KIT.one_weight()
    Trainer(model, torch.optim.LBFGS(model.parameters()), lambda x: (model(x) - 3).square().sum()).fit(
        batches(1)
    )
    assert model.weight.item() == pytest.approx(3)
    optimizer = KIT.optimizer(model)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    Trainer(model, optimizer, KIT.linear().loss_fn, scheduler=plateau).fit(
        batches(1, 1), epochs=3, metric=lambda: 1
    )
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(InputError, match="no parameter of `model`"):
        Trainer(KIT.one_weight(), KIT.optimizer(KIT.one_weight()), print)


def test_a_sampler_within_a_pipeline_hears_of_each_epoch():
    sampler = torch.utils.data.DistributedSampler(range(9), 1, 0)
    loader = DataLoader(torch.arange(9.0), batch_sampler=torch.utils.data.BatchSampler(sampler, 1, False))
    losses = KIT.linear(rate=0.0).fit(Data.from_(loader).map(abs), epochs=2)
    assert losses[:9] != losses[9:]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(learner, "select_updater", lambda *_: DeviceUpdater)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adam", {"foreach": True}), ("RMSprop", {}), ("NAdam", {})],
)
def test_a_gpus_way_to_skip_gives_the_steps_of_a_plain_loop(as_on_a_gpu, name, options, accumulation):
    def parts():
        model = KIT.noisy().model
        model[2].eval()
        optimizer = KIT.optimizer(model, name, 0.01, **options)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def loss(model, x, y):
        return ((model(x) - y) ** 2).mean(), {"weight": torch.tensor(len(x))}

    good = [tuple(map(torch.from_numpy, batch)) for batch in shuffled_batches().epoch(0)][:2]
    expected, optimizer, scheduler = parts()
    for start in range(0, 4, accumulation):
        optimizer.zero_grad()
        for batch in (good * 2)[start : start + accumulation]:
            (loss(expected, *batch)[0] / accumulation).backward()
        expected[0].bias.grad = None
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    model, optimizer, scheduler = parts()
    model[0].bias.requires_grad_(False)  # Before a batch norm, its gradient is only rounding noise.
    bad = [(good[0][0] * torch.nan, good[0][1])] * accumulation
    trainer = Trainer(model, optimizer, loss, 1.0, scheduler=scheduler)
    trainer.fit([*bad, *good, *bad, *good], gradient_accumulation_steps=accumulation)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert scheduler.last_epoch == 4 // accumulation


def test_a_gpu_leaves_out_a_batch_of_weight_zero_among_others(as_on_a_gpu):
    trainer = KIT.linear(lambda model, x: ((model.weight[0, 0] * x).sum() / x.sum(), {"weight": x.sum()}))
    trainer.fit(batches(1, 0, 3), gradient_accumulation_steps=3)
    assert trainer.model.weight.item() == pytest.approx(0.9)


def test_a_gpus_step_reads_no_value_but_the_verdict_of_the_step_before(as_on_a_gpu):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                events.append("read")
            return function(*args, **kwargs or {})

    def loss(model, x, y):
        events.append("forward")
        return ((model(x) - y) ** 2).mean(), {"weight": (y > 0).sum()}

    model, events = KIT.noisy().model, []
    step = train_step(model, KIT.optimizer(model, "AdamW"), loss, 1.0)
    with Reads():
        for batch in shuffled_batches():
            step(*batch)
            events.append("done")
    assert events == ["forward", "done", *["forward", "read", "done"] * 2]


@pytest.mark.parametrize("updater", [Updater, DeviceUpdater])
def test_fp16_finds_its_loss_scale_and_a_resume_keeps_it(tmp_path, monkeypatch, updater):
    """The gradient is 8, and fp16 ends below 65536, so the scales 32768, 16384 and 8192 overflow."""
    monkeypatch.setattr(learner, "select_updater", lambda *_: updater)

    def fit(**options):
        trainer = KIT.linear(lambda model, x: model(x[None]).mean(), rate=1 / 64)
        return trainer.fit_report(batches(*[8] * 5), output_dir=tmp_path, **options)

    assert fit(precision="fp16")["losses"] == [8, 8, 8, 8, 7]
    report = fit(epochs=2, resume_from="latest")
    assert (report["losses"], report["skipped_steps"]) == ([6, 5, 4, 3, 2], 3)


def test_a_buffer_that_a_layer_assigns_anew_survives_a_nan_batch():
    def loss(model, x):
        model.total = model.total + x.sum()
        return model(x).sum()

    trainer = KIT.linear(loss)
    trainer.model.register_buffer("total", torch.zeros(()))
    trainer.fit(batches(1, torch.nan, 2))
    assert trainer.model.total == 3


@pytest.mark.parametrize("updater", [Updater, DeviceUpdater])
def test_sparse_gradients_train(monkeypatch, updater):
    monkeypatch.setattr(learner, "select_updater", lambda *_: updater)
    model = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    trainer = Trainer(model, KIT.optimizer(model), lambda model, rows: model(rows).mean())
    trainer.fit([torch.tensor([0, 0]), torch.tensor([0, 2])], gradient_accumulation_steps=2)
    assert model.weight.flatten().tolist() == pytest.approx([0.925, 1, 0.975])


def test_evaluate_takes_the_default_precision():
    model = torch.nn.Linear(1, 1)
    loss = lambda x: torch.tensor(float(model(x).element_size()))  # noqa: E731
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), loss).with_fit_defaults(precision="bf16")
    assert trainer.evaluate([torch.ones(2, 1)]) == {"eval_loss": 2}
