"""Adapters that PEFT makes, saves and loads."""

import numpy as np
import peft
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from bases import enliven, in_transformers

CLOSE = {"rtol": 0, "atol": 1e-4}
LORA = "model.lora={rank: 4, alpha: 6}"


def with_adapter(model, **settings):
    """All that trains is random, but for DoRA's lengths, which are only disturbed."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    enliven((one for name, one in trained.items() if "magnitude" not in name), seed=1)
    for one in (one for name, one in trained.items() if "magnitude" in name):
        one.data *= torch.linspace(0.8, 1.2, len(one))
    return model


def save_adapter(base, folder, loader=AutoModelForCausalLM, **settings):
    """Returns PEFT's model."""
    model = with_adapter(in_transformers(base, loader), **settings)
    model.save_pretrained(folder)
    return model


def in_peft(folder, **options):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def assert_relay_is_unbroken(tunes, base, *overrides):
    settings = (f"model.pretrained={base}", LORA, *overrides)
    tunes.train("whole", *settings)
    for backend, stop_at in (("mlx", 2), ("jax", 4), ("torch", 6)):
        tunes.train("relay", *settings, f"backend={backend}", stop_at=stop_at)
    assert_allclose(tunes.column("relay"), tunes.column("whole"), **CLOSE)
    assert_allclose(tunes.column("relay", "grad_norm"), tunes.column("whole", "grad_norm"), rtol=1e-3)
    whole = tunes.tensors("whole", 6)
    for key, tensor in tunes.tensors("relay", 6).items():
        assert np.linalg.norm(tensor - whole[key]) <= 1e-2 * np.linalg.norm(whole[key]), key
