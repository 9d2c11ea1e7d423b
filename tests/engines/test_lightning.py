import pytest

lightning = pytest.importorskip("lightning")

from toys import Toy, batch, draw
from unified_trainer.engine.protocol import Step
from unified_trainer_lightning.fit import fit


def test_a_real_trainer_runs_every_step(runs, monkeypatch):
    trainers, real_fit = [], lightning.Trainer.fit

    def watched_fit(self, *arguments):
        trainers.append(self)
        real_fit(self, *arguments)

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


class NotedLoop:
    """A loop whose feed has two steps, and then ends or raises."""

    def __init__(self, last_step=None, error=None):
        self.events, self.done = [], False
        self._last_step, self._error = last_step, error

    def steps(self):
        for number in (1, 2):
            self.events.append(f"asked {number}")
            yield Step(number, draw(batch(number)), 0.1, [0])
        self.events.append("asked 3")
        if self._error:
            raise self._error

    def after_step(self, step, result):
        self.events.append(f"finished {step.number}")
        self.done = step.number == self._last_step


EVENTS = ["asked 1", "finished 1", "asked 2", "finished 2", "asked 3"]


@pytest.mark.parametrize(("last_step", "count"), [(1, 2), (None, 5)], ids=["loop is done", "feed ends"])
def test_no_step_is_asked_for_before_the_last_has_finished(last_step, count):
    fit(Toy("lightning").engine, loop := NotedLoop(last_step))
    assert loop.events == EVENTS[:count]


def test_an_error_of_the_feed_passes_through():
    loop = NotedLoop(error=(error := ValueError("no reward")))
    with pytest.raises(ValueError, match=r"^no reward$") as raised:
        fit(Toy("lightning").engine, loop)
    assert raised.value is error and loop.events == EVENTS
