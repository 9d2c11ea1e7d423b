"""Models go to GGUF and come back, and what either side cannot compute is refused. No llama.cpp is needed."""

import json
import logging
import re
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("gguf")

from gguf import GGMLQuantizationType, GGUFReader

from gguf_models import MODELS, edited, save_model, to_gguf
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import load_config, train
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.loading import LoadOptions, load_weights, open_model
from unified_trainer.models import FAMILIES
from unified_trainer.models.family import DecoderConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.families import ARCHITECTURES
from unified_trainer_hf.gguf.model import GgufModel

F32 = GGMLQuantizationType.F32
_YARN = {"type": "yarn", "factor": 4.0, "original_context": 16}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    return cache(lambda name: to_gguf(save_model(name, tmp_path_factory.mktemp("gguf") / "model")))


def tuned(base, folder, text, *overrides):
    pytest.importorskip("mlx")
    config = {
        "output_dir": str(folder / "run"),
        "backend": "mlx",
        "data": {"train": str(text), "seq_len": 8},
    }
    config |= {"model": {"pretrained": str(base), "lora": {}}}
    config |= {"training": {"max_steps": 1, "batch_size": 1, "jit_compile": False}}
    (folder / "run.json").write_text(json.dumps(config))
    train(load_config(folder / "run.json", *overrides), progress=False)
    return folder / "run"


def test_every_transformer_family_has_an_architecture_and_a_tiny_model():
    families = {family for family in FAMILIES.values() if issubclass(family, DecoderConfig)}
    assert {architecture.family for architecture in ARCHITECTURES.values()} == families
    assert {FAMILIES[fields["type"]] for fields in MODELS.values()} == families


@pytest.mark.parametrize(
    "name", ["llama", "odd-yarn", "qwen3", "gpt2", "granite4", "gemma4-moe", "qwen3.5-moe", "gpt-oss"]
)
def test_a_model_comes_back_as_it_was(name, file_of, tmp_path):
    original = open_model(file_of(name).with_name("model"))
    export(file_of(name), tmp_path / "back", format="hf")
    assert open_model(tmp_path / "back").config == original.config
    back = load_weights(tmp_path / "back")
    for key, tensor in original.weights():  # Adding 1 to a norm's weight, and taking it off, rounds in fp32.
        assert_allclose(back.pop(key), tensor, rtol=0, atol=2e-7 * (tensor.ndim == 1), err_msg=key)
    assert not back


def test_auto_keeps_bf16_and_rounds_nothing(tmp_path):
    file = to_gguf(folder := save_model("qwen3-moe", tmp_path / "model", "bfloat16"))
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}
    in_fp32 = {name for name in types if "norm" in name or "gate_inp" in name}
    assert types == {name: "F32" if name in in_fp32 else "BF16" for name in types}
    back = load_weights(file)
    for name, tensor in load_weights(folder).items():
        assert_array_equal(back[name], tensor)


def test_the_tokenizer_template_and_stops_come_back(tmp_path):
    folder = save_model("biased", tmp_path / "model", vocab_size=320)
    byte_pairs().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 4]}))
    export(file := to_gguf(folder, dtype="q8_0"), back := tmp_path / "back", format="hf")
    assert json.loads((back / "generation_config.json").read_text())["eos_token_id"] == [1, 4]
    assert CHATML in (back / "chat_template.jinja").read_text()
    pieces = tokenizer_of(open_model(folder)).pieces
    for model in (file, back):
        assert tokenizer_of(open_model(model)).pieces[: len(pieces)] == pieces


