"""Tables as people save them, and files as spreadsheets open them."""

import csv
import logging
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from saved_tables import save
from studies import looms, row_of
from unified_trainer import InputError
from unified_trainer_lightning import DataConfig, predict
from unified_trainer_lightning.experiments.dataset import read_dataset

ROWS = [
    ("wool", 1.5, 3750, "Oslo", datetime(2024, 1, 31)),
    ("silk", -0.125, 12000, "Köln", datetime(2023, 2, 3)),
    ("wool", None, 800, None, None),
    ("silk", 2.0, 5, "Oslo", datetime(1999, 12, 1)),
]
NAMES = ["cloth", "width", "price", "town", "day"]
TEXTS = {
    "clean.csv": "cloth,width,price,town,day\nwool,1.5,3750,Oslo,2024-01-31\n"
    "silk,-0.125,12000,Köln,2023-02-03\n"
    "wool,,800,,\nsilk,2,5,Oslo,1999-12-01\n",
    "german.csv": "\ufeffcloth;;;;\r\n;;;;\r\n Cloth ;Width;PRICE;town;day\r\n"
    "wool;1,5;3.750;Oslo;31.01.2024\r\n;;;;\r\n"
    "silk;-0,125;12.000;Köln;03.02.2023\r\nwool;#N/A;800;;\r\nsilk ;2,0;5;Oslo;01.12.1999\r\n\r\n",
    "american.tsv": "cloth\twidth\tprice\ttown\tday\nwool\t150%\t$3,750\tOslo\t1/31/24\n"
    "silk\t(0.125)\t$12,000\tKo\u0308ln\t2/3/23\nwool\tNA\t$800\tNA\tn/a\nsilk\t2\t$5\tOslo\t12/1/99\n",
}


def dataset_of(path, **settings):
    return read_dataset(DataConfig(str(path), "cloth", **settings))


@pytest.mark.parametrize("name", [*TEXTS, "book.xlsx", "rows.jsonl", "rows.parquet"])
def test_every_form_gives_the_same_values(tmp_path, name):
    path, frame = tmp_path / name, pd.DataFrame(ROWS, columns=NAMES)
    if name in TEXTS:
        path.write_bytes(TEXTS[name].encode())
    elif name.endswith("xlsx"):
        book = openpyxl.Workbook()
        book.active.append(["Notes"])
        for row in (["My cloths"], [], [None, *NAMES], *([None, *row] for row in ROWS)):
            (book["data"] if "data" in book else book.create_sheet("data")).append(row)
        book.save(path)
    elif name.endswith("jsonl"):
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        frame.to_parquet(path)
    dataset = dataset_of(path)
    assert list(dataset.kinds.values()) == ["number", "number", "category", "date"]
    assert (dataset.classes, dataset.y.tolist()) == (["silk", "wool"], [1, 0, 1, 0])
    width, price, town, day = (column.tolist() for _, column in dataset.table.items())
    assert town == ["Oslo", "Köln", "", "Oslo"] and price == [3750, 12000, 800, 5]
    np.testing.assert_equal([width, day], [[1.5, -0.125, np.nan, 2], [19753, 19391, np.nan, 10926]])


@pytest.mark.parametrize(
    ("cells", "message", "fix", "value"),
    [
        (
            ['"1,234"', "2"],
            "line 2: `x` is '1,234', which can be read in two ways. Set `data.decimal`",
            {"decimal": ","},
            1.234,
        ),
        (["01/02/1970", "03/04/1970"], "line 2: .* two ways. Set `data.day_first`", {"day_first": True}, 31),
        (
            ["1", "2", "3", "4", "5 kg"],
            "line 6: `x` is '5 kg', but that column holds numbers",
            {"types": {"x": "category"}},
            "1",
        ),
        (["1", "inf", "-Inf"], "line 3: `x` is 'inf', which is too large", {"types": {"x": "category"}}, "1"),
        (["1", "1e300"], "line 3: `x` is '1e300', which is too large", {"types": {"x": "category"}}, "1"),
        (['"[0.5, 1.5]"'] * 2, "`x` holds lists of numbers", {"types": {"x": "category"}}, "[0.5, 1.5]"),
    ],
)
def test_a_doubtful_cell_is_named(tmp_path, cells, message, fix, value):
    (path := tmp_path / "t.csv").write_text(
        "x,cloth\n" + "".join(f"{cell},{at % 2}\n" for at, cell in enumerate(cells * 2))
    )
    with pytest.raises(InputError, match=message):
        dataset_of(path)
    assert dataset_of(path, **fix).table.x[0] == value


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"cloth,x,x\na,1,2\n", "two columns `x`"),
        ("t.csv", b"cloth,x\n", "has no rows"),
        ("t.csv", b"cloth,x\nK\xf6ln,1\n", "line 2: not valid UTF-8.*data.encoding"),
        ("t.jsonl", b"[1]\n", "line 1: a row is no object"),
        ("t.xlsx", b"cloth,x\n", "cannot be read"),
        ("t.xls", b"", "Save it as CSV"),
    ],
)
def test_a_bad_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path / name)


