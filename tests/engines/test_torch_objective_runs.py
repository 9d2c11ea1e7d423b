"""What a run with an objective does on any backend: its reference, its rewards, its faults and its trust."""

import json
import math
import shutil
import signal
import sys

import pytest

import objective_runs
from documents import write_jsonl
from objective_runs import overrides, write_pairs, write_prompts
from support import FIXTURES, Runs, snapshot
from unified_trainer import InputError, Interrupted, evaluate, generate, load_config, train
from unified_trainer.generation.prompts import Prompter
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.loggers.files import SAMPLES, read_rows
from unified_trainer.objectives.pairs import Pairs
from unified_trainer.objectives.replies import ReplyBatcher

pytest.importorskip("torch")


@pytest.fixture
def runs(tmp_path, text):
    return Runs(tmp_path, text, "torch")


@pytest.fixture
def scored(monkeypatch):
    """The number of pairs in each call for the reference's scores."""
    counts, score = [], Pairs.score
    monkeypatch.setattr(Pairs, "score", lambda *all: counts.append(len(all[1])) or score(*all))
    return counts


def with_base(runs, *more):
    runs.train("base", "data.seq_len=24", "training.max_steps=2")
    return [f"model.pretrained={runs.folder / 'base'}", *more]


def test_the_reference_scores_each_pair_that_a_run_reaches_once(runs, scored):
    settings = overrides(runs, "dpo", *with_base(runs), "optimizer.schedule=constant")
    runs.train("whole", *settings)
    runs.train("parts", *settings, "training.max_steps=2", stop_at=1)
    (runs.folder / "base").rename(runs.folder / "away")
    runs.train("parts", *settings, "training.max_steps=2")
    assert scored == [12, 6]

    with pytest.raises(InputError, match="The reference is the model at step 0, which is needed again"):
        runs.train("parts", *settings)
    runs.train("base", "data.seq_len=24", "training.max_steps=2", "seed=1")
    with pytest.raises(InputError, match=r"are not those of the reference that .* was trained with"):
        runs.train("parts", *settings)
    shutil.rmtree(runs.folder / "base")
    (runs.folder / "away").rename(runs.folder / "base")
    runs.train("parts", *settings)
    assert scored == [12, 6, 6]
    runs.assert_close("parts", "whole", 1e-5)


@pytest.mark.parametrize("cause", ["time", "signal"])
def test_a_pause_during_the_references_pass_keeps_its_scores(runs, monkeypatch, scored, cause):
    monkeypatch.setattr("unified_trainer.objectives.pairs._PAIRS_AT_A_TIME", 3)
    held_out = f"data.validation={write_pairs(runs.folder / 'held_out.jsonl', 2)}"
    settings = overrides(runs, "dpo", held_out, "evaluation.eval_steps=1")
    runs.train("whole", *settings)
    assert scored == [2, 3, 3, 3, 3]

    scored.clear()
    if cause == "time":
        assert runs.train("parts", *settings, "training.max_time=0.001").step == 1
    else:
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            score = Pairs.score
            patch.setattr(Pairs, "score", lambda *all: signal.raise_signal(signal.SIGTERM) or score(*all))
            runs.train("parts", *settings)
    assert (scored, runs.saved("parts")) == ([2, 3], [1])
    assert runs.train("parts", *settings, "training.max_time=0.001").step == 2
    assert scored == [2, 3, 3]
    runs.train("parts", *settings)
    assert scored == [2, 3, 3, 3, 3]
    runs.assert_identical("parts", "whole", 4)


def test_scores_that_took_long_are_saved_with_the_first_step(runs, monkeypatch):
    settings = overrides(runs, "dpo", "checkpoint.save_steps=4", "training.log_interval=4")
    runs.train("quick", *settings)
    monkeypatch.setattr("unified_trainer.jobs.train.objective._LONG_SCORING_SECONDS", 0)
    runs.train("long", *settings)
    assert (runs.saved("quick"), runs.saved("long")) == ([4], [1, 4])


def test_a_branch_keeps_its_parents_reference_and_another_objective_starts_its_own(runs):
    settings = overrides(runs, "dpo", *with_base(runs, "model.lora.rank=2"))
    runs.train("whole", *settings, "checkpoint.save_steps=2")
    runs.train("branch", *settings, f"checkpoint.branch_from={runs.folder / 'whole' / 'checkpoint-2'}")
    assert runs.column("branch") == pytest.approx(runs.column("whole")[2:], abs=1e-6)

    runs.train("later", *overrides(runs, "dpo", f"checkpoint.branch_from={runs.folder / 'base'}"))
    runs.train("adapter", *overrides(runs, "dpo", f"model.pretrained={runs.folder / 'whole'}"))
    for name in ("later", "adapter"):
        assert runs.column(name)[0] == pytest.approx(math.log(2), abs=1e-5)
    runs.train("named", *settings, f"objective.reference={runs.folder / 'whole'}")
    assert runs.column("named", "margin")[0] < -1e-3


