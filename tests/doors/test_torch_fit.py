import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from kits import Kit, batches
from unified_trainer import Data, InputError
from unified_trainer_torch import Trainer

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
