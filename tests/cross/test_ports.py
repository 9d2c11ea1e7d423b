"""A user's model across frameworks: standard layers, hand-overs, `parity`, and the examples."""

import re
import shutil
import sys

import flax.linen as linen
import jax
import mlx.core as mx
import mlx.nn as mn
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import own_code
import unified_trainer_jax
import unified_trainer_mlx
import unified_trainer_torch
from support import ROOT, Runs, cli, run_python
from unified_trainer import InputError, load_config, load_weights, train
from unified_trainer.jobs.parity import compare_backends

RNGS = {"rngs": nnx.Rngs(0)}
VALID = {"padding": "VALID"}
LAYERS = {
    "linear": (nn.Linear(4, 3), nnx.Linear(4, 3, **RNGS), linen.Dense(3), mn.Linear(4, 3)),
    "layer norm": (
        nn.LayerNorm(4),
        nnx.LayerNorm(4, epsilon=1e-5, **RNGS),
        linen.LayerNorm(1e-5),
        mn.LayerNorm(4),
    ),
    "embedding": (nn.Embedding(5, 3), nnx.Embed(5, 3, **RNGS), linen.Embed(5, 3), mn.Embedding(5, 3)),
    "batch norm": (
        nn.BatchNorm2d(4),
        nnx.BatchNorm(4, use_running_average=True, **RNGS),
        linen.BatchNorm(True),
        mn.BatchNorm(4),
    ),
    "convolution": (
        nn.Conv2d(4, 3, (2, 3)),
        nnx.Conv(4, 3, (2, 3), **VALID, **RNGS),
        linen.Conv(3, (2, 3), **VALID),
        mn.Conv2d(4, 3, (2, 3)),
    ),
    "transposed convolution": (
        nn.ConvTranspose2d(4, 3, (2, 3)),
        nnx.ConvTranspose(4, 3, (2, 3), **VALID, **RNGS),
        linen.ConvTranspose(3, (2, 3), **VALID),
        mn.ConvTranspose2d(4, 3, (2, 3)),
    ),
    "attention": (
        nn.MultiheadAttention(4, 2, batch_first=True),
        nnx.MultiHeadAttention(2, 4, decode=False, **RNGS),
        linen.MultiHeadDotProductAttention(2),
        mn.MultiHeadAttention(4, 2, bias=True),
    ),
}


def saved_by_torch(model, path):
    """With random values in all its tensors."""
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.1)
    unified_trainer_torch.Trainer(model, torch.optim.SGD(model.parameters()), print).fit(
        [], checkpoint_path=path
    )
    return path


@pytest.mark.parametrize("name", LAYERS)
def test_a_standard_layer_computes_the_same_with_torchs_weights(tmp_path, name):
    reference, for_nnx, for_linen, for_mlx = LAYERS[name]
    saved_by_torch(nn.Sequential(reference), tmp_path)
    x = (
        np.random.RandomState(0)
        .normal(size=(2, 5, 4) if name == "attention" else (2, 4, 5, 4))
        .astype(np.float32)
    )
    inputs = [np.array([[4, 0, 2]]) if name == "embedding" else x] * (3 if name == "attention" else 1)
    axis = 1 if name.endswith(("convolution", "batch norm")) else -1
    expected = reference.eval()(*(torch.from_numpy(one).movedim(-1, axis) for one in inputs))
    expected = (expected[0] if name == "attention" else expected).movedim(axis, -1).detach().numpy()
    unified_trainer_jax.load_into(nnx.Sequential(for_nnx), tmp_path)
    unified_trainer_mlx.load_into(mn.Sequential(for_mlx), tmp_path).eval()
    layer = f"{type(for_linen).__name__}_0"
    variables = {kind: {layer: tree} for kind, tree in for_linen.init(jax.random.key(0), *inputs).items()}
    unified_trainer_jax.load_into(variables, tmp_path, names={layer: "0"})
    by_linen = for_linen.apply({kind: tree[layer] for kind, tree in variables.items()}, *inputs)
    for output in (for_nnx(*inputs), by_linen, for_mlx(*map(mx.array, inputs))):
        np.testing.assert_allclose(np.array(output), expected, atol=1e-4)


