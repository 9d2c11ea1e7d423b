"""Schemes that are not read, and quantized folders that were cut or altered."""

import json

import pytest
import torch

from quantized_bases import by_bitsandbytes, by_mlx_lm, rewritten
from unified_trainer import load_weights
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

LAYER = "model.layers.1.mlp.down_proj"
STATE = f"{LAYER}.weight.quant_state.bitsandbytes__nf4"


def assert_refused(folder, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_weights(folder)
    assert str(folder) in str(caught.value)


def with_setting(folder, to, path, value):
    """Copy a folder, with a dotted key of its quantization's settings changed."""
    settings = json.loads((folder / "config.json").read_text())
    top = "quantization" if "quantization" in settings else "quantization_config"
    *outer, key = path.split(".")
    place = settings[top]
    for part in outer:
        place = place[part]
    place[key] = value
    return rewritten(folder, to, lambda tensors: None, **{top: settings[top]})


WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        *(("nf4", "quant_method", name, f"`{name}`") for name in ("gptq", "awq", "hqq", "mxfp8", "modelopt")),
        ("nf4", "bnb_4bit_quant_type", "fp4", "bitsandbytes' `fp4`"),
        ("mlx", "mode", "mxfp8", "MLX's `mxfp8`"),
        ("mlx", "mode", "mxfp4", "embed_tokens.scales` is bfloat16, not uint8"),
        ("mlx", "bits", 7, "`bits`: 7"),
        ("mlx", "bits", 8, "gives 8 bits in groups of 32: `model.*weight` has"),
        ("mlx", "group_size", 2**60, "`group_size`: 1152921504606846976"),
        ("mlx", "group_size", 64, "gives 4 bits in groups of 64"),
        ("mlx", "lm_head", {"bits": "4"}, "`bits`: '4'"),
        ("fp8", "weight_block_size", None, "`fp8` without `weight_block_size`"),
        ("fp8", "weight_block_size", [0, 32], "`weight_block_size`: .0, 32"),
        ("fp8", "weight_block_size", [16, 32], "gives blocks of 16 by 32: `model.*scale_inv`"),
        ("fp8", "activation_scheme", "static", "`activation_scheme`: 'static'"),
        ("fp8", "quant_method", "mxfp4", "quantized .MXFP4., but no tensor is"),
        ("int4", "format", "nvfp4-pack-quantized", "`format`: 'nvfp4-pack-quantized'"),
        ("int4", "transform_config", {"config_groups": {}}, "`transform_config`"),
        ("int4", "kv_cache_scheme", {"num_bits": 8}, "`kv_cache_scheme`"),
        ("int4", "config_groups", [], "`config_groups`"),
        ("int4", "config_groups.group_0.input_activations", {"num_bits": 8}, "`input_activations`"),
        ("int4", f"{WEIGHTS}.actorder", "group", "`actorder`: 'group'"),
        ("int4", f"{WEIGHTS}.num_bits", 8, "`num_bits`: 8"),
        ("int4", f"{WEIGHTS}.group_size", -32, "`group_size`: -32"),
        ("int4", f"{WEIGHTS}.group_size", 16, "gives groups of 16"),
        ("int4", f"{WEIGHTS}.symmetric", True, "gives `symmetric`: true: `model.*` has zero points"),
    ],
)
def test_a_setting_is_refused_by_name(quantized, tmp_path, kind, key, value, cause):
    assert_refused(with_setting(quantized["llama", kind], tmp_path / "altered", key, value), cause)


def test_other_schemes_as_their_makers_write_them(quantized, tmp_path):
    dense = quantized["llama", "for mlx-lm"]
    assert_refused(by_mlx_lm(dense, tmp_path / "a", quantize=True, q_mode="nvfp4"), "MLX's `nvfp4`")
    fp4 = by_bitsandbytes(dense, tmp_path / "b", bnb_4bit_quant_type="fp4")
    assert_refused(with_setting(fp4, tmp_path / "c", "bnb_4bit_quant_type", "nf4"), "bitsandbytes' `fp4`, in")
    assert_refused(by_bitsandbytes(dense, tmp_path / "d", load_in_4bit=False, load_in_8bit=True), "`int8`")


