"""LoRA against PEFT, and an adapter's life: saved, continued, moved and exported."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

pytest.importorskip("peft")

from adapters import CLOSE, LORA, in_peft, save_adapter
from bases import IDS, in_transformers, our_logits, their_logits
from support import FIXTURES, snapshot
from toy_tokenizer import CHATML
from unified_trainer import load_config, load_weights, train
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize(
    ("name", "settings", "more"),
    [
        ("qwen3", {}, ["training.activation_checkpointing=true"]),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "use_rslora": True}, []),
    ],
)
def test_an_adapter_of_peft_trains_on_as_it_would_there(
    bases, tunes, tmp_path, backend, name, settings, more
):
    """The norm shows a gradient's scale, which Adam hides."""
    reference = save_adapter(bases[name], tmp_path / "adapter", **settings)
    tunes.train("run", f"model.pretrained={tmp_path / 'adapter'}", f"backend={backend}", *more)
    losses, norms = tunes.plain_steps("run", reference)
    assert_allclose(tunes.column("run"), losses, **CLOSE)
    assert_allclose(tunes.column("run", "grad_norm"), norms, rtol=1e-3)
    export(tmp_path / "run", tmp_path / "out", format="peft")
    assert_allclose(their_logits(in_peft(tmp_path / "out")), their_logits(reference), rtol=0, atol=1e-3)


def test_a_resume_with_dropout_is_exact(bases, tunes, backend):
    settings = (f"model.pretrained={bases['llama']}", LORA, f"backend={backend}")
    dropping = (*settings, "model.lora.dropout=0.5", "training.jit_compile=auto")
    tunes.train("whole", *dropping)
    tunes.train("paused", *dropping, stop_at=3)
    tunes.train("paused", *dropping)
    tunes.assert_identical("whole", "paused", 6)
    tunes.train("plain", *settings, "backend=torch", stop_at=2)
    (first, second), dropped = tunes.column("plain"), tunes.column("whole")
    assert dropped[0] == pytest.approx(first, abs=1e-5)  # B is zero, and the base's own input is whole.
    assert dropped[1] != pytest.approx(second, abs=1e-3)


def test_compiled_mlx_repeats_an_adapters_dropout_under_activation_checkpointing(bases, tunes):
    settings = (f"model.pretrained={bases['llama']}", LORA, "model.lora.dropout=0.5", "backend=mlx")
    tunes.train("kept", *settings, stop_at=3)
    again = "training.activation_checkpointing=true", "training.jit_compile=true"
    tunes.train("again", *settings, *again, stop_at=3)
    for key in ("loss", "grad_norm"):
        assert tunes.column("again", key) == pytest.approx(tunes.column("kept", key), rel=1e-4)


def test_an_adapter_that_was_saved_in_format_1_goes_on(tunes, tmp_path, monkeypatch):
    for name in ("v1", "lora-v1"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    assert load_weights(tmp_path / "lora-v1" / "run")  # From anywhere, it finds the base beside it.
    monkeypatch.chdir(tmp_path / "lora-v1")
    train(load_config("run/config.yaml", "backend=torch"), progress=False)
    assert_allclose(tunes.column("lora-v1/run"), np.loadtxt("losses.txt"), rtol=0, atol=1e-5)


def test_a_run_goes_round_all_backends(bases, tunes):
    settings = (f"model.pretrained={bases['llama']}", LORA, "training.ema_decay=0.5")
    tunes.train("whole", *settings)
    for backend, stop_at in zip(("mlx", "jax", "lightning", "torch"), (2, 4, 5, 6), strict=True):
        tunes.train("relay", *settings, f"backend={backend}", stop_at=stop_at)
    assert_allclose(tunes.column("relay"), tunes.column("whole"), **CLOSE)
    whole = tunes.tensors("whole", 6)
    for key, tensor in tunes.tensors("relay", 6).items():
        assert np.linalg.norm(tensor - whole[key]) <= 1e-3 * np.linalg.norm(whole[key]), key


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("llama", "{}", {}),
        ("biased", "{targets: [v_proj, up_proj]}", {"target_modules": ["v_proj", "up_proj"]}),
        ("mistral", "{layers: 1}", {"target_modules": r".*\.1\..*_proj"}),
        ("qwen2", "{targets: q_proj, layers: 1}", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        ("qwen3", "{dropout: 0.25}", {}),
        ("gpt2", "{targets: attn.c_proj}", {"target_modules": ["attn.c_proj"]}),
    ],
)
def test_exports_compute_what_was_trained(bases, tunes, tmp_path, name, ours, theirs):
    tunes.train("run", f"model.pretrained={bases[name]}", f"model.lora={ours}", LORA)
    save_adapter(bases[name], tmp_path / "theirs", **theirs)
    expected = load_file(tmp_path / "theirs" / "adapter_model.safetensors")
    saved = tunes.tensors("run", 6)
    assert {key: tensor.shape for key, tensor in saved.items()} == {
        (group, key.removeprefix("base_model.model.")): tensor.shape
        for key, tensor in expected.items()
        for group in ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
    }
    logits, base = our_logits(tmp_path / "run"), in_transformers(bases[name])
    assert np.abs(logits - their_logits(base)).max() > 0.01
    export(tmp_path / "run", tmp_path / "peft", format="peft")
    export(tmp_path / "run", tmp_path / "hf", format="hf", dtype="fp32")
    merged = in_transformers(tmp_path / "hf")
    assert type(merged) is type(base)
    assert_allclose(their_logits(merged), logits, **CLOSE)
    assert_allclose(their_logits(in_peft(tmp_path / "peft")), logits, **CLOSE)
    assert_allclose(our_logits(tmp_path / "peft"), logits, **CLOSE)
    assert AutoTokenizer.from_pretrained(tmp_path / "peft").chat_template == CHATML

    mlx_lm = pytest.importorskip("mlx_lm")
    import mlx.core as mx

    model, tokenizer = mlx_lm.load(str(tmp_path / "hf"))
    seen = 5 if name == "mistral" else None  # mlx-lm ignores Mistral's window.
    assert_allclose(np.array(model(mx.array(IDS)))[:, :seen], logits[:, :seen], **CLOSE)
    assert set(tokenizer.eos_token_ids) == ({1} if name == "gpt2" else {1, 4})


