"""Adapters of every kind and family, into and out of PEFT."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

pytest.importorskip("peft")

from adapters import CLOSE, LORA, assert_relay_is_unbroken, in_peft, save_adapter, with_adapter
from bases import NEWER_BASES, WITH_IMAGES, edit_json, in_transformers, our_logits, their_logits
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.memory.sizes import ModelSizes, count
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*missing adapter keys")

STACKED = ["experts.gate_up_proj", "experts.down_proj"]
TRANSFORMERS = LoadOptions(in_transformers=True)


def loader_for(name):
    return AutoModelForImageTextToText if name in WITH_IMAGES else AutoModelForCausalLM


def assert_exports_give(logits, model, folder, name, options=None):
    """The adapter in PEFT, the merged model in Transformers, and the adapter when we read it again."""
    export(model, folder / "peft", format="peft", options=options)
    export(model, folder / "hf", format="hf", options=options)
    assert_allclose(their_logits(in_peft(folder / "peft")), logits, **CLOSE)
    assert_allclose(their_logits(in_transformers(folder / "hf", loader_for(name))), logits, **CLOSE)
    assert_allclose(our_logits(folder / "peft", options=options), logits, **CLOSE)


@pytest.mark.parametrize("name", [*NEWER_BASES, *WITH_IMAGES])
def test_an_adapter_of_each_family_leaves_with_its_logits(bases, tunes, tmp_path, name):
    tunes.train("run", f"model.pretrained={bases[name]}", LORA, "model.lora.dropout=0.1", stop_at=2)
    logits, trained = our_logits(tmp_path / "run"), {key for _, key in tunes.tensors("run", 2)}
    assert np.abs(logits - our_logits(bases[name])).max() > 0.01
    assert any(".experts." in key for key in trained) == ("moe" in name or name == "gpt-oss")
    assert not any(router in key for key in trained for router in (".gate.", "router", "expert_gate"))
    assert_exports_give(logits, tmp_path / "run", tmp_path, name)
    in_theirs = [key for key, _ in in_peft(tmp_path / "peft").named_parameters() if "lora_" in key]
    assert len(in_theirs) == len(trained)  # None in the image encoder


def test_all_linear_is_what_it_is_in_peft(bases, tunes, tmp_path):
    tunes.train("run", f"model.pretrained={bases['gemma4']}", "model.lora.targets=all-linear", stop_at=1)
    save_adapter(bases["gemma4"], tmp_path / "theirs")
    theirs = load_file(tmp_path / "theirs" / "adapter_model.safetensors")
    assert {f"base_model.model.{key}" for _, key in tunes.tensors("run", 1)} == theirs.keys()
    assert any("per_layer_model_projection" in key for key in theirs)


TIED_COPIES = {"modules_to_save": ["embed_tokens", "lm_head"]}
OF_PEFT = {
    "with a router": ("qwen3-moe", {}),
    "text model alone": ("qwen3.5-moe+images", {}),
    "one of two stacks": ("gpt-oss", {"target_parameters": STACKED[:1], "modules_to_save": ["router"]}),
    "whole experts": ("gpt-oss", {"modules_to_save": ["experts"], "bias": "all"}),
    "beside an mlp": ("gemma4-moe", {"target_parameters": STACKED, "rank_pattern": {"down_proj": 2}}),
    "first key wins": ("granite4", {"rank_pattern": {"0.*": 2, "q_proj": 3}, "alpha_pattern": {"o_proj": 1}}),
    "dora, rslora": ("gpt2", {"use_dora": True, "use_rslora": True, "rank_pattern": {"c_fc": 2}}),
    "whole conv1d": ("gpt2", {"modules_to_save": ["c_fc", "wpe", "ln_f"], "trainable_token_indices": [9, 3]}),
    "untied by copies": ("qwen2", TIED_COPIES),
    "untied by the head": (
        "gemma3+images",
        {"modules_to_save": ["lm_head"], "target_modules": ["gate_proj"]},
    ),
    "kept tied": ("gemma3", TIED_COPIES | {"ensure_weight_tying": True}),
    "rows of one table": ("qwen3", {"trainable_token_indices": [7, 5]}),
}


@pytest.mark.parametrize("case", OF_PEFT)
def test_what_peft_wrote_loads_natively_and_leaves_again(bases, tmp_path, case):
    name, settings = OF_PEFT[case]
    expected = their_logits(save_adapter(bases[name], adapter := tmp_path / "adapter", **settings))
    assert open_model(adapter).config.type != "transformers"
    assert_allclose(our_logits(adapter), expected, **CLOSE)
    assert_exports_give(expected, adapter, tmp_path, name)


@pytest.mark.parametrize(
    "case", ["with a router", "text model alone", "one of two stacks", "dora, rslora", "untied by the head"]
)
def test_what_peft_wrote_loads_in_transformers_code_too(bases, tmp_path, case):
    name, settings = OF_PEFT[case]
    expected = their_logits(save_adapter(bases[name], adapter := tmp_path / "adapter", **settings))
    assert_allclose(our_logits(adapter, options=TRANSFORMERS), expected, **CLOSE)
    assert_exports_give(expected, adapter, tmp_path, name, TRANSFORMERS)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"], ids=["tied", "untied"])
def test_an_adapter_with_new_tokens_as_trl_saves_it(bases, tmp_path, name):
    model = in_transformers(bases[name])
    model.resize_token_embeddings(324)
    new = {"trainable_token_indices": {"embed_tokens": [321, 5]}}
    new["modules_to_save"] = ["lm_head"] if name == "qwen3" else None  # PEFT cannot run that when tied.
    (model := with_adapter(model, **new)).save_pretrained(tmp_path)
    ids = np.array([[3, 321, 5, 322, 9]], np.int32)
    assert_allclose(our_logits(tmp_path, ids=ids), their_logits(model, ids), **CLOSE)


def test_an_adapter_for_each_expert_as_under_transformers_4(bases, tmp_path):
    save_adapter(bases["qwen3-moe"], tmp_path, target_modules=["q_proj"])
    file, random = tmp_path / "adapter_model.safetensors", np.random.RandomState(0)
    tensors = load_file(file)
    for expert in range(4):
        for part, (outputs, inputs) in {"gate": (16, 32), "up": (16, 32), "down": (32, 16)}.items():
            layer = f"base_model.model.model.layers.1.mlp.experts.{expert}.{part}_proj"
            tensors[f"{layer}.lora_A.weight"] = random.normal(0, 0.2, (4, inputs)).astype(np.float32)
            tensors[f"{layer}.lora_B.weight"] = random.normal(0, 0.2, (outputs, 4)).astype(np.float32)
    save_file(tensors, file)
    parts = [f"experts.{part}_proj" for part in ("gate", "up", "down")]
    edit_json(tmp_path / "adapter_config.json", target_modules=["q_proj", *parts])
    assert_allclose(our_logits(tmp_path), their_logits(in_peft(tmp_path)), **CLOSE)


TRAINED_ON = {
    "experts": ("gpt-oss", {"target_parameters": [*STACKED, "router.weight"], "use_rslora": True}),
    "dora": (
        "biased",
        {"use_dora": True, "alpha_pattern": {"v_proj": 2}, "modules_to_save": ["lm_head", "norm"]},
    ),
    "rows": (
        "gemma3",
        {"trainable_token_indices": [*range(290, 260, -1), 225], "rank_pattern": {"q_proj": 2}},
    ),
}


@pytest.mark.parametrize("how", ["backend=torch", "backend=jax", "backend=mlx", "model.type=transformers"])
@pytest.mark.parametrize("case", TRAINED_ON)
def test_training_goes_on_as_it_would_in_peft(bases, tunes, tmp_path, case, how):
    """The norm shows a gradient's scale, which Adam hides."""
    name, settings = TRAINED_ON[case]
    reference = save_adapter(bases[name], tmp_path / "adapter", **settings)
    more = "training.max_steps=3", "training.activation_checkpointing=true"
    tunes.train("run", f"model.pretrained={tmp_path / 'adapter'}", how, *more)
    losses, norms = tunes.plain_steps("run", reference)
    assert_allclose(tunes.column("run"), losses, **CLOSE)
    assert_allclose(tunes.column("run", "grad_norm"), norms, rtol=1e-3)
    assert_allclose(our_logits(tmp_path / "run", "auto"), their_logits(reference), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "lora", "kind"),
    [
        ("qwen3.5-moe", "{variant: dora, also_train: [lm_head, A_log, conv1d]}", None),
        ("gemma4+images", "{variant: rslora, also_train: embed_tokens, rank_pattern: {o_proj: 2}}", None),
        ("gpt2", "{variant: dora, also_train: [lm_head, ln_f]}", "transformers"),
        ("gpt-oss", "{targets: all-linear, also_train: [sinks, down_proj_bias]}", "transformers"),
    ],
)
def test_a_new_adapter_starts_as_its_base_and_leaves_with_its_logits(
    bases, tunes, tmp_path, name, lora, kind
):
    start = f"model.pretrained={bases[name]}", f"model.type={kind or 'null'}"
    tunes.train("run", *start, f"model.lora={lora}", stop_at=2)
    tunes.train("full", *start, stop_at=1)
    assert tunes.column("run")[0] == pytest.approx(tunes.column("full")[0], abs=1e-5)
    moments = [x for (group, _), x in tunes.tensors("run", 2).items() if group == "optimizer.exp_avg"]
    assert all(moment.any() for moment in moments)
    options = TRANSFORMERS if kind else None
    assert_exports_give(our_logits(tmp_path / "run"), tmp_path / "run", tmp_path, name, options)


