"""Builds, loads and saves a model with Transformers."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.restore import check_fit, load_model, write_model
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TextModelConfig, TransformersConfig
from unified_trainer.models.outline import Outline
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.memory import is_out_of_memory
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.frozen import castable_layers
from unified_trainer_torch.tensors import ModuleState, from_numpy
from unified_trainer_torch.transformers_model.layers import outline_of, plan_for, simplify_linears
from unified_trainer_torch.transformers_model.quantizing import matrices_to_pack, quantized, with_packed

_KERNEL_ON_THE_HUB = re.compile(r'_implementation\w*": (\{[^}]*)?"[^"]*/')
_ASK = (
    "would run on this machine. If you trust whoever made them, set `model.trust_code: true`, or pass "
    "`--trust-code`."
)


def read_config(saved: SavedModel, trust_code: bool) -> Any:
    settings = json.loads(saved.texts()["config.json"])
    if (kind := str(settings.get("model_type"))) not in transformers.CONFIG_MAPPING:
        if not settings.get("auto_map"):
            raise InputError(f"{saved.path} is a `{kind}`, which this Transformers lacks. Upgrade that.")
        if not trust_code:
            raise InputError(f"{saved.path} is a `{kind}`, which comes as Python files, and those {_ASK}")
    if not trust_code and _KERNEL_ON_THE_HUB.search(json.dumps(settings)):
        raise InputError(f"The config.json of {saved.path} names kernels on the Hub, and those {_ASK}")
    with _as_input_error(saved):
        config = transformers.AutoConfig.from_pretrained(saved.folder, trust_remote_code=trust_code)
    _auto_class(config, saved)
    return config


def _auto_class(config: Any, saved: SavedModel) -> Any:
    auto_map = getattr(config, "auto_map", None) or ()
    is_text_alone = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if not config.is_encoder_decoder:
        if is_text_alone and not auto_map and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM  # Even under the type of a model with images
        for auto, known in (
            (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
            (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        ):
            if type(config) in known or auto.__name__ in auto_map:
                return auto
    raise InputError(f"{saved.path} is a `{config.model_type}`, which is no causal language model. Name one.")


def auto_class_name(saved: SavedModel, trust_code: bool) -> str:
    """Return the name of the `AutoModel` class that builds the model as it is trained."""
    return _auto_class(read_config(saved, trust_code), saved).__name__


def read_outline(saved: SavedModel, trust_code: bool) -> Outline:
    config = read_config(saved, trust_code)
    auto = _auto_class(config, saved)
    with _as_input_error(saved), torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=trust_code)
        _reshape(model, cast(TransformersConfig, saved.config))
    return outline_of(model)


def load(
    saved: SavedModel,
    settings: TransformersConfig,
    dtype: torch.dtype = torch.float32,
    *,
    placeholders: bool = False,
) -> Any:
    """Load a model on the CPU, in eval mode. It has its weights only if the library can read them.

    It is in fp32, unless all its tensors are stored in `dtype`, so that nothing is rounded. With
    `placeholders`, weights that are not read take no memory, and can be computed with but not written to.
    """
    trust_code = settings.trust_code
    config, folder = read_config(saved, trust_code), saved.folder_to_load()
    auto = _auto_class(config, saved)
    stored_dtypes = {spec.dtype for spec in saved.stored_specs().values() if "float" in spec.dtype}
    if stored_dtypes != {str(dtype).removeprefix("torch.")}:
        dtype = torch.float32

    def new() -> Any:
        return auto.from_config(copy.deepcopy(config), trust_remote_code=trust_code, dtype=torch.float32)

    with _as_input_error(saved):
        if folder is None:
            return simplify_linears(
                _reshape(_with_placeholders(new) if placeholders else new(), settings).eval()
            )
        model, report = auto.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=trust_code,
            use_safetensors=True,
            output_loading_info=True,
        )
        if dtype != torch.float32:
            with torch.device("meta"):
                in_fp32 = new()
            _upcast_constants(model, in_fp32)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{saved.path} lacks {quoted(missing, 5)}. Name a whole causal language model.")
    with _as_input_error(saved):
        return simplify_linears(_reshape(model, settings))


@torch.no_grad()
def _reshape(model: Any, settings: TransformersConfig) -> Any:
    """Give a model the vocabulary and the head of its settings. New rows are as `grown` has them."""
    if settings.vocab_size > model.config.get_text_config().vocab_size:
        sizes = {name: weight.shape for name, weight in model.named_parameters()}
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(settings.vocab_size, mean_resizing=False)
        for name, weight in model.named_parameters():
            if weight.shape != sizes.get(name, weight.shape):
                old = sizes[name][0]
                weight[old:] = weight[:old].float().mean() if weight.ndim == 1 else 0
    head = model.get_output_embeddings()
    if settings.untie_head and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _with_placeholders(build: Callable[[], Any]) -> Any:
    """Build a model with real buffers, whose weights are views of a few small tensors."""

    def on_meta(layer: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    @cache
    def filled(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.full(shape, 0.01, dtype=dtype)

    with register_module_parameter_registration_hook(on_meta):
        model = build()
    for weight in model.parameters():
        stored = weight.shape[1:] if weight.ndim == 3 else ()  # A product with experts needs real strides.
        replace_data(weight, filled(stored, weight.dtype).expand(weight.shape))
    return model


def replace_data(weight: nn.Parameter, data: torch.Tensor) -> None:
    """Give a parameter other data, on any device, so that it stays tied to whatever it is tied to."""
    torch.utils.swap_tensors(weight, nn.Parameter(data, weight.requires_grad))


def _upcast_constants(model: Any, in_fp32: nn.Module) -> None:
    """Recompute in fp32 the constants, such as an embedding's scale, that were made in the weights' dtype."""
    dtypes = {name: buffer.dtype for name, buffer in in_fp32.named_buffers(remove_duplicate=False)}
    for path, layer in model.named_modules():
        upcast = {
            name: buffer.float()
            for name, buffer in layer.named_buffers(recurse=False)
            if name in layer._non_persistent_buffers_set
            and buffer.dtype != dtypes.get(f"{path}.{name}".lstrip("."), buffer.dtype)
        }
        if upcast:
            layer._buffers.update(upcast)
            parameters = dict(layer._parameters)
            on_meta = {name: nn.Parameter(p.to("meta")) for name, p in parameters.items() if p is not None}
            layer._parameters.update(on_meta)
            for module in model.modules():
                if isinstance(module, transformers.PreTrainedModel) and layer in module.modules():
                    owner = module  # The innermost comes last.
            owner._init_weights(layer)
            layer._parameters.update(parameters)


def save_merged(folder: Path, job: Export, frozen_by: TextModelConfig | None = None) -> None:
    """Save a model with its adapter merged. `save_pretrained` gives the tensors their original names."""
    saved, config = job.saved, job.saved.config
    assert config.type == "transformers"
    base = saved.base or saved
    model = load(base, config)
    if config.lora:
        _merge(model, base, job)
    elif not base.folder_to_load():
        load_model(ModuleState(model), base, ema=job.ema)
    if frozen_by:
        _round_as_trained(model, base, frozen_by)
    _convert(model, job)
    # The base's own file replaces this one. The library refuses to save some that it loads.
    model.generation_config = transformers.GenerationConfig()
    with _quiet():
        model.save_pretrained(folder)


@torch.no_grad()
def _merge(model: Any, base: SavedModel, job: Export) -> None:
    saved, config = job.saved, job.saved.config
    assert config.lora is not None
    if not base.folder_to_load():
        write_model(ModuleState(model), outline_of(model).fitted(base.stored_tensors(), base.stored_specs()))
    plan = plan_for(model, config.lora)
    expected = {one.name: TensorSpec(one.shape, "") for one in plan.parameters()}
    check_fit(expected, saved.stored_specs(), saved.path, f"its base, {base.path}", fix="Name its own base.")
    _round_as_trained(model, base, config)
    adapter = dict(saved.stored_tensors(ema=job.ema))
    for name, weight in model.named_parameters():
        weight.copy_(from_numpy(plan.merged(name, weight.numpy(), adapter)))


@torch.no_grad()
def _round_as_trained(model: Any, base: SavedModel, config: TextModelConfig) -> None:
    """Round a base as the run with these settings did. It need not have that run's added tokens."""
    assert config.lora is not None
    plan = plan_for(model, config.lora.model_copy(update={"train_tokens": None}))
    packing = with_packed(plan, model, base, config.quantization) if config.quantization else plan
    if matrices := matrices_to_pack(model, packing):
        for name, packed in quantized(matrices, packing, base):
            matrices[name].copy_(from_numpy(packed.decoded()))
    for name, layer in castable_layers(model).items():
        if config.frozen_dtype in DTYPES and f"{name}.weight" not in matrices:
            layer.weight.copy_(layer.weight.to(DTYPES[config.frozen_dtype]))


def _convert(model: nn.Module, job: Export) -> None:
    """Give the model the export's dtype, and refuse weights that are not finite, before or after that."""
    dtype = getattr(torch, job.dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            continue
        finite = tensor.isfinite()
        # A buffer may be infinite on purpose, as a bound for clipping is.
        if not finite.all() and (isinstance(tensor, nn.Parameter) or tensor.isnan().any()):
            raise job.not_finite(name, overflows=False)
        if tensor.dtype != dtype and (finite != tensor.to(dtype).isfinite()).any():
            raise job.not_finite(name, overflows=True)
    model.to(dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the library's bars and reports, which would repeat what we say."""
    logs = transformers.logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


@contextmanager
def _as_input_error(saved: SavedModel) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # Its checks of a config raise kinds of their own.
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"Transformers cannot load {saved.path}: {reason}. Check that `from_pretrained` can."
        ) from None
