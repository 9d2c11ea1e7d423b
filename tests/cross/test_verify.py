"""`export --verify` passes a right export and catches a planted fault, and rounding is measured."""

import json
import re
import shutil

import pytest
import torch

pytest.importorskip("peft")
pytest.importorskip("mlx_lm")

from bases import FineTunes, edit_json, in_transformers, save_published
from golden import WEIGHTS_FILE
from support import snapshot, write_text
from toy_tokenizer import byte_pairs
from unified_trainer.jobs.export import cost as export_cost
from unified_trainer.jobs.export import engines as export_engines
from unified_trainer.jobs.export.export import export
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.memory import Limit
from verified import LORA, OTHER_TEMPLATE, RIGHT, WRONG, verified

CONSUMERS = {"hf": ["Transformers", "mlx-lm"], "peft": ["PEFT"], "mlx": ["mlx-lm"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    tunes = FineTunes(tmp_path_factory.mktemp("verify"), text, "torch")
    base, held_out = save_published("llama", tunes.folder / "base"), write_text(tunes.folder / "held.txt", 40)
    tunes.train("run", f"model.pretrained={base}", LORA, f"data.validation={held_out}", "data.seq_len=32")
    return tunes.folder / "run"


def said(model, out, **options):
    lines = []
    export(model, out, say=lines.append, **options)
    return "\n".join(lines[1:])


def losses(text):
    return tuple(map(float, re.search(r"from (\d+\.\d+) to (\d+\.\d+)", text).groups()))


@pytest.mark.parametrize(("format", "dtype"), [("hf", "auto"), ("peft", "bf16"), ("mlx", "fp16")])
def test_a_right_export_passes_and_is_checked_again_without_a_write(run, tmp_path, format, dtype):
    report = verified(run, tmp_path / "out", format=format, dtype=dtype)
    assert report.error is None, report.text
    assert [report.row(name) for name in CONSUMERS[format]] == [RIGHT] * len(CONSUMERS[format])
    assert ("the loss on" in report.text) == (dtype != "auto")
    before = snapshot(tmp_path)
    again = verified(run, tmp_path / "out")
    assert (again.error, again.lines[1:]) == (None, report.lines[1:])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("format", CONSUMERS)
def test_a_planted_fault_is_caught_in_each_consumer(run, tmp_path, format, fault):
    export(run, out := tmp_path / "out", format=format, dtype="bf16" if fault == "rotary base" else "auto")
    model = out
    if format != "hf":  # The run's own base stays right.
        model = shutil.copytree(run.parent / "base", tmp_path / "base")
        key = "base_model_name_or_path" if format == "peft" else "model"
        edit_json(out / "adapter_config.json", **{key: str(model)})
    files = model if format == "mlx" else out
    if fault == "template":
        edit_json(files / "tokenizer_config.json", chat_template=OTHER_TEMPLATE)
    elif fault == "rotary base":
        edit_json(model / "config.json", rope_theta=110)
    else:
        edit_json(files / "generation_config.json", eos_token_id=3)
    report = verified(run, out)
    assert [report.row(name) for name in CONSUMERS[format]] == [WRONG[fault]] * len(CONSUMERS[format])
    assert report.error.endswith(f"in {' and '.join(CONSUMERS[format])}.")


def test_an_export_of_other_weights_fails_and_stays(run, tmp_path):
    export(run.parent / "base", tmp_path / "out")
    report = verified(run, tmp_path / "out")
    assert report.error and report.row("Transformers") == ["same", "DIFFER", "same"]
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_window_that_only_a_long_text_shows_is_caught(bases, tmp_path):
    model = bases.copy("mistral", tmp_path / "model", sliding_window=400, max_position_embeddings=1000)
    export(model, tmp_path / "out")
    edit_json(tmp_path / "out" / "config.json", sliding_window=None)
    assert verified(model, tmp_path / "out").row("Transformers") == ["same", "DIFFER", "same"]


def test_the_runs_template_variables_reach_each_consumer(bases, tunes):
    (template := tunes.folder / "chat.jinja").write_text("{{ mood }}" + OTHER_TEMPLATE)
    chat = f"data.chat_template={template}", "data.chat_template_kwargs={mood: calm}"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "loom"}]
    (tunes.folder / "chats.jsonl").write_text(4 * f"{json.dumps({'messages': turns})}\n")
    data = f"data.train={tunes.folder / 'chats.jsonl'}", "data.seq_len=48"
    tunes.train("run", f"model.pretrained={bases['qwen2']}", *chat, *data, stop_at=1)
    report = verified(tunes.folder / "run", tunes.folder / "out")
    assert report.error is None and '{"mood": "calm"}' in report.text


def test_a_model_without_a_template_is_checked_on_plain_text(runs):
    runs.train("run", "backend=torch", stop_at=1)
    report = verified(runs.folder / "run", runs.folder / "out")
    assert report.error is None and "Text ids" in report.text


