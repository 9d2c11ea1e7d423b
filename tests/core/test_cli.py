"""Help and bad input: quick, without a framework, and with one message."""

import re
import tomllib

import pytest

from support import FIXTURES, ROOT, run_python
from unified_trainer import TrainResult, load_config
from unified_trainer.cli.train import summary
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.console import console
from unified_trainer.utils.errors import install_command

RUN = FIXTURES / "v1" / "run"
TRAIN = ("train", ROOT / "examples" / "llama.yaml", "data.train=text.txt")

WITHOUT_FRAMEWORKS = """
import sys
# To Python, a module that is None here is not installed, and importing it is an error.
sys.modules.update(dict.fromkeys("jax torch lightning mlx transformers wandb tensorboard".split()))
sys.modules.update(dict.fromkeys("lm_eval matplotlib rwkv s3fs xgboost".split()))
from unified_trainer.cli import main
main()
"""


@pytest.fixture
def bare_cli(tmp_path):
    for name, content in {
        "text.txt": "word " * 200,
        "empty.txt": "",
        "short.txt": "a" * 128,
        "one.txt": "a",
    }.items():
        (tmp_path / name).write_text(content)
    return lambda *arguments: run_python("-c", WITHOUT_FRAMEWORKS, *arguments, cwd=tmp_path)


def test_help_lists_the_commands(bare_cli):
    done = bare_cli("--help")
    assert done.returncode == 0
    assert {"demo", "train", "eval", "generate", "parity", "export", "doctor"} <= set(done.stdout.split())
    assert "--stop-at" in bare_cli("train", "--help").stdout


def test_doctor_says_how_to_install_what_is_missing(bare_cli):
    done = bare_cli("doctor")
    assert done.returncode == 0
    assert f"mlx: not installed. Run {install_command('mlx')}." in done.stdout
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"pip install .*\[(\w+)[\w-]*\]", done.stdout)  # As jax, or jax-cuda on a GPU
    assert set(named) == {extra.partition("-")[0] for extra in extras} - {"all"}


@pytest.mark.parametrize(
    ("arguments", "cause", "fix"),
    [
        (("train", "none.yaml"), "none.yaml does not exist", "Check the path"),
        ((*TRAIN, "data.train=none.txt"), "`data.train`: none.txt does not exist", "Check the path"),
        ((*TRAIN, "data.train=none.txt", "backend=mlx"), "none.txt does not exist", "Check the path"),
        ((*TRAIN, "data.train=empty.txt"), "empty.txt is empty", "Name a file"),
        ((*TRAIN, "data.train=short.txt"), "needs 129 tokens, but it has 128", "lower `data.seq_len`"),
        ((*TRAIN, "data.train=*.jsonl"), "matches no file", "Check the path"),
        ((*TRAIN, "data.validation=one.txt"), "`data.validation`: one.txt is too short", "longer file"),
        ((*TRAIN, "data.validation_fraction=0.0001"), "holds out only 1", "Raise it"),
        ((*TRAIN, "training.max_step=1"), "`training.max_step`", "`training.max_steps`?"),
        ((*TRAIN, "training.batch_size=0"), "`training.batch_size` is 0", "greater than or equal to 1"),
        ((*TRAIN, "backend=jax"), "`jax` is not installed", "[jax"),
        ((*TRAIN, "backend=pytorch"), "'pytorch'", "Did you mean `torch`?"),
        (TRAIN, "No backend is installed", "pip install"),
        ((*TRAIN, "loggers=wandb"), "wandb, which is not installed", install_command("wandb")),
        ((*TRAIN, "output_dir=text.txt"), "`output_dir`: text.txt", "Choose another"),
        ((*TRAIN, "optimizer.schedule_steps=5"), "rate is zero after step 5", "schedule_steps=300"),
        ((*TRAIN, "--stop-at", "0"), "`--stop-at` is 0", "count from 1"),
        (("demo", "sed=1"), "`sed`", "`seed`?"),
        (("eval", "none", "--data", "text.txt"), "none does not exist", "Name a run folder"),
        (("eval", ".", "--data", "text.txt"), "holds no checkpoint", "`output_dir` of a run"),
        (("eval", RUN, "--data", "empty.txt"), "`--data`: empty.txt is empty", "Name a file"),
        (("generate", RUN, "--prompt", ""), "`--prompt` is empty", "Give some text"),
        (("generate", RUN, "--prompt", "a", "--temperature", "nan"), "`--temperature` is nan", "Give 0"),
        (("export", RUN, "out", "--format", "onnx"), "'onnx'", "Choose from: hf"),
        (("export", RUN, "out", "--dtype", "int8"), "'int8'", "fp32"),
        (("parity", *TRAIN[1:]), "needs two backends", "pip install"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_with_one_message(bare_cli, tmp_path, arguments, cause, fix):
    done = bare_cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    [message] = done.stderr.splitlines()
    assert cause in message
    assert fix in message
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_importing_the_library_loads_no_framework_and_checking_a_backend_does_not_either():
    code = """
import sys, unified_trainer.cli, unified_trainer.plugins.backends
unified_trainer.plugins.backends.installed_backends()
print({"jax", "torch", "lightning", "mlx", "transformers"} & set(sys.modules))
"""
    assert run_python("-c", code).stdout == "set()\n"


def test_auto_keeps_a_runs_own_backend_or_says_what_it_chose(monkeypatch, caplog):
    backends = {
        name: Backend(name, "", (module,), lambda rank=rank: rank)
        for name, module, rank in (("slow", "json", 1), ("fast", "json", 2), ("absent", "no_such_module", 3))
    }
    monkeypatch.setattr("unified_trainer.plugins.backends.all_backends", lambda: backends)
    caplog.set_level("INFO", "unified_trainer")
    assert choose_backend("auto", previous="slow").name == "slow"
    assert choose_backend("auto", previous="absent").name == "fast"
    assert "absent, is not installed. Chose the backend fast" in caplog.text


def test_auto_does_not_call_a_backend_missing_that_a_model_has_no_code_for(monkeypatch, caplog):
    backends = {name: Backend(name, "", ("json",), lambda: 1) for name in ("jax", "torch")}
    monkeypatch.setattr("unified_trainer.plugins.backends.all_backends", lambda: backends)
    caplog.set_level("INFO", "unified_trainer")
    model = load_config(ROOT / "examples" / "ported.yaml", "model.custom.jax=null").model
    assert choose_backend("auto", previous="jax", model=model).name == "torch"
    assert (
        "jax, cannot run this model. Chose the backend torch (able to run this model: torch)" in caplog.text
    )


def test_the_last_line_names_the_metric_of_the_best_model():
    result = TrainResult(10, True, False, RUN, best_step=5, best_metric=0.75)
    config = load_config(ROOT / "examples" / "ported.yaml")
    assert "Best eval_accuracy: 0.7500 at step 5." in summary(result, config)


def test_a_terminal_gets_a_live_bar(monkeypatch):
    from unified_trainer.loggers import progress

    terminal = type(console)(force_terminal=True, force_interactive=True, width=100, _environ={})
    monkeypatch.setattr(progress, "console", terminal)
    with terminal.capture() as screen:
        bar = progress.ProgressLogger(step=0, end=100)
        bar.advance(10, 2000)
        bar.log({"step": 10, "loss": 2.5, "tokens_per_second": 1000.0})
        bar.close()
    assert "loss 2.5000  1,000 tokens/s  0:03:00 left" in screen.get()
    assert "━" in screen.get()