def test_a_branch_finds_the_first_model_whatever_has_become_of_its_parent(runs):
    base = with_base(runs, "model.lora={rank: 2, dropout: 0.1}", "data.seq_len=24")
    runs.train("tuned", *base, stop_at=2)
    settings = overrides(runs, "grpo", f"model.pretrained={runs.folder / 'tuned'}", "objective.beta=0.5")
    runs.train("parent", *settings, "checkpoint.save_steps=2")
    assert runs.column("parent", "kl")[0] == pytest.approx(0, abs=1e-7)  # So there was no dropout.
    runs.train("tuned", *base, stop_at=3)
    branch = [*settings, f"checkpoint.branch_from={runs.folder / 'parent' / 'checkpoint-2'}", *base[:1]]
    runs.train("branch", *branch, "model.lora.rank=2", stop_at=3)
    shutil.rmtree(runs.folder / "parent" / "checkpoint-2")
    runs.train("branch", *branch, "model.lora.rank=2")
    assert runs.column("branch", "kl") == pytest.approx(runs.column("parent", "kl")[2:], rel=1e-4)
    with pytest.raises(InputError, match=r"`model.lora.dropout` is above 0"):
        runs.config("other", *settings, "model.lora.dropout=0.1")


def test_a_named_reference_may_move_but_not_change(runs):
    with_base(runs)
    runs.train("other", "data.seq_len=24", stop_at=1)
    settings = overrides(runs, "dpo")
    runs.train("run", *settings, f"objective.reference={runs.folder / 'base'}", stop_at=1)
    moved = (runs.folder / "base").rename(runs.folder / "moved")
    for reference, message in ((runs.folder / "other", "are not those of"), ("null", "settings differ")):
        with pytest.raises(InputError, match=message):
            runs.train("run", *settings, f"objective.reference={reference}")
    assert runs.train("run", *settings, f"objective.reference={moved}").finished


def test_a_mended_record_lets_the_run_go_on_and_a_reward_sees_the_stop(runs, monkeypatch):
    monkeypatch.setattr(objective_runs.faulty, "fault", "raises", raising=False)
    rewards = "objective.rewards=['objective_runs:faulty', {pattern: '[a-h]$'}, exact_match]"
    settings = overrides(runs, "grpo", rewards, "data.response_field=level", "training.batch_size=2")
    with pytest.raises(InputError, match="saved at step"):
        runs.train("run", *settings, "training.max_steps=5")
    path = runs.folder / "prompts.jsonl"
    path.write_text(path.read_text().replace('"level": 4', '"level": 3'))
    runs.train("run", *settings, "training.max_steps=5")
    ended = [1 - share for share in runs.column("run", "cut_off")]
    assert runs.column("run", "reward_pattern") == pytest.approx(ended) and max(ended) > 0

    write_jsonl(path, [{"prompt": [{"role": x, "content": "1"} for x in ("user", "assistant")], "level": 1}])
    with pytest.raises(InputError, match="line 1: the prompt ends with the assistant's turn"):
        runs.train("other", *settings)


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_a_stored_run_goes_on(runs, monkeypatch, scored, kind):
    shutil.copytree(FIXTURES / "v1", runs.folder / "v1")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "objectives-v2", runs.folder / "stored"))
    train(load_config(kind, "backend=torch"), progress=False)
    for key, values in json.loads((runs.folder / "stored" / "expected.json").read_text())[kind].items():
        assert runs.column(f"stored/{kind}", key) == pytest.approx(values, abs=1e-4)
    assert not scored


