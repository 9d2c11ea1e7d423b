"""`report`, in a real browser, and `--dry-run`."""

import base64
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from support import DEADLINE, FIXTURES, snapshot
from unified_trainer import InputError, load_config, load_weights
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.report.page import color_of, downsample, write_report
from unified_trainer.report.reading import Mark, Series, read_folder

HOSTILE = '<img src=x onerror="alert(1)">&amp;$\\frac$'
SCORE = {"eval_words_choice": 0.25, "eval_words_choice_stderr": 0.125}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [dict(attributes)] * (tag == "img")

    def handle_data(self, text):
        self.texts.append(text)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sample(step, completion, prompt="Tide?"):
    return {"step": step, "prompt": prompt, "completion": completion, "is_cut_off": False}


def report_of(folder, *rows):
    write_lines(folder / "metrics.jsonl", rows)
    write_report([folder], folder / "report.html")
    return Page((folder / "report.html").read_text())


@pytest.fixture
def page(runs):
    held_out = "data.validation_fraction=0.1", "evaluation.eval_steps=4"
    for backend, end in (("mlx", 3), ("torch", 6), ("torch", 12)):
        runs.train("relay", *held_out, f"backend={backend}", stop_at=end)
    runs.train(HOSTILE, *held_out, "backend=torch", "optimizer.learning_rate=0.003")
    write_lines(
        runs.folder / HOSTILE / "eval_samples.jsonl", [sample(4, f"</dd>{HOSTILE}", f"Say {HOSTILE}")]
    )
    with (runs.folder / HOSTILE / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 12, HOSTILE: 1.0, "loss": None, **SCORE}) + '\n{"step": 13, "lo')
    experiment = shutil.copytree(FIXTURES / "experiment-v1" / "run", runs.folder / "study")
    results = experiment / "results.json"
    results.write_text(results.read_text().replace('"mlp"', json.dumps(HOSTILE)))
    write_report(
        [runs.folder / "relay", runs.folder / HOSTILE, experiment], path := runs.folder / "report.html"
    )
    return path


def test_the_page_has_marks_differences_and_results_and_a_users_text_stays_text(runs, page):
    marks = [Mark(3, "Changed from mlx to torch", True), Mark(6, "Resumed with torch", False)]
    assert read_folder(runs.folder / "relay").marks == marks
    (runs.folder / "relay" / "starts.jsonl").unlink()
    assert read_folder(runs.folder / "relay").marks == [Mark(3, "Went on with torch", True)]
    texts = Page(page.read_text()).texts
    differences = texts[
        texts.index("Differences between the configs") : texts.index("What the configs share")
    ]
    assert [text for text in differences if text.strip()][-3:] == ["optimizer.learning_rate", "0.01", "0.003"]
    assert f"{runs.column('relay', 'eval_loss')[-1]:.4f}" in texts
    assert texts[texts.index("logistic") :][:2] == ["logistic", "0.750"]
    assert "eval_words_choice" in texts and "eval_words_choice_stderr" not in texts
    if not (browser := shutil.which("chromium")):
        pytest.skip("The rest needs Chromium.")
    # The page forbids scripts, so a page around it asks the browser what it has drawn.
    (outer := runs.folder / "outer.html").write_text(
        '<iframe src="report.html" onload="'
        "document.title = [...this.contentDocument.images].map(one => one.naturalWidth);"
        'document.body.append(this.contentDocument.body)"></iframe>'
    )
    options = ["--headless", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium has no sandbox for root.
        options.append("--no-sandbox")
    options += ["--allow-file-access-from-files", f"--user-data-dir={runs.folder / 'browser'}", "--dump-dom"]
    dom = subprocess.run(
        [browser, *options, outer.as_uri()], capture_output=True, text=True, timeout=DEADLINE
    ).stdout
    shown = Page(dom)
    titles = ["Training loss", "Evaluation loss", "eval_words_choice", "Learning rate", "Gradient norm"]
    titles.append("Tokens or rows a second")
    assert [image["alt"] for image in shown.images] == [*titles, "Share of time waiting for data", HOSTILE]
    widths = re.search(r"<title>(.*?)</title>", dom)[1].split(",")
    assert len(widths) == len(shown.images) and min(map(int, widths)) > 300
    assert "script" not in shown.tags and {HOSTILE, f"</dd>{HOSTILE}", f"Say {HOSTILE}"} < set(shown.texts)
    assert b"stroke-dasharray" in base64.b64decode(shown.images[0]["src"].partition(",")[2])


def test_a_long_series_keeps_its_spike_and_its_mean():
    values = np.ones(1_200_000)
    values[[5, 777_777]] = np.nan, 2001
    mean, low, high = downsample(Series(np.arange(len(values)), values))
    assert (len(mean.values), mean.values.max(), low.values.min(), high.values.max()) == (600, 2, 1, 2001)


def test_only_a_report_is_overwritten_and_only_a_run_is_read(tmp_path):
    for _ in range(2):
        write_report([FIXTURES / "v1" / "run"], tmp_path / "report.html")
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="is no report"):
        write_report([FIXTURES / "v1" / "run"], notes)
    with pytest.raises(InputError, match=r"has no metrics\.jsonl"):
        write_report([tmp_path], tmp_path / "other.html")
    assert notes.read_text() == "mine"


def test_a_users_own_results_do_not_make_a_run_an_experiment(tmp_path):
    (tmp_path / "results.json").write_text('{"accuracy": 0.9}')
    assert "2.5000" in report_of(tmp_path, {"step": 1, "loss": 2.5}).texts


def test_results_of_a_later_release_are_refused_by_name(tmp_path):
    (tmp_path / "results.json").write_text('[{"format_version": 2}]')
    with pytest.raises(InputError, match=r"format version 2\. Upgrade"):
        read_folder(tmp_path)


