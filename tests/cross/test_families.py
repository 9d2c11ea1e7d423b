"""Granite, Gemma, Qwen3-MoE, Qwen3.5 and gpt-oss, against Transformers and mlx-lm."""

import functools
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForImageTextToText

from bases import IDS, NEWER_BASES, WITH_IMAGES, in_transformers, our_logits, their_logits
from reference import logits_and_loss
from unified_trainer.jobs.export import export
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model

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
    gradients = {}
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.numpy()
        if re.search(r"experts\.\w+_proj$", name):
            name, gradient = (
                f"{name}.weight",
                gradient.mT if model.config.model_type == "gpt_oss" else gradient,
            )
        gradients[name.replace("_proj_bias", "_proj.bias")] = gradient
    return np.concatenate(logits, 1), gradients


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize("name", NEWER_BASES)
def test_logits_and_gradients_of_packed_rows_and_the_cache(bases, name, native):
    engine, (logits, gradients) = (
        load_engine(open_model(bases[name]), native, ema=False),
        of_transformers(bases[name]),
    )
    second = np.indices(IDS.shape, np.int32)[1] >= BORDER
    batch = {"input_ids": IDS, "labels": IDS[::-1].copy(), "segment_ids": second.astype(np.int32)}
    batch["position_ids"] = (np.arange(IDS.shape[1]) - BORDER * second).astype(np.int32)
    assert_allclose(engine.outputs(batch)["logits"], logits, **CLOSE)
    ours = engine.gradients(batch)
    assert ours.keys() == gradients.keys()
    for key, expected in gradients.items():
        assert_allclose(ours[key], expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=key)

    start, cache = engine.logits(IDS[:, BORDER:-1])
    assert_allclose(
        np.concatenate([start, engine.logits(IDS[:, -1:], cache)[0]], 1), logits[:, BORDER:], **CLOSE
    )


def in_mlx_lm(folder):
    import mlx.core as mx
    import mlx_lm

    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(IDS)))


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