def in_state(**changes):
    def change(tensor):
        text = json.dumps(json.loads(bytes(tensor.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("kind", "name", "change", "cause"),
    [
        ("mlx", f"{LAYER}.scales", lambda x: x * torch.nan, f"`{LAYER}.weight` is not finite"),
        ("nf4", STATE, lambda x: x[:-1], "holds no settings in JSON"),
        ("nf4", STATE, in_state(shape=[2**39, 2**39]), "3,072 bytes, but its state claims"),
        ("nf4", STATE, in_state(shape=[96, 64]), r"has the shape \(96, 64\), not \(64, 96\)"),
        ("nf4", STATE, in_state(shape=[-64, -96]), "no usable `shape`"),
        ("nf4", STATE, in_state(blocksize=0), "no usable `blocksize`"),
        ("nf4", STATE, in_state(blocksize=128), r"absmax` has the shape \(96,\), not \(48,\)"),
        ("nf4", STATE, in_state(nested_offset="1"), "no usable `nested_offset`"),
        ("nf4", f"{LAYER}.weight.quant_map", lambda x: -x, "does not hold NF4's values"),
        ("fp8", f"{LAYER}.weight", lambda x: torch.full_like(x, torch.nan), "is not finite"),
        ("fp8", f"{LAYER}.weight", lambda x: x.view(torch.float8_e5m2), "is F8_E5M2"),
        ("int4", f"{LAYER}.weight_shape", lambda x: x * 2**30, "weight_shape` claims"),
        ("int4", f"{LAYER}.weight_g_idx", lambda _: torch.arange(96), "`actorder`"),
        ("int4", f"{LAYER}.weight", lambda _: torch.zeros(64, 96), "both dense and quantized"),
    ],
)
def test_an_altered_tensor_is_named(quantized, tmp_path, kind, name, change, cause):
    def alter(tensors):
        tensors[name] = change(tensors.get(name))

    assert_refused(rewritten(quantized["llama", kind], tmp_path / "altered", alter), cause)


SPOILS = {
    "missing": lambda tensors, name: tensors.pop(name),
    "cut": lambda tensors, name: tensors.update({name: tensors[name][:-1]}),
    "narrow": lambda tensors, name: tensors.update({name: tensors[name][..., :0]}),
    "scalar": lambda tensors, name: tensors.update({name: tensors[name].flatten()[0].clone()}),
    "retyped": lambda tensors, name: tensors.update(
        {name: torch.ones_like(tensors[name], dtype=torch.int16)}
    ),
}


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        *(("llama", kind, LAYER) for kind in ("mlx", "nf4", "fp8", "int4")),
        ("gpt-oss", "for mlx-lm", "model.layers.1.mlp.experts.down_proj"),
        ("gpt-oss", "mlx", "model.layers.1.mlp.experts.up_proj"),
    ],
)
def test_no_part_of_a_matrix_can_be_spoilt_unnoticed(quantized, tmp_path, name, kind, layer):
    folder, parts = quantized[name, kind], []
    rewritten(folder, tmp_path / "whole", lambda tensors: parts.extend(x for x in tensors if layer in x))
    assert len(parts) >= 2
    for part in parts:
        for how, spoil in SPOILS.items():
            altered = rewritten(folder, tmp_path / f"{part} {how}", lambda x: spoil(x, part))  # noqa: B023
            assert_refused(altered, f"`{layer}")


@pytest.mark.parametrize(
    ("name", "kind", "settings", "cause"),
    [
        ("llama", "mlx", {"quantization": None, "quantization_config": None}, "is uint32"),
        ("llama", "fp8", {"quantization_config": None}, "is float8_e4m3fn"),
        ("llama", "nf4", {"quantization_config": "nf4"}, "no usable `quantization_config`"),
        ("llama", "nf4", {"model_type": "phi3"}, "quantized .bitsandbytes' NF4.*`model_type`: 'phi3'"),
        ("llama", "mlx", {"hidden_size": 2**40}, "has the shape"),
        ("llama", "mlx", {"num_hidden_layers": 10**9}, "claims 1,000,000,000 blocks"),
        (
            "qwen3-moe",
            "fp8",
            {"num_experts": 10**9, "num_local_experts": 10**9},
            "claims 1,000,000,000 experts",
        ),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(quantized, tmp_path, name, kind, settings, cause):
    assert_refused(rewritten(quantized[name, kind], tmp_path / "altered", lambda _: None, **settings), cause)


def test_claimed_blocks_are_refused_as_the_folder_is_opened(quantized, tmp_path):
    """A command asks for the settings of each block before it asks for a tensor."""
    folder = rewritten(
        quantized["llama", "mlx"], tmp_path / "altered", lambda _: None, num_hidden_layers=5000
    )
    with pytest.raises(InputError, match="claims 5,000 blocks"):
        open_model(folder)


def test_transformers_is_given_no_folder_that_it_would_misread(quantized, tmp_path):
    with pytest.raises(InputError, match=r"only the built-in models read.*Remove `model.type`"):
        open_model(quantized["llama", "nf4"], LoadOptions(in_transformers=True))
    dense = by_mlx_lm(quantized["qwen3.5", "for mlx-lm"], tmp_path / "dense")
    with pytest.raises(InputError, match="layout of mlx-lm"):
        open_model(dense, LoadOptions(in_transformers=True)).folder_to_load()