def test_a_mapping_covers_other_names_and_layouts(tmp_path):
    saved_by_torch(layer := nn.Linear(4, 3), tmp_path)
    own = {"matrix": np.zeros((2, 2, 3), np.float32), "offset": np.zeros(3, np.float32)}
    with pytest.raises(InputError, match=r"lacks `matrix`, `offset`.*has `weight`, `bias`.*`names`"):
        unified_trainer_jax.load_into(own, tmp_path)
    names = {"matrix": {"name": "weight", "transpose": [2, 0, 1], "reshape": [3, 4]}, "offset": "bias"}
    unified_trainer_jax.load_into(own, tmp_path, names=names)
    assert (own["matrix"].reshape(4, 3).tolist(), own["offset"].tolist()) == (
        layer.weight.T.tolist(),
        layer.bias.tolist(),
    )


def test_a_run_changes_backend_and_format_and_its_weights_come_back(tmp_path):
    (tmp_path / "own.yaml").write_text(own_code.CONFIG)
    runs = Runs(tmp_path, None, None)

    def leg(name, backend, *overrides, stop_at=None):
        settings = (
            f"output_dir={tmp_path / name}",
            f"backend={backend}",
            "training.batch_size=5",
            *overrides,
        )
        train(load_config(tmp_path / "own.yaml", *settings), stop_at=stop_at, progress=False)

    leg("whole", "torch")
    leg("relay", "torch", stop_at=2)
    leg("relay", "jax", "checkpoint.format=orbax", stop_at=4)
    leg("relay", "mlx", stop_at=6)
    leg("relay", "lightning")
    assert runs.column("relay") == pytest.approx(runs.column("whole"), rel=1e-4)
    model = unified_trainer_torch.load_into(own_code.for_torch(8), tmp_path / "relay")
    np.testing.assert_allclose(
        model[3].weight.detach(), load_weights(tmp_path / "whole")["3.weight"], atol=1e-4
    )


def test_parity_accepts_a_gradient_that_is_zero_in_theory(tmp_path):
    (tmp_path / "own.yaml").write_text(own_code.CONFIG)
    found = list(
        compare_backends(load_config(tmp_path / "own.yaml", "output_dir=unused"), ["torch", "mlx"], 2)
    )
    assert [one.difference.too_large for one in found] == [False] * 4


@pytest.fixture
def examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "examples"
    for name in [name for name in sys.modules if name.partition(".")[0] == "examples"]:
        del sys.modules[name]


def test_parity_names_the_layer_of_a_wrong_port(examples):
    port = examples / "ported" / "for_jax.py"
    port.write_text(port.read_text().replace("epsilon=1e-5", "epsilon=1e-2"))
    [found] = compare_backends(load_config("examples/ported.yaml"), ["torch", "jax"], 2)
    assert (found.difference.where, found.difference.too_large) == ("the output of norm", True)


def test_opening_a_run_imports_none_of_its_code(examples, tmp_path):
    train(load_config("examples/ported.yaml", "backend=mlx", "training.max_steps=1"), progress=False)
    for module in (examples / "ported").glob("*.py"):
        module.write_text("open('imported', 'w')")
    for command in ("eval", "generate --prompt a", "export out --format hf"):
        name, *rest = command.split()
        done = cli(name, "runs/ported", *rest, cwd=tmp_path)
        assert (done.returncode, "--trust-code" in done.stderr or "load_into" in done.stderr) == (2, True), (
            done.stderr
        )
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("script", "count"), [("digits.py", 3), ("sharded_nnx.py", 1)])
def test_an_example_learns_the_digits(tmp_path, script, count):
    done = run_python(ROOT / "examples" / script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [float(value) > 0.88 for value in re.findall(r"accuracy (0\.\d+)", done.stdout)] == [True] * count
    assert count == 3 or "[(32, 128), (32, 128)]" in done.stdout


def test_parity_compares_the_running_variance_of_a_batch_norm(tmp_path, monkeypatch):
    (tmp_path / "own.yaml").write_text(own_code.CONFIG)
    config = load_config(tmp_path / "own.yaml", "output_dir=unused")
    assert not any(found.difference.too_large for found in compare_backends(config, ["torch", "jax"], 1))
    forward = nn.BatchNorm1d.forward

    def with_a_wrong_variance(layer, x):
        layer.running_var *= 1.2 if layer.training else 1
        return forward(layer, x)

    monkeypatch.setattr(nn.BatchNorm1d, "forward", with_a_wrong_variance)
    *_, found = compare_backends(config, ["torch", "jax"], 1)
    assert (found.difference.where, found.difference.too_large) == ("the buffer 1.running_var", True)