@pytest.mark.parametrize("column", ["note", "day", "town"])
def test_each_kind_of_feature_carries_what_it_knows(lab, column, caplog):
    caplog.set_level(logging.INFO)
    y, days = np.arange(160) % 2, pd.date_range("2024-01-01", periods=160, freq="7D")
    table = pd.DataFrame(
        {"y": y, "note": [f"piece {at} is {'very fine' if one else 'rough'}" for at, one in enumerate(y)]}
    )
    table = table.assign(day=days + pd.to_timedelta(4 * y, "D"), town=np.where(y, "Oslo", ""))
    rows = lab.run(["logistic"], table, data={"features": [column], "fold_index": 0})
    assert row_of(rows, "logistic", "accuracy")["mean"] == 1
    kind = {"note": "text", "day": "date", "town": "category"}[column]
    assert f"kind {kind}: `{column}`" in caplog.text and "binary_classification" in caplog.text
    assert predict(lab.folder / "run", lab.folder / "table.csv").prediction.tolist() == list(map(str, y))


def test_formulas_stay_text_in_files_tables_and_plots(lab):
    table = looms().rename(columns={"weaver": "=w|<b>"})
    table = table.assign(
        y=table.cloth.map({"linen": "=1+1", "silk": "-1", "wool": r"@$\x$"}),
        **{"=w|<b>": "+" + table["=w|<b>"]},
    )
    data = {"features": ["width"], "groups": ["=w|<b>"], "fold_index": 0}
    rows = lab.run(["logistic", {"type": "mlp", "max_epochs": 2}], table, data=data, loggers=["csv"])
    predict(
        lab.folder / "run", lab.folder / "table.csv", model="logistic", output=lab.folder / "run" / "new.csv"
    )
    cells = {
        cell
        for path in (lab.folder / "run").rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    }
    assert {"'=1+1", "-1", "'=w|<b>", r"'@$\x$"} <= cells
    assert not [cell for cell in cells if cell.startswith(tuple("=+@"))]
    assert row_of(rows, "logistic", "accuracy")["mean"] > 0.6
    assert r"unseen\_=w\|\<b\>" in (lab.folder / "run" / "results.md").read_text()
    for name in ("confusion", "roc", "learning-curves"):
        assert (lab.folder / "run" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_far_date_beside_nanoseconds(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "x,cloth\n" + "9999-12-31,a\n1970-01-02 12:00:00.000000001,b\n" * 2
    )
    assert dataset_of(path).table.x[:2].tolist() == [
        (datetime(9999, 12, 31) - datetime(1970, 1, 1)).days,
        1.5,
    ]


def test_the_target_is_no_column_of_a_data_modules_table(tmp_path):
    (path := tmp_path / "t.csv").write_text(TEXTS["clean.csv"], "utf-8")
    assert list(dataset_of(path, stratify="cloth", datamodule="Shuffling").table) == NAMES[1:]


def test_a_column_of_mostly_zeros_counts_alike_in_any_unit(lab):
    table, found = looms()[["width"]].assign(y=looms().is_wide), []
    for name, unit in (("small", 1), ("large", 1e5)):
        gain = unit * (looms().weight - 1.2).clip(lower=0)
        lab.run(["svm", "logistic"], table.assign(gain=gain), name, {"fold_index": 0})
        found.append([lab.predictions(model, name).prob_1 for model in ("svm", "logistic")])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_doubtful_values_are_warned_of(lab, caplog):
    tickets = [f"{'PC ' if at % 3 == 0 else ''}{1000 + at // 2}" for at in range(96)]
    table = looms()[["weaver", "pattern"]].assign(y=looms().cloth, ticket=tickets)
    table.loc[0, "weaver"] = "W1"
    models = [{"type": "logistic", "class_weight": "balanced"}]
    lab.run(models, table, data={"groups": "weaver", "fold_index": 0})
    assert "`ticket` has codes such as 'PC 1000' among its numbers" in caplog.text
    assert "letter case, and count apart: `W1`, `w1`" in caplog.text and "both weigh classes" in caplog.text
    table[:1].assign(pattern="P1").to_csv(lab.folder / "new.csv", index=False)
    predict(lab.folder / "run", lab.folder / "new.csv")
    assert "`pattern` has a value that no model has learnt, and is ignored: `P1`" in caplog.text


def dataset_with(folder, cells, **settings):
    """Return the data set of a table whose column `x` has these cells."""
    table = pd.DataFrame({"x": cells, "cloth": np.resize(["a", "b"], len(cells))})
    table.to_csv(folder / "t.csv", index=False, sep=";")
    return dataset_of(folder / "t.csv", **settings)


AMOUNTS = (np.random.RandomState(0).permutation(60) * 8 + 401) / 4


@pytest.mark.parametrize(
    "form", ["₹{}", "{} ₽", "R$ {}", "Rs. {}", "CHF {}", "{} zł", "₩{}", "{} kg", "{}mm", "{} °C", "{} m2"]
)
def test_amounts_with_a_currency_or_a_unit_are_numbers(tmp_path, form):
    dataset = dataset_with(tmp_path, [form.format(amount) for amount in AMOUNTS])
    assert dataset.kinds == {"x": "number"} and dataset.table.x.tolist() == AMOUNTS.tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["₹1,00,000.5", "-₹12,34,567", "(₹5)", "7"], [100_000.5, -1_234_567, -5, 7]),
        (["1.500 €", "2,5 €", "12.000 €", "800 €"], [1500, 2.5, 12_000, 800]),
        (["\uff13\uff19\uff0e\uff11", "2", "3", "4"], [39.1, 2, 3, 4]),
        (["0:30:00", "1 day, 0:00:01", "2 days 01:00:00", "00:00:01.5"], [1800, 86_401, 176_400, 1.5]),
        (["2:05", "59:59.5", "1:00:10", "75:00"], [125, 3599.5, 3610, 4500]),
        (["$12.5M", "$800K", "-$1.25B", "$950"], [12.5e6, 8e5, -1.25e9, 950]),
    ],
)
def test_other_ways_to_write_numbers(tmp_path, cells, values):
    assert dataset_with(tmp_path, cells).table.x.tolist() == values