def test_a_model_with_images_gives_its_text_model(tmp_path, caplog):
    folder = save_model("qwen3.5", tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(whole))
    with caplog.at_level(logging.INFO, "unified_trainer"):
        assert load_weights(to_gguf(folder)).keys() == load_weights(folder).keys()
    assert "without what encodes images" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("mistral", {"sliding_window": 5}, "sliding_window: 5"),
        ("qwen2", {"head_size": 8}, "head_size: 8"),
        ("qwen3", {"attention_bias": True}, "attention_bias: true"),
        ("qwen3", {"rope_scaling": {"factor": 8}}, "rope_scaling.type: llama3"),
        ("qwen3", {"rope_scaling": _YARN | {"beta_slow": 0.1}}, "rope_scaling.beta_slow: 0.1"),
        ("smollm3", {"nope_layers": [1]}, "nope_layers: [1]"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias: true"),
        ("gemma3", {"full_layers": [0]}, "full_layers: [0]"),
        ("gemma3", {"full_layers": None}, "full_layers: []"),
        ("qwen3.5", {"full_layers": [0, 1]}, "full_layers: [0, 1]"),
        ("gemma3", {"rope_scaling": _YARN | {"attention_factor": 2}}, "rope_scaling"),
        ("gemma4", {"full_layers": [0, 3]}, "shared_kv_layers: 2"),
        ("qwen3-moe", {"normalize_top_k": False}, "normalize_top_k: false"),
        ("qwen3-moe", {"dense_layers": [0]}, "dense_layers: [0]"),
        ("qwen3.5", {"linear_key_size": 8}, "linear_head_size: 32"),
        ("gpt-oss", {"swiglu_limit": 1.5}, "swiglu_limit: 1.5"),
        ("qwen3", {"rope_scaling": _YARN | {"truncate": False}}, "rope_scaling.truncate: false"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, field, tmp_path):
    with pytest.raises(InputError, match=re.escape(f"has `model.{field}")):
        to_gguf(save_model(name, tmp_path / "model", **changes))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_published_settings_that_llama_cpp_lacks_are_exported_as_it_has_them(tmp_path, caplog):
    mistral = save_model("mistral", tmp_path / "mistral", sliding_window=4096, context_length=32768)
    assert open_model(to_gguf(mistral)).config.context_length == 4096
    assert "context ends where the window does, at 4,096 tokens" in caplog.text
    gpt_oss = save_model("gpt-oss", tmp_path / "gpt-oss", rope_scaling=_YARN | {"truncate": False})
    assert open_model(to_gguf(gpt_oss, "other")).config.rope_scaling.truncate
    assert "rounds the ends of YaRN's ramp" in caplog.text


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.nan, "q8_0", "not finite"),
        (1e6, "q4_0", "too large for q4_0"),
        (1e5, "fp16", "too large for fp16"),
    ],
)
def test_weights_that_the_type_cannot_hold_are_refused(value, dtype, message, file_of, tmp_path):
    def plant(tensors):
        return tensors | {"blk.0.ffn_up.weight": (np.full((96, 64), value, np.float32), F32)}

    with pytest.raises(InputError, match=message):
        to_gguf(edited(file_of("llama"), tmp_path / "bad.gguf", tensors=plant), dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.gguf"]


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("biased", "model.lora={variant: dora}", "variant: dora"),
        ("biased", "model.lora={also_train: [norm]}", "`model.norm.weight` whole"),
        ("biased", "model.rope_theta=500", "another `model.rope_theta`"),
        ("llama", "model.lora={train_tokens: [3]}", "tied to the head"),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(name, setting, message, file_of, tmp_path, text):
    tuned(file_of(name), tmp_path, text, setting)
    with pytest.raises(InputError, match=message):
        to_gguf(tmp_path / "run", adapter=True)
    assert open_model(to_gguf(tmp_path / "run", "merged")).config.type == MODELS[name]["type"]


def test_an_adapter_of_a_quantized_file_goes_to_peft_and_says_which_base_it_needs(tmp_path, text, caplog):
    base = to_gguf(save_model("qwen3", tmp_path / "model"), dtype="q4_0")
    export(run := tuned(base, tmp_path, text), tmp_path / "peft", format="peft")
    merged = load_weights(tmp_path / "peft")
    assert all(np.array_equal(merged[name], tensor) for name, tensor in load_weights(run).items())
    with caplog.at_level(logging.INFO, "unified_trainer"):
        to_gguf(tmp_path / "peft", "lora", adapter=True)
    assert f"export {tmp_path / 'peft' / 'base'} {tmp_path / 'lora-base.gguf'}" in caplog.text
    assert (tmp_path / "lora.Modelfile").read_text().startswith("FROM ./lora-base.gguf\nADAPTER ./lora.gguf")


def _with(name, shape):
    return lambda tensors: tensors | {name: (np.ones(shape, np.float32), F32)}


def _without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


_GRANITE_4 = {
    "granite.attention.head_count_kv": [2, 2],
    "granite.expert_count": 0,
    "granite.ssm.state_size": 256,
}
_GRANITE_4 |= {"granite.expert_shared_feed_forward_length": 96, "granite.expert_used_count": 0}


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("granite", _GRANITE_4, dict),
        ("qwen2", {"qwen2.attention.layer_norm_epsilon": 1e-5}, dict),
        ("qwen2", {"qwen2.rope.dimension_count": None, "qwen2.attention.key_length": None}, dict),
        ("gpt-oss", {"gpt-oss.attention.sliding_window_pattern": None}, dict),
        ("gemma4", {"gemma4.attention.head_count_kv": 2}, _with("blk.3.attn_k.weight", (64, 64))),
        (
            "qwen3.5",
            {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1},
            _with("blk.2.nextn.enorm.weight", 64),
        ),
    ],
)
def test_the_spellings_of_llama_cpps_converter_are_the_same_model(name, metadata, tensors, file_of, tmp_path):
    own, theirs = map(
        open_model, (file_of(name), edited(file_of(name), tmp_path / "a.gguf", metadata, tensors))
    )
    assert (theirs.config, theirs.fingerprint) == (own.config, own.fingerprint)


