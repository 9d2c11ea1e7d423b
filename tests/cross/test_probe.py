"""A hand-over proves itself: a wrong port is refused, a right one is not, and the run does not notice."""

import logging
import re
import shlex
import shutil

import mlx.nn
import pytest
from typer.testing import CliRunner

from probed_ports import ProbedRuns
from support import FIXTURES, snapshot
from unified_trainer import InputError, load_config, train
from unified_trainer.cli import app
from unified_trainer.jobs.train.probe import Prober

WRONG = "model.custom.torch.model=probed_ports:ChannelsFirst"
NOISY = [f"model.custom.{name}.loss=probed_ports:noisy_{name}_loss" for name in ("torch", "jax", "mlx")]
CHECKED = "On the checkpoint's probe"


@pytest.fixture
def own(tmp_path, caplog):
    caplog.set_level(logging.INFO, "unified_trainer")
    return ProbedRuns(tmp_path, None, None)


def test_a_port_that_flattens_in_another_order_is_refused_with_the_parity_command(own):
    own.train("run", WRONG, "backend=mlx", stop_at=6)
    before = snapshot(own.folder / "run")
    with pytest.raises(
        InputError, match=r"on torch does not compute what it did on mlx.*loss was"
    ) as refusal:
        own.train("run", WRONG, "backend=torch")
    _, *command = shlex.split(re.search(r"`(unified-trainer parity .*?)`", str(refusal.value))[1])
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (
        1,
        "mlx and torch first differ in the output of head (forward).",
    )
    assert snapshot(own.folder / "run") == before
    assert own.train("run", WRONG, "backend=torch", "checkpoint.check_handover=false").finished


@pytest.mark.parametrize(
    "mistake", [WRONG, "model.custom.mlx.loss=probed_ports:smoothed_mlx_loss"], ids=["model", "loss"]
)
def test_a_wrong_port_is_refused_while_the_loss_is_still_at_chance(own, mistake):
    settings = (mistake, "optimizer.learning_rate=1e-6")
    own.train("run", *settings, "backend=torch", stop_at=1)
    with pytest.raises(InputError, match="the loss is alike, but the gradient of `head"):
        own.train("run", *settings, "backend=mlx")


@pytest.mark.parametrize(
    "settings",
    [
        NOISY,
        ["model.custom.data=probed_ports:loader"],
        ["model.custom.data=probed_ports:stream"],
        ["checkpoint.mirror={folder}/mirror"],
    ],
    ids=["random loss", "loader", "stream", "mirror"],
)
def test_a_wrong_port_is_refused_whatever_the_run_is_like(own, settings):
    settings = [WRONG, *(setting.format(folder=own.folder) for setting in settings)]
    own.train("run", *settings, "backend=torch", stop_at=6)
    with pytest.raises(InputError, match="does not compute"):
        own.train("elsewhere" if (own.folder / "mirror").exists() else "run", *settings, "backend=mlx")


def losses(kind):
    return [f"model.custom.{name}.loss=probed_ports:{kind}_{name}_loss" for name in ("torch", "mlx")]


def test_a_wrong_port_cannot_hide_in_its_own_noise(own, monkeypatch):
    monkeypatch.setattr("unified_trainer.jobs.train.handover.DEVIATIONS", 1000)
    settings = (*losses("loud"), "training.max_steps=30")
    own.train("run", *settings, "backend=mlx", stop_at=28)
    assert own.train("run", *settings, "backend=torch", stop_at=29).step == 29
    own.train("wrong", *settings, WRONG, "backend=mlx", stop_at=28)
    with pytest.raises(InputError, match="the loss was"):
        own.train("wrong", *settings, WRONG, "backend=torch")


@pytest.mark.parametrize(("port", "message"), [([], CHECKED), ([WRONG], "too small to tell")])
def test_a_tiny_loss_proves_only_a_right_port(own, caplog, port, message):
    own.train("run", *losses("tiny"), *port, "backend=mlx", stop_at=6)
    own.train("run", *losses("tiny"), *port, "backend=torch")
    assert message in caplog.text


def test_a_branch_is_checked_unless_it_changes_what_is_computed(own, caplog):
    own.train("run", "backend=mlx", stop_at=4)
    branch = (f"checkpoint.branch_from={own.folder / 'run'}", "backend=torch")
    with pytest.raises(InputError, match="does not compute"):
        own.train("wrong", *branch, WRONG, "seed=1", "training.batch_size=5")
    assert not own.saved("wrong")
    own.train("other data", *branch, "data.args.first=1")
    assert "unchecked, because the data gives other values" in caplog.text
    own.train("other loss", *branch, *NOISY, WRONG)
    assert "unchecked, because the config changes the model too: `model.custom.mlx.loss`" in caplog.text


