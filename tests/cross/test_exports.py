"""An export computes what its run does, and keeps the files of its base."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

peft = pytest.importorskip("peft")

from bases import IDS, edit_json, enliven, in_transformers, our_logits, save_published, their_logits
from support import FIXTURES
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer.jobs.export.export import export
from unified_trainer.utils.errors import InputError, RunError

CLOSE = {"rtol": 0, "atol": 1e-4}
LORA, LIBRARY = "model.lora={rank: 2}", "model.type=transformers"
OWN_TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }}</s>{% endfor %}"
TEMPLATES = {"default": CHATML, "tool_use": "tools!" + CHATML, "rag": "documents!" + CHATML}


@pytest.fixture
def base(tmp_path):
    return save_published("llama", tmp_path / "base")


def settings_of(folder, name="config.json"):
    return json.loads((folder / name).read_bytes())


def small_files(folder):
    """All but the weights, the card and `config.json`."""
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and not file.name.startswith(("model", "adapter", "README", "config.json"))
    }


def tensors_of(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def exported(tunes, name="run", **options):
    out = tunes.folder / f"{name}.{options.setdefault('format', 'hf')}"
    export(tunes.folder / name, out, **options)
    return out


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("mode", [[], [LORA]], ids=["full", "lora"])
def test_by_default_an_export_is_exact_and_has_the_files_of_its_base(tunes, kind, mode):
    base = save_published(kind, tunes.folder / "base")
    settings, files, names = settings_of(base), small_files(base), tensors_of(base).keys()
    start = [f"model.pretrained={base}", *mode, *[LIBRARY] * (kind != "llama")]
    tunes.train("run", *start, stop_at=1)
    if not mode:
        shutil.rmtree(base)
    tunes.train("run", *start, stop_at=2)
    out, logits = exported(tunes), our_logits(tunes.folder / "run")
    assert_allclose(their_logits(AutoModelForCausalLM.from_pretrained(out)), logits, **CLOSE)
    assert settings_of(out) == settings | {"torch_dtype": "float32"}
    assert small_files(out) == files
    assert tensors_of(out).keys() == names
    if mode:
        assert small_files(exported(tunes, format="peft")) == files

    mlx_lm = pytest.importorskip("mlx_lm")
    import mlx.core as mx

    assert_allclose(np.array(mlx_lm.load(str(out))[0](mx.array(IDS))), logits, **CLOSE)


def test_an_adapter_on_a_run_has_the_first_files_and_brings_its_base(base, tunes):
    settings, files = settings_of(base), small_files(base)
    tunes.train("first", f"model.pretrained={base}", stop_at=1)
    shutil.rmtree(base)
    tunes.train("run", f"model.pretrained={tunes.folder / 'first'}", LORA, stop_at=2)
    out, adapter, logits = exported(tunes), exported(tunes, format="peft"), our_logits(tunes.folder / "run")
    assert (settings_of(out), small_files(out)) == (settings | {"torch_dtype": "float32"}, files)
    shutil.rmtree(tunes.folder / "first")
    assert_allclose(their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), logits, **CLOSE)
    assert_allclose(our_logits(adapter.rename(tunes.folder / "moved")), logits, **CLOSE)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", "model.rope_theta=7"),
        ("llama", "model.rope_scaling=null"),
        ("qwen2", "model.rope_scaling={type: linear, factor: 2}"),
        ("mistral", "model.sliding_window=9"),
    ],
)
def test_a_setting_that_the_run_changed_is_changed(bases, tunes, name, change):
    tunes.train("run", f"model.pretrained={bases[name]}", change, stop_at=1)
    out = exported(tunes)
    assert settings_of(out).keys() >= settings_of(bases[name]).keys()
    assert_allclose(their_logits(in_transformers(out)), our_logits(tunes.folder / "run"), **CLOSE)


def test_a_model_that_is_only_copied_is_not_rounded_to_the_type_of_its_matrices(base, tmp_path):
    tensors = {name: one if one.ndim == 2 else one.float() * 1.003 for name, one in tensors_of(base).items()}
    save_file(tensors, base / "model.safetensors")
    export(base, tmp_path / "out", format="hf")
    torch.testing.assert_close(tensors_of(tmp_path / "out"), tensors, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("in_files", [True, False], ids=["files", "list"])
def test_all_templates_are_kept(base, tunes, in_files):
    byte_pairs(template=TEMPLATES).save_pretrained(base, save_jinja_files=in_files)
    files = small_files(base)
    tunes.train("run", f"model.pretrained={base}", stop_at=1)
    shutil.rmtree(base)
    checkpoint = tunes.train("run", f"model.pretrained={base}", stop_at=2).checkpoint
    for folder in (checkpoint, out := exported(tunes)):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES
    assert small_files(out) == files
    assert (out / "additional_chat_templates" / "tool_use.jinja").exists() == in_files


@pytest.mark.parametrize("in_files", [True, False], ids=["files", "list"])
def test_a_runs_own_template_replaces_all_others_everywhere(base, tunes, in_files):
    byte_pairs(template=TEMPLATES).save_pretrained(base, save_jinja_files=in_files)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    (file := tunes.folder / "own.jinja").write_text(OWN_TEMPLATE)
    tunes.train("run", f"model.pretrained={base}", f"data.chat_template={file}", stop_at=1)
    out = exported(tunes)
    assert AutoTokenizer.from_pretrained(out).chat_template == OWN_TEMPLATE
    assert not any(b"add_generation_prompt" in content for content in small_files(out).values())
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("choice", ["none", "chatml"])
def test_a_built_in_choice_of_template_is_exported(base, tunes, choice):
    byte_pairs(template=TEMPLATES).save_pretrained(base, save_jinja_files=False)
    tunes.train("run", f"model.pretrained={base}", LORA, f"data.chat_template={choice}", stop_at=1)
    for out in (exported(tunes), exported(tunes, format="peft")):
        template = AutoTokenizer.from_pretrained(out).chat_template
        assert template is None if choice == "none" else "<|im_start|>" in template


def test_a_processors_template_outlasts_a_resume(base, tunes):
    (base / "chat_template.json").write_text(json.dumps({"chat_template": OWN_TEMPLATE}))
    for stop_at in (1, 2):
        checkpoint = tunes.train("run", f"model.pretrained={base}", LIBRARY, stop_at=stop_at).checkpoint
    for folder in (checkpoint, exported(tunes)):
        assert settings_of(folder, "chat_template.json") == {"chat_template": OWN_TEMPLATE}


def test_a_tokenizer_with_an_id_beyond_the_embedding(tunes):
    base = save_published("llama", tunes.folder / "base", vocab_size=len(tokenizer := byte_pairs()))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    tunes.train("run", f"model.pretrained={base}", LORA, stop_at=2)
    out, adapter, ids = exported(tunes), exported(tunes, format="peft"), IDS % 256
    assert small_files(out) == small_files(adapter) == small_files(base)
    logits = our_logits(tunes.folder / "run", ids=ids)
    for model in (in_transformers(out), peft.PeftModel.from_pretrained(in_transformers(base), adapter)):
        assert_allclose(their_logits(model, ids), logits, **CLOSE)


@pytest.mark.parametrize("more", [[], [LIBRARY]], ids=["built-in", "transformers"])
def test_a_stop_that_was_trained_joins_the_bases_generation_settings(base, tunes, more):
    """Transformers loads a temperature without `do_sample`, but refuses to save one."""
    (base / "generation_config.json").write_text('{"eos_token_id": 1, "temperature": 0.6}')
    edit_json(base / "tokenizer_config.json", chat_template=CHATML.replace("</s>", "<fim_prefix>"))
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "loom"}]
    (data := tunes.folder / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    tunes.train(
        "run", f"model.pretrained={base}", f"data.train={data}", "data.seq_len=32", LORA, *more, stop_at=1
    )
    settings = settings_of(exported(tunes), "generation_config.json")
    assert (settings["eos_token_id"], settings["temperature"]) == ([1, 2], 0.6)


def test_a_tokenizer_that_only_its_config_json_names_opens_without_that(bases, tunes, runs):
    """So it is with GPT-2: an adapter has no `config.json`, and a new model has another."""
    base = bases.copy("gpt2", tunes.folder / "base")
    (base / "tokenizer_config.json").write_text('{"model_max_length": 64}')
    own = AutoTokenizer.from_pretrained(base)
    tunes.train("run", f"model.pretrained={base}", LORA, stop_at=1)
    runs.train("new", f"data.tokenizer={base}", "backend=torch", stop_at=1)
    for out in (exported(tunes), exported(tunes, format="peft"), exported(tunes, "new")):
        loaded = AutoTokenizer.from_pretrained(out)
        assert (type(loaded), loaded.eos_token_id) == (type(own), own.eos_token_id)
        assert loaded(" the red loom").input_ids == own(" the red loom").input_ids
    assert settings_of(out)["bos_token_id"] == own.bos_token_id


def test_a_tokenizer_that_replaced_the_bases_is_exported_in_its_place(base, tunes):
    (larger := byte_pairs()).add_tokens(["<new>"])
    larger.save_pretrained(tunes.folder / "larger")
    tunes.train("run", f"model.pretrained={base}", f"data.tokenizer={tunes.folder / 'larger'}", stop_at=1)
    out = exported(tunes)
    assert AutoTokenizer.from_pretrained(out).get_vocab() == larger.get_vocab()
    assert not (out / "vocab.json").exists()


def test_code_that_the_config_names_is_kept_though_it_was_never_run(base, tunes):
    (base / "own.py").write_text("raise SystemExit")
    tunes.train("plain", f"model.pretrained={base}", stop_at=1)
    edit_json(base / "config.json", auto_map={"AutoModel": "own.Model"})
    tunes.train("run", f"model.pretrained={base}", stop_at=1)
    assert [(exported(tunes, name) / "own.py").exists() for name in ("plain", "run")] == [False, True]


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """It has an image encoder, and a layer for multi-token prediction as the published ones do."""
    text = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model, folder = AutoModelForImageTextToText.from_config(config), tmp_path_factory.mktemp("qwen3_5")
    enliven(model.parameters())
    model.bfloat16().save_pretrained(folder)
    extra = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16()}
    save_file(tensors_of(folder) | extra, folder / "model.safetensors", {"format": "pt"})
    byte_pairs().save_pretrained(folder)
    edit_json(folder / "config.json", text_config=settings_of(folder)["text_config"] | {"dtype": "bfloat16"})
    return folder


def test_an_adapter_of_a_model_with_an_image_encoder_loads_as_the_docs_say(qwen3_5, tunes):
    tunes.train("run", f"model.pretrained={qwen3_5}", LIBRARY, LORA, stop_at=2)
    adapter, logits = exported(tunes, format="peft"), our_logits(tunes.folder / "run")
    whole = AutoModelForImageTextToText.from_pretrained(qwen3_5, dtype=torch.float32)
    assert np.abs(their_logits(whole) - logits).max() > 0.01
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32),
        peft.PeftModel.from_pretrained(whole, adapter),
    ):
        assert_allclose(their_logits(model), logits, **CLOSE)
        assert model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=1).shape == (1, 3)
    assert_allclose(our_logits(adapter), logits, **CLOSE)


@pytest.mark.parametrize("mode", [[], [LORA]], ids=["full", "lora"])
def test_tensors_that_transformers_does_not_load_are_kept(qwen3_5, tunes, mode):
    base = shutil.copytree(qwen3_5, tunes.folder / "base")
    tunes.train("run", f"model.pretrained={base}", LIBRARY, *mode, stop_at=1)
    if not mode:
        shutil.rmtree(base)
    tunes.train("run", f"model.pretrained={base}", LIBRARY, *mode, stop_at=2)
    out = exported(tunes)
    assert tensors_of(out).keys() == tensors_of(qwen3_5).keys()
    assert tensors_of(out)["mtp.fc.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert settings_of(out)["text_config"]["dtype"] == "float32"
    model = AutoModelForImageTextToText.from_pretrained(out)
    assert_allclose(their_logits(model), our_logits(tunes.folder / "run"), **CLOSE)


def test_the_card_has_the_base_the_settings_and_the_loss_but_nothing_private(base, tunes):
    edit_json(base / "config.json", base_model="loom/tiny")
    (data := tunes.folder / "a```<b>.txt").write_text(tunes.text.read_text())
    private = f"checkpoint.mirror={tunes.folder / 'secret'}", f"data.train={data}"
    held_out = "data.validation_fraction=0.2", "evaluation.eval_steps=2", "checkpoint.save_steps=2"
    tunes.train("run", f"model.pretrained={base}", LORA, *private, *held_out)
    export(tunes.folder / "run" / "checkpoint-4", tunes.folder / "out", format="peft")
    card = (tunes.folder / "out" / "README.md").read_text()
    assert YAML().load(card.split("---")[1])["base_model"] == "loom/tiny"
    assert f"{tunes.column('run', 'eval_loss')[1]:.4f} at step 4" in card
    prose, settings, _ = card.split("\n````")
    settings = YAML().load(settings.removeprefix("yaml"))
    assert (settings["model"]["lora"]["rank"], settings["optimizer"]["learning_rate"]) == (2, 1e-2)
    assert settings["data"]["train"] == [data.name]
    assert "<b>" not in prose and "secret" not in card and tunes.folder.name not in card


def test_a_base_model_key_that_is_no_hub_name_stays_out_of_the_card(base, tmp_path):
    edit_json(base / "config.json", base_model="/home/someone/model")
    export(base, tmp_path / "out", format="hf")
    assert "someone" not in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        (float("nan"), "auto", "not finite, in model.norm.weight"),
        (float("inf"), "bf16", "not finite"),
        (1e5, "fp16", "too large for fp16"),
        (3.4e38, "bf16", "too large for bf16"),
    ],
)
def test_weights_that_are_not_finite_are_refused(tmp_path, kind, value, dtype, cause):
    base = save_published(kind, tmp_path / "base")
    tensors = {name: one.float() for name, one in tensors_of(base).items()}
    tensors["model.norm.weight"][0] = value
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=cause):
        export(base, tmp_path / "exports" / "out", format="hf", dtype=dtype)
    assert list(tmp_path.iterdir()) == [base]


def test_the_disk_is_checked_and_the_size_is_printed(tmp_path, monkeypatch, caplog):
    config = AutoConfig.for_model("gpt2", n_layer=1, n_embd=32, n_head=1, n_positions=8)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    assert 6 * 2**20 < (tmp_path / "base" / "model.safetensors").stat().st_size < 7 * 2**20
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (2**30, 2**30 - 5 * 2**20, 5 * 2**20))
    with pytest.raises(RunError, match=r"needs 7 MiB in fp32, but .* has 5 MiB free.*`--dtype bf16` takes 4"):
        export(tmp_path / "base", tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()
    monkeypatch.undo()
    with caplog.at_level(logging.INFO, "unified_trainer"):
        export(tmp_path / "base", tmp_path / "out", format="hf")
    assert "Writing 7 MiB in fp32. `--dtype bf16` takes 4 MiB" in caplog.text


@pytest.mark.parametrize(("name", "finds_base"), [("lora", True), ("full", True), ("full", False)])
def test_a_run_without_source_files_takes_those_of_its_base_if_it_can(
    tmp_path, monkeypatch, name, finds_base
):
    stored, out = FIXTURES / "tuned-v1", tmp_path / "out"
    monkeypatch.chdir(stored if finds_base else tmp_path)
    export(stored / name, out, format="hf")
    assert_allclose(their_logits(in_transformers(out)), our_logits(stored / name), **CLOSE)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.extra_special_tokens) == (CHATML, ["<s>", "</s>"])
    assert "extra_special_tokens" not in settings_of(out, "tokenizer_config.json")
    if finds_base:
        assert small_files(out) == small_files(stored / "base")
        assert settings_of(out) == settings_of(stored / "base") | {"torch_dtype": "float32"}
