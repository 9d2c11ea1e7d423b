"""Metrics, and how a task reads its records. No model is needed."""

import csv
import json
import math
import re
import statistics
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from documents import write_jsonl
from support import FIXTURES
from unified_trainer import InputError, evaluate
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.config.tasks import TaskConfig
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.evaluation.choices import continuations
from unified_trainer.evaluation.metrics import Answer, Metric, exact_match, last_number
from unified_trainer.evaluation.tasks import Task, summarize
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.records import PromptReader
from unified_trainer.jobs.evaluate.prediction_file import prediction_file

RUN = FIXTURES / "v1" / "run"
ASKED, REPLY = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
DATA = Path("data.jsonl")


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def task_of(records, trained=None, **settings):
    config = TaskConfig(**{"name": "t", "path": DATA, "metric": "exact_match"} | settings)
    if records is not None:
        write_jsonl(config.path, records)
    return Task(config, Prompter(ByteTokenizer(), 256, 32, reader=PromptReader(trained or RecordFields())))


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("So 1234.", "6 * 9 = <<6*9=54>>54\n#### 1,234", 234),
        ("It costs $5.50", 5.5, 50),
        ("18.", "18.00", 1.8),
        ("x = -3", -3, 3),
        ("x = \N{MINUS SIGN}3", -3, 3),
        ("a loss of -$1,000.5", -1000.5, 1000.5),
        ("3-4 days", 4, -4),
        ("7 - 2", 2, -2),
        ("1/2 cup", "0.5", 2),
        (r"\boxed{\frac{2}{6}}", "1/3", 0.3333333333333333),
        ("0/0", 0, 1),
        ("50%", 50, 0.5),
        ("1,2,3", 3, 123),
        ("1,2345", 2345, 1234),
        ("about .25", 0.25, 25),
        ("well...25", 25, 0.25),
        ("0.00001", 1e-05, 5),
        ("答案是-7", -7, 7),
        ("9" * 5000, "9" * 5000 + ".0", "9" * 4999 + "8"),
        ("4", [3, 4], [3, 5]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_last_number(text, right, wrong):
    assert last_number([text, text, "none"], [right, wrong, right]) == [1, 0, 0]


def test_exact_match_passes_over_outer_space_only():
    texts = [" Oslo\n", "oslo", "Oslo.", "Oslo", "18", "18", "true", "e\N{COMBINING ACUTE ACCENT}", ""]
    references = ["Oslo ", "Oslo", "Oslo", ["Kristiania", "Oslo"], 18, 18.0, True, "é", ["", "a"]]
    assert exact_match(texts, references) == [1, 0, 0, 1, 1, 1, 1, 1, 0]


def test_reasoning_is_no_part_of_an_answer():
    answers = ["<think>\n7\n</think>\n\ny", "y", "<think>y</think>n"]
    assert exact_match(answers, ["y", "<think>hm</think> y", "y"]) == [1, 1, 0]
    assert last_number(["<think>7</think> None.", "7.5"], [7, Decimal("7.50")]) == [0, 1]


def test_a_function_cannot_change_the_questions():
    def longer(prompts, completions):
        prompts[0] += completions[0]
        return [len(prompts[0])]

    metric, answer = Metric(longer, "--metric"), Answer([ASKED], "Low.", [], None, {}, "here")
    assert [metric.scores([answer]) for _ in range(2)] == [[2], [2]]


def test_the_summary_leaves_out_none():
    scores = (np.random.RandomState(0).rand(50) + 1e6).tolist()
    expected = statistics.mean(scores), statistics.stdev(scores) / math.sqrt(50), 50
    assert summarize([None, *scores, None]) == pytest.approx(expected, rel=1e-7)
    assert math.isnan(summarize([1]).stderr) and math.isnan(summarize([None]).mean)


@pytest.mark.parametrize(
    ("record", "settings", "prompt", "reference"),
    [
        ({"prompt": "Tide?", "completion": "Low."}, {}, "Tide?", "Low."),
        ({"Question ": "Tide?", "ANSWER": 2.5}, {}, "Tide?", 2.5),
        ({"instruction": "Add", "input": "1 1", "output": "2"}, {}, "Add\n\n1 1", "2"),
        ({"messages": [ASKED, REPLY]}, {}, "Tide?", "Low."),
        ({"messages": [ASKED, REPLY], "gold": "High"}, {"response_field": "gold"}, "Tide?", "High"),
        ({"prompt": [ASKED], "completion": [REPLY]}, {}, "Tide?", "Low."),
        ({"q": "Tide?", "a": 1, "answer": 2}, {"trained": RecordFields(None, "q", "a")}, "Tide?", 1),
        ({"a": 1, "b": 2}, {"prompt_template": "{a}+{b}=", "response_template": "{b}!"}, "1+2=", "2!"),
    ],
)
def test_the_fields_are_found(record, settings, prompt, reference):
    [question] = task_of([record], **settings)._questions()
    assert (bytes(question.prompt.tokens).decode(), question.reference) == (prompt, reference)


@pytest.mark.parametrize(
    ("choices", "answers", "settings", "right"),
    [
        (["x", "y"], ["y", 0, "1", "B", "(a)"], {}, "yxyyx"),
        ('["x", "y"]', ["y"], {}, "y"),
        ("['x', 'y']", ["y"], {}, "y"),
        ({"text": ["x", "y"], "label": ["1", "2"]}, ["1", "2"], {}, "xy"),
        ([{"text": "x", "label": "B"}, {"text": "y", "label": "A"}], ["A"], {}, "y"),
        ({"A": "x", "B": "y", "C": None}, ["B"], {}, "y"),
        ([1, 2, 3], [1, 0], {}, "21"),  # Only an index fits both.
        ([1, 2, 3], [1, 3], {}, "13"),
        (["B", "A"], ["A"], {"answer_format": "letter"}, "B"),
    ],
)
def test_the_right_choice_is_found(choices, answers, settings, right):
    records = [{"question": "Which?", "choices": choices, "answer": answer} for answer in answers]
    questions = list(task_of(records, metric="choice", **settings)._questions())
    assert "".join(question.reference for question in questions) == right
    assert bytes(questions[0].continuations[0].tokens) == f" {questions[0].choices[0]}".encode()


def test_a_token_across_the_border_is_scored_with_the_choice():
    def encode(text):
        return re.findall(r"\(a|.", text)

    rows = continuations(encode, "x (", ["a)", "b)"])
    assert rows == [(["x", " "], ["(a", ")"]), (["x", " "], ["(", "b", ")"])]


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"answer": "none"}, {"metric": "last_number"}, "'none', has no number"),
        *(
            ({"answer": odd}, {"metric": "last_number"}, "no clear number")
            for odd in ("5,50", "1 234", "(3)", "#DIV/0!", "#¡DIV/0!", "#DEEL/0!", "Err:502")
        ),
        ({"answer": " "}, {}, "the right answer is empty"),
        ({"answer": {"a": 1}}, {}, "the right answer is a mapping"),
        ({"question": ""}, {}, "`question` is empty"),
        ({"question": "x" * 33}, {}, "33 tokens, and the model sees only 32"),
        ({"choices": ["7", "x" * 31]}, {"metric": "choice"}, "34 tokens, and the model sees only 32"),
        ({"answer": 2}, {"metric": "choice"}, "2, names none of the choices"),
        (
            {"choices": ["1", "0"], "answer": 0},
            {"metric": "choice"},
            "may name '0' as its text or '1' as its",
        ),
        ({"choices": "7, 8"}, {"metric": "choice"}, "which is no list"),
        ({"choices": ["7"]}, {"metric": "choice"}, "a list of 1"),
    ],
)
def test_a_bad_record_is_named(changes, settings, message):
    good = {"question": "Q?", "choices": ["7", "1"], "answer": 1}
    with pytest.raises(InputError, match=rf"^data.jsonl, line 2: .*{re.escape(message)}"):
        task_of([good, good | changes], **settings)


