"""Models that Transformers saved: what we compute from them, what we refuse, and what we write back."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from bases import BASES, IDS, in_transformers, our_logits, their_logits
from decoding import decoded_logits
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import RunConfig, load_weights
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.jobs.resolve.config import resolved
from unified_trainer.model_io.loading import open_model
from unified_trainer.utils.errors import InputError

CLOSE = {"rtol": 0, "atol": 1e-4}
"""A tenth of what is promised. These logits are of the order of 1."""


@pytest.mark.parametrize("name", BASES)
def test_logits_are_those_of_transformers(bases, backend, name):
    """The second part goes through the cache, past Mistral's window."""
    engine = load_engine(open_model(bases[name]), backend, ema=False)
    expected = their_logits(in_transformers(bases[name]))
    assert_allclose(engine.logits(IDS), expected, **CLOSE)
    assert_allclose(decoded_logits(engine, IDS, 12), expected[:, 12:], **CLOSE)


def test_a_greedy_reply_is_that_of_transformers(bases, backend):
    tokenizer, asked = AutoTokenizer.from_pretrained(bases["mistral"]), [{"role": "user", "content": "red"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    unused = list(range(len(tokenizer), 320))
    ids = in_transformers(bases["mistral"]).generate(**prompt, max_new_tokens=12, suppress_tokens=unused)
    expected = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    assert len(expected) > 5
    assert (
        "".join(generate(bases["mistral"], "red", max_tokens=12, temperature=0, backend=backend)) == expected
    )


@pytest.mark.parametrize("name", BASES)
def test_an_export_is_its_base_again(bases, name, tmp_path, monkeypatch):
    monkeypatch.setattr("unified_trainer_hf.export.SHARD_BYTES", 30_000)
    export(bases[name], tmp_path, format="hf")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    tensors = [tensor for file in tmp_path.glob("*.safetensors") for tensor in load_file(file).values()]
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors)  # Without headers
    exported, base = AutoModelForCausalLM.from_pretrained(tmp_path), in_transformers(bases[name])
    assert (type(exported), exported.dtype) == (type(base), BASES[name][1])
    assert np.array_equal(their_logits(in_transformers(tmp_path)), their_logits(base))
    assert exported.generation_config.eos_token_id == (1 if name == "gpt2" else [1, 4])
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == CHATML


def test_a_whole_model_trains_on_and_needs_its_base_no_more(bases, tunes, tmp_path):
    base = bases.copy("qwen3", tmp_path / "base")
    tunes.train("run", f"model.pretrained={base}", stop_at=3)
    base.rename(tmp_path / "gone")
    tunes.train("run", f"model.pretrained={base}", "backend=lightning")
    losses, _ = tunes.plain_steps("run", in_transformers(bases["qwen3"]))
    assert_allclose(tunes.column("run"), losses, atol=5e-4)
    export(tmp_path / "run", tmp_path / "exact", format="hf")
    assert_allclose(their_logits(in_transformers(tmp_path / "exact")), our_logits(tmp_path / "run"), **CLOSE)
    export(tmp_path / "run", tmp_path / "narrow", format="hf", dtype="bf16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "narrow").dtype == torch.bfloat16


def test_the_template_of_a_run_goes_on_to_one_that_starts_from_it(bases, tunes, tmp_path):
    template = "{% for one in messages %}{{ one.role }}{{ mark }}{{ one.content }}</s>{% endfor %}"
    (file := tmp_path / "own.jinja").write_text(template)
    chat = f"data.chat_template={file}", "data.chat_template_kwargs={mark: '>'}"
    tunes.train("first", f"model.pretrained={bases['llama']}", *chat, stop_at=1)
    for stop_at in (1, 2):
        tunes.train("second", f"model.pretrained={tmp_path / 'first'}", stop_at=stop_at)
    export(tmp_path / "second", tmp_path / "out", format="hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert tunes.manifest("second", 2)["config"]["data"]["chat_template_kwargs"] == {"mark": ">"}


def test_what_follows_from_a_base(bases, tmp_path, text):
    model = {"pretrained": bases["llama"]}
    whole, lora = (
        resolved(RunConfig(output_dir=tmp_path, data={"train": text}, model=one))
        for one in (model, model | {"lora": {}})
    )
    assert (whole.data.seq_len, whole.data.tokenizer) == (64, str(bases["llama"]))
    assert (whole.optimizer.learning_rate, lora.optimizer.learning_rate) == (2e-5, 2e-4)


_OLD_LLAMA3 = {"type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": None}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rope_parameters": None, "rope_theta": 50, "rope_scaling": _OLD_LLAMA3}),
        ("llama", {"original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": None, "head_dim": None, "pretraining_tp": 2, "sliding_window": 3}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 4, "layer_types": None, "max_window_layers": 0}),
        ("qwen2", {**_SLIDING, "max_window_layers": 70}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 1}),
        ("smollm3", {"no_rope_layers": None, "sliding_window": 4, "rope_parameters": None}),
        ("smollm3", _SLIDING),
        ("smollm3", {**_SLIDING, "layer_types": ["full_attention"] * 2}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh", "reorder_and_upcast_attn": True}),
    ],
)
def test_other_spellings_mean_what_they_do_to_transformers(bases, tmp_path, name, settings):
    base = bases.copy(name, tmp_path / "base", **settings)
    assert_allclose(our_logits(base), their_logits(in_transformers(base)), **CLOSE)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "`hidden_act`: 'gelu'.*model.type: transformers"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "`rope_scaling.rope_type`: 'dynamic'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`: 0.5"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "`rope_parameters`"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "no usable `rope_scaling`"),
        ("llama", {"model_type": "gemma"}, "`model_type`: 'gemma'"),
        ("llama", {"num_attention_heads": 5}, "no usable `num_attention_heads`"),
        ("llama", {"num_hidden_layers": 3}, "lacks `model.layers.2"),
        ("llama", {"intermediate_size": 64}, "has the shape"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ("llama", {"quantization": {"bits": 4}}, "is quantized"),
        ("qwen2", {**_SLIDING, "max_window_layers": 1}, "`use_sliding_window`: True"),
        ("qwen2", {"layer_types": 2}, "`layer_types`: 2"),
        ("qwen3", {"tie_word_embeddings": True}, "`lm_head.weight` of its own"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "`layer_types`"),
        ("smollm3", {**_SLIDING, "layer_types": ["sliding_attention"] * 2}, "`layer_types`"),
        ("smollm3", {"no_rope_layers": [1]}, "`no_rope_layers`"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "`scale_attn_by_inverse_layer_idx`: True"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(bases, tunes, name, settings, cause):
    """On torch, a config without a `type` would give the model to Transformers."""
    base = bases.copy(name, tunes.folder / "base", **settings)
    with pytest.raises(InputError, match=cause):
        tunes.train("run", f"model.pretrained={base}", "backend=mlx")


def test_a_command_falls_to_transformers_for_a_setting_that_we_lack(bases, tmp_path, caplog):
    dynamic = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}
    base = bases.copy("smollm3", tmp_path / "base", rope_parameters=dynamic)
    with caplog.at_level("INFO", "unified_trainer"):
        assert_allclose(our_logits(base), their_logits(in_transformers(base)), **CLOSE)
    assert "'dynamic'), so Transformers builds it" in caplog.text


def test_an_export_has_no_window_that_its_run_lacked(bases, tunes):
    idle = {**_SLIDING, "no_rope_layers": [1, 1], "rope_parameters": None}
    base = bases.copy("smollm3", tunes.folder / "base", **idle)
    tunes.train("run", "backend=torch", f"model.pretrained={base}", "model.nope_layers=[1]", stop_at=1)
    export(tunes.folder / "run", out := tunes.folder / "out", format="hf")
    assert_allclose(our_logits(tunes.folder / "run"), their_logits(in_transformers(out)), **CLOSE)
    assert json.loads((out / "config.json").read_text())["rope_theta"] == 2e6  # mlx-lm's default is 1e4.


def _pickle(base, shard):
    for file in base.glob("model*"):
        file.unlink()
    torch.save({}, base / "pytorch_model.bin")


def _in_int8(base, shard):
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(shard).items()}, shard)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_pickle, "pytorch_model.bin is a pickle"),
        (_in_int8, "is quantized .* is int8"),
        (lambda base, shard: shard.unlink(), "has no model-00001"),
        (lambda base, shard: shard.write_bytes(shard.read_bytes()[:-9]), "cut short"),
        (lambda base, shard: shard.write_text("version https://git-lfs"), "git lfs pull"),
        (lambda base, shard: (base / "config.json").write_text("{"), "config.json is not JSON"),
        (lambda base, shard: (base / "config.json").unlink(), "has no config.json"),
    ],
)
def test_files_that_cannot_be_read(bases, tmp_path, spoil, cause):
    base = bases.copy("llama", tmp_path / "base")
    spoil(base, min(base.glob("*.safetensors")))
    with pytest.raises(InputError, match=cause):
        load_weights(base)


