"""Runs an export in Transformers, or an adapter in PEFT, on the CPU in fp32."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from huggingface_hub import constants

from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.model_io.consumer import Answers, Questions
from unified_trainer.model_io.export import OWN_BASE, Export
from unified_trainer.model_io.saved_model import GENERATION_CONFIG
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.utils.errors import RunError, quoted
from unified_trainer_hf.models.pretrained import PretrainedModel
from unified_trainer_hf.models.quantized.compressed import Compressed
from unified_trainer_hf.template import as_template_takes


def ask(job: Export, questions: Questions) -> Answers:
    import transformers

    saved, name = job.saved, "AutoModelForCausalLM"
    if saved.config.type == "transformers":
        name = transformers_plugin().auto_class_name(saved.base or saved, job.trust_code)
    with _without_progress_bars():
        model, report = getattr(transformers, name).from_pretrained(
            job.out, output_loading_info=True, **_options(job)
        )
    if missing := sorted(report["missing_keys"]):
        raise RunError(f"it finds no {quoted(missing, 3)}")
    return _answers(model, job, questions, _stops(model.generation_config))


def ask_peft(job: Export, questions: Questions) -> Answers:
    _import_bitsandbytes_offline()
    import peft
    import transformers

    settings = json.loads((job.out / "adapter_config.json").read_bytes())
    loader = peft.AutoPeftModelForCausalLM if settings.get("task_type") else peft.AutoPeftModel
    with _without_progress_bars():
        model = loader.from_pretrained(str(job.out), **_options(job), **_decoding(job))
    if any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in model.parameters()):
        # A quantized base loads in the type that it is stored in, and so do the modules that trained whole.
        model.float().load_adapter(str(job.out), model.active_adapter)
    stops = of_base = _stops(model.generation_config)
    if (job.out / GENERATION_CONFIG).is_file():
        stops = _stops(transformers.GenerationConfig.from_pretrained(job.out))
    note = f"takes the base's stop tokens, unless `generate` is given the adapter's {GENERATION_CONFIG}"
    answers = _answers(model, job, questions, stops)
    return replace(answers, arithmetic=_decoded_in(job), notes=[note] if stops != of_base else [])


def encoded(tokenizer: Any, questions: Questions) -> list[int]:
    """Return the ids that a tokenizer of Transformers or mlx-lm gives the chat, or else the untidy text."""
    if not questions.messages:
        ids = tokenizer.encode(questions.untidy, verbose=False)
        return ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids  # A prompt is no whole document.
    if not tokenizer.chat_template:
        raise RunError("it finds no chat template")
    messages = as_template_takes(questions.messages, tokenizer.get_chat_template())
    options = {"add_generation_prompt": True, "return_dict": False, **questions.variables}
    return list(tokenizer.apply_chat_template(messages, **options))


def _import_bitsandbytes_offline() -> None:
    """Import what PEFT would. On some CPUs, that import fetches a kernel from the Hub."""
    if not find_spec("bitsandbytes"):
        return
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        import_module("bitsandbytes")
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _options(job: Export) -> dict[str, Any]:
    return {"dtype": "float32", "use_safetensors": True, "trust_remote_code": job.trust_code}


def _named_base(job: Export) -> PretrainedModel | None:
    """Return the run's base, unless the adapter has a copy of it."""
    base = job.saved.base
    return base if isinstance(base, PretrainedModel) and not (job.out / OWN_BASE).is_dir() else None


def _decoded_in(job: Export) -> str:
    """Return the type to which the base is decoded. compressed-tensors takes that of the stored model."""
    base = _named_base(job)
    return base.stored_in if base and isinstance(base.scheme, Compressed) else "fp32"


def _decoding(job: Export) -> dict[str, Any]:
    """Return the options with which Transformers decodes a quantized base, as PEFT needs but for NF4."""
    from transformers.quantizers import AutoQuantizationConfig

    if not (base := _named_base(job)):
        return {}
    settings = json.loads((base.folder / "config.json").read_bytes()).get("quantization_config") or {}
    if settings.get("quant_method") in (None, "bitsandbytes"):
        return {}
    return {"quantization_config": AutoQuantizationConfig.from_dict(settings | {"dequantize": True})}


def _stops(generation_config: Any) -> frozenset[int]:
    return frozenset(stop_ids(json.dumps({"eos_token_id": generation_config.eos_token_id})))


def _answers(model: Any, job: Export, questions: Questions, stops: frozenset[int]) -> Answers:
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.out, trust_remote_code=job.trust_code)
    for module in model.eval().modules():
        if hasattr(getattr(module, "weight", None), "quant_state") and hasattr(module, "compute_dtype"):
            # bitsandbytes decodes to the base's type. For inference, it may also round its scales.
            module.train().compute_dtype = module.weight.quant_state.dtype = torch.float32
    with torch.no_grad():
        ids = torch.tensor([questions.text_ids], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu().numpy()
    return Answers(encoded(tokenizer, questions), questions.text_ids, logits, stops)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()
