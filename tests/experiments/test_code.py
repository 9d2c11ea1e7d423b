"""A change to the user's code makes a trial new, and nothing else does."""

import importlib
import json
import os
import sys
from types import ModuleType

import pytest

from studies import row_of
from support import run_python
from unified_trainer_lightning import predict
from unified_trainer_lightning.experiments.fingerprint import Fingerprints

HELPERS = """\
SIZES = {"slope": 1.0}
UNUSED = 1
def bent(x):
    return x * SIZES["slope"]
def late(x):
    return x + 0.0
"""
CODE = """\
import dataclasses, enum, functools, logging, re
import numpy as np
import torch
from lightning.pytorch import LightningModule
from sklearn.linear_model import LogisticRegression
import own_helpers
import studies

FITS = []
NAMES = {"a", "b", "c", "d"}
PATTERN = re.compile("first")
ROW, TENSOR, LAYER = np.array([1.5]), torch.tensor([2.5]), torch.nn.LeakyReLU(0.01)
scaled = functools.partial(np.multiply, 3.5)
log = logging.getLogger("own")

class Kind(enum.Enum):
    PLAIN = "plain"

@dataclasses.dataclass
class Options:
    depth: int = 4

@functools.cache
def cached():
    return 5.5

@torch.no_grad()
def quiet():
    return 6.5

def closing(number):
    return lambda: number
closed = closing(7.5)

class Base(LightningModule):
    gain = 8.5
    @property
    def bias(self):
        return 9.5
    @functools.cached_property
    def kept(self):
        return 10.5
    @torch.compile(disable=True)
    def compiled(self, shift=0.125):
        return NAMES, PATTERN, ROW, TENSOR, LAYER, scaled, log, Kind, Options, cached, quiet, closed

class Net(Base):
    "A docstring."
    def __init__(self, n_features, n_outputs, loss):
        super().__init__()
        FITS.append("Net")
        self.layer, self.loss = torch.nn.Linear(n_features, n_outputs), loss
    def forward(self, x):
        from own_helpers import late
        return late(self.layer(own_helpers.bent(x)))
    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)

class Data(studies.Shuffling):
    def rows(self, part):
        return super().rows(part)  # Data

class Estimator(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        FITS.append("Estimator")
        return super().fit(own_helpers.bent(X), y, sample_weight)

def cost(y_true, y_pred):
    return (y_true != y_pred).mean()

def unused():
    return 12.25
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the two modules with one edit, and imports them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("own_helpers", "own_code"):
            sys.modules.pop(name, None)

    def write(old="", new=""):
        assert old in HELPERS + CODE
        for name, text in (("own_helpers", HELPERS), ("own_code", CODE)):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("own_code")

    yield write
    forget()


def test_each_edit_that_a_class_can_reach_changes_its_digest_and_no_other_does(write):
    def digest(*edit):
        return Fingerprints().digest(write(*edit).Net)

    edits = [(f"{number}.5", f"{number}.75") for number in range(1, 11) if number != 4]
    edits += [
        ("), 0.25", "), 0.5"),
        ("0.125", "1"),
        ("0.01", "0.02"),
        ('"d"', '"e"'),
        ("first", "second"),
        ('"plain"', '"odd"'),
    ]
    edits += [
        ("= 4", "= 5"),
        (": 1.0", ": 2.0"),
        ("x + 0.0", "x - 0.0"),
        ("SGD", "Adam"),
        ("(Base)", "(LightningModule)"),
    ]
    edits += [("A docstring", "A docstring")]
    digests = [digest(*edit) for edit in edits]
    assert len(set(digests)) == len(edits)
    for edit in (
        ("12.25", "13"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("A docs", "The docs"),
        ("\nclass", "\n# Note\nclass"),
    ):
        assert digest(*edit) == digests[-1], edit


def test_a_digest_is_the_same_in_another_process(tmp_path):
    code = CODE.replace("import studies", "").replace("studies.Shuffling", "").replace("import torch", "")
    code = code.replace("from lightning.pytorch import LightningModule", "LightningModule = object")
    code = code.replace("from sklearn.linear_model import LogisticRegression", "LogisticRegression = object")
    code = code.replace("torch.tensor([2.5]), torch.nn.LeakyReLU(0.01)", "0, 0").replace("@torch", "# ")
    (tmp_path / "own_helpers.py").write_text(HELPERS)
    lines = f"from {Fingerprints.__module__} import Fingerprints\nprint(Fingerprints().digest(Net))"
    (tmp_path / "script.py").write_text(code + lines)
    first, second = (
        run_python("script.py", cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert len(first.stdout) == 17 and first.stdout == second.stdout, first.stderr


def test_an_edit_trains_anew_what_uses_it_and_keeps_the_earlier_results(lab, write):
    def run():
        models = [{"type": "own_code:Net", "max_epochs": 1}, "own_code.Estimator", "dummy"]
        rows = lab.one_fold(models, {"datamodule": "own_code:Data"}, trainer={"monitor": "own_code:cost"})
        return rows, [len(list(lab.unit(name).glob("trial-*"))) for name in ("Net", "Estimator", "dummy")]

    write()
    first, counts = run()
    assert counts == [1, 1, 1] and run() == (first, counts)
    write("1.0", "0.1")
    rows, counts = run()
    assert counts == [2, 2, 1]
    for model in ("Net", "Estimator"):
        assert row_of(rows, model, "loss")["mean"] != row_of(first, model, "loss")["mean"]
    assert json.loads((lab.folder / "run" / "earlier" / "1" / "results.json").read_text()) == first
    write("rows(part)  # Data", "rows(part) or 0")
    assert run()[1] == [3, 2, 1]
    write("(y_true != y_pred).mean()", "2 * (y_true != y_pred).mean()")
    rows, counts = run()
    assert counts == [4, 2, 1] and row_of(rows, "dummy", "cost")["mean"] == pytest.approx(4 / 3)
    write()
    assert run() == (first, counts)


def test_a_class_that_a_notebook_defines_again_is_trained_anew(lab, write, monkeypatch):
    write()
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    losses = []
    for rate in ("0.25", "0.25", "0.5"):
        exec(CODE.replace("0.25", rate) + "studies.register_model(Net)", vars(notebook))
        losses.append(row_of(lab.one_fold([{"type": "Net", "max_epochs": 1}]), "Net", "loss")["mean"])
    assert losses[0] == losses[1] != losses[2] and len(list(lab.unit("Net").glob("trial-*"))) == 2


def test_a_file_that_was_edited_but_not_reloaded_is_named(lab, write, caplog):
    write()
    rows = lab.one_fold(["own_code.Estimator"])
    (lab.folder / "own_helpers.py").write_text(HELPERS.replace("1.0", "0.125"))
    assert lab.one_fold(["own_code.Estimator"]) == rows
    assert "own_helpers.py has changed since it was imported" in caplog.text
    importlib.reload(sys.modules["own_helpers"])
    assert lab.one_fold(["own_code.Estimator"]) != rows


def test_saved_weights_under_edited_code_do_not_predict_silently(lab, write, caplog):
    write()
    lab.one_fold([{"type": "own_code:Net", "max_epochs": 1}], seeds=[1, 2])
    for edit in ((), ("1.0", "0.1")):
        assert "has changed" not in caplog.text
        write(*edit)
        predict(lab.folder / "run", lab.folder / "table.csv", trust_code=True)
    assert "The code of `Net` has changed" in caplog.text
