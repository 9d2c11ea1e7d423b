"""What tasks and samples do to a run's best model, its folder and its end. No backend has a part in that."""

import json
import re
import shutil
import statistics

import pytest

import scoring
from scoring import OFTEN, SAMPLES, samples_of, tasks_setting, write_task
from support import Runs
from unified_trainer import InputError, load_config, train
from unified_trainer.generation.batching import BatchGenerator
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.utils.errors import RunError

SCRIPTED, EACH_STEP = "scoring:scripted", "evaluation.eval_steps=1"


@pytest.fixture
def runs(tmp_path, text):
    return Runs(tmp_path, text, "torch")


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "task.jsonl")


@pytest.fixture
def script(monkeypatch):
    return lambda *values: monkeypatch.setattr(scoring, "SCRIPT", list(values))


def test_a_score_is_the_mean_of_what_generate_gives_with_its_standard_error(runs, task):
    result = runs.train("run", tasks_setting(task, "scoring:fingerprint"))
    prompts = [json.loads(line)["prompt"] for line in task.read_text().splitlines()]
    texts = [generate(result.checkpoint, prompt, max_tokens=3, temperature=0) for prompt in prompts]
    scores = scoring.fingerprint([text.encode() for text in texts])
    expected = {"step": 12, "eval_words_fingerprint": statistics.mean(scores)}
    expected["eval_words_fingerprint_stderr"] = statistics.stdev(scores) / 5**0.5
    assert runs.rows("run")[-1] == pytest.approx(expected) and len(set(scores)) > 1


@pytest.mark.parametrize(
    ("name", "metric", "best", "end"),
    [("errors", SCRIPTED, 2, 4), ("accuracy", "scoring:error_rate", 3, 5)],
)
def test_the_first_task_decides_by_its_metrics_name_and_its_baseline_does_not_count(
    runs, task, script, name, metric, best, end
):
    script(9 if name == "errors" else 0, 2, 3, 1, 2, 2)
    settings = (
        EACH_STEP,
        "evaluation.patience=2",
        "evaluation.load_best_model_at_end=true",
        "evaluation.score_at_start=true",
    )
    result = runs.train("run", tasks_setting(task, metric, name=name), *settings)
    assert (result.best_step, result.step, result.stopped_early) == (best, end, True)
    assert result.checkpoint.name == f"checkpoint-{best}"


def test_a_best_value_holds_only_for_the_task_that_gave_it(runs, task, script, caplog):
    def best_after(step, *settings):
        result = runs.train("run", EACH_STEP, *settings, stop_at=step)
        return result.best_step, result.best_metric

    script(9, 1, 2, 1, 1)
    held = "evaluation.metric_for_best_model=words_scripted"
    assert best_after(1, tasks_setting(task, SCRIPTED)) == (1, 9)
    moved = shutil.copy(task, runs.folder / "moved.jsonl")
    assert best_after(2, tasks_setting(moved, "choice", SCRIPTED), held, *SAMPLES) == (1, 9)
    assert "start anew" not in caplog.text
    assert best_after(3, tasks_setting(task, SCRIPTED, limit=4)) == (3, 2)
    assert "The task or metric has changed" in caplog.text
    assert best_after(4, *SAMPLES) == best_after(5) == (3, 2)
    assert best_after(6, tasks_setting(task, SCRIPTED, limit=4)) == (3, 2)
    assert sorted({row["step"] for row in samples_of(runs.folder / "run")}) == [2, 4]


def test_validation_data_decides_unless_a_task_is_named(runs, task):
    runs.train("run", "data.validation_fraction=0.1", tasks_setting(task, "choice"))
    assert runs.manifest("run", 12)["loop"]["best"]["metric"] == "eval_loss"
    assert {"eval_loss", "eval_words_choice"} < runs.rows("run")[-1].keys()


def test_answers_that_are_cut_off_or_left_out_are_told_of_once(runs, task, script, caplog):
    script(None, None, 1)
    runs.train("run", EACH_STEP, tasks_setting(task, SCRIPTED), stop_at=3)
    assert runs.column("run", "eval_words_scripted") == [None, None, 1]
    assert caplog.text.count("cut off the answer to 5 of 5") == caplog.text.count("gave None, 5 of 5") == 1