def test_doras_dropout_is_that_of_peft(bases, tunes, tmp_path, backend):
    """With all inputs dropped, only the base is left. The rate is too near 1 for any to stay."""
    save_adapter(
        bases["qwen3"], tmp_path / "adapter", use_dora=True, lora_dropout=1 - 1e-7, modules_to_save=["norm"]
    )
    tunes.train(
        "run", f"model.pretrained={tmp_path / 'adapter'}", f"backend={backend}", "training.max_steps=1"
    )
    dropping = in_peft(tmp_path / "adapter", is_trainable=True).train()
    assert_allclose(tunes.column("run"), tunes.plain_steps("run", dropping)[0], **CLOSE)


def test_an_adapter_of_the_image_encoder_falls_to_transformers(bases, tunes, tmp_path, caplog):
    """Such is the default adapter of `model.type: transformers`."""
    start = f"model.pretrained={bases['gemma3+images']}"
    tunes.train("run", start, "model.type=transformers", LORA, stop_at=2)
    export(tmp_path / "run", adapter := tmp_path / "adapter", format="peft")
    with caplog.at_level(logging.INFO):
        assert np.array_equal(our_logits(adapter), our_logits(tmp_path / "run"))
    assert "vision_tower" in caplog.text and "so Transformers builds it" in caplog.text
    tunes.train("next", f"model.pretrained={adapter}", stop_at=1)
    with pytest.raises(InputError, match=r"vision_tower.*Without `model.type`"):
        tunes.train("named", f"model.pretrained={adapter}", "model.type=gemma3")


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_an_adapter_that_transformers_code_trained_loads_natively(bases, tunes, tmp_path, name):
    tunes.train("run", f"model.pretrained={bases[name]}", "model.type=transformers", LORA, stop_at=2)
    export(tmp_path / "run", adapter := tmp_path / "adapter", format="peft")
    assert open_model(adapter).config.type != "transformers"
    assert_allclose(our_logits(adapter), our_logits(tmp_path / "run"), **CLOSE)