@pytest.mark.parametrize(
    ("settings", "backends"),
    [
        (NOISY, ["torch", "mlx", "torch"]),
        (["model.custom.jax.model=probed_ports:for_jax_in_bf16"], ["jax", "torch", "jax"]),
        (["optimizer={learning_rate: 3, schedule: constant}"], ["torch", "mlx", "torch"]),
    ],
    ids=["random loss", "bf16 by the model's choice", "loss near zero"],
)
def test_a_right_port_is_accepted(own, caplog, settings, backends):
    for backend, stop_at in zip(backends, (6, 7, 8), strict=True):
        own.train("run", *settings, f"backend={backend}", stop_at=stop_at)
    assert caplog.text.count(CHECKED) == 2


def test_the_probe_of_a_run_under_autocast_is_in_fp32(own, caplog):
    own.train("run", "backend=torch", "training.precision=bf16", stop_at=4)
    own.train("run", "backend=mlx")
    assert (CHECKED in caplog.text, "within that noise" in caplog.text) == (True, False)


@pytest.mark.parametrize("stop_at", [1, 3, 5])
@pytest.mark.parametrize("data", ["loader", "stream"])
def test_ready_batches_go_on_where_they_stopped_after_the_check(own, caplog, data, stop_at):
    source = f"model.custom.data=probed_ports:{data}"
    own.train("whole", source, "backend=torch")
    own.train("parts", source, "backend=torch", stop_at=stop_at)
    own.train("parts", source, "backend=lightning")
    assert CHECKED in caplog.text
    assert own.column("parts") == own.column("whole")


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_probes_leave_no_trace_in_a_run(own, monkeypatch, backend_name):
    settings = (*NOISY, "model.custom.torch.model=probed_ports:Counting", f"backend={backend_name}")
    own.train("probed", *settings, "checkpoint.save_steps=1")
    monkeypatch.setattr(Prober, "record", lambda self, position: None)
    own.train("plain", *settings)
    own.assert_identical("probed", "plain", 8)
    probe = own.manifest("probed", 8)["probe"]
    assert probe.keys() == {"size", "position", "inputs_sha256", "losses", "gradients", "half_precision"}
    assert {len(summary) for summary in probe["gradients"].values()} == {5}


def test_the_rows_of_a_data_set_with_a_state_do_not_depend_on_when_a_run_saves(own):
    settings = ("backend=torch", "model.custom.data=probed_ports:Augmenting")
    own.train("often", *settings, "checkpoint.save_steps=1")
    own.train("once", *settings)
    own.assert_identical("often", "once", 8)


def test_a_loss_that_cannot_be_evaluated_still_saves(own, caplog):
    setting = "model.custom.torch.loss=probed_ports:only_for_training"
    own.train("run", setting, "backend=torch", "checkpoint.save_steps=1", stop_at=2)
    assert own.train("run", setting, "backend=mlx").finished
    assert caplog.text.count("fails in evaluation mode") == 1
    assert "unchecked, because the checkpoint has no probe" in caplog.text


def test_a_checkpoint_of_the_first_release_goes_on_unchecked(tmp_path, monkeypatch, caplog):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert train(load_config("run", "backend=torch"), stop_at=9, progress=False).step == 9
    assert "from mlx to torch is unchecked, because the checkpoint has no probe" in caplog.text
    assert "`unified-trainer parity run --backends mlx,torch`" in caplog.text


@pytest.mark.parametrize("run", ["built-in", "own"])
def test_a_stored_probe_is_still_computed_alike(own, monkeypatch, caplog, run):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "probe-v2", own.folder / "copy"))
    train(load_config(run, "backend=mlx"), stop_at=3, progress=False, trust_code=run == "own")
    assert CHECKED in caplog.text and "within that noise" not in caplog.text


def test_a_runs_folder_needs_trust_for_a_model_of_a_users_own(own, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "probe-v2", own.folder / "copy"))
    with pytest.raises(InputError, match=r"own names code, `\w+:\w+`.* pass `--trust-code`"):
        train(load_config("own"))
    assert train(load_config("own/config.yaml", "backend=mlx"), stop_at=3, progress=False).step == 3


def test_a_built_in_model_is_checked_too(runs, monkeypatch):
    runs.train("run", "backend=torch", stop_at=4)
    monkeypatch.setattr(mlx.nn, "silu", mlx.nn.sigmoid)
    with pytest.raises(InputError, match="on mlx does not compute what it did on torch"):
        runs.train("run", "backend=mlx", "training.jit_compile=false")


def test_a_config_refuses_mlx_parameters_that_are_one_array(own):
    with pytest.raises(InputError, match=r"`conv.bias` and `norm.bias` are one array"):
        own.train("run", "backend=mlx", "model.custom.mlx.model=probed_ports:sharing_an_array")


def test_a_result_displays_as_a_table(own):
    table = own.train("<b>", "backend=torch", stop_at=1)._repr_html_()
    assert table.startswith("<table")
    assert re.findall("<td>(.*?)</td>", table)[:2] == ["1", "False"]
    assert "&lt;b&gt;" in table
