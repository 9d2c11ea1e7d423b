"""Checks of folders and adapters against mlx-lm, which the quick and the slow tests share."""

import json
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from adapters import LORA, in_peft
from bases import in_transformers, our_logits, their_logits
from quantized_bases import mlx_lm_logits, mlx_without_compiler
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.loading import open_model

CLOSE = {"rtol": 0, "atol": 2e-4}
"""The logits reach 10, and two frameworks add up their products in different orders."""
ROWS, DORA = "model.lora.train_tokens=[152,249,3]", "model.lora.variant=dora"


def settings_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def assert_leaves(tunes, base, *overrides, is_copied=False):
    """Train, export, and compare the logits in mlx-lm, and here again. Return the adapter's folder."""
    tunes.train("run", f"model.pretrained={base}", LORA, *overrides, stop_at=2)
    export(tunes.folder / "run", adapter := tunes.folder / "adapter", format="mlx")
    logits, named = our_logits(tunes.folder / "run"), settings_of(adapter)["model"]
    assert named == str(adapter / "base" if is_copied else base)
    assert np.abs(logits - mlx_lm_logits(named)).max() > 0.01
    assert_allclose(mlx_lm_logits(named, adapter), logits, **CLOSE)
    assert_allclose(our_logits(adapter), logits, **CLOSE)
    return adapter


def trained_by_mlx_lm(base, folder, **options):
    """Run `mlx_lm.lora` for two steps."""
    from mlx_lm import lora

    folder.mkdir()
    for split in ("train", "valid"):
        (folder / f"{split}.jsonl").write_text('{"text": "a few words to learn"}\n' * 2)
    given = {"model": str(base), "data": str(folder), "adapter_path": str(folder), "train": True}
    given |= {"iters": 2, "batch_size": 1, "val_batches": 1, "learning_rate": 3e-3, "num_layers": -1}
    with mlx_without_compiler():
        lora.run(SimpleNamespace(**lora.CONFIG_DEFAULTS | given | options))
    return folder


def assert_starts_from_mlx_lm(tunes, base, *, to_peft=True, **options):
    adapter = trained_by_mlx_lm(base, tunes.folder / "theirs", **options)
    logits = mlx_lm_logits(base, adapter)
    assert np.abs(logits - mlx_lm_logits(base)).max() > 0.01
    assert_allclose(our_logits(adapter), logits, **CLOSE)
    if to_peft:
        export(adapter, tunes.folder / "peft", format="peft")
        assert_allclose(their_logits(in_peft(tunes.folder / "peft")), logits, **CLOSE)
    tunes.train("run", f"model.pretrained={adapter}", "optimizer.learning_rate=1e-9", stop_at=1)
    assert_allclose(our_logits(tunes.folder / "run"), logits, **CLOSE)


def assert_base_goes_along(tunes, caplog, base, overrides, cause, is_packed):
    adapter = assert_leaves(tunes, base, *overrides, is_copied=True)
    assert cause in caplog.text and "a copy as it was trained" in caplog.text
    copy = open_model(adapter / "base")
    assert bool(copy.packed_formats()) == is_packed
    if is_packed and (formats := open_model(base).packed_formats()):
        assert copy.packed_formats() == formats
        original = dict(open_model(base).packed_tensors())
        for key, tensor in copy.packed_tensors():
            if key in formats:
                assert_array_equal(tensor.rows, original[key].rows)


def assert_reads_as_mlx_lm(folder, out):
    """All matrices stay packed, and the dense export computes the same in Transformers and mlx-lm."""
    saved = open_model(folder)
    assert saved.packed_formats().keys() == {one.name for one in saved.config.parameters() if one.role}
    export(folder, out, format="hf")
    assert "quantization" not in (out / "config.json").read_text()
    logits = mlx_lm_logits(folder)
    assert_allclose(their_logits(in_transformers(out)), logits, **CLOSE)
    if saved.config.type != "gpt_oss":  # mlx-lm reads no dense one in Transformers' layout.
        assert_allclose(mlx_lm_logits(out), logits, **CLOSE)
