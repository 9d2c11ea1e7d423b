"""Granite, Gemma, Qwen3-MoE, Qwen3.5 and gpt-oss, against Transformers and mlx-lm."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from bases import IDS, NEWER_BASES, WITH_IMAGES, in_transformers, our_logits, their_logits, trainable_engine
from decoding import decoded_logits
from reference import logits_and_loss
from unified_trainer.jobs.export.export import export
from unified_trainer.loggers.mfu import training_flops
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

CLOSE = {"rtol": 0, "atol": 1e-4}
NATIVE = ["torch", "jax", "mlx"]
"""Lightning drives torch's layers."""
BORDER = 10
"""Where the second document of each packed row starts."""


@functools.cache
def of_transformers(folder):
    """The logits and the gradients, under our names, when each of a row's two documents is scored alone."""
    model, logits = in_transformers(folder), []
    for part in (slice(BORDER), slice(BORDER, None)):
        ids = IDS[:, part]
        own, loss = logits_and_loss(model, {"input_ids": ids, "labels": ids[::-1].copy()})
        (loss * ids.size / IDS.size).backward()
        logits.append(own.detach().numpy())
    return np.concatenate(logits, 1), gradients_of(model)


def gradients_of(model):
    gradients = {}
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.numpy()
        if re.search(r"experts\.\w+_proj$", name):
            name, gradient = (
                f"{name}.weight",
                gradient.mT if model.config.model_type == "gpt_oss" else gradient,
            )
        gradients[name.replace("_proj_bias", "_proj.bias")] = gradient
    return gradients


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert_allclose(ours[key], expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=key)


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize("name", NEWER_BASES)
def test_logits_and_gradients_of_packed_rows_and_the_cache(bases, name, native):
    engine, (logits, gradients) = (
        trainable_engine(bases[name], native),
        of_transformers(bases[name]),
    )
    second = np.indices(IDS.shape, np.int32)[1] >= BORDER
    batch = {"input_ids": IDS, "labels": IDS[::-1].copy(), "segment_ids": second.astype(np.int32)}
    batch["position_ids"] = (np.arange(IDS.shape[1]) - BORDER * second).astype(np.int32)
    assert_allclose(engine.outputs(batch)["logits"], logits, **CLOSE)
    assert_same_gradients(engine.gradients(batch), gradients)

    last = decoded_logits(engine, IDS[:, BORDER:], IDS.shape[1] - BORDER - 2)
    assert_allclose(last, logits[:, -2:], **CLOSE)


def in_mlx_lm(folder, ids=IDS):
    import mlx.core as mx
    import mlx_lm

    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(ids)))


@pytest.mark.parametrize("name", [*NEWER_BASES, *WITH_IMAGES])
def test_a_trained_model_exports_to_transformers_and_mlx_lm(bases, tunes, name):
    tunes.train("run", f"model.pretrained={bases[name]}", stop_at=1)
    assert tunes.manifest("run", 1)["config"]["model"]["type"] != "transformers"
    export(tunes.folder / "run", out := tunes.folder / "out", format="hf")
    loader = [AutoModelForImageTextToText] if name in WITH_IMAGES else []
    base, exported = (in_transformers(folder, *loader) for folder in (bases[name], out))
    assert type(exported) is type(base)
    assert_allclose(our_logits(bases[name]), their_logits(base), **CLOSE)
    logits = our_logits(tunes.folder / "run")
    assert np.abs(logits - their_logits(base)).max() > 0.01
    assert_allclose(their_logits(exported), logits, **CLOSE)
    assert np.array_equal(our_logits(out), logits)
    for key, tensor in base.state_dict().items():
        if loader and "language_model" not in key and key != "lm_head.weight":
            assert torch.equal(exported.state_dict()[key], tensor)
    if name == "gpt-oss":  # mlx-lm reads this family only in MXFP4, or in its own layout.
        with pytest.raises(ValueError, match="parameters not in model"):
            in_mlx_lm(bases[name])
    else:
        assert_allclose(in_mlx_lm(out), logits, **CLOSE)


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5"])
def test_a_long_row_with_sinks_or_a_strong_decay(bases, tmp_path, name, native):
    """It is longer than the blocks in which any backend attends. The decay's -g reaches past 60."""
    model = in_transformers(bases[name])
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data = torch.tensor([-6.0, 0, 2.5, 4])
        if key.endswith("sinks"):
            parameter.data += 3
    model.save_pretrained(tmp_path)
    ids = np.random.RandomState(5).randint(290, size=(1, 530)).astype(np.int32)
    logits_and_loss(model, batch := {"input_ids": ids, "labels": ids[:, ::-1].copy()})[1].backward()
    ours = trainable_engine(tmp_path, native).gradients(batch)
    assert_same_gradients(ours, gradients_of(model))


_OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_OLD_ROPE = {"rope_parameters": None, "rope_theta": 300}
_MROPE = {
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.5,
}
_GEMMA4_KEYS = {"per_layer_config": None, "global_head_dim": 16, "num_global_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {**_OLD_ROPE, "rope_scaling": _OLD_YARN | {"beta_fast": 2, "beta_slow": 0.1}}),
        ("qwen3", {**_OLD_ROPE, "rope_scaling": _OLD_YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {**_OLD_ROPE, "rope_scaling": _OLD_YARN | {"attention_factor": 0.8}}),
        ("granite4", {**_OLD_ROPE, "rope_scaling": None, "layer_types": ["attention", "attention"]}),
        ("granite", {"attention_dropout": 0.1}),
        ("granite4", {"position_embedding_type": "nope"}),
        (
            "gemma3",
            {**_OLD_ROPE, "rope_local_base_freq": 20, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 1, "final_logit_softcapping": 2.0}),
        ("gemma3", {"layer_types": None, "rope_parameters": None, "query_pre_attn_scalar": None}),
        ("gemma4-moe", {**_GEMMA4_KEYS, "rope_parameters": None, "use_bidirectional_attention": "vision"}),
        ("qwen3-moe", {**_OLD_ROPE, "num_local_experts": None, "num_experts": 4, "norm_topk_prob": True}),
        (
            "qwen3-moe",
            {
                "mlp_only_layers": [],
                "decoder_sparse_step": 2,
                "use_sliding_window": True,
                "sliding_window": 4,
            },
        ),
        ("qwen3.5", {"layer_types": None, "full_attention_interval": 2, "rope_parameters": _MROPE}),
        ("qwen3.5", {"rope_parameters": _MROPE | _OLD_YARN, "attn_output_gate": True, "mlp_only_layers": []}),
        ("gpt-oss", {**_OLD_ROPE, "rope_scaling": _OLD_YARN | {"truncate": False}, "experts_per_token": 2}),
        ("gpt-oss", {"rope_parameters": None, "layer_types": None, "swiglu_limit": None}),
    ],
)
def test_the_keys_of_published_checkpoints(bases, tmp_path, name, settings):
    """None removes a key."""
    file = bases.copy(name, tmp_path / "base", **settings) / "config.json"
    values = json.loads(file.read_text())
    file.write_text(
        json.dumps({key: value for key, value in values.items() if settings.get(key, 0) is not None})
    )
    assert open_model(file.parent).config.type != "transformers"
    expected = their_logits(in_transformers(file.parent))
    assert_allclose(our_logits(file.parent), expected, **CLOSE)
    export(file.parent, tmp_path / "out", format="hf")
    assert np.array_equal(their_logits(in_transformers(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite4", "layer_types", ["attention", "mamba"]),
        ("granite4", "num_local_experts", 2),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "sliding_window", None),
        ("gemma3", "rope_parameters", {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("gemma4", "vocab_size_per_layer_input", 8),
        ("qwen3-moe", "hidden_act", "gelu"),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "layer_types", ["sliding_attention", "full_attention"]),
        ("gpt-oss", "swiglu_alpha", 1.0),
        ("gpt-oss", "rope_parameters", {"rope_type": "longrope"}),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(bases, tmp_path, name, key, value):
    folder = bases.copy(name, tmp_path / "base", **{key: value})
    with pytest.raises(InputError, match=f"has `{key}"):
        assert open_model(folder, LoadOptions(in_transformers=False)).config


@pytest.mark.parametrize(
    "family", ["granite", "gemma3", "gemma4", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gpt_oss"]
)
def test_a_model_from_scratch_learns_and_exports(tunes, family):
    tunes.train("run", f"model={{type: {family}, layers: 6, width: 64, heads: 2}}")
    losses = tunes.column("run")
    assert losses[-1] < losses[0] - 1
    export(tunes.folder / "run", out := tunes.folder / "out", format="hf")
    logits = our_logits(tunes.folder / "run", ids=IDS % 256)
    assert_allclose(their_logits(in_transformers(out), IDS % 256), logits, **CLOSE)
    assert np.array_equal(our_logits(out, ids=IDS % 256), logits)
    if family != "gpt_oss":
        assert_allclose(in_mlx_lm(out, IDS % 256), logits, **CLOSE)


@pytest.mark.parametrize(
    ("name", "original"), [("qwen3", 64), ("llama", 32), ("gemma3+images", 21), ("qwen3.5", 64)]
)
def test_yarn_lengthens_a_model(bases, tunes, name, original):
    """It replaces the scaling that Llama and Gemma have here, and starts from the context before that."""
    settings = (
        f"model.pretrained={bases[name]}",
        "model.rope_scaling={type: yarn, factor: 8}",
        "data.seq_len=128",
    )
    for stop_at in (1, 2):
        tunes.train("run", *settings, stop_at=stop_at)
    export(tunes.folder / "run", out := tunes.folder / "out", format="hf")
    model = in_transformers(out)
    text = model.config.get_text_config()
    rope = text.rope_parameters.get("full_attention", text.rope_parameters)
    assert (rope["rope_type"], rope["original_max_position_embeddings"]) == ("yarn", original)
    assert text.max_position_embeddings == 8 * original
    assert_allclose(their_logits(model), our_logits(tunes.folder / "run"), **CLOSE)


@pytest.mark.parametrize("name", ["granite4", "gemma4", "gemma4-moe", "qwen3-moe", "qwen3.5-moe", "gpt-oss"])
def test_the_flops_are_those_that_torch_counts_in_transformers(bases, name):
    """Only its plain products are compared. Attention and the recurrence take batched ones."""
    model, config = in_transformers(bases[name]), open_model(bases[name]).config
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.from_numpy(IDS).long()).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    mixing = sum(block.mixer.mixing_flops(IDS.shape[1]) for block in config.architecture().blocks)
    products = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    assert sum(training_flops(config, IDS.shape[1])) - 3 * mixing == products / IDS.size


def test_what_is_not_built_in_falls_to_transformers_or_is_refused_by_name(bases, tunes, tmp_path, caplog):
    base = f"model.pretrained={bases.copy('gemma3', tmp_path / 'base', hidden_activation='relu')}"
    for asked in ("backend=jax", "model.type=gemma3"):
        with pytest.raises(InputError, match="`hidden_activation`: 'relu'"):
            tunes.config("run", base, asked)
    with caplog.at_level("INFO"):
        for stop_at in (1, 2):
            tunes.train("run", base, "backend=auto", stop_at=stop_at)
    assert "(`hidden_activation`: 'relu'), so Transformers builds it" in caplog.text
    assert_allclose(
        tunes.column("run"), tunes.plain_steps("run", in_transformers(tmp_path / "base"))[0][:2], atol=1e-4
    )


@pytest.mark.parametrize(("is_on", "weight"), [(False, 0), (True, 0.9)])
def test_a_base_is_balanced_only_if_transformers_would(bases, tunes, tmp_path, is_on, weight):
    base = bases.copy("gpt-oss", tmp_path / "base", router_aux_loss_coef=0.9, output_router_logits=is_on)
    assert tunes.config("run", f"model.pretrained={base}").model.balance_weight == weight
    export(base, tmp_path / "out", format="hf")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["router_aux_loss_coef"] == 0.9


def test_another_scaling_on_a_base_with_yarn(bases, tunes):
    def model_with(scaling):
        return tunes.config(
            "run", f"model.pretrained={bases['gpt-oss']}", f"model.rope_scaling={scaling}"
        ).model

    longer = model_with("{factor: 16}")
    assert (longer.context_length, longer.rope_scaling.truncate) == (16 * 16, False)
    assert model_with("{type: linear, factor: 2}").rope_scaling.to_hf() == {
        "rope_type": "linear",
        "factor": 2,
    }


def test_a_cap_that_transformers_ignores_beside_images_is_refused(bases, tunes):
    tunes.train("run", f"model.pretrained={bases['gemma3+images']}", "model.logit_cap=2", stop_at=1)
    with pytest.raises(InputError, match="final_logit_softcapping"):
        export(tunes.folder / "run", tunes.folder / "out", format="hf")


def test_the_export_of_a_text_model_alone_opens_in_transformers_code(bases, tmp_path):
    export(bases["qwen3.5"], tmp_path, format="hf")
    logits = our_logits(tmp_path, options=LoadOptions(in_transformers=True))
    assert_allclose(logits, our_logits(bases["qwen3.5"]), **CLOSE)


def test_the_usual_targets_reach_both_stacks_of_experts(bases, tunes):
    targets = "model.lora.targets=[gate_proj, up_proj, down_proj]"
    model = tunes.config("run", f"model.pretrained={bases['gpt-oss']}", targets).model
    assert {parameter.name.split(".")[5] for parameter in model.trained()} == {"gate_up_proj", "down_proj"}
