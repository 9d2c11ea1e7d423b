"""The order of the loop's work, with an engine that computes nothing."""

import math
import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toys import Rows
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.data.order import Position
from unified_trainer.engine.protocol import Engine, EpochEnd, StepBatch, StepResult
from unified_trainer.engine.update_rule import Counters
from unified_trainer.loggers.files import JsonLinesLogger
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.loop.best import Best
from unified_trainer.loop.bookkeeper import Bookkeeper, Ranks
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.utils import signals
from unified_trainer.utils.errors import InputError

PLAN = Plan(seed=0, schedule=lambda step: 0.1, last_step=5)


class IdleEngine(Engine):
    """Notes each step at which the host would wait for a device."""

    def __init__(self):
        self.steps, self.waits = [], set()

    def __float__(self):
        self.waits.add(len(self.steps))
        return 1.0

    def step(self, step):
        self.steps.append(step)
        return StepResult(self, self)

    def read_counters(self):
        self.waits.add(len(self.steps))
        return Counters(len(self.steps), 1.0, 0)


class Keeper:
    def __init__(self, limit=None):
        self.saved, self.limit = [], limit

    def save(self, state):
        self.saved.append(state.step)
        gone = Retention(self.limit).steps_to_remove(self.saved, state.best and state.best.step)
        self.saved = [step for step in self.saved if step not in gone]


def run(losses=(), *, steps=100, engine=None, plan=PLAN, loggers=(), **options):
    state, values = LoopState(), iter(losses)
    if losses:
        state, plan = LoopState(best=Best("eval_loss", False, "")), replace(plan, eval_steps=1)
        options["evaluate"] = lambda _: {"eval_loss": next(values)}
    engine, draws = engine or IdleEngine(), (StepBatch([{}], 1.0) for _ in range(steps))
    return Loop(engine, draws, plan, state, listener=RunRecorder(engine, "idle", loggers), **options).run()


def test_the_host_waits_only_at_log_steps():
    engine = IdleEngine()
    run(engine=engine, plan=replace(PLAN, last_step=20, log_interval=10))
    assert engine.waits == {0, 10, 20}


@pytest.mark.parametrize(
    ("losses", "best", "kept"),
    [
        ([3, 1, 2, 4, 5], 2, [2, 5]),
        ([1, 2, 3, 4, 5], 1, [1, 5]),
        ([5, 4, 3, 2, 1], 5, [4, 5]),
        ([math.nan, 2, 2, -math.inf, 3], 2, [2, 5]),
        ([math.nan] * 5, None, [4, 5]),
    ],
)
def test_the_best_and_the_newest_survive(losses, best, kept):
    keeper = Keeper(limit=2)
    assert run(losses, plan=replace(PLAN, save_steps=1), save=keeper.save).best.step == best
    assert keeper.saved == kept


@given(
    st.sets(st.integers(1, 30), min_size=1),
    st.integers(1, 30),
    st.integers(1, 5),
    st.sampled_from([None, 10]),
)
def test_retention_removes_the_oldest_and_no_more_than_it_must(saved, best, limit, keep_every):
    removed = Retention(limit, keep_every).steps_to_remove(saved, best)
    counted = {step for step in saved if not keep_every or step % keep_every}
    optional = counted - {best, max(saved)}
    assert removed == sorted(optional)[: max(0, len(counted) - limit)]


@pytest.mark.parametrize(("patience", "last"), [(0, 3), (1, 3), (2, 4), (3, 5), (None, 5)])
def test_patience_counts_evaluations_in_a_row(patience, last):
    keeper = Keeper()
    assert run([3, 2, 2.5, 2.4, 1], plan=replace(PLAN, patience=patience), save=keeper.save).step == last
    assert keeper.saved == [1, 2, last]


def test_an_epoch_that_is_cut_short_uses_up_no_patience_and_is_no_new_best():
    keeper, plan = Keeper(), replace(PLAN, eval_steps="epoch", patience=1)
    state = LoopState(3, best=Best("eval_loss", False, "", value=1.0, step=2))
    for position, stale in ((Position(1, 1), 0), (Position(2, 0), 1)):
        bookkeeper = Bookkeeper(plan, state, evaluate=lambda _: {"eval_loss": 2.0}, save=keeper.save)
        bookkeeper.end_epoch(EpochEnd(position))
        assert (bookkeeper.state.best.stale, bookkeeper.done) == (stale, bool(stale))
        assert not bookkeeper.has_improved and not keeper.saved


def test_a_pause_saves_but_adds_no_row():
    keeper, rows = Keeper(), Rows()
    run(
        plan=replace(PLAN, stop_at=3, log_interval=2),
        save=keeper.save,
        loggers=[rows],
        evaluate=lambda _: {"eval_loss": 1},
    )
    assert (keeper.saved, [row["step"] for row in rows.rows]) == ([3], [2])


def test_a_run_ends_with_its_iterable():
    keeper = Keeper()
    assert run(steps=2, save=keeper.save).step == 2
    assert keeper.saved == [2]


def test_another_rank_logs_nothing_draws_its_own_masks_and_stops_with_the_rest():
    keeper, rows, first, second = Keeper(), Rows(), IdleEngine(), IdleEngine()
    ranks = Ranks(1, any=lambda flag: flag or len(second.steps) == 3)
    run(engine=first)
    assert (
        run(
            engine=second, plan=replace(PLAN, log_interval=1), save=keeper.save, loggers=[rows], ranks=ranks
        ).step
        == 3
    )
    assert (keeper.saved, rows.rows) == ([3], [])
    assert len({step.dropout_seeds[0] for step in first.steps + second.steps}) == 8


def test_a_rank_without_a_saver_asks_for_no_save_by_the_clock():
    flags = []
    run(plan=replace(PLAN, save_seconds=1e-9), ranks=Ranks(1, any=lambda flag: flags.append(flag) or flag))
    assert flags == [False] * 9 + [True]  # The last is the end of the run.


def test_only_a_deliberate_second_ctrl_c_skips_the_save(monkeypatch):
    before = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 600)
    with signals.stop_on_signals() as request:
        assert not request()
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        assert request.signal_number == signal.SIGINT
        monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is before


def test_metrics_that_cannot_be_read_are_refused_and_kept_but_a_half_written_first_row_goes(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1}\n', encoding="utf-16")
    with pytest.raises(InputError, match=r"metrics\.jsonl.*Save it as UTF-8"):
        JsonLinesLogger(tmp_path, 1)
    assert path.read_text(encoding="utf-16") == '{"step": 1}\n'
    path.write_text('{"step": 1, "lo')
    JsonLinesLogger(tmp_path, 0).close()
    assert path.read_text() == ""


@pytest.mark.parametrize("tail", ["", "\n", '\n{"step": 3, "lo', '\n{"step": 3}\n{"step": 4}\n', "\n\0\0\0"])
def test_metrics_go_on_after_the_checkpoint_as_strict_json(tmp_path, tail):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}' + tail)
    logger = JsonLinesLogger(tmp_path, 2)
    logger.log({"step": 3, "loss": math.nan})
    logger.close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "loss": null}\n'