def test_dpo_of_ones_own_is_the_built_in_one_and_orpo_needs_no_reference(runs, scored):
    settings = overrides(runs, "dpo")
    own = [*settings, "objective={type: custom, takes: pairs, loss: 'objective_runs:own_dpo'}"]
    runs.train("built in", *settings)
    runs.train("own", *own)
    assert runs.column("own") == pytest.approx(runs.column("built in"), abs=1e-6)
    runs.train("orpo", *own, "objective.loss=objective_runs:orpo", "objective.args.beta=0.2", stop_at=1)
    # A model that knows nothing gives each byte 1 / 256, and both replies the same odds.
    assert runs.column("orpo") == [pytest.approx(math.log(256) + 0.2 * math.log(2), abs=0.1)]
    assert scored == [12, 12]


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("loss: 'objective_runs:orpo'", "needs an argument `chosen`. For that, set `objective.takes: pairs`"),
        ("loss: 'objective_runs:takes_a_mean'", r"an array of shape \(\) as its loss, .* take no mean"),
        ("loss: 'objective_runs:takes_a_mean', args: {beta: 1}", "`objective.args` has `beta`"),
        ("loss: 'objective_runs:takes_a_mean', reference: other", "`objective.reference` has no effect"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(runs, objective, message):
    with pytest.raises(InputError, match=message):
        runs.train("run", f"objective={{type: custom, {objective}}}")


def test_a_teacher_with_other_ids_or_other_weights_is_refused(runs):
    settings = overrides(runs, "distill")
    runs.train("run", *settings, stop_at=1)
    moved = (runs.folder / "teacher").rename(runs.folder / "moved")
    runs.train("run", *settings, f"objective.teacher={moved}", stop_at=2)
    runs.train("other", "data.seq_len=24", stop_at=1)
    before = snapshot(runs.folder / "run")
    with pytest.raises(InputError, match=r"are not those of the teacher .* `objective.teacher`"):
        runs.train("run", *settings, f"objective.teacher={runs.folder / 'other'}")
    assert snapshot(runs.folder / "run") == before
    with pytest.raises(
        InputError, match=r"`objective.teacher`: .* has 24 positions, but `data.seq_len` is 32"
    ):
        runs.train("long", *settings, f"objective.teacher={moved}", "data.seq_len=32")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"failed on .*prompts.jsonl, line 5, whose answer .*KeyError: 'unit'"),
        ("nan", r"returned nan for .*prompts.jsonl, line 5"),
        ("short", r"returned a list of 3 for 4 answers, from .*prompts.jsonl, line 5"),
    ],
)
def test_a_faulty_reward_names_its_record_and_loses_no_step(runs, monkeypatch, fault, message):
    settings = overrides(runs, "grpo", "objective.rewards=objective_runs:faulty", "training.batch_size=2")
    settings += ["training.max_steps=5"]
    monkeypatch.setattr(objective_runs.faulty, "fault", fault, raising=False)
    with pytest.raises(InputError, match=f"The reward `objective_runs:faulty` {message}.* saved at step"):
        runs.train("run", *settings)
    assert runs.saved("run") == [len(runs.rows("run"))]
    objective_runs.faulty.fault = None
    runs.train("run", *settings)
    runs.train("whole", *settings)
    runs.assert_identical("run", "whole", 5)


def test_groups_without_a_signal_are_not_computed_and_none_does_not_count(runs, monkeypatch):
    seen, batches = [], ReplyBatcher.batches
    monkeypatch.setattr(ReplyBatcher, "batches", lambda *both: seen.append(len(both[1])) or batches(*both))
    rewards = "[objective_runs:only_odd_levels, {function: 'objective_runs:constant', weight: 2}]"
    settings = overrides(runs, "grpo", f"objective.rewards={rewards}", "training.batch_size=9")
    runs.train("run", *settings, "objective.max_tokens=16", "objective.num_generations=8", stop_at=1)
    [row] = runs.rows("run")
    assert (seen, row["no_signal"]) == ([4], pytest.approx(5 / 9))
    assert row["reward"] == pytest.approx(2 + row["reward_only_odd_levels"] * 4 / 9)
    best, worst = read_rows(runs.folder / "run", SAMPLES)
    assert best["reward"] == 2 + len(best["completion"]) > worst["reward"] == 2 + len(worst["completion"])

    runs.train("flat", *settings, "objective.rewards=objective_runs:constant", stop_at=1)
    assert [(row["grad_norm"], row["skipped_steps"]) for row in runs.rows("flat")] == [(0, 0)]


def test_an_adapter_stands_in_for_its_reference_with_the_same_numbers(runs):
    settings = overrides(runs, "grpo", *with_base(runs, "model.lora.rank=2"), "objective.beta=0.5")
    runs.train("named", *settings, f"objective.reference={runs.folder / 'base'}")
    runs.train("swapped", *settings, stop_at=2)
    runs.train("swapped", *settings)
    runs.assert_close("swapped", "named", 1e-5)
    assert runs.column("swapped", "kl")[-1] > 1e-5