@pytest.mark.parametrize(
    ("form", "step"),
    [
        ("%m/%d/%Y %I:%M %p", "37min"),
        ("%d %b %Y %I:%M:%S%p", "s"),
        ("%b %Y", "MS"),
        ("%B-%Y", "MS"),
        ("%d%b%Y", "D"),
    ],
)
def test_other_ways_to_write_dates(tmp_path, form, step):
    dates = pd.date_range("2020-01-13" if step != "MS" else "2020", periods=60, freq=step)
    days = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
    assert dataset_with(tmp_path, list(dates.strftime(form))).table.x.tolist() == pytest.approx(
        days, abs=1e-9
    )


@pytest.mark.parametrize(("step", "kind"), [("Q", str), ("Q", None), ("W", None)])
def test_a_period_is_its_start(step, kind):
    periods = pd.period_range("2020", periods=60, freq=step)
    table = pd.DataFrame({"x": periods.astype(kind) if kind else periods, "y": AMOUNTS})
    days = (periods.start_time - pd.Timestamp(0)).days
    assert read_dataset(DataConfig(target="y"), table).table.x.tolist() == days.tolist()


def test_a_year_that_may_lie_in_either_century_is_refused(tmp_path):
    with pytest.raises(
        InputError, match="line 4: `x` is '01-Jan-55', which can lie in either of two centuries"
    ):
        dataset_with(tmp_path, ["01-Jan-04", "01-Jan-70", "01-Jan-55", "01-Jan-99"])


def test_a_leading_zero_makes_a_category_with_a_warning(tmp_path, caplog):
    assert dataset_with(tmp_path, ["007", "123", "45", "123"]).kinds == {"x": "category"}
    assert "codes such as '007'" in caplog.text


@pytest.mark.parametrize("marker", ["NA", "-", "missing"])
def test_a_class_beside_numbers_may_look_like_a_gap(tmp_path, marker):
    table = pd.DataFrame({"x": AMOUNTS, "cloth": ["0", "1", marker] * 20})
    expected = sorted(["0", "1", marker])
    assert dataset_of(save(table, tmp_path / "t.parquet")).classes == expected
    assert dataset_of(path := save(table, tmp_path / "t.csv"), not_missing=marker).classes == expected
    assert dataset_of(path).classes == ["0", "1"]


