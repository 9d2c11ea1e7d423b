"""Adapters of every kind and family, into and out of mlx-lm."""

import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

pytest.importorskip("mlx_lm")
pytest.importorskip("peft")

from adapters import LORA
from bases import edit_json, our_logits
from quantized_bases import mlx_lm_logits
from quantized_runs import (
    CLOSE,
    DORA,
    ROWS,
    assert_base_goes_along,
    assert_leaves,
    assert_starts_from_mlx_lm,
    settings_of,
    trained_by_mlx_lm,
)
from toy_tokenizer import CHATML
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (
            "qwen3-moe",
            ["model.lora.targets=all-linear", "model.lora.layers=1", "model.lora.variant=rslora", ROWS],
        ),
        ("gpt-oss", ["model.lora.targets=router,gate_up_proj", 'model.lora.rank_pattern={"router": 2}']),
        ("granite4", [DORA, 'model.lora.alpha_pattern={"0.self_attn.q_proj": 5}']),
    ],
)
def test_each_kind_of_adapter_on_a_base_in_the_layout_of_transformers(quantized, tunes, name, overrides):
    assert_leaves(tunes, quantized[name, "for mlx-lm"], *overrides)


@pytest.mark.parametrize(
    ("name", "kind", "overrides", "cause", "is_packed"),
    [
        ("gpt-oss", "for mlx-lm", ["model.add_tokens=<tool>"], "tokens or a head", True),
        ("llama", "nf4", [], "it is in bitsandbytes' NF4", False),
        ("llama", "dense", [], "does not have `rope_", False),
    ],
)
def test_a_base_that_mlx_lm_cannot_read_as_trained_goes_along(
    quantized, tunes, caplog, name, kind, overrides, cause, is_packed
):
    assert_base_goes_along(tunes, caplog, quantized[name, kind], overrides, cause, is_packed)


def test_the_base_that_goes_along_has_the_codes_that_mlx_lm_would_give_it(quantized, tunes):
    base = quantized["llama", "for mlx-lm"]
    adapter = assert_leaves(tunes, base, "model.quantization.group_size=32", is_copied=True)
    ours, theirs = (load_file(x / "model.safetensors") for x in (adapter / "base", quantized["llama", "mlx"]))
    names = [name for name in theirs if "_proj." in name]
    assert len(names) == 42
    for name in names:
        assert ours[name].tobytes() == theirs[name].tobytes()


def test_mlx_lm_gets_the_template_and_the_tokens_of_the_run(quantized, tunes, tmp_path, caplog):
    import mlx_lm

    (template := tmp_path / "template.jinja").write_text("<s>" + CHATML)
    base = quantized["qwen3", "mlx"]
    adapter = assert_leaves(tunes, base, f"data.chat_template={template}", is_copied=True)
    assert "chat template" in caplog.text
    assert mlx_lm.load(str(adapter / "base"))[1].chat_template == template.read_text()

    many = ",".join(f"<{number}>" for number in range(40))
    tunes.train("grown", f"model.pretrained={base}", LORA, f"model.add_tokens={many}", stop_at=1)
    export(tmp_path / "grown", out := tmp_path / "out", format="mlx")
    logits = our_logits(tmp_path / "grown")
    assert logits.shape[-1] > 320
    assert_allclose(mlx_lm_logits(out / "base", out), logits, **CLOSE)
    with pytest.raises(InputError, match="`--adapter` is set, but the adapter has tokens"):
        export(tmp_path / "grown", tmp_path / "alone", format="mlx", adapter=True)


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("llama", ["model.lora.also_train=norm"], "`model.lora.also_train` has `norm`"),
        ("llama", [ROWS, DORA], "`model.lora.train_tokens`.*DoRA"),
        ("llama", [f"model.lora.train_tokens={list(range(257))}"], "has 257 rows"),
        ("llama", ["model.rope_theta=77"], "`model.rope_theta`: 77.*mlx-lm would use"),
        ("llama", ["model.type=transformers"], "for built-in models"),
        ("gpt2-untied", [], "`model.tie_embeddings`"),
    ],
)
def test_what_mlx_lm_cannot_take_is_refused_by_name(bases, tunes, name, overrides, cause):
    tunes.train("run", f"model.pretrained={bases[name]}", LORA, *overrides, stop_at=1)
    with pytest.raises(InputError, match=cause):
        export(tunes.folder / "run", tunes.folder / "out", format="mlx")
    assert not (tunes.folder / "out").exists()


@pytest.mark.parametrize(
    ("name", "fields"),
    [("mistral", ["sliding_window"]), ("gpt-oss", ["swiglu_limit", "rope_scaling.truncate"])],
)
def test_a_setting_that_mlx_lm_ignores_is_named(bases, tunes, caplog, name, fields):
    tunes.train("run", f"model.pretrained={bases[name]}", LORA, stop_at=1)
    export(tunes.folder / "run", tunes.folder / "out", format="mlx", adapter=True)
    assert all(f"mlx-lm ignores `model.{field}`" in caplog.text for field in fields)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("qwen3-moe", "mlx", {"num_layers": 1}),
        ("granite4", "for mlx-lm", {"fine_tune_type": "dora"}),
    ],
)
def test_an_adapter_that_mlx_lm_trained_is_a_starting_point(quantized, tunes, name, kind, options):
    assert_starts_from_mlx_lm(tunes, quantized[name, kind], **options)


def test_an_altered_adapter_of_mlx_lm_is_refused(quantized, tmp_path):
    adapter = trained_by_mlx_lm(quantized["llama", "mlx"], tmp_path / "theirs")
    original, tensors = settings_of(adapter), load_file(file := adapter / "adapters.safetensors")
    for settings, cause in [
        ({"fine_tune_type": "full"}, "only LoRA and DoRA"),
        ({"fine_tune_type": "dora"}, r"lacks `model.layers.0.self_attn.q_proj.m`"),
        ({"lora_parameters": {"rank": 8, "alpha": 16}}, "no usable `rank`, `scale`"),
        ({"lora_parameters": {"rank": 10**12, "scale": 2}}, "has the shape"),
        ({"model": str(tmp_path / "gone")}, "name it with `model` in its adapter_config.json"),
        ({"model": str(quantized["qwen3.5", "mlx"])}, "without a place"),
    ]:
        edit_json(adapter / "adapter_config.json", **original | settings)
        with pytest.raises(InputError, match=cause):
            open_model(adapter).stored_specs()
    (tmp_path / "beside").symlink_to(quantized["llama", "mlx"])
    edit_json(adapter / "adapter_config.json", model="beside")
    assert open_model(adapter).base.path == tmp_path / "beside"
    assert open_model(adapter, LoadOptions(base=quantized["llama", "dense"])).stored_specs()
    edit_json(adapter / "adapter_config.json", **original)
    del tensors["model.layers.1.mlp.up_proj.lora_b"]
    save_file(tensors, file)
    with pytest.raises(InputError, match=r"lacks `model.layers.1.mlp.up_proj.lora_b`"):
        open_model(adapter).stored_specs()
