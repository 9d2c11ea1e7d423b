"""RWKV-7's settings, initial values and files, with no framework."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from golden import WEIGHTS_FILE
from support import FIXTURES, lively_weights
from unified_trainer import InputError, RunConfig, load_weights
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.memory.refusals import parameter_count
from unified_trainer.jobs.resolve.config import resolved
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.rwkv_file import write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer.models.rwkv7_specs import orthonormal_columns

RWKV = "model={type: rwkv7, width: 64, heads: null}"


def ranks(model):
    return model.decay_low_rank, model.a_low_rank, model.v_low_rank, model.g_low_rank


def test_the_official_sizes():
    small = RWKV7Config(layers=6, width=256)
    assert (small.head_size, small.ffn_width, ranks(small)) == (64, 1024, (32, 32, 32, 64))
    assert ranks(RWKV7Config(layers=12, width=768)) == (64, 64, 32, 128)
    assert round(parameter_count(small), -4) == 5_350_000
    assert RWKV7Config(layers=1, width=256, heads=8).head_size == 32


@pytest.mark.parametrize("shape", [(2, 1), (64, 64), (127, 64), (128, 64), (1000, 32)])
def test_orthonormal_columns_are_those_of_gram_and_schmidt(shape):
    normal, expected = np.random.RandomState(0).normal(size=shape), np.zeros(shape)
    for index, column in enumerate(normal.T):
        rest = column - expected @ (expected.T @ column)
        expected[:, index] = rest / np.linalg.norm(rest)
    np.testing.assert_allclose(orthonormal_columns(normal), expected, atol=1e-11)


def test_the_official_initial_values():
    """Worked out by hand for layer 1 of 3 and channel 40 of 64, the ninth of its head of 32."""
    model = RWKV7Config(layers=3, width=64, head_size=32, g_low_rank=256)
    values = {p.name.removeprefix("blocks.1."): p.initial_value(0) for p in model.parameters()}
    slope, zigzag = 40 / 63 - 0.5, -((15 / 31) ** 2)
    expected = {
        **dict.fromkeys(("att.x_r", "att.x_g"), 1 - 0.625 ** (0.4 / 3)),
        **dict.fromkeys(("att.x_w", "att.x_a"), 1 - 0.625**0.6),
        **dict.fromkeys(("att.x_k", "att.x_v"), 1 - 0.625 ** (1.4 / 3)),
        "ffn.x_k": 1 - 0.625 ** (16 / 81),
        "att.w0": -5.5 + 6 * (40 / 63) ** (1 + 0.5**0.3) + 2.5 * zigzag,
        "att.a0": -0.19 + 0.3 * zigzag + 0.4 * slope,
        "att.v0": 0.73 - 0.4 * slope,
        "att.k_k": 0.71 - 0.1 * slope,
        "att.k_a": 1.02,
        "att.r_k": -0.04,
        "att.ln_x.weight": (2 / 3) ** 0.7,
        "ln1.weight": 1,
    }
    assert {name: values[name].ravel()[40] for name in expected} == pytest.approx(expected, rel=1e-6)
    for name in ("att.w1", "att.a1", "att.v1", "att.g1", "att.output.weight", "ffn.value.weight", "ln2.bias"):
        assert not values[name].any()
    gains = {"att.receptance.weight": 1, "att.key.weight": 0.1, "att.value.weight": 1, "ffn.key.weight": 1}
    for name, gain in (gains | {"att.w2": 0.1, "att.g2": 0.2, "head.weight": 1}).items():
        assert_allclose(np.linalg.svd(values[name], compute_uv=False), gain, rtol=1e-5, err_msg=name)
    assert 0.99e-4 < np.abs(values["emb.weight"]).max() <= 1e-4
    assert all(np.isfinite(p.initial_value(0)).all() for p in RWKV7Config(layers=1, width=64).parameters())


def test_the_official_optimizer_groups(runs):
    groups = Recipe.for_run(runs.config("run", RWKV, "model.layers=2")).groups
    names = {(g.weight_decay, g.rate_factor): {re.sub(r"blocks.\d.", "", n) for n in g.names} for g in groups}
    decayed = ["emb", "head", "ffn.key", "ffn.value", "att.receptance", "att.key", "att.value", "att.output"]
    assert names.keys() == {(0.1, 1), (0, 1), (0, 2)}
    assert (names[0.1, 1], names[0, 2]) == ({f"{name}.weight" for name in decayed}, {"att.w0"})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=96", "`model.head_size` is 64, which does not divide `model.width`, 96."),
        ("model={heads: 4, head_size: 32}", "`model.heads` is 4"),
        ("model.head_size=1", "`model.head_size` is 1"),
        ("model.kv_heads=1", "`model.kv_heads` is not a setting of `model.type: rwkv7`"),
        ("model.vocab_size=100", "`model.vocab_size` is 100, but `data.tokenizer: bytes` needs 256"),
        ("training.precision=fp16", "`training.precision` is fp16"),
        ("model.pretrained=owner/name", "`model.pretrained` cannot be opened: owner/name does not exist"),
        (f"model.pretrained={FIXTURES}/v1/run", "`model.type` is rwkv7, but"),
    ],
)
def test_a_bad_setting_is_named(runs, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        runs.config("run", RWKV, override)


def test_the_world_tokenizer_is_for_rwkv7(runs):
    with pytest.raises(InputError, match=r"`data\.tokenizer: rwkv_world` is for rwkv7"):
        runs.config("run", "data.tokenizer=rwkv_world")


def test_every_size_follows_from_a_file():
    config = resolved(
        RunConfig(output_dir="run", data={"train": "a.txt"}, model={"pretrained": WEIGHTS_FILE})
    )
    model = config.model
    assert (model.type, model.layers, model.width, model.head_size, model.ffn_width) == (
        "rwkv7",
        2,
        64,
        32,
        256,
    )
    assert (ranks(model), config.data.seq_len, config.optimizer.learning_rate) == (
        (16, 24, 8, 32),
        1024,
        2e-5,
    )


def test_a_run_is_a_pretrained_model_too():
    config = resolved(
        RunConfig(output_dir="run", data={"train": "a.txt"}, model={"pretrained": FIXTURES / "v1" / "run"})
    )
    assert (config.model.type, config.model.width, config.data.seq_len) == ("llama", 8, 16)


def test_sizes_that_contradict_the_file_are_refused(runs):
    with pytest.raises(InputError, match=r"`model\.layers` was 2 and is now 1"):
        runs.train("run", f"model={{pretrained: {WEIGHTS_FILE}, width: 64}}")


def test_a_file_in_bf16_and_without_the_unused_tensors_opens(tmp_path):
    tensors = {
        n: x.astype(ml_dtypes.bfloat16)
        for n, x in load_file(WEIGHTS_FILE).items()
        if not re.fullmatch(r"blocks.0.att.v\d", n)
    }
    save_file(tensors, tmp_path / "no-suffix")
    loaded = load_weights(tmp_path / "no-suffix")
    assert loaded.keys() == tensors.keys()
    assert all(
        x.dtype == np.float32 and np.array_equal(x, tensors[name].astype(np.float32))
        for name, x in loaded.items()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.ln2.bias": None}, "blocks.1.ln2.bias is missing"),
        ({"blocks.0.att.r_k": None}, "not an RWKV-7 model"),
        ({"head.weight": np.zeros((64, 256), np.float32)}, "head.weight is [64, 256]"),
        ({"head.weight": np.zeros((256, 64), np.int8)}, "head.weight is I8"),
        ({"blocks.0.att.r_k": np.zeros((2, 33), np.float32)}, "sizes or settings that no RWKV-7 has"),
        ({"blocks.0.ffn.s_emb.weight": np.zeros(1, np.float32)}, "which plain RWKV-7 lacks"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, change, message):
    save_file(
        {name: x for name, x in (load_file(WEIGHTS_FILE) | change).items() if x is not None}, tmp_path / "f"
    )
    with pytest.raises(InputError, match=re.escape(message)):
        open_model(tmp_path / "f")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is no model"),
        (b"<html>Not found</html>", "is no model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (WEIGHTS_FILE.read_bytes()[:50_000], "cut short"),
    ],
    ids=["empty", "page", "pointer", "cut"],
)
def test_a_failed_download_is_named(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "model.pth")


def test_a_later_file_version_is_refused(tmp_path):
    save_file(load_file(WEIGHTS_FILE), tmp_path / "f", {"unified_trainer": json.dumps({"version": 2})})
    with pytest.raises(InputError, match="Upgrade"):
        open_model(tmp_path / "f")


def test_an_epsilon_travels_with_safetensors_and_is_never_dropped(tmp_path):
    model = RWKV7Config(layers=1, width=8, head_size=4, group_norm_eps=1e-3)
    write_rwkv_file(tmp_path / "first", ".safetensors", model, lively_weights(model))
    export(tmp_path / "first", tmp_path / "second.safetensors", format="rwkv")
    assert open_model(tmp_path / "second.safetensors").config == model
    for name, format, message in (
        ("m.pth", "rwkv", "group_norm_eps is not the official one"),
        ("m.bin", "rwkv", "ends in .pth or .safetensors"),
        ("m", "hf", "Use `--format rwkv`"),
        ("second.safetensors", "rwkv", "never overwrites"),
    ):
        with pytest.raises(InputError, match=message):
            export(tmp_path / "first", tmp_path / name, format=format)
    assert len(list(tmp_path.iterdir())) == 2
