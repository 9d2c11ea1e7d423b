"""The stock LSTM and GRU across frameworks. What torch's own layers compute is expected."""

import json
import shutil

import flax.linen as linen
import jax
import mlx.core as mx
import mlx.nn as mn
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose
from torch import nn

import recurrent_ports
import unified_trainer_jax
import unified_trainer_mlx
import unified_trainer_torch
from recurrent_ports import INPUTS, WIDTH
from support import FIXTURES, Runs, snapshot
from unified_trainer import InputError, load_config, load_weights, train
from unified_trainer.jobs.parity import compare_backends

X = recurrent_ports.rows()[0][:2]
RNGS = {"rngs": nnx.Rngs(0)}
LINEN_GRU = (
    "model.args.kind=GRU",
    "model.custom.jax.model=recurrent_ports:for_linen",
    "model.custom.jax.loss=recurrent_ports:linen_loss",
    "model.custom.jax.names={GRUCell_0: rnn, GRUCell_1: rnn.1}",
)


class RecurrentRuns(Runs):
    def arguments(self, name, *overrides):
        (self.folder / "rnn.yaml").write_text(recurrent_ports.CONFIG)
        eager = [] if "backend=jax" in overrides else ["training.jit_compile=false"]  # MLX would run g++.
        return [str(self.folder / "rnn.yaml"), f"output_dir={self.folder / name}", *eager, *overrides]


@pytest.fixture
def runs(tmp_path):
    torch.manual_seed(0)
    return RecurrentRuns(tmp_path, None, None)


def saved(layer, path):
    """Save a torch layer under the name `rnn`, and return its outputs."""
    model = nn.ModuleDict({"rnn": layer})
    trainer = unified_trainer_torch.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), output_of_torch)
    trainer.fit([X], checkpoint_path=path)
    return layer(torch.from_numpy(X))[0].detach().numpy()


def output_of_torch(model, x):
    return model["rnn"](x)[0].mean()


def in_mlx(**layers):
    model = mn.Module()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell"])
def test_nnx_computes_torchs_stacked_bidirectional_lstm(tmp_path, cell):
    expected = saved(nn.LSTM(INPUTS, WIDTH, 2, batch_first=True, bidirectional=True), tmp_path / "saved")
    layers = (
        nnx.Bidirectional(*(nnx.RNN(getattr(nnx, cell)(inputs, WIDTH, **RNGS)) for _ in range(2)))
        for inputs in (INPUTS, 2 * WIDTH)
    )
    model = unified_trainer_jax.load_into(nnx.Dict(rnn=nnx.Sequential(*layers)), tmp_path / "saved")
    assert_allclose(jax.jit(lambda model: model["rnn"](X))(model), expected, atol=1e-5)


@pytest.mark.parametrize("cell", ["LSTMCell", "OptimizedLSTMCell", "GRUCell"])
def test_linen_computes_torchs_layer(tmp_path, cell):
    kind = nn.GRU if cell == "GRUCell" else nn.LSTM
    expected = saved(kind(INPUTS, WIDTH, batch_first=True), tmp_path / "saved")
    layer = linen.RNN(getattr(linen, cell)(WIDTH))
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    variables = {"params": {"rnn": jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), shapes)}}
    unified_trainer_jax.load_into(variables, tmp_path / "saved")
    assert_allclose(layer.apply({"params": variables["params"]["rnn"]}, X), expected, atol=1e-5)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_mlx_computes_both_directions_of_torchs_layer(tmp_path, kind, bias):
    layer = getattr(nn, kind)(INPUTS, WIDTH, bias=bias, batch_first=True, bidirectional=True)
    expected = saved(layer, tmp_path / "saved")
    model = in_mlx(**{name: getattr(mn, kind)(INPUTS, WIDTH, bias) for name in ("rnn", "back")})
    with pytest.raises(InputError, match=r"`back` is a recurrent layer.*`lstm.1.reverse`"):
        unified_trainer_mlx.load_into(model, tmp_path / "saved")
    unified_trainer_mlx.load_into(model, tmp_path / "saved", names={"back": "rnn.reverse"})
    outputs = [model.rnn(mx.array(X)), model.back(mx.array(X)[:, ::-1])]
    forward, backward = (np.array(output[0] if kind == "LSTM" else output) for output in outputs)
    assert_allclose(np.concatenate([forward, backward[:, ::-1]], -1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "port", "reason"),
    [
        (nn.GRU(INPUTS, WIDTH), nnx.GRUCell(INPUTS, WIDTH, **RNGS), r"`rnn.bias_hh_l0`.*`nnx.GRUCell` lacks"),
        (nn.LSTM(INPUTS, WIDTH, proj_size=2), nnx.LSTMCell(INPUTS, WIDTH, **RNGS), "`rnn` is .*`proj_size`"),
        (nn.RNN(INPUTS, WIDTH), nnx.SimpleCell(INPUTS, WIDTH, **RNGS), "`rnn` is a plain RNN"),
        (
            nn.LSTM(INPUTS, WIDTH),
            nnx.LSTMCell(INPUTS, WIDTH, activation_fn=nnx.relu, **RNGS),
            "`rnn` is a recurrent layer that is not converted.*tanh",
        ),
    ],
)
def test_a_layer_with_another_formula_is_refused_by_name(tmp_path, layer, port, reason):
    saved(layer, tmp_path / "saved")
    before = jax.tree.map(np.array, nnx.state(port))
    with pytest.raises(InputError, match=reason):
        unified_trainer_jax.load_into(nnx.Dict(rnn=port), tmp_path / "saved")
    assert jax.tree.all(jax.tree.map(np.array_equal, before, nnx.state(port)))