def test_records_in_memory_and_built_in_rewards_with_named_columns(runs):
    records = [{"q": f"{a}+1=", "sum": a + 1} for a in range(6)]
    rewards = r"objective.rewards=[last_number, {pattern: '\d', name: digit, weight: 0.5}]"
    settings = overrides(runs, "grpo", rewards, "data.prompt_field=q", "data.response_field=sum")
    settings += ["data.train=null", "objective.max_tokens=20", "objective.stop=[]"]
    config = runs.config("run", *settings, "evaluation.score_at_start=true")
    result = train(config, train_data=records, validation_data=records[:2], progress=False)
    first, row, *_, last = runs.rows("run")
    assert row["reward"] == pytest.approx(row["reward_last_number"] + row["reward_digit"] / 2)
    assert row["reward_digit"] > 0 and (first["step"], first["eval_completion_length"]) == (0, 20)
    assert result.best_metric == last["eval_reward"]

    path = write_jsonl(runs.folder / "a.jsonl", [*records, {"q": "2+2=", "sum": "four"}])
    with pytest.raises(InputError, match=r"a.jsonl, line 7: the right answer, 'four', has no number"):
        runs.train("other", *settings, f"data.train={path}")
    with pytest.raises(InputError, match=r"7 of the 7 prompts .* leave no room for `objective.max_tokens`"):
        runs.train("other", *settings, f"data.train={path}", "objective.max_tokens=22")


@pytest.mark.parametrize("kind", ["grpo", "custom"])
def test_opening_a_run_imports_neither_its_rewards_nor_its_loss(runs, monkeypatch, kind):
    monkeypatch.chdir(runs.folder)
    monkeypatch.syspath_prepend(runs.folder)
    (code := runs.folder / f"their_{kind}.py").write_text("from objective_runs import low_bytes, orpo\n")
    settings = overrides(runs, "grpo", "objective.rewards=their_grpo:low_bytes", "data.prompt_field=prompt")
    if kind == "custom":
        settings = overrides(runs, "dpo", "objective={type: custom, takes: pairs, loss: 'their_custom:orpo'}")
    runs.train("run", *settings, stop_at=1)
    monkeypatch.delitem(sys.modules, code.stem)
    code.write_text("raise SystemExit('imported')")

    folder = runs.folder / "run"
    assert evaluate(folder, runs.text)["loss"] > 0 and generate(folder, "the", max_tokens=2) is not None
    json.dumps(describe_data(load_config(folder), progress=False).facts)
    pairs = f"data.train={write_pairs(runs.folder / 'pairs.jsonl')}"
    runs.train("branch", pairs, "objective.type=dpo", "data.seq_len=24", f"checkpoint.branch_from={folder}")
    stored, refusal = folder / "config.yaml", f"names code, .*their_{kind}.* pass `--trust-code`"
    with pytest.raises(InputError, match=refusal):
        train(load_config(folder))
    stored.write_text(stored.read_text().split("\n", 2)[2])  # Without the header that marks it
    with pytest.raises(InputError, match=refusal):
        train(load_config(stored))
    with pytest.raises(SystemExit, match="imported"):
        train(load_config(stored), trust_code=True)


def test_a_runs_folder_needs_trust_for_a_tasks_metric(runs):
    path, metric = write_prompts(runs.folder / "task.jsonl", 2), "objective_runs:constant"
    task = f"evaluation.tasks={{name: own, path: {path}, metric: '{metric}', max_tokens: 2}}"
    runs.train("run", task, "data.seq_len=24", stop_at=1)
    with pytest.raises(InputError, match=f"names code, `{metric}`, .* pass `--trust-code`"):
        train(load_config(runs.folder / "run"))
    assert train(load_config(runs.folder / "run"), stop_at=2, progress=False, trust_code=True).step == 2


@pytest.mark.parametrize("command", [train, dry_run, describe_data])
def test_choosing_the_row_length_does_not_tokenize_the_prompts_again(runs, monkeypatch, command):
    encoded, encode = [], Prompter.encode
    monkeypatch.setattr(Prompter, "encode", lambda self, text: encoded.append(text) or encode(self, text))
    config = runs.config("run", *overrides(runs, "grpo", "training.max_steps=1"))
    unset = config.data.model_dump(include=config.data.model_fields_set - {"seq_len"})
    command(config.model_copy(update={"data": type(config.data)(**unset)}))
    assert encoded == [f"{word}?" for word in objective_runs.WORDS]
