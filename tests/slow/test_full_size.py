"""The examples and benchmarks as they ship, on Python's reference manual."""

import lzma
import re
import shutil
from pydoc_data.topics import topics

import pytest

from support import ROOT, Runs, shell, write_birds, write_questions
from unified_trainer.data.tokenizing.loading import load_tokenizer

pytestmark = pytest.mark.slow

HALF_AN_HOUR = 1800


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "JAX_DISABLE_MOST_OPTIMIZATIONS",
        "TRITON_INTERPRET",
    ):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    return tmp_path


def test_the_demo_learns(backend, folder):
    shell(f"unified-trainer demo backend={backend}", folder, HALF_AN_HOUR)
    # Guessing gives 5.5, and the bytes' frequencies alone about 3.1.
    assert Runs(folder, None, backend).column("runs/demo", "eval_loss")[-1] < 2


def test_each_leg_of_the_relay_follows_a_run_that_did_not_change_backends(folder):
    """For the 30 steps that we promise. Over 300, training magnifies any rounding to about 1e-2."""
    shell("examples/relay.sh text.txt", folder, HALF_AN_HOUR)
    runs = Runs(folder, None, None)
    relay = runs.column("runs/llama")
    for start, backend in ((0, "torch"), (100, "mlx"), (200, "jax")):
        settings = f"data.train=text.txt backend={backend} output_dir={backend} --stop-at {start + 30}"
        branch = f"checkpoint.branch_from=runs/llama/checkpoint-{start}" if start else ""
        shell(f"unified-trainer train examples/llama.yaml {settings} {branch}", folder, HALF_AN_HOUR)
        assert relay[start // 10 : start // 10 + 3] == pytest.approx(runs.column(backend), abs=1e-3)


def test_dpo_learns_the_preference(folder):
    shell("python examples/sums.py && unified-trainer train examples/dpo.yaml", folder, HALF_AN_HOUR)
    assert Runs(folder, None, None).column("runs/dpo", "eval_accuracy")[-1] > 0.9


def test_grpo_doubles_the_held_out_reward_while_it_changes_backends(folder):
    shell("examples/grpo.sh", folder, HALF_AN_HOUR)
    runs = Runs(folder, None, None)
    first, *_, last = runs.column("runs/grpo", "eval_reward")
    assert last > max(2 * first, first + 0.3)
    assert list(dict.fromkeys(runs.column("runs/grpo", "backend"))) == ["mlx", "jax", "torch"]


def test_a_fine_tune_that_changes_backends_learns_as_an_unbroken_one(folder):
    write_questions(folder / "questions.jsonl")
    settings = "data.seq_len=64 training.batch_size=1"
    assert shell(f"examples/finetune.sh questions.jsonl {settings}", folder, HALF_AN_HOUR).strip()
    whole = f"unified-trainer train examples/finetune.yaml {settings} backend=torch output_dir=whole"
    shell(whole, folder, HALF_AN_HOUR)
    relay, unbroken = (
        Runs(folder, None, None).column(run, "eval_loss") for run in ("runs/finetune", "whole")
    )
    assert relay == pytest.approx(unbroken, abs=1e-3)
    assert relay[-1] < relay[0]


def test_fine_tuning_and_muon_are_measured_beside_their_peers(folder):
    write_questions(folder / "questions.jsonl")
    command = "python benchmarks/finetune.py questions.jsonl --only torch mlx --examples 8 --rounds 1"
    table = shell(f"{command} --setups one-at-a-time", folder, HALF_AN_HOUR)
    assert re.findall(r"^\| (\w+) \| \d+ \| \d+\.\d\d", table, re.MULTILINE) == ["torch", "mlx"]
    rates = "--adamw-rates 1e-3 --muon-rates 3e-3 --adamw-steps 30 --muon-steps 30"
    table = shell(f"python benchmarks/muon.py text.txt {rates}", folder, HALF_AN_HOUR)
    adamw, muon = map(float, re.findall(r"\| 30 \| (\S+) \|", table))
    assert muon < adamw


def test_an_experiment_is_measured_beside_a_plain_script(folder):
    write_birds(folder / "birds.csv")
    table = shell("python benchmarks/experiment.py birds.csv --rounds 1 --rows 2000", folder, HALF_AN_HOUR)
    assert re.search(r"^\| ours \| \S+ \| \d\.\d\d \(.*^\| 2,000 \| \d", table, re.MULTILINE | re.DOTALL)


def test_an_experiment_under_torch_compile_agrees(tmp_path):
    from torch._dynamo.utils import counters

    from studies import QUICK, Experiments

    lab = Experiments(tmp_path)
    lab.one_fold([QUICK], name="eager")
    counters.clear()
    lab.one_fold([QUICK], trainer={"use_torch_compile": True})
    assert counters["stats"]["unique_graphs"]
    assert lab.predictions("mlp").prob_silk.tolist() == pytest.approx(
        lab.predictions("mlp", "eager").prob_silk.tolist(), abs=1e-4
    )


def test_the_benchmark_measures_every_backend(folder):
    table = shell("python benchmarks/throughput.py text.txt --rounds 1 --steps 20", folder, HALF_AN_HOUR)
    measured = re.findall(r"^\| (\w+) \| fp32 \| [\d,]+ \| \d\.\d\d", table, re.MULTILINE)
    assert {"torch", "lightning", "jax", "mlx"} <= set(measured)


def test_the_gpu_benchmark_runs_at_its_tiny_size(folder):
    table = shell("python benchmarks/gpu.py --size tiny", folder, HALF_AN_HOUR)
    assert re.search(r"^\| torch \| [\d,]+ \| \d\.\d\d", table, re.MULTILINE) and "failed" not in table


def test_the_agreement_of_four_backends_is_measured_and_drawn(folder):
    config = folder / "short.yaml"
    config.write_text(
        (ROOT / "examples" / "llama.yaml").read_text().replace("max_steps: 300", "max_steps: 40")
    )
    command = "python benchmarks/agreement.py short.yaml text.txt --parity --picture relay.svg"
    table = shell(command, folder, HALF_AN_HOUR)
    assert float(re.search(r"differ by at most (\S+)\.", table)[1]) < 1e-3
    assert all(
        f">{name}<" in (folder / "relay.svg").read_text() for name in ("MLX", "JAX", "Lightning", "torch")
    )


def test_rwkv7_compresses_better_than_xz(folder):
    output = shell("examples/compress.sh text.txt training.max_steps=300", folder, HALF_AN_HOUR)
    plain, archive = (
        int(size.replace(",", "")) for size in re.search(r"(\S+) bytes to (\S+),", output).groups()
    )
    assert archive < len(lzma.compress((folder / "text.txt").read_bytes()[-plain:], preset=9))
    (folder / "short.txt").write_bytes((folder / "text.txt").read_bytes()[-5000:])
    table = shell("python benchmarks/compression.py runs/rwkv7 short.txt --rounds 1", folder, HALF_AN_HOUR)
    assert re.search(r"^\| 3 x 128( \| [\d,]+){3} \| \d+\.\d\d", table, re.MULTILINE)


def test_the_rwkv7_benchmarks_measure_us_beside_the_peers(folder):
    operator = shell("python benchmarks/wkv7.py --rounds 1", folder, HALF_AN_HOUR)
    assert {"chunked", "fla-core"} <= set(re.findall(r"^\| (\S+) \| \d+\.\d \|", operator, re.MULTILINE))
    command = "python benchmarks/rwkv7_step.py text.txt --rounds 1 --peers loop fla"
    assert re.search(r"^\| torch, fp32 \| [\d,]+ \| \d", shell(command, folder, HALF_AN_HOUR), re.MULTILINE)


def test_the_trainers_are_measured_beside_their_peers(folder):
    table = shell("python benchmarks/trainers.py --rounds 1", folder, HALF_AN_HOUR)
    measured = re.findall(r"^\| (\w+) \|.*\| \d\.\d\d \(", table, re.MULTILINE)
    assert set(measured) == {"jax", "mlx", "torch", "orbax", "safetensors"}


def test_the_data_pipeline_is_measured_beside_datasets(folder):
    table = shell(
        "python benchmarks/data.py text.txt --rounds 1 --compare-megabytes 2 --megabytes 2",
        folder,
        HALF_AN_HOUR,
    )
    assert (
        len(re.findall(r"^\| (?:JSONL|One text file), (?:first pass|stored) \|.*\d \(", table, re.MULTILINE))
        == 8
    )


def test_dpo_and_grpo_are_measured_beside_trl(folder):
    table = shell("python benchmarks/objectives.py --rounds 1 --shrink 16", folder, HALF_AN_HOUR)
    assert re.findall(r"^\| (\w+) \|.*\d \(", table, re.MULTILINE) == ["DPO", "GRPO"]


def test_chats_are_measured_beside_transformers(folder):
    write_questions(folder / "questions.jsonl")
    table = shell("python benchmarks/chats.py questions.jsonl --rounds 1 --turns 20", folder, HALF_AN_HOUR)
    assert len(re.findall(r"^\| .* (?:pairs|turns) \|.*\d \(", table, re.MULTILINE)) == 2


@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
def test_a_mirrors_saves_are_measured(folder):
    table = shell("python benchmarks/mirror.py --kept 2 4 --saves 2 --rounds 1", folder, HALF_AN_HOUR)
    assert re.findall(r"^\| (.+?) \|.*\d \(", table, re.MULTILINE) == ["A folder", "S3 on loopback"]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_a_real_tokenizer_gives_a_long_text_the_ids_that_transformers_does(folder, name):
    from transformers import AutoTokenizer

    text = (folder / "text.txt").read_text()
    [ours] = load_tokenizer(name).encode_texts([text])
    assert ours.tolist() == AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False).input_ids


def test_rwkv7_under_torch_compile_agrees(runs):
    settings = ("backend=torch", "model={type: rwkv7, layers: 3, width: 64}")
    runs.train("eager", *settings)
    runs.train("compiled", *settings, "training.jit_compile=true")
    assert runs.column("compiled") == pytest.approx(runs.column("eager"), abs=1e-3)
