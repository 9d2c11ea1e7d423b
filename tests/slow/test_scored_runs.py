"""Tasks and samples on several devices, and with every kind of model."""

from contextlib import ExitStack

import numpy as np
import pytest

from bases import FineTunes
from forks import PRELOADED, train_on_ranks
from ranks import as_slurm_would, command_of, finish, running
from scoring import PROMPTS, SAMPLES, let_new_processes_import_this, samples_of, tasks_setting, write_task
from support import DEADLINE, cli
from unified_trainer import evaluate, generate

pytestmark = pytest.mark.slow

PRELOADED += ["unified_trainer_lightning.backend", "transformers.modeling_utils"]
SHORT = ("training.max_steps=4", "evaluation.eval_steps=2")
TWO, SHARDED = "parallel.devices=2", "parallel.strategy=fsdp"
LORA = "model.lora={rank: 2, dropout: 0.2}"
MODELS = {
    "rwkv7": ["model={type: rwkv7, layers: 1, width: 64}"],
    "lora": ["model.pretrained={base}", LORA],
    "qlora": [
        "model.pretrained={base}",
        LORA,
        "model.quantization.bits=4",
        "model.quantization.group_size=32",
    ],
    "transformers": ["model.pretrained={base}", "model.type=transformers"],
    "transformers-lora": ["model.pretrained={base}", "model.type=transformers", LORA],
    "bf16": ["model.pretrained={base}", "training.precision=bf16", "training.ema_decay=0.5"],
}


@pytest.fixture
def task(tmp_path, monkeypatch):
    let_new_processes_import_this(monkeypatch)
    return write_task(tmp_path / "task.jsonl")


def scored(task):
    return *SAMPLES, tasks_setting(task, "scoring:fingerprint", "choice"), "evaluation.score_at_start=true"


def on_devices(runs, name, *settings):
    if runs.backend in ("torch", "lightning"):
        train_on_ranks(runs.config(name, *settings))
    else:
        finish(runs, name, *settings)


def assert_as_the_commands_say(runs, name, task):
    """The last evaluation must be what one device makes of its checkpoint."""
    model, last = runs.folder / name / "checkpoint-4", runs.rows(name)[-1]
    for metric, more in (("scoring:fingerprint", {"max_tokens": 3}), ("choice", {})):
        result, key = evaluate(model, task, metric=metric, **more), metric.rpartition(":")[2]
        assert last[f"eval_words_{key}"] == result[key]
        assert last[f"eval_words_{key}_stderr"] == result["stderr"]
    texts = [generate(model, prompt, max_tokens=6, temperature=0) for prompt in PROMPTS]
    assert [row["completion"] for row in samples_of(runs.folder / name)[-3:]] == texts


def assert_same_weights(runs, *names):
    np.testing.assert_equal(*(runs.tensors(name, 4) for name in names))


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_trains_as_without_them_and_scores_as_eval_does(
    backend, runs, bases, task, model
):
    if model.startswith("transformers") and backend in ("jax", "mlx"):
        pytest.skip("Transformers builds its models on torch.")
    runs = FineTunes(runs.folder, runs.text, backend)
    settings = [*SHORT, *(one.replace("{base}", str(bases["llama"])) for one in MODELS[model])]
    runs.train("plain", *settings)
    runs.train("run", *settings, *scored(task))
    assert_same_weights(runs, "run", "plain")
    if model == "bf16":  # Logits within its rounding of each other are common, so the texts may part ways.
        assert all(row["completion"] for row in samples_of(runs.folder / "run")[-3:])
        assert np.isfinite(runs.column("run", "eval_words_fingerprint")).all()
    else:
        assert_as_the_commands_say(runs, "run", task)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_two_devices_train_as_without_them_and_score_as_one_does(backend, runs, task, strategy):
    if (backend, strategy) == ("mlx", "fsdp"):
        pytest.skip("MLX does not shard.")
    settings = *SHORT, TWO, f"parallel.strategy={strategy}", "model.dropout=0.2"
    on_devices(runs, "plain", *settings)
    on_devices(runs, "run", *settings, *scored(task))
    assert_same_weights(runs, "run", "plain")
    assert_as_the_commands_say(runs, "run", task)


@pytest.mark.parametrize("model", ["rwkv7", "qlora", "transformers-lora"])
def test_other_sharded_models_score_as_on_one_device(tunes, bases, task, model):
    settings = [one.replace("{base}", str(bases["llama"])) for one in MODELS[model]]
    on_devices(tunes, "run", *SHORT, TWO, SHARDED, *settings, *scored(task))
    assert_as_the_commands_say(tunes, "run", task)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_two_processes_of_jax_score_as_one_does(runs, task, strategy):
    settings = "backend=jax", *SHORT, TWO, f"parallel.strategy={strategy}", *scored(task)
    command, log = command_of(runs, "run", *settings), runs.folder / "log"
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(command, log, env=one)) for one in as_slurm_would(runs.folder, 2)
        ]
        assert [rank.wait(DEADLINE) for rank in ranks] == [0, 0], log.read_text()
    assert_as_the_commands_say(runs, "run", task)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_a_metric_that_fails_on_one_rank_ends_all_after_a_save(runs, task, strategy):
    """With 20 records, the metric is first called while the decoder has more to do."""
    tasks = tasks_setting(write_task(task, 20), "scoring:fails_on_rank_1")
    settings = "backend=torch", *SHORT, TWO, f"parallel.strategy={strategy}", "evaluation.decode_batch_size=2"
    done = cli("train", *runs.arguments("run", *settings, tasks))
    assert done.returncode == 2 and "KeyError: 'no judge'" in done.stderr, done.stderr
    assert "saved at step 2" in done.stderr and runs.saved("run") == [2]
