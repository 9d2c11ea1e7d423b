"""`eval` with a metric and with the harness, on a model that has learned a few answers, without torch."""

import json
import random
import re
import socket
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest

from documents import write_jsonl
from harness_tasks import TASKS, read_jsonl, write_tasks
from support import run_python
from unified_trainer import InputError, evaluate, export, load_config, train
from unified_trainer.config.tasks import TaskConfig
from unified_trainer.evaluation.tasks import Task
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.model_io.loading import open_model

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("mlx", "jax", "lm_eval"))), reason="needs the mlx, jax and eval extras"
)
LEARNED = [
    {"q": f"{name}?", "a": f"{number}.\n"} for name, number in zip("abcd", (7, 42, 5, 13), strict=True)
]
ASKED = [*LEARNED[:3], {"q": "d?", "a": "13.0"}]
CONFIG = """\
backend: mlx
model: {layers: 1, width: 32, heads: 2, context_length: 32}
data: {prompt_template: "{q} ", response_field: a, seq_len: 8}
optimizer: {learning_rate: 5e-3, warmup_steps: 0}
training: {max_steps: 150, batch_size: 4, jit_compile: false}
"""
RECALL = {**TASKS["write"], "doc_to_text": "{{q}} ", "doc_to_target": "{{a.strip()}}"}
RECALL["generation_kwargs"] = {"until": "\n", "max_gen_toks": 5}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    (folder / "run.yaml").write_text(CONFIG)
    where = f"data.train={write_jsonl(folder / 'data.jsonl', LEARNED)}", f"output_dir={folder / 'run'}"
    return train(load_config(folder / "run.yaml", *where), progress=False).checkpoint


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_recall(**changes):
    folder = write_tasks(Path("tasks"), tasks={"recall": RECALL | changes})
    write_jsonl(folder / "questions.jsonl", ASKED)
    return folder


def test_answers_are_scored_with_the_fields_of_the_training(run):
    data, options = write_jsonl(Path("data.jsonl"), ASKED), {"stop": "\n", "max_tokens": 5}
    scores = evaluate(str(run), str(data), metric="exact_match", output="out/all.jsonl", **options)
    assert scores == {"exact_match": 0.75, "stderr": 0.25, "count": 4}
    last = {"line": 4, "prompt": "d? ", "reference": "13.0", "prediction": "13.", "exact_match": 0}
    assert read_jsonl(Path("out/all.jsonl"))[3] == last | {"cut_off": False}
    for records in (ASKED, datasets.Dataset.from_list(ASKED)):
        scores = evaluate(run, records, metric="last_number", batch_size=3, **options)
        assert scores == {"last_number": 1, "stderr": 0, "count": 4}
    assert evaluate(run, ASKED) == evaluate(run, data)
    choices = [record | {"choices": ["5.", "7.", "42."], "a": 1} for record in LEARNED[:3]]
    assert evaluate(run, choices, metric="choice")["choice"] == pytest.approx(1 / 3)


def test_an_export_is_scored_with_the_fields_of_its_run(run):
    records = [record | {"prompt": "?", "answer": "0"} for record in LEARNED]
    options = {"metric": "exact_match", "stop": "\n", "max_tokens": 5, "backend": "mlx"}
    assert evaluate(export(run, "out"), records, **options)["exact_match"] == 1


def test_a_function_may_skip_records(run, caplog):
    def length(completions, q):
        return [None if asked == "a?" else len(text) for text, asked in zip(completions, q, strict=True)]

    scores = evaluate(run, ASKED, metric=length, stop=["."], limit=3)
    assert scores == {"length": 1.5, "stderr": 0.5, "count": 2}
    assert "None for 1 of 3 records" in caplog.text


def test_the_shares_of_several_processes_make_the_whole(run):
    config = {"path": write_jsonl(Path("data.jsonl"), ASKED), "response_field": "a", "temperature": 5}
    saved = open_model(run)
    task = Task(TaskConfig(name="t", metric="exact_match", max_tokens=3, **config), prompter_of(saved))
    decoder = load_engine(saved, "mlx", ema=False).decoder
    whole = list(task.predict(decoder))
    for rank in range(5):
        assert list(task.predict(decoder, rank=rank, ranks=5)) == whole[rank::5]
    assert whole != list(task.predict(decoder, seed=1))


def test_the_harness_runs_without_torch_and_prints_only_text(run):
    write_recall(task="re\x1b[2Jcall", tag="mine")
    program = """if True:
        import atexit, sys
        from unified_trainer.cli import main
        atexit.register(lambda: print("torch" in sys.modules))
        main()"""
    done = run_python("-c", program, "eval", run, "--tasks", "mine", "--include-path", "tasks")
    assert done.returncode == 0, done.stderr
    shown = [r"re\x1b[2Jcall", "exact_match", "0.750000", "exact_match_stderr", "0.250000", "count", "4"]
    assert done.stdout.split() == [*shown, "False"]
    assert r"lm-eval: [Task: re\x1b[2Jcall]" in done.stderr and "\x1b" not in done.stderr


def test_a_local_group_runs_on_jax_and_asks_no_server(run, monkeypatch):
    folder, asked = write_recall(), []
    group = {"group": "all", "task": ["recall"], "aggregate_metric_list": [{"metric": "exact_match"}]}
    (folder / "all.yaml").write_text(json.dumps(group))

    def refuse(*address, **_):
        asked.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    state = random.getstate()
    scores = evaluate(run, tasks=["all"], include_path="tasks", backend="jax", limit=2)
    assert scores["all"] == scores["recall"] == {"exact_match": 1, "exact_match_stderr": 0, "count": 2}
    assert asked == [] and random.getstate() == state


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "recalls"}, "There is no task `recall`. Did you mean `recalls`?"),
        ({"group": "recall", "task": ["gone"]}, "There is no task `gone`"),
        ({"include": "gone.yaml"}, "recall.yaml cannot be read"),
        ({"dataset_kwargs": {"data_files": "gone.jsonl"}}, "`recall` cannot be loaded: FileNotFoundError"),
        ({"doc_to_text": "{{nothing}}"}, "'nothing' is undefined"),
        ({"unsafe_code": True}, "Pass `--trust-code`"),
        ({"metric_list": [{"metric": "exact_mach"}]}, "Did you mean `exact_match`?"),
        ({"generation_kwargs": {"until": ["."]}}, "`recall`: `max_gen_toks` is 256"),
        ({"generation_kwargs": {"num_beams": 2}}, "`generation_kwargs` has `num_beams`"),
    ],
)
def test_a_bad_task_is_refused_before_a_model_is_built(run, monkeypatch, changes, message):
    monkeypatch.setattr("unified_trainer_hf.harness.catalogue._BUILT_IN", Path.cwd() / "built-in")
    Path("built-in").mkdir()
    with pytest.raises(InputError, match=re.escape(message)):
        evaluate(run, tasks="recall", include_path=write_recall(**changes), backend="none")


def test_a_built_in_task_is_found_without_reading_all_others():
    from unified_trainer_hf.harness.catalogue import find_tasks

    names = find_tasks(["arc_easy"], None, trust_code=False).all_tasks
    assert "arc_easy" in names and "hellaswag" not in names
    with pytest.raises(InputError, match="`humaneval` is marked as unsafe"):
        find_tasks(["humaneval"], None, trust_code=False)