@pytest.mark.parametrize("codes", ["w{}", "room {}", "SKU{}", "[{}.5, 20.5)", "{}A {}C", "{}st {}nd"])
def test_codes_with_digits_stay_categories(tmp_path, codes):
    forms = codes.split() if codes.count("{") > 1 else [codes]
    cells = [form.format(number) for form in forms for number in range(15)] * 2
    assert dataset_with(tmp_path, cells).kinds == {"x": "category"}


@pytest.mark.parametrize(
    ("form", "odd", "step", "problem"),
    [
        ("{}", "not taken", 3, "holds numbers"),
        ("{:.0f}", "absent", 2, "holds numbers"),
        ("{}", "<0.1", 4, "holds numbers"),
        ("{} kg", "300 g", 3, "is in kg"),
        ("{} kg", "300", 3, "is in kg"),
        ("${}", "€5", 3, r"is in \$"),
    ],
)
def test_a_remark_or_another_unit_among_numbers_is_named(tmp_path, form, odd, step, problem):
    cells = [odd if at % step == 1 else form.format(amount) for at, amount in enumerate(AMOUNTS)]
    with pytest.raises(InputError, match=f"line 3: `x` is '{odd}', but that column {problem}"):
        dataset_with(tmp_path, cells)
    found = dataset_with(tmp_path, cells, missing=odd).table.x
    assert found.isna().tolist() == [cell == odd for cell in cells] and found[0] == pytest.approx(
        AMOUNTS[0], 0.01
    )


def test_a_remark_among_dates_is_named_and_a_number_may_stand_for_a_gap(tmp_path):
    days = [f"2024-03-{day + 1:02}" if day % 3 else "not yet" for day in range(30)]
    with pytest.raises(InputError, match="line 2: `x` is 'not yet', but that column holds dates"):
        dataset_with(tmp_path, days)
    found = dataset_with(tmp_path, ["1.5", "-999.0", "2", "-999"], missing=-999).table.x
    np.testing.assert_equal(found.to_numpy(), [1.5, np.nan, 2, np.nan])


@pytest.mark.parametrize(
    ("suffix", "classes"),
    [
        *((suffix, ["EU", "NA", "SA"]) for suffix in ("parquet", "jsonl", "xlsx")),
        ("parquet", ["?", "nan", "null"]),
        ("jsonl", ["1", "2", "none"]),
    ],
)
def test_a_typed_file_keeps_a_class_that_looks_like_a_gap(tmp_path, suffix, classes):
    table = pd.DataFrame({"x": AMOUNTS, "cloth": classes * 20})
    table.loc[0, "cloth"] = None
    dataset = dataset_of(save(table, tmp_path / f"t.{suffix}"))
    assert dataset.classes == classes and np.bincount(dataset.y).tolist() == [19, 20, 20]


@pytest.mark.parametrize("classes", [["EU", "NA", "SA"], ["no", "N/A", "yes"], ["1", "none", "2"]])
def test_a_text_file_asks_about_such_a_class(tmp_path, classes):
    path, marker = save(pd.DataFrame({"x": AMOUNTS, "cloth": classes * 20}), tmp_path / "t.csv"), classes[1]
    with pytest.raises(InputError, match=f"line 3: `cloth` is '{marker}', which can be a class or a missing"):
        dataset_of(path, missing="not taken")
    assert dataset_of(path, not_missing=marker).classes == sorted(classes)
    assert dataset_of(path, missing=marker).classes == classes[::2]


def test_gaps_among_numbers_settle_what_na_means_unless_it_is_among_codes(tmp_path):
    table = pd.DataFrame({"x": ["NA", *AMOUNTS[1:]], "cloth": ["female", "NA", "male"] * 20})
    table = table.assign(region=["EU", "NA", "SA"] * 20, town=["Oslo", "NA", "Bern"] * 20)
    dataset = dataset_of(path := save(table, tmp_path / "t.csv"))
    assert dataset.classes == ["female", "male"] and len(dataset.y) == 40
    with pytest.raises(InputError, match="can be a class"):
        read_dataset(DataConfig(str(path), "region"))
    dataset = read_dataset(DataConfig(str(path), "x"))
    assert dataset.table.loc[1, ["region", "town"]].tolist() == ["NA", ""]


def test_a_row_of_totals_is_refused(tmp_path):
    table = pd.DataFrame({"x": [*"ab" * 30, "Total"], "cloth": [*AMOUNTS, AMOUNTS.sum()]})
    with pytest.raises(InputError, match="row 62: `cloth` is the sum of all rows above"):
        dataset_of(save(table, tmp_path / "t.xlsx"))
