"""The whole of `doctor --check`, and the faults that it must notice even in bf16."""

import pytest

import self_checks
from self_checks import check_from_source, check_with_fault, rows_of

pytestmark = pytest.mark.slow


def test_every_backend_passes_from_a_source_tree(tmp_path):
    done = check_from_source(tmp_path, deadline=3600)
    assert done.returncode == 0, done.stdout + done.stderr
    tables = done.stdout.split("\n\n")[1:-1]
    assert {table.partition(" ")[0] for table in tables} == {"jax", "lightning", "mlx", "torch"}
    for table in tables:
        passed = {word for name, result in rows_of(table) if result == "ok" for word in name.split()}
        assert {"fp32", "bf16", "lora", "full", "compiled", "eager", "smollm3", "rwkv7", "wkv7"} <= passed
        assert {"dpo", "distill", "grpo"} <= passed


def test_a_check_that_skips_everything_is_no_success(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = check_from_source(tmp_path, "--backend", "mlx", "--case", "wkv7 bf16")
    assert done.returncode == 2 and "nothing was checked" in done.stderr
    kernel, chunked = rows_of(done.stdout)
    assert kernel[0] == "wkv7 bf16" and kernel[1].startswith("skipped: there is no C++ compiler")
    assert chunked == ("wkv7 bf16", "skipped: it always computes in fp32")


def test_what_is_missing_is_skipped_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hidden = ("mlx", "flax", "lightning", "triton", "transformers")
    done = check_from_source(tmp_path, "--cpu", "--case", "fp32", without=hidden)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "Skipping mlx, which lacks mlx." in done.stdout and "Skipping jax, which lacks flax." in done.stdout
    )
    skipped = [name for name, result in rows_of(done.stdout) if "C++ compiler" in result]
    assert {"gpt2 fp32 lora compiled", "wkv7 fp32"} <= set(skipped)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("WIDER_WINDOW", "smollm3 fp16 eager"),
        ("JOINED_DOCUMENTS", "bf16 eager"),
        ("LOST_MOMENTS", "bf16 eager"),
        ("WRONG_CHUNKS", "wkv7 bf16"),
        ("UNSEEN_PROMPT", "llama dpo auto"),
        ("UNSEEN_PROMPT", "llama grpo auto"),
        ("SWAPPED_SCORES", "dpo auto"),
        ("WRONG_TEACHER", "distill auto"),
        ("MOVING_REFERENCE", "grpo fp32"),
    ],
)
def test_a_fault_is_a_difference(tmp_path, fault, case):
    done = check_with_fault(getattr(self_checks, fault), tmp_path, "--backend", "torch", "--case", case)
    assert done.returncode == 1
    results = [result.partition(":")[0] for _, result in rows_of(done.stdout)]
    assert set(results[-1:] if fault == "WRONG_CHUNKS" else results) == {"DIFFERENT"}, done.stdout
