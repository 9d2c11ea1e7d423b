from importlib.util import find_spec

import pytest

from support import SkippedModule

MISSING = [name for name in ("lightning", "hydra", "skops") if not find_spec(name)]


def pytest_pycollect_makemodule(module_path, parent):
    return SkippedModule.because("needs the lightning extra", module_path, parent) if MISSING else None


@pytest.fixture
def lab(tmp_path, monkeypatch, request):
    from studies import SEEN, Experiments

    if "plots" not in request.node.name:  # They take longer than all else in a small experiment.
        monkeypatch.setattr("unified_trainer_lightning.experiments.summary.draw_plots", lambda *_: [])
    SEEN.clear()
    return Experiments(tmp_path)