def test_each_run_of_a_sweep_has_a_colour_of_its_own():
    assert len({color_of(index) for index in range(50)}) == 50


def test_a_run_that_has_diverged_shows_no_last_loss(tmp_path):
    losses = {1000: None, 2000: 2.5, 3000: None, 4000: None}
    texts = report_of(tmp_path, *({"step": step, "loss": loss} for step, loss in losses.items())).texts
    assert "not finite since step 3,000" in texts and "2.5000" not in texts


def test_what_was_never_measured_gets_no_plot(tmp_path):
    page = report_of(tmp_path, {"step": 1, "loss": 2.5, "learning_rate": None, "grad_norm": None})
    assert [image["alt"] for image in page.images] == ["Training loss"]


def test_lines_that_are_no_rows_are_named_but_not_a_half_written_last_one(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "loss": 3}\n\n{"step": 2.0, "loss": 2}\n[]\n{"step": 3, "lo'
    )
    assert read_folder(tmp_path).series["loss"].values.tolist() == [3]
    assert re.search(r"Left out 2 of the lines of .*metrics\.jsonl, first line 3\.", caplog.text)


def test_a_change_of_backend_between_two_rows_is_marked_once(tmp_path):
    (tmp_path / "starts.jsonl").write_text('{"step": 15, "backend": "torch", "devices": 1, "after": "mlx"}\n')
    report_of(tmp_path, {"step": 10, "backend": "mlx"}, {"step": 20, "backend": "torch"})
    assert read_folder(tmp_path).marks == [Mark(15, "Changed from mlx to torch", True)]


def test_a_single_point_stands_on_a_whole_step(tmp_path):
    [image] = report_of(tmp_path, {"step": 8, "eval_loss": 2.5}).images
    labels = re.findall(r"<!-- (.*?) -->", base64.b64decode(image["src"].partition(",")[2]).decode())
    assert labels[: labels.index("step")] == ["8"]


def test_a_score_is_drawn_with_its_error(tmp_path):
    page = report_of(tmp_path, {"step": 4, **SCORE}, {"step": 8, **SCORE})
    [image] = page.images
    labels = re.findall(r"<!-- (.*?) -->", base64.b64decode(image["src"].partition(",")[2]).decode())
    ticks = list(map(float, labels[labels.index("step") + 1 :]))
    assert (min(ticks), max(ticks)) == (0.15, 0.35) and "0.2500 ± 0.1250" in page.texts


def test_of_many_answers_a_few_are_shown_and_all_can_be_unfolded(tmp_path):
    answers = [None, "\x1b[2J", *(f"answer {step}" for step in range(2, 88)), *["Low."] * 12]
    write_lines(tmp_path / "eval_samples.jsonl", (sample(*pair) for pair in enumerate(answers)))
    texts = report_of(tmp_path, {"step": 1, "loss": 2.5}).texts
    assert {*answers[2:], "\\x1b[2J", "21 more, at steps 1 to 21"} < set(texts)
    unfolded = Page(re.sub("<details>.*?</details>", "", (tmp_path / "report.html").read_text())).texts
    assert [text for text in unfolded[unfolded.index("Tide?") + 1 :] if text.strip()] == [
        *("step 0", "The output was not finite.", "step 22", "answer 22", "step 44", "answer 44"),
        *("step 66", "answer 66", "steps 88 to 99", "Low."),
    ]


def test_the_samples_and_scores_of_version_1_are_read():
    run = read_folder(FIXTURES / "samples-v1")
    assert list(run.samples["3 + 4?"]) == list(range(0, 301, 50))
    assert run.samples["3 + 4?"][300].text.startswith(" It is 7.")
    assert run.series["eval_sums_last_number"].values[-1] == 0.5


def test_damaged_samples_are_named_but_not_a_half_written_last_one(tmp_path, caplog):
    write_lines(file := tmp_path / "eval_samples.jsonl", [sample(1, "Low."), sample(2, 5), {"step": 3}, []])
    file.write_bytes(file.read_bytes() + b'\xff\n{"step": 4, "pro')
    assert "Low." in report_of(tmp_path, {"step": 1, "loss": 2.5}).texts
    assert re.search(r"Left out 4 of the lines of .*eval_samples\.jsonl, first line 2\.", caplog.text)


def test_a_dry_run_tells_what_train_then_does_and_writes_nothing(runs):
    (shown := runs.folder / "shown.yaml").write_text(text := dry_run(runs.config("run", "backend=torch")))
    assert not (runs.folder / "run").exists()
    runs.train("run", "backend=torch", stop_at=5)
    assert load_config(shown) == load_config(runs.folder / "run" / "config.yaml")
    count = sum(weight.size for weight in load_weights(runs.folder / "run").values())
    assert f"Parameters: {count:,} that train\n" in text and f"up to {12 * 8 * 16:,} in" in text
    before = snapshot(runs.folder / "run")
    assert "Steps: 6 to 12" in dry_run(runs.config("run"))
    with pytest.raises(InputError, match="`seed` was 42"):
        dry_run(runs.config("run", "seed=1"))
    assert snapshot(runs.folder / "run") == before


def test_a_dry_run_refuses_what_train_would(runs):
    with pytest.raises(InputError, match="steps count from 1"):
        dry_run(runs.config("run"), 0)
    with pytest.raises(InputError, match="starts at step 13, but the run ends at 12"):
        dry_run(runs.config("run", "training.profile=[13, 14]"))
    (runs.folder / "mine").mkdir()
    (runs.folder / "mine" / "config.yaml").write_text("mine: true")
    with pytest.raises(InputError, match="no run of unified-trainer wrote"):
        dry_run(runs.config("mine"))
