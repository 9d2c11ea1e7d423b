"""An experiment and its terminal."""

import json
import sys

from hangups import losing_its_output
from support import DEADLINE


def test_a_class_name_is_shown_as_text_and_a_hang_up_saves(tmp_path):
    classes = ["a", "b", "\x1b[2J"]
    rows = "".join(f"{classes[at % 3]},{at % 3 + at % 7 / 10}\n" for at in range(60))
    (table := tmp_path / "table.csv").write_text("species,bill\n" + rows)
    config = {
        "output_dir": str(tmp_path / "out"),
        "data": {"path": str(table), "target": "species", "n_folds": 3},
        "models": [{"type": "mlp", "max_epochs": 100_000, "early_stopping_patience": 100_000}],
    }
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "unified_trainer", "experiment", file]
    has_started = lambda: any(tmp_path.glob("out/**/metrics.*"))  # noqa: E731
    with losing_its_output(command, "terminal", has_started) as process:
        assert process.wait(DEADLINE) == 129
    assert rb"\x1b[2J (20)" in process.shown and b"\x1b[2J" not in process.shown
    assert any(tmp_path.glob("out/**/checkpoint-*"))
