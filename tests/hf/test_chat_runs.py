"""Runs on chats: what they then generate and score, and those that an earlier release paused."""

import json
import logging
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from documents import write_jsonl
from support import FIXTURES, cli, snapshot, write_text
from toy_tokenizer import MARKERS, NO_END_OF_TURN, PLAIN, byte_pairs
from unified_trainer import InputError, load_config, train
from unified_trainer.generation.batching import BatchGenerator
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate

pytestmark = pytest.mark.skipif(not find_spec("mlx"), reason="needs the mlx extra")
ASKED, ANSWERED = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
OPENS_THINKING = PLAIN.replace("assistant\n", "assistant\n<think>\n")
CONFIG = """\
backend: mlx
output_dir: run
data: {train: chats.jsonl, tokenizer: toy}
optimizer: {learning_rate: 1e-2, warmup_steps: 0}
training: {max_steps: 1, batch_size: 1, jit_compile: false}
"""
SIZES = "model={layers: 1, width: 16, heads: 2, context_length: 64}"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(CONFIG)


def trained(template, record, *overrides, stop_at=None):
    byte_pairs(template=template, extra=MARKERS).save_pretrained("toy")
    write_jsonl(Path("chats.jsonl"), [record])
    train(load_config("run.yaml", SIZES, *overrides), stop_at=stop_at, progress=False)
    export(Path("run"), Path("out"), format="hf")


@pytest.fixture
def prompts(monkeypatch):
    """A function that gives the text that `generate` shows to the run and to its export."""
    real, seen = BatchGenerator.stream, []

    def watching(generator, requests):
        [request] = requests
        seen.append(byte_pairs(extra=MARKERS).decode(request.prompt))
        return real(generator, [request])

    def both(prompt, **options):
        seen.clear()
        for model in ("run", "out"):
            generate(Path(model), prompt, max_tokens=1, temperature=0, backend="mlx", **options)
        return list(seen)

    monkeypatch.setattr(BatchGenerator, "stream", watching)
    return both


def test_a_model_learns_to_stop_under_a_template_with_no_end_of_turn():
    trained(NO_END_OF_TURN, {"messages": [ASKED, ANSWERED]}, "training.max_steps=80")
    assert "".join(generate(Path("run"), "Tide?", max_tokens=20, temperature=0)) == "Low."
    stops = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained("out").convert_ids_to_tokens(stops) == ["</s>", "<|user|>"]


@pytest.mark.parametrize(("reply", "end"), [("Low.", ""), ("<think>\nMoon</think>Low.", "<think>\n")])
def test_every_tool_asks_with_the_prompt_that_training_showed(prompts, reply, end):
    trained(
        OPENS_THINKING,
        {"messages": [ASKED, ANSWERED | {"content": reply}]},
        "training.max_steps=2",
        stop_at=1,
    )
    expected = f"<open>user\nTide?<close><open>assistant\n{end}"
    assert prompts("Tide?") == [expected] * 2
    exported = AutoTokenizer.from_pretrained("out")
    assert exported.apply_chat_template([ASKED], add_generation_prompt=True, tokenize=False) == expected
    shutil.rmtree("toy")  # So the run goes on with its own copy, whose template has that prompt.
    assert train(load_config("run.yaml", SIZES, "training.max_steps=2"), progress=False).finished
    assert prompts("Tide?") == [expected] * 2


def test_generate_fills_the_prompt_template_and_sets_the_templates_variables(prompts):
    named = (
        "data.prompt_template=Q: {q}!",
        "data.response_field=a",
        "data.chat_template_kwargs={mood: calm}",
    )
    trained("{{ mood }}" + PLAIN, {"q": "Tide?", "a": "Low."}, *named)
    assert (
        prompts("Tide?") == prompts("Q: Tide?!") == ["calm<open>user\nQ: Tide?!<close><open>assistant\n"] * 2
    )


def test_generate_has_the_system_prompt_that_all_examples_had(prompts):
    trained(PLAIN, {"system": "In French.", "messages": [ASKED, ANSWERED]})
    asked = "<open>user\nTide?<close><open>assistant\n"
    assert prompts("Tide?") == [f"<open>system\nIn French.<close>{asked}"] * 2
    assert prompts("Tide?", system="") == [asked] * 2


@pytest.mark.parametrize(
    ("template", "record", "settings"),
    [
        (OPENS_THINKING, {"system": "In French.", "messages": [ASKED, ANSWERED]}, []),
        (
            NO_END_OF_TURN,
            {"q": "Tide?", "a": "Low."},
            ["data.prompt_template=Q: {q}!", "data.response_field=a"],
        ),
        (PLAIN, {"text": "Low tide."}, []),
    ],
)
def test_a_runs_samples_are_asked_and_ended_as_generate_does(monkeypatch, template, record, settings):
    real, seen = BatchGenerator.stream, []

    def watching(generator, requests):
        [request] = requests
        seen.append((request.prompt, request.ending, generator.context, generator.draw))
        return real(generator, [request])

    monkeypatch.setattr(BatchGenerator, "stream", watching)
    trained(template, record, *settings, "evaluation.samples=Tide?", "evaluation.sample_tokens=1")
    generate(Path("run"), "Tide?", max_tokens=1, temperature=0)
    assert seen == [seen[-1]] * 3


