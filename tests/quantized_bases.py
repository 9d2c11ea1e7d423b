"""Tiny models as mlx-lm, bitsandbytes, compressed-tensors and Transformers quantize and save them."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from bases import BASES, IDS, NEWER_BASES, WITH_IMAGES, edit_json, save_base
from toy_tokenizer import byte_pairs
from unified_trainer.jobs.export.export import export

MLX_FAMILIES = [name for name in [*BASES, *NEWER_BASES, *WITH_IMAGES] if name != "gpt2-untied"]
"""mlx-lm's GPT-2 is always tied."""
_WIDER = {"intermediate_size": 96, "head_dim": 16, "moe_intermediate_size": 32, "linear_value_head_dim": 16}
_WIDER |= {"shared_intermediate_size": 96, "shared_expert_intermediate_size": 32, "global_head_dim": 32}
_FOR_MLX_LM = {
    "mistral": {"sliding_window": None},
    "granite": {"intermediate_size": 128},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 200.0}},
}
"""It has no window for Mistral, one limit for gpt-oss, and groups of 64 for some of Granite's layers."""


def save_wide(name, folder, **changes):
    """One of the usual bases, with widths that groups of 32 divide, and some that 64 does not."""
    own = (BASES | NEWER_BASES)[name.removesuffix("+images")][2]
    wider = {key: size for key, size in _WIDER.items() if key in own}
    if own.get("hidden_size_per_layer_input"):
        wider["hidden_size_per_layer_input"] = 32
    save_base(name, folder, **{"hidden_size": 64} | wider | _FOR_MLX_LM.get(name, {}) | changes)
    return folder


def tensors_in(folder):
    return {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


def rewritten(folder, to, change, **settings):
    """Copy a folder into one file, after `change` has altered its tensors in place."""
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("model*.safetensors*"))
    change(tensors := tensors_in(folder))
    save_file(
        {name: x.contiguous() for name, x in tensors.items()}, to / "model.safetensors", {"format": "pt"}
    )
    edit_json(to / "config.json", **settings)
    return to


def loader_for(name):
    return AutoModelForImageTextToText if name in WITH_IMAGES else AutoModelForCausalLM


def by_mlx_lm(dense, folder, **options):
    from mlx_lm import convert

    convert(str(dense), str(folder), **options)
    return folder


def mlx_lm_logits(folder, adapter=None):
    """With the scales widened first, MLX decodes in fp32."""
    import mlx.core as mx
    import mlx_lm

    model, _ = mlx_lm.load(str(folder), adapter_path=adapter and str(adapter))
    model.set_dtype(mx.float32)
    with mlx_without_compiler():
        return np.array(model(mx.array(IDS)))


@contextmanager
def mlx_without_compiler():
    """It would spend seconds in a C++ compiler."""
    import mlx.core as mx

    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


@torch.compiler.set_stance("force_eager")
def by_bitsandbytes(dense, folder, loader=AutoModelForCausalLM, **options):
    config = BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options)
    loader.from_pretrained(dense, quantization_config=config, device_map="cpu").save_pretrained(folder)
    byte_pairs().save_pretrained(folder)
    return folder


def by_compressed_tensors(dense, folder, dtype=torch.bfloat16, ignore=("lm_head",), **weights):
    """Return the folder, and the matrices as the library decodes them in fp32."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(dense, dtype=dtype)
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": group}, ignore=list(ignore))
    )
    layers = {name: one for name, one in model.named_modules() if hasattr(one, "weight_scale")}
    for layer in layers.values():
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        found = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(found[0])
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(found[1])
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    byte_pairs().save_pretrained(folder)
    decoded = {}
    for name, layer in layers.items():
        state = layer.state_dict() | {"weight_scale": layer.weight_scale.float()}
        state = PackedQuantizationCompressor.decompress(state, layer.quantization_scheme)
        decoded[f"{name}.weight"] = state["weight"].numpy()
    return folder, decoded


def by_fp8(dense, folder, block, **options):
    """Return the folder, and the matrices as Transformers decodes them.

    Its loader quantizes only on a GPU, so its operations are called directly. They take only whole blocks, so
    a matrix is filled up with zeros first, and cut back afterwards.
    """
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, decoded = FineGrainedFP8Config(weight_block_size=block, **options), {}
    quantizer = FineGrainedFP8HfQuantizer(config)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
            rows, columns = tensors[name].shape[-2:]
            whole = torch.nn.functional.pad(tensors[name], (0, -columns % block[1], 0, -rows % block[0]))
            tensors.update(Fp8Quantize(quantizer).convert({name: whole}))
            parts = tensors[name], tensors[f"{name}_scale_inv"]
            weights = Fp8Dequantize(quantizer)._dequantize_one(*parts, torch.float32)
            decoded[name], tensors[name] = (
                weights[..., :rows, :columns].numpy(),
                parts[0][..., :rows, :columns],
            )

    settings = json.loads(config.to_json_string(use_diff=False))
    return rewritten(dense, folder, quantize, quantization_config=settings), decoded


def in_mxfp4(dense, folder):
    """gpt-oss as it is published. Transformers' quantizer needs a GPU, so the codes are MLX's."""
    import mlx.core as mx

    def quantize(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            matrix = mx.array(tensors.pop(name).mT.float().contiguous().numpy())
            codes, scales = (np.array(x) for x in mx.quantize(matrix, mode="mxfp4"))
            tensors[f"{name}_blocks"] = torch.from_numpy(codes.view(np.uint8).reshape(*scales.shape, 16))
            tensors[f"{name}_scales"] = torch.from_numpy(scales)

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return rewritten(dense, folder, quantize, quantization_config=settings)


@dataclass
class QuantizedBases:
    """Each is built when it is first asked for, as in `bases["llama", "nf4"]`."""

    folder: Path

    def __getitem__(self, key):
        name, kind = key
        if not (folder := self.folder / f"{name}.{kind}").exists():
            self._make(name, kind, folder)
        return folder

    def _make(self, name, kind, folder):
        if kind == "dense":
            save_wide(name, folder)
        elif kind == "for mlx-lm" and name == "gpt-oss":
            in_mxfp4(self[name, "exported"], folder)
        elif kind in ("for mlx-lm", "exported"):
            # It needs the older keys that published models have, and an export adds.
            export(self[name, "dense"], folder, format="hf")
        elif kind == "mlx":
            by_mlx_lm(self[name, "for mlx-lm"], folder, quantize=True, q_group_size=32)
        elif kind == "gguf":
            export(self[name, "dense"], folder, dtype="q4_0")
        elif kind == "nf4":
            by_bitsandbytes(self[name, "dense"], folder, loader_for(name), bnb_4bit_use_double_quant=True)
        elif kind == "int4":
            by_compressed_tensors(
                self[name, "dense"], folder, strategy="group", group_size=32, symmetric=False
            )
        else:
            assert kind == "fp8"
            by_fp8(self[name, "dense"], folder, (32, 32))