@pytest.mark.parametrize(
    "settings",
    [(), (*LINEN_GRU, "optimizer={name: sgd, momentum: 0.9}")],
    ids=["LSTM", "GRU"],
)
def test_a_run_goes_round_the_frameworks_as_if_it_had_stayed_on_torch(runs, settings):
    runs.train("whole", *settings, "backend=torch")
    for backend, stop_at in (("torch", 2), ("jax", 4), ("mlx", 6), ("torch", 8)):
        runs.train("relay", *settings, f"backend={backend}", stop_at=stop_at)
    for key in ("loss", "grad_norm"):
        assert runs.column("relay", key) == pytest.approx(runs.column("whole", key), rel=1e-4)
    kind = runs.config("whole", *settings).model.args["kind"]
    relay, whole = (
        unified_trainer_torch.load_into(recurrent_ports.ForTorch(kind), runs.folder / name, ema=True)
        for name in ("relay", "whole")
    )
    assert_allclose(relay(torch.from_numpy(X)).detach(), whole(torch.from_numpy(X)).detach(), atol=1e-5)


@pytest.mark.parametrize(("kind", "backends"), [("LSTM", ["torch", "jax"]), ("GRU", ["mlx", "torch"])])
def test_parity_accepts_a_right_port(runs, kind, backends):
    found = compare_backends(
        runs.config("unused", f"model.args.kind={kind}", f"backend={backends[1]}"), backends, 3
    )
    assert [comparison.difference.too_large for comparison in found] == [False] * 4


def test_a_gru_of_nnx_goes_to_torch_but_cannot_come_back(runs):
    runs.train("run", "model.args.kind=GRU", "backend=jax", "checkpoint.format=orbax", stop_at=1)
    layer = nn.GRU(INPUTS, WIDTH, batch_first=True)
    weights = load_weights(runs.folder / "run")
    layer.load_state_dict({name: torch.from_numpy(weights[f"rnn.0.{name}"]) for name in layer.state_dict()})
    own = unified_trainer_jax.load_into(recurrent_ports.ForNnx("GRU", **RNGS), runs.folder / "run")
    assert_allclose(own.rnn.layers[0](X), layer(torch.from_numpy(X))[0].detach(), atol=1e-5)
    runs.train("run", "model.args.kind=GRU", "backend=torch", stop_at=2)
    before = snapshot(runs.folder / "run")
    with pytest.raises(InputError, match=r"`nnx\.GRUCell` lacks"):
        runs.train("run", "model.args.kind=GRU", "backend=jax")
    assert snapshot(runs.folder / "run") == before
    with pytest.raises(InputError, match=r"on torch has a GRU.*`nnx\.GRUCell` lacks"):
        list(compare_backends(runs.config("unused", "model.args.kind=GRU"), ["torch", "jax"], 1))


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """Go into a copy of what the first release saved, and return what that release computed next."""
    shutil.copytree(FIXTURES / "recurrent-v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["lstm-mlx", "lstm-jax", "twice-mlx"])
def test_a_run_of_the_first_release_goes_on_as_it_would_have(runs, earlier, name):
    for stop_at in (3, 5) if name.endswith("mlx") else (5,):
        train(load_config(name), stop_at=stop_at, progress=False, trust_code=True)
    assert runs.column(name) == pytest.approx(earlier[name], rel=1e-5)


def test_the_trainers_resume_the_cells_that_the_first_release_saved(earlier):
    losses = recurrent_ports.mlx_trainer().fit([recurrent_ports.rows()], epochs=3, resume_from="fit")
    assert losses == pytest.approx(earlier["fit"], rel=1e-5)
    (trainer := recurrent_ports.jax_trainer(3)).train("jax-trainer")
    assert trainer.model.hf.bias[0] == pytest.approx(earlier["jax-trainer"], rel=1e-5)


def test_an_mlx_layer_that_is_used_twice_is_stored_once_as_on_torch(runs):
    twice = [f"model.custom.{name.lower()}.model=recurrent_ports:TwiceFor{name}" for name in ("Torch", "Mlx")]
    runs.train("whole", *twice, "backend=torch")
    for backend, stop_at in (("torch", 2), ("mlx", 5), ("torch", 8)):
        runs.train("relay", *twice, f"backend={backend}", stop_at=stop_at)
    assert runs.column("relay") == pytest.approx(runs.column("whole"), rel=1e-4)