def test_the_identity_follows_what_is_scored():
    records = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    identity = task_of(records).identity
    Path("moved.csv").write_text("note;prompt;completion\nx;a;b\ny;c;d\nz;e;f\n")
    assert task_of(None, path="moved.csv", name="other", limit=2).identity == identity
    others = [task_of(records, max_tokens=3), task_of(records, stop="."), task_of(records[::-1])]
    others.append(task_of([records[0], {"prompt": "c", "completion": "e"}]))
    assert len({identity, *(task.identity for task in others)}) == 5


def scores_of(function, prompt="Tide?"):
    metric = Metric(function, "--metric")
    metric.bind(["level", "completion"])
    columns = [{"level": 1, "completion": "Low"}, {"completion": "Low"}]
    answers = [Answer(prompt, text, [7], "Low", columns[at], f"line {at}") for at, text in enumerate("ab")]
    return metric.scores(answers)


def test_a_function_is_called_as_trl_calls_a_reward():
    calls = []

    def reward(prompts, completions, **columns):
        calls.append({"prompts": prompts, "completions": completions, **columns})
        return [np.float32(0.5), None]

    assert scores_of(reward) == scores_of(reward, [ASKED]) == [0.5, None]
    rest = {"completion_ids": [[7], [7]], "references": ["Low", "Low"], "level": [1, None]}
    assert calls[0] == {"prompts": ["Tide?", "Tide?"], "completions": ["a", "b"], **rest}
    assert calls[1]["completions"][1] == [{"role": "assistant", "content": "b"}]
    assert scores_of(lambda level, completions, scale=2: np.array(completions) == "b") == [0, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completion: [], "needs an argument `completion`"),
        (lambda prompts: [], "does not take the model's answers"),
        (lambda completions: [1], "a list of 1 for 2 answers, from line 0"),
        (lambda completions: 1.0, "type float for 2 answers"),
        (lambda completions: [1, math.nan], "nan for line 1"),
        (lambda completions: ["1", 1], "type str for line 0"),
        (lambda completions, level: [one + 1 for one in level], "line 1, whose answer was 'b': TypeError"),
    ],
)
def test_a_bad_function_is_explained(function, message):
    with pytest.raises(InputError, match=re.escape(message)):
        scores_of(function)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 3}, "`--limit` has no effect without `--metric` or `--tasks`"),
        ({"metric": "choice", "seq_len": 8}, "`--seq-len` has no effect with `--metric`"),
        ({"metric": "choice", "stop": "."}, "`--stop` has no effect with the metric `choice`"),
        ({"metric": "last_number", "seed": 1}, "`--seed` has no effect without `--temperature`"),
        ({"tasks": "a"}, "`--data` has no effect with `--tasks`"),
        ({"metric": "f1"}, "`--metric` is 'f1', but it should be `exact_match`"),
        ({"metric": "choice", "batch_size": 0}, "`--batch-size` is 0"),
        ({"metric": "nowhere:f"}, "`--metric` is nowhere:f, which cannot be imported"),
        ({"metric": lambda answers: []}, "needs an argument `answers`"),
        (
            {"metric": "choice"},
            "line 1: the record has no `choices`, only `prompt`, `answer`. Name yours in `--c",
        ),
        ({"metric": "exact_match", "output": DATA}, "data.jsonl exists already"),
        ({"metric": "exact_match", "output": "out.txt"}, "ends in .jsonl or .csv"),
        ({"metric": "exact_match", "output": DATA / "out.csv"}, "cannot be written"),
        ({"metric": "last_number", "output": "out.csv"}, "has no number"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_built(options, message):
    write_jsonl(DATA, [{"prompt": "a", "answer": "b"}])
    with pytest.raises(InputError, match=re.escape(message)):
        evaluate(RUN, DATA, backend="none", **options)
    assert list(Path().iterdir()) == [DATA]


def test_a_module_that_fails_is_explained(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("faulty_metric.py").write_text("\n1 / 0")
    with pytest.raises(InputError, match=r"ZeroDivisionError: .*faulty_metric.py, line 2"):
        Metric("faulty_metric:f", "--metric")


def test_predictions_stay_text():
    texts = ["=1+1", "@a", "-3", "a\rb,=c", "\x1b[2J\0", 'two\n"lines"', "\N{LINE SEPARATOR}\x9b\ud800é"]
    for name in ("out.csv", "out.jsonl"):
        with prediction_file(Path(name)) as write:
            for text in texts:
                write({"prediction": text, "scores": [-math.inf]})
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        cells = [row["prediction"] for row in csv.DictReader(file)]
    assert cells[:6] == ["'=1+1", "'@a", "-3", r"a\rb,=c", r"\x1b[2J\x00", 'two\n"lines"']
    lines = Path("out.jsonl").read_text(encoding="utf-8").splitlines()
    assert all(map(str.isprintable, lines))
    assert list(map(json.loads, lines)) == [{"prediction": text, "scores": [None]} for text in texts]
