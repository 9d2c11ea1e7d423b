import pytest

lightning = pytest.importorskip("lightning")

from toys import Toy, batch, draw


def test_a_real_trainer_runs_every_step(runs, monkeypatch):
    trainers, fit = [], lightning.Trainer.fit

    def watched_fit(self, *arguments):
        trainers.append(self)
        fit(self, *arguments)

    monkeypatch.setattr(lightning.Trainer, "fit", watched_fit)
    monkeypatch.chdir(runs.folder)
    runs.train("run", "backend=lightning")
    assert [trainer.global_step for trainer in trainers] == [12]
    assert sorted(path.name for path in runs.folder.iterdir()) == ["run", "tiny.yaml"]


def test_a_forced_interrupt_stays_an_interrupt():
    toy = Toy("lightning")

    def interrupt(*_):
        raise KeyboardInterrupt

    toy.engine.optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy.run(draw(batch(1)))