def test_a_decoder_that_runs_out_of_memory_loses_no_step(runs, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    runs.train("run", *SAMPLES, stop_at=1)
    monkeypatch.setattr(BatchGenerator, "stream", exhausted)
    with pytest.raises(MemoryError):
        runs.train("run", *SAMPLES, "evaluation.eval_steps=5")
    assert runs.saved("run") == [1, 5]


def test_a_metric_that_fails_ends_the_run_after_a_save_and_uses_no_patience(runs, task, script):
    settings = tasks_setting(task, SCRIPTED, "choice"), "evaluation.eval_steps=3", "evaluation.patience=1"
    script(1, ZeroDivisionError("no judge"))
    with pytest.raises(InputError, match=r"ZeroDivisionError: no judge.* saved at step 6"):
        runs.train("run", *settings)
    assert runs.saved("run") == [3, 6]
    assert runs.rows("run")[-1].keys() == {"step", "eval_words_choice", "eval_words_choice_stderr"}
    script(2, 3)
    assert runs.train("run", *settings).best_step == 12


def test_a_run_that_diverges_dies_as_it_does_without_them(runs, task):
    wild = (
        "optimizer={name: sgd, learning_rate: 1e30, max_grad_norm: null}",
        "training.skip_non_finite=false",
        EACH_STEP,
    )
    messages = []
    for name, settings in (
        ("plain", ()),
        ("scored", (*SAMPLES, tasks_setting(task, "choice", "exact_match"))),
    ):
        with pytest.raises(RunError, match="has died") as death:
            runs.train(name, *wild, *settings)
        messages.append(str(death.value).partition(":")[2])
    assert messages[0] == messages[1]
    assert runs.column("scored", "eval_words_choice")[-1] is None
    assert runs.column("scored", "eval_words_exact_match")[-1] is None
    assert samples_of(runs.folder / "scored")[-1]["completion"] is None


@pytest.mark.parametrize(
    ("metric", "content", "message"),
    [
        ("choice", None, r"task\.jsonl"),
        ("choice", '{"prompt": "a", "answer": "b"}\n', r"task\.jsonl, line 1"),
        ("last_number", '{"prompt": "a", "answer": "1"}\n{"prompt": "a", "answer": "b"}\n', "line 2"),
        ("scoring:absent", '{"prompt": "a"}\n', r"`evaluation\.tasks\.0\.metric` is scoring:absent"),
    ],
)
def test_a_bad_task_is_refused_before_the_first_step(runs, metric, content, message):
    if content:
        (runs.folder / "task.jsonl").write_text(content)
    for start in (dry_run, train):
        with pytest.raises(InputError, match=message):
            start(runs.config("run", tasks_setting(runs.folder / "task.jsonl", metric)))
    assert not (runs.folder / "run" / "metrics.jsonl").exists()


def test_a_run_finds_its_task_from_another_folder_and_only_training_imports_its_metric(runs, monkeypatch):
    (home := runs.folder / "home").mkdir()
    monkeypatch.chdir(home)
    write_task(home / "task.jsonl")
    runs.train("run", "output_dir=run", tasks_setting("task.jsonl", "scoring:fingerprint"), stop_at=2)
    monkeypatch.chdir(runs.folder)
    assert train(load_config("home/run"), progress=False, trust_code=True).best_step == 12
    monkeypatch.delattr(scoring, "fingerprint")
    assert generate(home / "run", "the", max_tokens=2, temperature=0)


def test_samples_are_cut_back_kept_aside_and_mirrored_as_the_metrics_are(runs):
    folder, mirror = runs.folder / "run", f"checkpoint.mirror={runs.folder / 'mirror'}"
    runs.train("run", *OFTEN, *SAMPLES, mirror)
    whole = samples_of(folder)
    runs.train("fetched", *OFTEN, *SAMPLES, mirror)
    assert samples_of(runs.folder / "fetched") == whole

    shutil.rmtree(folder / "checkpoint-12")
    with (folder / "eval_samples.jsonl").open("a") as file:
        file.write('{"step": 16, "pro')
    runs.train("run", *OFTEN, stop_at=9)
    assert samples_of(folder) == whole[:-3]
    assert (
        list(map(json.loads, (folder / "eval_samples.superseded.jsonl").read_text().splitlines()))
        == whole[-3:]
    )

    for step in runs.saved("run"):
        shutil.rmtree(folder / f"checkpoint-{step}")
    (folder / "metrics.jsonl").write_text("")  # As after a kill before the first row
    runs.train("run", *OFTEN, *SAMPLES)
    assert (samples_of(folder), samples_of(folder / "earlier-1")) == (whole, whole[:-3])


def test_the_estimate_counts_the_caches(runs):
    task = write_task(runs.folder / "task.jsonl", 40)
    model = "model={layers: 8, width: 1024, heads: 8, kv_heads: 2, context_length: 4096}"
    settings = model, "training.batch_size=1", tasks_setting(task, "exact_match", max_tokens=4000)
    text = dry_run(runs.config("run", *settings, "evaluation.decode_batch_size=31"))
    # 32 rows x 4,096 tokens x 8 layers x keys and values x 256 numbers x 4 bytes
    assert re.search(r"\+ (2\.0|1\.9)\d* GiB for the caches", text)
    assert "`eval_words_exact_match` is scored on 40 records" in text