def test_what_mlx_lm_reads_otherwise_or_not_at_all_is_told_apart(bases, tmp_path):
    scaled = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
    model = bases.copy("qwen3-moe", tmp_path / "scaled", rope_parameters=scaled)
    report = verified(model, tmp_path / "experts")
    assert [report.row(name) for name in CONSUMERS["hf"]] == [RIGHT, WRONG["rotary base"]]
    report = verified(bases["gpt-oss"], tmp_path / "gpt-oss")
    assert report.error is None and re.search("mlx-lm +cannot load this family", report.text)
    (tmp_path / "gpt-oss" / "config.json").write_text((model / "config.json").read_text())
    assert verified(bases["gpt-oss"], tmp_path / "gpt-oss").row("Transformers") == ["FAILS"]


def test_a_check_that_could_prove_nothing_writes_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"needs llama.cpp \(missing: llama-results"):
        export(run, tmp_path / "out" / "model.gguf", verify=True)
    with pytest.raises(InputError, match=r"reads only \.pth files"):
        export(WEIGHTS_FILE, tmp_path / "model.safetensors", format="rwkv", verify=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("out", {"format": "gguf"}, r"ends in \.gguf\. Name .*model\.gguf"),
        ("out", {"dtype": "Q8_0"}, "a type of llama.cpp"),
        ("out.gguf", {"dtype": "q4_k_n"}, "Did you mean `q4_k_"),
        ("out.gguf", {"dtype": "Q4_K_M"}, "needs `llama-quantize`"),
        ("out.gguf", {"dtype": "q8_0", "adapter": True}, "an adapter is never quantized"),
        ("out", {"adapter": True}, "`--format hf` is a whole model"),
    ],
)
def test_options_that_do_not_go_together_are_refused(run, tmp_path, monkeypatch, name, options, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=words):
        export(run, tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


def test_an_out_that_is_no_such_export_is_not_verified(run, tmp_path):
    with pytest.raises(InputError, match="was not trained with LoRA"):
        export(run.parent / "base", tmp_path / "out.gguf", adapter=True)
    export(run, tmp_path / "out", format="peft")
    with pytest.raises(InputError, match="as an adapter in the format peft and the type fp32"):
        export(run, tmp_path / "out", dtype="bf16", verify=True)
    with pytest.raises(InputError, match="holds no export"):
        export(run, tmp_path, verify=True)


def test_a_modelfile_never_replaces_a_file(run, tmp_path):
    for name in ("Modelfile", "a.Modelfile"):
        (tmp_path / name).write_text("mine")
    export(run, tmp_path / "a.gguf")
    assert "FROM ./a.gguf" in (tmp_path / "a.2.Modelfile").read_text()
    assert (tmp_path / "Modelfile").read_text() == (tmp_path / "a.Modelfile").read_text() == "mine"


def test_the_cost_is_transformers_loss_on_the_held_out_text(run, tmp_path):
    ids = torch.tensor([[*byte_pairs().encode((run.parent / "held.txt").read_text()), 1]])
    assert said(run, tmp_path / "exact") == ""
    text = said(run, tmp_path / "half", dtype="bf16")
    expected = [in_transformers(tmp_path / name)(ids, labels=ids).loss.item() for name in ("exact", "half")]
    assert f"on {ids.numel() - 1} held-out tokens" in text and abs(expected[0] - expected[1]) > 3e-4
    assert losses(text) == pytest.approx(expected, abs=1e-4)


def test_an_adapter_alone_says_what_its_other_base_costs(run, tunes):
    start = f"model.pretrained={run.parent / 'base'}", LORA, "data.validation_fraction=0.2"
    tunes.train("run", *start, "model.quantization={bits: 4, group_size: 32}")
    report = verified(tunes.folder / "run", tunes.folder / "alone", format="peft", adapter=True)
    assert report.error is None and "a base that is not rounded as it was in training" in report.text
    before, after = losses(report.text)
    assert before == pytest.approx(tunes.column("run", "eval_loss")[-1], abs=1e-4) != after
    report = verified(tunes.folder / "run", tunes.folder / "with-base", format="peft")
    assert report.error is None and "the loss" not in report.text


def test_an_export_outlives_what_keeps_its_cost_from_being_measured(run, tunes, monkeypatch):
    held_out = write_text(tunes.folder / "held.txt", 2000)
    tunes.train("run", f"model.pretrained={run.parent / 'base'}", f"data.validation={held_out}", stop_at=1)
    monkeypatch.setattr(export_cost, "POSITIONS", 40)
    assert "on 48 held-out tokens" in said(tunes.folder / "run", tunes.folder / "bounded", dtype="fp16")
    held_out.unlink()
    text = said(tunes.folder / "run", tunes.folder / "moved", dtype="fp16")
    assert re.search(r"built-in text stands in.*held\.txt.*\n.*tokens of that text", text)
    assert "is not a run" in said(run.parent / "base", tunes.folder / "copy", dtype="fp16")
    monkeypatch.setattr(export_engines, "machine_limit", lambda: Limit(1000))
    assert "not measured: it needs about 1 MiB of memory" in said(run, tunes.folder / "large", dtype="bf16")
    assert (tunes.folder / "large" / "model.safetensors").exists()