def test_a_merge_in_bf16_is_that_of_peft_rounded(bases, tmp_path):
    reference = save_adapter(bases["qwen3"], tmp_path / "adapter").merge_and_unload()
    export(tmp_path / "adapter", tmp_path / "hf", format="hf", dtype="bf16")
    for name, tensor in AutoModelForCausalLM.from_pretrained(tmp_path / "hf").named_parameters():
        torch.testing.assert_close(tensor, reference.get_parameter(name).bfloat16(), rtol=2**-7, atol=1e-6)


def test_frozen_dtype_rounds_the_matrices_of_the_base(bases, tunes, tmp_path, backend, caplog):
    reference = save_adapter(bases["qwen2"], tmp_path / "adapter")
    for one in reference.parameters():
        if one.ndim == 2 and not one.requires_grad:
            one.data = one.data.bfloat16().float()
    start = f"model.pretrained={tmp_path / 'adapter'}"
    tunes.train("run", start, "model.frozen_dtype=bf16", f"backend={backend}", "training.max_steps=2")
    assert_allclose(tunes.column("run"), tunes.plain_steps("run", reference)[0], rtol=0, atol=2e-5)
    export(tmp_path / "run", tmp_path / "hf", format="hf")
    assert_allclose(
        their_logits(in_transformers(tmp_path / "hf")), their_logits(reference), rtol=0, atol=1e-3
    )
    export(tmp_path / "run", tmp_path / "peft", format="peft")
    assert "rounded to bf16" in caplog.text


def test_a_base_may_move_but_not_change(bases, tunes, tmp_path):
    base, run = bases.copy("llama", tmp_path / "base"), tmp_path / "run"
    tunes.train("whole", f"model.pretrained={base}", LORA)
    tunes.train("run", f"model.pretrained={base}", LORA, stop_at=3)
    export(run, tmp_path / "peft", format="peft")
    logits, moved = our_logits(run), base.rename(tmp_path / "moved")
    for adapter, fix in ((run, "`model.pretrained`"), (tmp_path / "peft", "`base_model_name_or_path`")):
        with pytest.raises(InputError, match=f"base cannot be opened.*{fix}.*`--base`"):
            load_weights(adapter)
        assert np.array_equal(our_logits(adapter, options=LoadOptions(base=moved)), logits)

    changed = in_transformers(moved).bfloat16()
    changed.save_pretrained(tmp_path / "in-one-file")
    changed.model.norm.weight.data[0] += 1
    changed.save_pretrained(shutil.copytree(moved, base, ignore=shutil.ignore_patterns("model*")))
    for attempt in (
        lambda: load_weights(run),
        lambda: load_weights(tmp_path / "peft"),
        lambda: tunes.train("run", f"model.pretrained={base}", LORA),
    ):
        with pytest.raises(InputError, match="an adapter for another base model"):
            attempt()
    tunes.train("run", f"model.pretrained={tmp_path / 'in-one-file'}", LORA)
    tunes.assert_identical("whole", "run", 6)
    assert load_weights(run)