def test_the_memory_estimate_counts_what_trains(bases, tunes):
    lora = "model.lora={variant: dora, also_train: lm_head, train_tokens: [3], rank_pattern: {q_proj: 2}}"
    config = tunes.config("run", f"model.pretrained={bases['qwen3']}", lora)
    settings = {"r": 8, "use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [3]}
    theirs = with_adapter(in_transformers(bases["qwen3"]), **settings, rank_pattern={"q_proj": 2})
    trained = ModelSizes.of(config.model, None).adapters(config.model)
    assert count(trained) == theirs.get_nb_trainable_parameters()[0]


def test_rslora_may_be_written_as_a_larger_alpha(bases, tunes, tmp_path):
    """Stored runs have it so."""
    save_adapter(bases["qwen3"], tmp_path / "adapter", use_rslora=True)
    start = f"model.pretrained={tmp_path / 'adapter'}"
    tunes.train("whole", start, stop_at=3)
    tunes.train("run", start, "model.lora.alpha=12", stop_at=1)
    assert tunes.manifest("run", 1)["config"]["model"]["lora"]["variant"] == "lora"
    tunes.train("branch", start, f"checkpoint.branch_from={tmp_path / 'run'}", stop_at=3)
    tunes.train("run", start, stop_at=3)
    assert tunes.column("run") == tunes.column("whole") == [tunes.column("run")[0], *tunes.column("branch")]


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_a_run_goes_from_mlx_over_jax_to_torch(bases, tunes, name):
    """These two have the most kinds of layer. The slow tests have the other families."""
    more = "{variant: dora, also_train: embed_tokens}" if name == "gemma4" else "{also_train: norm}"
    assert_relay_is_unbroken(tunes, bases[name], f"model.lora={more}", "model.lora.train_tokens=[225, 7]")


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ("{targets: [all-linear, q_proj]}", "`model.lora.targets` has `all-linear` beside"),
        ("{targets: gate_up_proj, variant: dora}", "stacked experts take no DoRA"),
        ("{also_train: embed}", "`model.lora.also_train` has `embed`.*`embed_tokens`"),
        ("{also_train: layers}", "`model.lora.also_train` has every layer"),
        ("{rank_pattern: {'(': 2}}", "`model.lora.rank_pattern` has `\\(`, which is no regular expression"),
        ("{alpha_pattern: {query: 2}}", "`model.lora.alpha_pattern` has `query`, which fits no"),
        ("{rank_pattern: {q_proj: 2, '0.*': 3}}", "`model.lora.rank_pattern` has .* which all fit"),
        ("{train_tokens: [320]}", "`model.lora.train_tokens` has 320, but .* has 320 rows"),
        ("{train_tokens: [3, 3]}", "`model.lora.train_tokens` has an id twice"),
    ],
)
def test_bad_settings(bases, tunes, lora, cause):
    with pytest.raises(InputError, match=cause):
        tunes.config("run", f"model.pretrained={bases['qwen3-moe']}", f"model.lora={lora}")
