"""Frames go in and out, and new rows are read as the experiment's table was."""

import json
import shutil
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from saved_tables import save
from studies import looms
from support import ROOT
from unified_trainer import InputError
from unified_trainer_lightning import DataConfig, predict, run_experiment
from unified_trainer_lightning.experiments.dataset import read_dataset

GERMAN = "x;day;y\n" + "".join(
    f"{8 + at % 2}.{at * 37 % 1000:03};0{1 + at % 9}.0{1 + at % 7}.2024;{'aä'[at % 2]}\n" for at in range(48)
)


def train(lab, data, table=None):
    """Run one fold of `logistic`, and return the experiment's folder."""
    config = {"output_dir": str(lab.folder / "run"), "models": ["logistic"]}
    run_experiment(config | {"data": {"target": "y", "fold_index": 0, **data}}, table=table)
    return lab.folder / "run"


def assert_reproduces(lab, found):
    own = lab.predictions("logistic")
    assert found.prediction_prob.to_numpy()[own.row] == pytest.approx(
        own.prediction_prob.to_numpy(), abs=1e-6
    )
    assert found.prediction.nunique() > 1


def untidy_frame():
    base, steps = looms(48), np.arange(48)
    table = pd.DataFrame(
        {
            "y": base.cloth.astype("category"),
            2024: base.width,
            "count": pd.array(steps % 7, "Int64"),
            "share": pd.array(base.weight, "Float64"),
            "flag": steps % 5 == 0,
            "maybe": pd.array(steps % 3 == 0, "boolean"),
            "weaver": base.weaver.astype("category"),
            "pattern": base.pattern.astype("string"),
            "when": pd.date_range("2024-03-01", periods=48, freq="29h", tz="Europe/Oslo"),
            "day": pd.date_range("2020-01-01", periods=48, freq="11D").date,
            "wait": pd.to_timedelta(steps * 3, "h"),
            "price": [Decimal(f"{price}") for price in base.price],
        }
    )
    table.loc[5, ["count", "share", "maybe", "weaver", "pattern", "when", "day", "wait", "price"]] = None
    return table.set_axis(pd.MultiIndex.from_arrays([steps // 2, ["left"] * 48], names=["loom", None]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_frame_is_the_same_table_as_its_file(tmp_path, suffix):
    frame, path = untidy_frame(), tmp_path / f"t.{suffix}"
    dataset = read_dataset(DataConfig(target="y"), frame)
    saved = read_dataset(DataConfig(str(save(frame.rename(columns=str), path, False)), "y"))
    pd.testing.assert_frame_equal(dataset.table, saved.table)
    assert dataset.key == saved.key
    assert "".join(kind[0] for kind in dataset.kinds.values()) == "nnnccccddnn"
    assert dataset.table.loc[1, ["when", "wait", "price"]].tolist() == pytest.approx(
        [19783 + 28 / 24, 10_800, looms(48).price[1]], abs=1e-9
    )


def test_frames_go_in_and_out_unchanged_and_aligned(lab):
    frame = untidy_frame()
    run = train(lab, {"groups": "loom", "path": "absent.csv"}, frame)
    found = predict(run, frame)
    assert_reproduces(lab, found)
    pd.testing.assert_frame_equal(frame, untidy_frame())
    some = frame.drop(columns="y").iloc[[7, 5, 5, 40], ::-1]
    again = predict(run, some, output=lab.folder / "scored.csv")
    assert again.index.equals(some.index) and again.loom.tolist() == ["3", "2", "2", "20"]
    assert again.prob_silk.tolist() == pytest.approx(found.prob_silk.iloc[[7, 5, 5, 40]].tolist(), abs=1e-6)
    assert pd.read_csv(lab.folder / "scored.csv").prob_silk.tolist() == pytest.approx(
        again.prob_silk.tolist()
    )


def test_a_frames_own_categories_and_column_levels_count():
    frame = pd.DataFrame(
        {("zip", ""): pd.Categorical([10115, 80331] * 4), ("mass", "mean"): 0.5, ("y", ""): list("ab" * 4)}
    )
    assert read_dataset(DataConfig(target="y"), frame).kinds == {"zip": "category", "mass_mean": "number"}


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (None, {}, "`data.path` is missing. Set it, or give `run_experiment` a frame"),
        ({"y": [1]}, {}, "is a dict. Give a pandas DataFrame"),
        (pd.DataFrame({"y": []}), {}, "The frame has no rows"),
        (pd.DataFrame([[1, 2, 3]], columns=["y", 1, "1"]), {}, "The frame has two columns `1`"),
        (pd.DataFrame({"x": [1]}), {}, "The frame has no column `y`, which `data.target` names"),
        (pd.DataFrame({"y": [1]}), {"sheet": "one"}, "`data.sheet` has no effect without `data.path`"),
        (pd.DataFrame({"y": [0, 1] * 2, "x": [1, np.inf] * 2}, list("pqrs")), {}, "at index q: `x` is 'inf'"),
        (pd.DataFrame({"y": [0, 1] * 2, "x": list(np.eye(4))}), {}, "`x` holds lists of numbers"),
    ],
)
def test_a_frame_that_cannot_serve(table, settings, message):
    with pytest.raises(InputError, match=message):
        read_dataset(DataConfig(target="y", **settings), table)


@pytest.mark.parametrize("has_reading", [True, False])
def test_the_experiments_settings_apply(lab, has_reading):
    (path := lab.folder / "t.csv").write_text(GERMAN, "cp1252")
    run = train(lab, {"path": str(path), "decimal": ",", "day_first": True, "encoding": "cp1252"})
    if not has_reading:  # As in format 1
        record = json.loads((run / "experiment.json").read_text())
        del record["reading"]
        (run / "experiment.json").write_text(json.dumps(record))
    assert_reproduces(lab, found := predict(run, path))
    path.write_text(GERMAN, "utf-8")
    assert predict(run, path).equals(found)
    path.write_text("x,day\n8000,2024-01-01\n9037.0,2024-02-02\n")
    assert predict(run, path).prob_a.tolist() == pytest.approx(found.prob_a[:2].tolist())


def test_a_category_with_points_casts_no_doubt_on_the_decimal_comma(lab):
    (path := lab.folder / "t.csv").write_text(GERMAN.replace(".2024", ""), "utf-8")
    assert_reproduces(
        lab, predict(train(lab, {"path": str(path), "decimal": ",", "types": {"day": "category"}}), path)
    )


def test_what_was_detected_applies_to_rows_that_leave_it_open(lab):
    text = GERMAN.replace("8.000;01.01.", "8.000,0;13.01.")
    (path := lab.folder / "t.csv").write_text(text, "utf-8")
    expected = predict(run := train(lab, {"path": str(path)}), path).prob_a[7]
    path.write_text("x,day\n9.259,08.01.2024\n")
    assert predict(run, path).prob_a[0] == pytest.approx(expected)
    path.write_text('x,day\n"9,259",01.08.2024\n')
    assert predict(run, path, decimal=".", day_first=False).prob_a[0] == pytest.approx(expected)
    path.write_text("x,day\n9.259,08.01.2024\n8.5,08.01.2024\n")
    with pytest.raises(
        InputError, match=r"line 2: `x` is '9.259', which can be read in two ways. Set `--decimal`"
    ):
        predict(run, path)


def test_the_sheet_the_units_and_the_gaps_are_the_experiments(lab, caplog):
    base = looms(48)
    table = pd.DataFrame(
        {"y": base.is_wide, "mass": base.width.map("{} kg".format), "region": ["EU", "SA", "NA"] * 16}
    )
    table.loc[::5, "mass"] = "not taken"
    with pd.ExcelWriter(path := lab.folder / "t.xlsx") as book:
        table[::-1].drop(columns="y").to_excel(book, sheet_name="new", index=False)
        table.to_excel(book, sheet_name="old", index=False)
    run = train(lab, {"path": str(path), "sheet": "old", "missing": "not taken"})
    assert_reproduces(lab, found := predict(run, path))
    assert predict(run, path, sheet="new").prob_1.tolist() == pytest.approx(found.prob_1[::-1].tolist())
    assert predict(run, save(table[2:3], lab.folder / "one.csv")).prob_1[0] == pytest.approx(found.prob_1[2])
    with pytest.raises(InputError, match="`mass` is '300 g', but that column is in kg"):
        predict(run, table[:1].assign(mass="300 g"))
    assert "far outside" not in caplog.text
    predict(run, table[:1].assign(mass=3000))
    assert "In 1 of 1 rows, `mass` lies far outside the training rows" in caplog.text


def test_the_output_replaces_only_earlier_predictions(tmp_path):
    copy = shutil.copytree(ROOT / "tests" / "fixtures" / "experiment-v1", tmp_path / "moved")
    run, new = copy / "run", shutil.copy(copy / "table.csv", tmp_path / "new.csv")
    (tmp_path / "link.csv").symlink_to(copy / "table.csv")
    before = {path: path.read_bytes() for path in copy.rglob("*.csv")}
    for output in (*before, tmp_path / "link.csv", run / "fold_index=1" / "absent.csv"):
        with pytest.raises(InputError, match="Name another"):
            predict(run, new, model="logistic", output=output)
    assert before == {path: path.read_bytes() for path in copy.rglob("*.csv")}
    predict(run, pd.read_csv(new)[:2], model="logistic", output=run / "scored.csv")
    predict(run, new, model="logistic", output=run / "scored.csv")
    assert len(pd.read_csv(run / "scored.csv")) == len(pd.read_csv(new))


def test_trusted_code_is_found_in_the_working_folder(lab, monkeypatch):
    code = "from sklearn.naive_bayes import GaussianNB\n\nclass Guesser(GaussianNB): pass\n"
    (lab.folder / "guesser_here.py").write_text(code)
    monkeypatch.chdir(lab.folder)
    clean = [entry for entry in sys.path if entry not in ("", ".")]
    monkeypatch.setattr(sys, "path", list(clean))
    lab.one_fold(["guesser_here.Guesser"])
    sys.path[:] = clean
    del sys.modules["guesser_here"]
    with pytest.raises(InputError, match="--trust-code"):
        predict("run", "table.csv")
    assert "guesser_here" not in sys.modules
    assert (predict("run", "table.csv", trust_code=True).prediction == looms().cloth).mean() > 0.7
