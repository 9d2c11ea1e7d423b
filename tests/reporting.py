"""Makes the loss of the built-in models report a metric, in a process that has not loaded a backend yet."""

import os
from pathlib import Path

from unified_trainer.engine import targets

SITECUSTOMIZE = "import reporting\nreporting.report_twice_the_loss()\n"


def report_twice_the_loss():
    """The metric is 0 / 0 where there is no target, as an accuracy would be."""
    original = targets.with_aux_loss

    def with_metric(xp, loss, *others):
        return original(xp, loss, *others)._replace(
            metrics={"twice": 2 * loss.mean * loss.weight / loss.weight}
        )

    targets.with_aux_loss = with_metric


def report_in_new_processes(folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    for path in (folder, Path(__file__).parent):
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
