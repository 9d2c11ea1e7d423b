"""Each objective with each kind of tuning: over devices, through a kill, and from backend to backend."""

import os
import signal
import weakref

import pytest

from objective_runs import overrides
from ranks import finish
from support import ROOT, Runs, run_python
from unified_trainer.jobs.parity import compare_backends
from unified_trainer.jobs.train import run
from unified_trainer.jobs.train.frozen_models import FrozenModel

pytestmark = pytest.mark.slow

KINDS = ["dpo", "distill", "grpo"]
TUNINGS = {
    "full": [],
    "lora": ["model.lora.rank=2"],
    "qlora": ["model.lora.rank=2", "model.quantization={bits: 4, group_size: 32}"],
}
KILLED = """
import os, signal
from unified_trainer.cli import main
from unified_trainer.loop.bookkeeper import Bookkeeper

def die_after_step_4(self, step, result, after_step=Bookkeeper.after_step):
    after_step(self, step, result)
    if step.number == 4:
        os.kill(os.getpid(), signal.SIGKILL)

Bookkeeper.after_step = die_after_step_4
main()
"""


@pytest.fixture(autouse=True)
def rewards_in_other_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]))


def settings_for(runs, kind, tuning):
    sizes = ["model.width=32", "model.ffn_width=64", "data.seq_len=24"]
    Runs(runs.folder, runs.text, "torch").train("base", *sizes, "training.max_steps=2")
    more = [*sizes, f"model.pretrained={runs.folder / 'base'}", *TUNINGS[tuning], "training.max_steps=6"]
    more += ["data.validation_fraction=0.2", "evaluation.eval_steps=3", "optimizer.eps=1e-4"]
    if kind == "grpo" and tuning != "qlora":
        more += ["objective.beta=0.1", "objective.num_iterations=2"]
    return overrides(runs, kind, *more)


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_devices_change_only_rounding(runs, backend, kind, tuning):
    """The run starts on two devices, so they share the reference's pass. One of them is short of rows."""
    settings = settings_for(runs, kind, tuning)
    runs.train("whole", *settings)
    strategies = ["data"] if backend == "mlx" else ["fsdp", "data"][:: 1 if tuning == "full" else -1]
    for strategy, step in zip(strategies, (3, 5), strict=False):
        finish(
            runs, "run", *settings, "parallel.devices=2", f"parallel.strategy={strategy}", f"--stop-at={step}"
        )
    runs.train("run", *settings)
    runs.assert_close("run", "whole", 2e-4)


@pytest.mark.parametrize(("kind", "tuning"), [("dpo", "full"), ("distill", "qlora"), ("grpo", "lora")])
def test_a_killed_run_resumes_bit_for_bit(runs, backend, kind, tuning):
    settings = [*settings_for(runs, kind, tuning), "checkpoint.save_steps=3"]
    killed = run_python("-c", KILLED, "train", *runs.arguments("run", *settings))
    assert (killed.returncode, runs.saved("run")) == (-signal.SIGKILL, [3]), killed.stderr
    runs.train("run", *settings)
    runs.train("whole", *settings)
    runs.assert_identical("run", "whole", 6)


def test_a_named_reference_is_gone_before_the_model_that_trains_is_built(runs, backend, monkeypatch):
    settings = [*settings_for(runs, "dpo", "lora"), f"objective.reference={runs.folder / 'base'}"]
    references, alive = [], []
    new_engine, build_engine = FrozenModel.new_engine, run.build_engine

    def noting(*arguments):
        references.append(weakref.ref(engine := new_engine(*arguments)))
        return engine

    def checking(*arguments):
        alive.extend(reference() is not None for reference in references)
        return build_engine(*arguments)

    monkeypatch.setattr(FrozenModel, "new_engine", noting)
    monkeypatch.setattr(run, "build_engine", checking)
    runs.train("run", *settings, stop_at=1)
    assert alive == [False]


def test_the_orpo_of_the_docs_is_the_same_on_all_backends(runs):
    own = "objective={type: custom, takes: pairs, loss: 'objective_runs:orpo'}"
    comparisons = list(compare_backends(runs.config("run", *overrides(runs, "dpo", own)), None, 3))
    assert len(comparisons) == 12 and not [one for one in comparisons if one.difference.too_large]


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_crosses_all_backends_and_parity_agrees(runs, kind, tuning):
    """These few samples have no near tie, so GRPO's run stays together too."""
    runs.backend = "torch"
    settings = settings_for(runs, kind, tuning)
    runs.train("whole", *settings)
    for backend, step in (("mlx", 1), ("jax", 3), ("lightning", 5), ("torch", 6)):
        runs.train("run", *settings, f"backend={backend}", stop_at=step)
    runs.assert_close("run", "whole", 1e-3)
    comparisons = list(compare_backends(runs.config("other", *settings), None, 3))
    assert len(comparisons) == 12 and not [one for one in comparisons if one.difference.too_large]