def test_llama_3s_scaling_is_known_by_its_divisors_alone(tmp_path):
    scaling = {"type": "llama3", "factor": 32.0}
    folder = save_model(
        "llama", tmp_path / "model", rope_theta=5e5, rope_scaling=scaling, heads=1, kv_heads=1
    )
    waves = np.float32(2 * np.pi) * np.float32(5e5) ** (np.arange(32, dtype=np.float32) / 32)
    smooth = np.clip((8192 / waves - 1) / 3, 0, 1)  # Meta's formula, in fp32 as a converter has it
    divisors = {"rope_freqs.weight": (1 / ((1 - smooth) / 32 + smooth), F32)}
    without_ours = {"unified_trainer.rope_scaling": None}
    file = edited(to_gguf(folder), tmp_path / "theirs.gguf", without_ours, lambda own: own | divisors)
    assert open_model(file).config == open_model(folder).config


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("llama", {"general.architecture": "mamba"}, dict, "the architecture 'mamba'"),
        ("llama", {"general.type": "adapter"}, dict, "is an adapter for llama.cpp"),
        ("llama", {"general.architecture": "clip"}, dict, "only encodes images"),
        ("llama", {"llama.block_count": 10**9}, dict, "`llama.block_count`: 1000000000"),
        ("llama", {"llama.attention.key_length": 4 * 10**9}, dict, "`llama.attention.key_length`"),
        ("llama", {"llama.block_count": 3}, dict, "lacks `blk.2.attn_norm.weight`"),
        ("llama", {"llama.block_count": "two"}, dict, "`llama.block_count`: 'two'"),
        ("llama", {"llama.embedding_length": None}, dict, "lacks `llama.embedding_length`"),
        ("llama", {"llama.attention.head_count_kv": 3}, dict, "`model.kv_heads`"),
        ("llama", {"llama.feed_forward_length": [96, 64]}, dict, "`llama.feed_forward_length`"),
        ("llama", {"llama.rope.freq_base": float("nan")}, dict, "`llama.rope.freq_base`: nan"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, dict, "'longrope'"),
        ("llama", {"llama.rope.dimension_count": 8}, dict, "`llama.rope.dimension_count`: 8"),
        ("llama", {"llama.expert_count": 8}, dict, "`llama.expert_count`: 8"),
        ("llama", {"llama.attention.causal": False}, dict, "`llama.attention.causal`: False"),
        ("llama", {"unified_trainer.rope_scaling": None}, dict, "`rope_freqs.weight`"),
        ("llama", {}, _with("blk.0.ssm_a", 4), "has `blk.0.ssm_a`"),
        ("llama", {}, _with("blk.1.ffn_up.weight", (64, 96)), "`blk.1.ffn_up.weight` has the shape"),
        ("llama", {}, _without("token_embd.weight"), "lacks `token_embd.weight`"),
        ("qwen3.5", {"qwen35.rope.dimension_sections": [1, 0, 0, 3]}, dict, "dimension_sections"),
        ("qwen3.5", {}, _with("blk.0.ssm_a", 6), "A_log` is not finite"),
    ],
)
def test_a_file_that_we_would_misread_is_refused(name, metadata, tensors, message, file_of, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load_weights(edited(file_of(name), tmp_path / "bad.gguf", metadata, tensors))


@pytest.mark.parametrize("name", ["granite", "gemma4", "qwen3.5-moe", "gpt-oss"])
def test_no_value_of_a_setting_ends_in_a_traceback(name, file_of):
    file, refused = GgufFile.open(file_of(name)), 0
    keys = [key for key in file.metadata if key.startswith(file.metadata["general.architecture"])]
    values = (0, 1, 3, -1, 2**63, 0.5, float("inf"), True, "text", [], [0, 0], ["a"], [2.5] * 4)
    for key in keys:
        for value in values:
            try:
                GgufModel(file.path, GgufFile(file.path, file.metadata | {key: value}, file.tensors), None)
            except InputError:
                refused += 1
    assert refused > len(keys) * len(values) / 2


def test_a_file_is_found_by_its_first_bytes_and_a_folder_names_its_files(file_of, tmp_path):
    for name in ("sha256-0a1b", "mmproj-f16.gguf", "tiny-Q4_K_M.gguf", "tiny-F16.gguf"):
        (tmp_path / name).write_bytes(file_of("llama").read_bytes())
    assert open_model(tmp_path / "sha256-0a1b").config.layers == 2
    with pytest.raises(InputError, match=re.escape(f"such as {tmp_path / 'tiny-Q4_K_M.gguf'}")):
        open_model(tmp_path)
    with pytest.raises(InputError, match="only the built-in models read"):
        open_model(file_of("llama"), LoadOptions(in_transformers=True))