def test_a_file_of_a_model_is_not_taken_for_rwkv(bases, tmp_path):
    base = bases.copy("llama", tmp_path / "base")
    torch.save({}, base / "pytorch_model.bin")
    for file in (base / "config.json", base / "pytorch_model.bin", min(base.glob("*.safetensors"))):
        with pytest.raises(InputError, match=f"Name its folder, {base}"):
            load_weights(file)


def test_a_tokenizer_that_does_not_fit(bases, tunes, tmp_path, text):
    start = f"model.pretrained={bases['llama']}"
    byte_pairs(extra=()).save_pretrained(tmp_path / "shifted")
    larger = byte_pairs()
    larger.add_tokens([*(f"new{index}" for index in range(99)), text.read_text()[:12]])
    larger.save_pretrained(tmp_path / "larger")
    for name, cause in (
        ("bytes", "320 token ids, so `data.tokenizer: bytes` does not fit"),
        (tmp_path / "shifted", "does not fit .* id 2 is '!' in it, but '<fim_prefix>' to the model"),
        (tmp_path / "larger", "whose id is 399, but the model has only 320"),
    ):
        with pytest.raises(InputError, match=cause):
            tunes.train("run", start, f"data.tokenizer={name}")
    base = bases.copy("llama", tmp_path / "base")
    larger.save_pretrained(base)
    with pytest.raises(InputError, match="but the model has only 320"):
        evaluate(base, text)
    for file in base.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match=r"`data.tokenizer` is missing: .* brings no tokenizer"):
        tunes.train("run", f"model.pretrained={base}")
