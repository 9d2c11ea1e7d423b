"""What an experiment shows: frames, tables and plots."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from rich.cells import cell_len

from studies import looms, row_of
from unified_trainer.report.page import write_report
from unified_trainer.report.scores import difference_text, mean_text
from unified_trainer_lightning import run_experiment

HOSTILE = "<img src=x onerror=alert(1)>"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def figures(monkeypatch):
    """The figures that are saved, by the name of their file."""
    saved, save = {}, Figure.savefig

    def keep(figure, path, **options):
        saved[path.name.split(".")[1]] = figure
        save(figure, path, **options | {"dpi": 20})

    monkeypatch.setattr(Figure, "savefig", keep)
    return saved


def test_a_frame_goes_in_and_frames_come_out(lab):
    table = looms().assign(cloth=looms().cloth.replace("wool", "=1+1"))
    data = {"target": "cloth", "features": ["width"], "groups": "weaver", "n_folds": 3}
    config = {"output_dir": lab.folder / "run", "data": data, "models": ["svm", "dummy"], "baseline": "dummy"}
    result = run_experiment(config, table=table)
    assert len(result.results) == len(result.rows)
    lines = result.results.query("split == 'test' and regime == 'all'").set_index(["model", "metric"])
    row = row_of(result.rows, "svm", "accuracy")
    expected = [row["mean"], row["stderr"], row["values"][2], row["difference"]["low"]]
    assert lines.loc[("svm", "accuracy"), ["mean", "stderr", "fold_2", "low"]].tolist() == expected
    assert np.isnan(lines["mean"]["svm", "loss"])
    tests = result.predictions.query("model == 'svm' and eval_type == 'test'").set_index("row").sort_index()
    assert tests.label.tolist() == table.cloth.tolist() and tests.weaver.tolist() == table.weaver.tolist()
    assert (tests.label == tests.prediction).groupby(tests.fold_index).mean().tolist() == row["values"]
    brief = run_experiment(config, "trainer.run_mode=fast_dev_run", table=table)
    assert set(brief.predictions.model) == {"svm", "dummy"} and brief.output_dir is None


def test_every_summary_names_a_telltale_feature_as_text(lab):
    table = looms(300)[["weight"]].assign(y=looms(300).cloth, **{HOSTILE: looms(300).cloth.str.upper()})
    result = run_experiment(lab.config(["logistic"], table, data={"fold_index": 0}))
    [note] = result.notes
    page = Tags(result._repr_html_())
    assert HOSTILE in note and note in str(result) and note in page.texts
    assert "1.000" in page.texts and "table" in page.tags and "img" not in page.tags
    assert r"\<img src=x onerror=alert(1)\>" in (lab.folder / "run" / "results.md").read_text()
    write_report([lab.folder / "run"], lab.folder / "report.html")
    page = Tags((lab.folder / "report.html").read_text())
    assert note in page.texts and "img" not in page.tags


def test_the_report_has_the_terminals_cells_and_wraps_none(lab):
    result = run_experiment(lab.config(["logistic", "dummy"], data={"n_folds": 3}, baseline="dummy"))
    write_report([lab.folder / "run"], lab.folder / "report.html")
    page = (lab.folder / "report.html").read_text()
    cells = re.findall(r"\S+ ± \S+|\S+ \[.*?\]", str(result))
    assert len(cells) == 21 and set(cells) <= set(Tags(page).texts) and "e-1" not in page
    assert set(re.findall("<table.*?>", page)) == {'<table style="white-space: nowrap">'}


def test_a_table_fits_the_terminal(lab, monkeypatch):
    result = run_experiment(
        lab.config([{"type": "logistic", "name": "逻辑回归"}, "dummy"], data={"n_folds": 3})
    )
    monkeypatch.setenv("COLUMNS", "200")
    wide = str(result)
    monkeypatch.setenv("COLUMNS", "60")
    cells = [sorted(re.findall(r"\S+ ± \S+", text)) for text in (wide, str(result))]
    assert cells[0] == cells[1] and len(cells[0]) == 14
    assert max(map(cell_len, str(result).splitlines())) <= 60
    assert len(set(map(cell_len, wide.splitlines()[1:]))) == 1


@pytest.mark.parametrize(
    ("metric", "mean", "stderr", "rival", "text"),
    [
        ("loss", 0.693147, 1.47e-16, 0.3, "0.693 ± 0.000"),
        ("r2", -2e-16, 1.47e-16, 0, "0.000 ± 0.000"),
        ("r2", -0.004, 0.002, 0.9, "-0.004 ± 0.002"),
        ("matthews_corrcoef", 3e-17, 1.47e-16, 0.8, "0.000 ± 0.000"),
        ("rmse", 2987.31, 41.26, 300, "2987.3 ± 41.3"),
        ("rmse", 0.00123456, 1.47e-16, 0.1, "0.00123 ± 0.00000"),
        ("rmse", 1.234e-9, 5e-11, 2e-9, "1.23e-9 ± 0.05e-9"),
        ("loss", 4.8e19, 1e18, 1, "4.80e19 ± 0.10e19"),
        ("rmse", 0.0, 0.0, 0, "0.000 ± 0.000"),
        ("loss", None, None, 1, "n/a"),
    ],
)
def test_a_spread_has_the_decimals_of_its_mean(metric, mean, stderr, rival, text):
    assert mean_text({"metric": metric, "mean": mean, "stderr": stderr}, [{"mean": rival}]) == text


def test_a_difference_of_rounding_errors_is_zero():
    row = {
        "metric": "loss",
        "mean": 0.69,
        "stderr": 0,
        "difference": {"mean": 1e-16, "low": -2e-16, "high": 0.1},
    }
    assert difference_text(row, []) == "0.000 [0.000, 0.100]"


@pytest.mark.parametrize(("target", "panels"), [("is_wide", 1), ("cloth", 4)])
def test_roc_plots_overlay_the_models_that_rank(lab, figures, target, panels):
    rows = lab.run(["logistic", "svm", "studies.Votes", "dummy"], data={"target": target, "n_folds": 3})
    axes = figures["roc"].axes[0]
    areas = {model: row_of(rows, model, "auroc")["mean"] for model in ("logistic", "svm", "dummy")}
    assert [text.get_text() for text in axes.get_legend().texts] == [
        f"{name} ({area:.3f})" for name, area in areas.items()
    ]
    drawn = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in axes.lines[:3]]
    assert drawn == pytest.approx(list(areas.values()), abs=2e-3) and len(figures["roc"].axes) == panels
    assert len(figures["confusion"].axes) == 4


def write_font(path, characters):
    names = {ord(character): f"glyph{ord(character)}" for character in characters}
    pen, glyphs = TTGlyphPen(None), [".notdef", *names.values()]
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(glyphs)
    builder.setupCharacterMap(names)
    builder.setupGlyf(dict.fromkeys(glyphs, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Wedges", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.filterwarnings("error:Glyph")
def test_plots_use_any_installed_font_and_else_number_a_class(lab, figures, monkeypatch):
    write_font(font := str(lab.folder / "wedges.ttf"), "亚麻")
    known = [entry for entry in font_manager.fontManager.ttflist if "mpl-data" in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", known)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font])
    table = looms()[["width"]].assign(y=looms().cloth.replace({"linen": "亚麻", "wool": "羊毛"}))
    result = run_experiment(lab.config(["logistic"], table, data={"fold_index": 0}))
    labels = figures["confusion"].axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["silk", "亚麻", "class 3"]
    assert "class 3 is `羊毛`" in str(result)


def test_folds_that_look_forward_have_results_and_plots(lab, figures):
    table = looms(120)[["width"]].assign(y=looms(120).cloth, day=pd.date_range("2020-01-01", periods=120))
    result = run_experiment(
        lab.config(["logistic", "dummy"], table, data={"time_column": "day"}, baseline="dummy")
    )
    tests = result.predictions.query("model == 'logistic' and eval_type == 'test'")
    row = row_of(result.rows, "logistic", "accuracy")
    assert tests.row.min() > 0 and sum(row["rows"]) == len(tests) < 120 and row["difference"]["low"] > 0
    assert sum(int(text.get_text()) for text in figures["confusion"].axes[0].texts) == len(tests)
