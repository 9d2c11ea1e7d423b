"""The trainers with the tools around them: our loaders, the dashboards, `report` and a real notebook."""

import nbclient
import nbformat
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import unified_trainer_hf as hf
from interfaces import Stream, loss
from kits import Kit, batches
from loader_kit import numbers, take, training
from support import DEADLINE, ROOT
from unified_trainer.report.page import write_report

SHOW_A_SAMPLE = r"""
from unified_trainer.loggers.factory import open_loggers
with open_loggers(None, 0, progress=(4, "tokens")) as [logger]:
    logger.log_samples([{"step": 0, "prompt": "Tide?", "completion": "<b>Low\n", "is_cut_off": False}])
"""


def test_five_epochs_of_ten_batches_from_the_training_loader_are_fifty_different_ones(tmp_path):
    def loader():
        rows = [{"token_ids": [10 + row // 50, 20 + row % 50, 11]} for row in range(200)]
        return hf.create_train_dataloader(**training(numbers(), rows, micro_batch_size=1))

    def fit(**options):
        trainer = Kit("torch").linear(lambda model, input_ids, targets: model.weight.sum())
        trainer.before_step(lambda kwargs: seen.append(str(kwargs["input_ids"].tolist())))
        trainer.fit(loader(), limit=10, checkpoint_path=tmp_path / "last", **options)

    seen = []
    fit(epochs=3)
    fit(epochs=5, resume_from="latest")
    assert seen == [str(batch["input_ids"]) for batch in take(loader(), 50)]
    assert len(set(seen)) == 50


def test_tensorboard_and_the_report_show_a_resumed_fit(tmp_path):
    options = {"output_dir": tmp_path / "run", "loggers": ["tensorboard"], "validation_data": batches(1)}
    Kit("mlx").linear(loss).fit(Stream(), limit=1, epochs=2, **options)
    Kit("mlx").linear(loss).fit(Stream(), limit=1, epochs=3, resume_from="latest", **options)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/x")] == [1, 2, 3]
    assert [event.value for event in events.Scalars("eval/accuracy")] == pytest.approx([0.1, 0.3, 0.6])
    write_report([tmp_path / "run"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("<td>0.4000</td>", "Resumed with mlx", "eval_accuracy"))


def test_a_notebook_shows_one_bar_that_is_updated_and_a_table(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    runs = ("Config('mlx', Path('a'))", "Fit('mlx', Path('b'))", "JaxTrainer('jax', Path('c'))")
    cells = ["from interfaces import *", *(f"{run}.train(batches(1, 1), 4, progress=None)" for run in runs)]
    cells.append(SHOW_A_SAMPLE)
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=DEADLINE)
    [sample] = (output.data["text/html"] for output in notebook.cells[-1].outputs)
    assert "<td>&lt;b&gt;Low\\n</td>" in sample
    for cell in notebook.cells[1:-1]:
        bar, result = (output.data["text/html"] for output in cell.outputs if "data" in output)
        assert '<progress value="4" max="4">' in bar and "loss 0.7000" in bar
        assert "<th>eval_accuracy</th>" in bar and "<td>0.6</td>" in result
