"""What JAX's devices send, as the program of a sharded run says."""

import re

import pytest

pytest.importorskip("jax")

from ranks import TWO_GROUPS, finish


def test_blocks_are_gathered_in_half_precision_within_a_group(runs, monkeypatch):
    monkeypatch.setenv("JAX_DUMP_IR_TO", str(dump := runs.folder / "programs"))
    finish(
        runs,
        "run",
        "backend=jax",
        TWO_GROUPS,
        "training.precision=bf16",
        "model.tie_embeddings=true",
        "--stop-at=1",
    )
    [program] = (path.read_text() for path in dump.glob("*local_gradients*"))

    def collectives(kind):
        found = re.findall(rf"stablehlo\.{kind}\".*?dense<(.*?)>.*?-> tensor<(.*?)>", program, re.DOTALL)
        assert {groups for groups, _ in found} <= {"[[0, 1], [2, 3]]"}
        return [result for _, result in found]

    embedding = "256x16xf32"
    gathered = collectives("all_gather")
    assert gathered.count(embedding) == 1 and len(gathered) > 4
    assert all(result.endswith("bf16") for result in gathered if result != embedding)
    assert {result.rpartition("x")[2] for result in collectives("reduce_scatter")} == {"f32"}
    assert not collectives("all_reduce")