def test_a_space_that_belongs_to_the_replys_first_token_is_no_part_of_the_prompt(prompts):
    named = "data.prompt_template=Q: {q} A: ", "data.response_field=a", "data.chat_template=none"
    trained(None, {"q": "Tide?", "a": "a tide"}, *named)
    [[(shown, _), *_], *_] = describe_data(load_config("run")).samples[0]
    assert prompts("Tide?") == [shown] * 2 == ["Q: Tide? A:"] * 2


def test_an_exports_prompting_file_of_version_1_is_read(prompts):
    trained("{{ mood }} {{ strftime_now('%F') }}" + PLAIN, {"messages": [ASKED, ANSWERED]})
    shutil.copy(FIXTURES / "prompting-v1" / "prompting.json", "out")
    assert prompts("Tide?")[1] == "calm 2026-03-04<open>user\nQ: Tide?!<close><open>assistant\n"


def test_an_export_shows_the_tools_that_training_gave_to_a_chatml_template():
    template, tools = PLAIN.replace("<open>", "<|im_start|>"), [{"name": "tide"}]
    trained(template, {"messages": [ASKED, ANSWERED], "tools": tools}, "model.context_length=256")
    exported = AutoTokenizer.from_pretrained("out")
    assert '<tools>\n{"name": "tide"}' in exported.apply_chat_template([ASKED], tools, tokenize=False)
    assert exported.apply_chat_template([ASKED], tokenize=False) == "<|im_start|>user\nTide?<close>"


def test_a_tokenizer_may_have_an_id_that_the_model_lacks_unless_the_data_uses_it():
    trained(PLAIN, {"messages": [ASKED, ANSWERED]})
    tokenizer = AutoTokenizer.from_pretrained("out")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.save_pretrained("out")
    tuning = ("run.yaml", "model.pretrained=out", "data.tokenizer=out", "output_dir=tuned")
    assert train(load_config(*tuning), progress=False).finished
    for model in ("out", "tuned"):
        assert isinstance(generate(Path(model), "Tide?", max_tokens=1, temperature=0, backend="mlx"), str)
        with pytest.raises(InputError, match="The prompt has '<image>', which the model lacks"):
            generate(Path(model), "<image>", max_tokens=1, temperature=0)
    write_jsonl(Path("chats.jsonl"), [{"prompt": one, "completion": "Low."} for one in ("Tide?", "<image>")])
    with pytest.raises(InputError, match=r"chats\.jsonl, line 2 has the token '<image>'"):
        train(load_config(*tuning, "output_dir=other"), progress=False)


def test_a_run_and_its_export_are_scored_in_the_same_windows(caplog):
    trained(PLAIN, {"messages": [ASKED, ANSWERED]}, "data.seq_len=32")
    text = write_text(Path("held-out.txt"), 900)
    with caplog.at_level(logging.INFO, "unified_trainer"):
        of_run, of_export = (evaluate(Path(model), text, backend="mlx") for model in ("run", "out"))
    assert of_run == pytest.approx(of_export, rel=1e-6)
    assert caplog.text.count("windows of 64 tokens") == 2
    assert evaluate(Path("run"), text, seq_len=32)["loss"] != pytest.approx(of_run["loss"], rel=1e-6)


@pytest.mark.parametrize("config", ["chats.yaml", "chats/config.yaml"])
def test_a_paused_run_whose_data_was_read_rightly_goes_on_with_its_rows(config):
    shutil.copytree(FIXTURES / "chats-v1", ".", dirs_exist_ok=True)
    train(load_config(config), progress=False)
    losses = [json.loads(line)["loss"] for line in Path("chats/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(list(map(float, Path("losses.txt").read_text().split())), rel=1e-5)


def test_a_paused_run_whose_data_lost_content_says_so_and_still_branches():
    shutil.copytree(FIXTURES / "chats-v1", ".", dirs_exist_ok=True)
    before = snapshot(Path("alpaca/checkpoint-2"))
    done = cli("train", "alpaca.yaml")
    assert done.returncode == 2
    assert "4 with `input` joined to the prompt" in done.stderr and "checkpoint.branch_from" in done.stderr
    assert evaluate(Path("alpaca"), Path("alpaca.jsonl"))["tokens"] == len("yellowgreenwhiteblack")
    export(Path("alpaca"), Path("out"), format="hf")
    branch = load_config("alpaca.yaml", "output_dir=branch", "checkpoint.branch_from=alpaca")
    assert train(branch, progress=False).step == 4
    assert snapshot(Path("alpaca/checkpoint-2")) == before


def test_the_text_column_that_an_earlier_release_stored_unasked_is_not_taken_for_a_choice():
    shutil.copytree(FIXTURES / "chats-v1", ".", dirs_exist_ok=True)
    assert "content_field: text" in Path("alpaca/config.yaml").read_text()
    assert load_config("alpaca").data.content_field is None
    assert load_config("alpaca", "data.content_field=text").data.content_field == "text"