def test_a_run_is_not_put_into_the_folder_of_its_base(bases, tunes, tmp_path):
    save_adapter(bases.copy("qwen2", tmp_path / "base"), tmp_path / "adapter")
    before = snapshot(tmp_path / "base")
    for run, start in (("base", "base"), ("base", "adapter"), ("adapter", "adapter")):
        with pytest.raises(InputError, match="`output_dir` holds a model"):
            tunes.train(run, f"model.pretrained={tmp_path / start}")
    assert snapshot(tmp_path / "base") == before


def test_a_run_starts_from_another_with_or_without_its_adapter(bases, tunes, tmp_path):
    tunes.train("first", f"model.pretrained={bases['llama']}", LORA)
    start = (f"model.pretrained={tmp_path / 'first'}", "training.max_steps=2")
    tunes.train("merged", *start, "model.lora=null")
    tunes.train("adapter", *start, stop_at=1)
    assert tunes.column("merged")[0] == pytest.approx(tunes.column("adapter")[0], abs=1e-5)
    assert tunes.column("merged")[0] < tunes.column("first")[0] - 0.1
    assert ("model", "model.norm.weight") in tunes.tensors("merged", 2)
    for field in ("rank=2", "alpha=12", "layers=1", "targets=q_proj"):
        with pytest.raises(InputError, match="they follow from the adapter"):
            tunes.train("other", *start, f"model.lora.{field}")
    shutil.rmtree(tmp_path / "first")
    tunes.train("adapter", *start)
    assert tunes.tensors("adapter", 2).keys() == tunes.tensors("adapter", 1).keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": [0]},
        {"target_modules": r".*(0.*k|1.*up)_proj", "init_lora_weights": "gaussian", "lora_dropout": 0.1},
        {"exclude_modules": ["o_proj"], "task_type": None},
    ],
)
def test_any_choice_of_layers_in_peft_is_followed(bases, tmp_path, settings):
    expected = their_logits(save_adapter(bases["llama"], tmp_path / "adapter", **settings))
    assert_allclose(our_logits(tmp_path / "adapter"), expected, **CLOSE)
    export(tmp_path / "adapter", tmp_path / "again", format="peft")
    assert_allclose(their_logits(in_peft(tmp_path / "again")), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_bias": True}, "`lora_bias`: True"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights`: 'pissa'"),
        ({"target_modules": ["lm_head"]}, "`lm_head"),
        ({"target_modules": ["embed_tokens"]}, "`model.embed_tokens"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(bases, tmp_path, settings, cause):
    save_adapter(bases["qwen3"], tmp_path, **settings)
    with pytest.raises(InputError, match=cause):
        load_weights(tmp_path)


def test_an_adapter_that_fits_neither_its_settings_nor_its_base(bases, tmp_path):
    save_adapter(bases["qwen3"], tmp_path)
    settings = tmp_path / "adapter_config.json"
    original = settings.read_text()
    for values, cause in (
        ({"r": 2}, "has the shape"),
        ({"r": "many"}, "no usable `r`"),
        ({"rank_pattern": {"(": 2}}, "no usable"),
        ({"rank_pattern": {"q_proj": 2}}, "has the shape"),
        ({"use_dora": True}, "It lacks .*lora_magnitude_vector"),
        ({"modules_to_save": "norm"}, "no usable `modules_to_save`"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": str(tmp_path)}, "is an adapter itself"),
        ({"base_model_name_or_path": str(bases["llama"])}, "has the shape"),
        ({"base_model_name_or_path": str(bases["gpt2"])}, "no linear layer in a block"),
    ):
        settings.write_text(json.dumps(json.loads(original) | values))
        with pytest.raises(InputError, match=cause):
            load_weights(tmp_path)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.lora.targets=lm_head", "`model.lora.targets` has `lm_head`.*`q_proj`"),
        ("model.lora.targets=[]", "`model.lora.targets` is empty"),
        ("model.lora.layers=3", "`model.lora.layers` is 3, but the model has 2 blocks"),
        ("model.frozen_dtype=bf16", "`model.frozen_dtype` has no effect without `model.lora`"),
        ("model.layers=3", "`model.layers` was 2 and is now 3"),
        ("model.variant=qwen3", "`model.variant` was llama and is now qwen3"),
        ("model.revision=main", "a `revision` means nothing"),
    ],
)
def test_bad_settings(bases, tunes, setting, cause):
    with pytest.raises(InputError, match=cause):
        tunes.train("run", f"model.pretrained={bases['llama']}", setting)
