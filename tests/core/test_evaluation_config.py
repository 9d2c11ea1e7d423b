"""The settings of tasks and samples."""

import json
import shutil

import pytest
from hypothesis import example, given, strategies

from support import FIXTURES
from unified_trainer import InputError, load_config
from unified_trainer.config.changes import changes_that_need_a_step, check_resume
from unified_trainer.config.files import config_as_yaml, parse_config
from unified_trainer.config.overrides import parse_yaml

SUMS = "{name: sums, path: sums.jsonl, metric: last_number}"
TASK = f"evaluation.tasks=[{SUMS}]"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["evaluation.tasks=[sums.jsonl]"], r"`evaluation.tasks.0` is 'sums.jsonl', which is no task"),
        (["evaluation.tasks=[{name: a, path: b}]"], r"`evaluation.tasks.0.metric` is missing"),
        ([TASK.replace("last_", "lost_")], r"`evaluation.tasks.0.metric` is 'lost_number', but it should"),
        ([TASK.replace("path", "pth")], r"`evaluation.tasks.0.pth` is not a .* Did you mean `path`"),
        ([TASK.replace("last_number", "choice, stop: x")], r"`evaluation.tasks.0.stop` has no effect"),
        (
            [f"evaluation.tasks=[{SUMS}, {SUMS}]"],
            r"tasks.1.name` .* `eval_sums_last_number` is logged already",
        ),
        (
            ["data.validation={path: b, name: sums}", TASK.replace("last_number", "'mine:loss'")],
            "`eval_sums_loss` is logged already",
        ),
        ([TASK, "evaluation.tasks.limit=3"], "names no one task"),
        ([TASK, "evaluation.metric_for_best_model=sums"], "one of eval_loss, .*eval_sums_last_number"),
        ([TASK, "evaluation.metric_for_best_model=perplexity"], "needs validation data"),
        (["evaluation.samples=Hi", "evaluation.patience=2"], "`evaluation.patience` needs validation data"),
        (["evaluation.samples=[Hi, '']"], "`evaluation.samples` is ''"),
        (["evaluation.sample_tokens=9", TASK], "no effect without `evaluation.samples`"),
        (["evaluation.score_at_start=true", "evaluation.samples=Hi"], "no effect without `evaluation.tasks`"),
        (["evaluation.decode_batch_size=2"], "`evaluation.decode_batch_size` has no effect"),
    ],
)
def test_a_bad_setting_is_named(runs, settings, message):
    with pytest.raises(InputError, match=message):
        runs.config("run", *settings)


@pytest.mark.parametrize("setting", [TASK, "evaluation.samples=Hi"])
def test_a_model_of_ones_own_is_refused_by_name(setting):
    with pytest.raises(InputError, match=rf"`{setting.partition('=')[0]}` .* `model.type: custom`"):
        load_config(FIXTURES / "probe-v2" / "own", setting)


def test_overrides_give_one_or_a_list_also_to_a_stored_run(runs):
    (stored := runs.folder / "stored.yaml").write_text(config_as_yaml(runs.config("run")))
    by_field = (
        f"evaluation.tasks.{field}" for field in ("name=sums", "path=sums.jsonl", "metric=last_number")
    )
    one = load_config(stored, *by_field, r"evaluation.samples=[Q] yes: 1, 2\n")
    assert one.evaluation.tasks == runs.config("run", TASK).evaluation.tasks
    assert one.evaluation.samples == ("[Q] yes: 1, 2\n",)
    assert runs.config("run", TASK, "evaluation.tasks=null").evaluation.tasks == ()


def test_a_finished_run_tells_of_a_changed_task_but_not_of_one_that_lies_elsewhere(runs):
    before = runs.config("run", TASK)
    assert not changes_that_need_a_step(before, runs.config("run", TASK.replace("sums.", "home/sums.")))
    assert "evaluation.tasks" in changes_that_need_a_step(
        before, runs.config("run", TASK[:-2] + ", limit: 2}]")
    )


def test_a_run_from_before_tasks_takes_them_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "tuned-v1" / "full", tmp_path / "run")
    manifest = json.loads((folder / "checkpoint-2" / "manifest.json").read_text())
    before = parse_config(manifest["config"], "old")
    manifest["config"]["evaluation"] |= {"tasks": [parse_yaml(SUMS)], "samples": ["Hi"]}
    after = parse_config(manifest["config"], "new")
    check_resume(before, after)
    check_resume(after, before)
    assert (before.deciding_metric, after.deciding_metric) == ("eval_loss", "eval_sums_last_number")


@given(
    strategies.lists(
        strategies.sampled_from([*" \n\t'\"\\#:\x85\u2028\x1bé", "a" * 30, "  "]), min_size=1
    ).map("".join)
)
@example("word word word   " + "a" * 60)
def test_a_stored_config_keeps_a_prompt_as_it_is(prompt):
    model = {"layers": 1, "width": 8, "heads": 1}
    values = {"output_dir": "run", "model": model, "data": {"train": "a"}, "evaluation": {"samples": prompt}}
    assert parse_yaml(config_as_yaml(parse_config(values, "it")))["evaluation"]["samples"] == [prompt]
