"""`TrainConfig` and `train`."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch

from golden import WEIGHTS_FILE
from support import FIXTURES, flip_a_byte, snapshot
from unified_trainer import InputError, RunError, load_config, load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.rwkv_file import write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer_torch.rwkv import RWKV7, TrainConfig, TrainModelConfig, exports, train

SIZES = {"hidden_size": 32, "num_heads": 1, "head_dim": 32, "num_layers": 2, "intermediate_size": 64}
GOLDEN = TrainModelConfig(
    hidden_size=64, num_heads=2, head_dim=32, num_layers=2, intermediate_size=256,
    decay_low_rank=16, a_low_rank=24, v_low_rank=8, g_low_rank=32,
)  # fmt: skip


@pytest.fixture
def run(text, tmp_path):
    def run(name, steps, resume=None, **changes):
        paths = {"output_model_path": tmp_path / name, "resume_model_path": resume and tmp_path / resume}
        settings = {"dataset_path": text, "batch_size": 4, "seq_len": 16, "lr": 1e-2, "device": "cpu"}
        settings |= {"model_cfg": TrainModelConfig(**SIZES), **paths, **changes}
        return train(TrainConfig(steps=steps, **settings), progress=False)

    return run


def assert_same_weights(one, other):
    one, other = load_weights(one), load_weights(other)
    assert one.keys() == other.keys()
    assert all(np.array_equal(x, other[name]) for name, x in one.items())


def test_the_defaults():
    values = json.loads(json.dumps(dataclasses.asdict(TrainConfig()), default=str))
    assert list(values.pop("model_cfg").values()) == [256, 256, 4, 64, 6, 1024, 1e-5, 64e-5, 32, 32, 32, 64]
    assert values == {
        "dataset_path": "files/enwik8", "output_model_path": "out/rwkv7_byte_small.safetensors",
        "resume_model_path": None, "steps": 2000, "batch_size": 32, "seq_len": 128, "grad_accum_steps": 1,
        "lr": 2e-4, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.99, "adam_eps": 1e-8, "seed": 42,
        "device": None, "validate_roundtrip_path": None,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((TrainConfig, name, 0) for name in ("batch_size", "seq_len", "grad_accum_steps", "lr", "adam_eps")),
        *((TrainConfig, name, -1) for name in ("steps", "weight_decay", "seed", "beta1")),
        *((TrainConfig, *case) for case in (("lr", float("inf")), ("beta2", 1), ("seed", 2**64))),
        *((TrainConfig, *case) for case in (("device", "tpu"), ("stpes", 1))),
        *(
            (TrainModelConfig, name, 0)
            for name in ("num_layers", "group_norm_eps", "g_low_rank", "vocab_size")
        ),
        (TrainModelConfig, "hidden_size", 96),
    ],
)
def test_a_bad_value_is_named(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind(**{name: value})


def test_a_value_that_is_assigned_later_is_checked_too():
    config = TrainConfig()
    config.model_cfg.num_heads = 3
    with pytest.raises(ValueError, match="num_heads"):
        train(config)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "missing.bin") for name in ("dataset_path", "resume_model_path", "validate_roundtrip_path")),
        ("seq_len", 1000),
        ("output_model_path", "model.bin"),
        pytest.param(
            "device", "gpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_a_bad_path_or_device_fails_before_step_1(run, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"`{name}`"):
        run("model.safetensors", 2, **{name: value})
    assert not list(tmp_path.iterdir())


def test_every_field_reaches_the_core_and_the_report(run, tmp_path, text):
    sizes = TrainModelConfig(
        **SIZES,
        layer_norm_eps=1e-4,
        group_norm_eps=1e-3,
        decay_low_rank=3,
        a_low_rank=4,
        v_low_rank=5,
        g_low_rank=6,
    )
    settings = {
        "grad_accum_steps": 3,
        "weight_decay": 0.2,
        "beta1": 0.8,
        "beta2": 0.9,
        "adam_eps": 1e-9,
        "seed": 7,
    }
    report = run("new/model.safetensors", 12, model_cfg=sizes, validate_roundtrip_path=text, **settings)
    core = load_config(tmp_path / "new" / "model.run" / "config.yaml")
    assert (core.training.batch_size, core.training.micro_batch_size, core.data.seq_len, core.seed) == (
        12,
        4,
        16,
        7,
    )
    assert core.optimizer.model_dump(exclude_defaults=True, exclude={"schedule_steps"}) == {
        "learning_rate": 1e-2, "weight_decay": 0.2, "max_grad_norm": None, "beta1": 0.8, "beta2": 0.9,
        "eps": 1e-9, "schedule": "constant", "warmup_steps": 0,
    }  # fmt: skip
    assert core.model == RWKV7Config(
        layers=2, width=32, head_size=32, ffn_width=64, norm_eps=1e-4, group_norm_eps=1e-3,
        decay_low_rank=3, a_low_rank=4, v_low_rank=5, g_low_rank=6,
    )  # fmt: skip
    assert (report.device, report.steps, report.tokens_per_step) == ("cpu", 12, 192)
    assert report.last_loss < 2
    assert report.tokens_per_second == pytest.approx(192 * report.steps_per_second)
    assert 0 < report.coded_bits_per_byte - report.model_bits_per_byte < 0.08
    tokens = torch.arange(20)[None]
    assert torch.equal(
        RWKV7.from_file(report.output_model_path)(tokens), RWKV7.from_file(report.run_folder)(tokens)
    )


def test_four_and_four_steps_are_eight(run, tmp_path):
    run("whole.safetensors", 8)
    run("half.safetensors", 4)
    before = snapshot(tmp_path / "half.run")
    assert run("other.pth", 2, "half.safetensors").total_steps == 6
    assert snapshot(tmp_path / "half.run") == before
    run("other.pth", 2, "other.pth")
    report = run("half.safetensors", 4, "half.safetensors")
    assert (report.steps, report.total_steps) == (4, 8)
    for name in ("half.safetensors", "other.pth"):
        assert_same_weights(tmp_path / name, tmp_path / "whole.safetensors")


def test_a_call_that_is_repeated_after_a_failure_ends_where_it_would_have(run, tmp_path, monkeypatch):
    run("model.safetensors", 4)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space"):
        patch.setattr(exports, "write_rwkv_file", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: PTH123, SIM115
        run("model.safetensors", 4, "model.safetensors")
    report = run("model.safetensors", 4, "model.safetensors")
    assert (report.steps, report.total_steps) == (0, 8)


def test_a_file_without_a_run_gives_only_the_weights(run, tmp_path, caplog):
    shutil.copy(WEIGHTS_FILE, tmp_path / "official.safetensors")
    run("copy.safetensors", 0, "official.safetensors", model_cfg=GOLDEN)
    assert_same_weights(tmp_path / "copy.safetensors", WEIGHTS_FILE)
    assert run("tuned.safetensors", 1, "official.safetensors", model_cfg=GOLDEN).total_steps == 1
    assert "the optimizer starts afresh" in caplog.text
    # Adam's first step moves each weight by the rate, beside the decay.
    moved = (
        load_weights(tmp_path / "tuned.safetensors")["ln_out.bias"]
        - load_weights(WEIGHTS_FILE)["ln_out.bias"]
    )
    assert np.abs(moved) == pytest.approx(1e-2, rel=1e-3)
    assert run("tuned.safetensors", 1, "tuned.safetensors", model_cfg=GOLDEN).total_steps == 2
    with pytest.raises(InputError, match=r"`model_cfg\.hidden_size` was 64"):
        run("wrong.safetensors", 1, "official.safetensors")


def test_no_steps_export_the_initial_weights(run, tmp_path):
    report = run("model.safetensors", 0)
    assert (report.steps, report.last_loss) == (0, None)
    assert not load_weights(tmp_path / "model.safetensors")["blocks.0.att.output.weight"].any()
    assert run("model.safetensors", 2, "model.safetensors").total_steps == 2


def test_nothing_is_overwritten_by_accident(run, tmp_path):
    shutil.copy(WEIGHTS_FILE, tmp_path / "precious.safetensors")
    with pytest.raises(InputError, match="would be lost"):
        run("precious.safetensors", 1)
    run("model.safetensors", 2)
    with pytest.raises(InputError, match=r"`lr` was 0\.01"):
        run("model.safetensors", 3, lr=0.5)
    with pytest.raises(InputError, match="is at step 2 already"):
        run("model.safetensors", 1)


def test_an_export_with_two_tensors_swapped_fails_although_the_bytes_return(run, tmp_path, text, monkeypatch):
    def swapping(path, suffix, config, weights):
        one, other = "blocks.0.ffn.key.weight", "blocks.1.ffn.key.weight"
        write_rwkv_file(path, suffix, config, {**weights, one: weights[other], other: weights[one]})

    monkeypatch.setattr(exports, "write_rwkv_file", swapping)
    with pytest.raises(RunError, match=r"coded in \d.* the trained model's loss is \d"):
        run("model.safetensors", 20, validate_roundtrip_path=text)
    assert (tmp_path / "model.safetensors").exists()


def test_the_frozen_export_opens_and_knows_its_step():
    path = FIXTURES / "v1" / "rwkv7.safetensors"
    assert exports.exported_step(path) == 3
    assert RWKV7.from_file(path).ln_out.eps == 1e-4
    assert_same_weights(path, path.with_suffix(".run"))


def test_a_namesake_of_the_starting_file_is_not_overwritten(run, tmp_path):
    export(WEIGHTS_FILE, tmp_path / "model.pth", format="rwkv")
    shutil.copy(FIXTURES / "v1" / "rwkv7.safetensors", tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="would be lost"):
        run("model.safetensors", 1, "model.pth", model_cfg=GOLDEN)


def test_an_export_whose_checkpoints_are_gone_is_kept_and_gives_its_weights(run, tmp_path, caplog):
    run("model.safetensors", 2)
    shutil.rmtree(tmp_path / "model.run" / "checkpoint-2")
    for steps in (0, 3):
        with pytest.raises(InputError, match="would be lost"):
            run("model.safetensors", steps)
    assert run("other.safetensors", 1, "model.safetensors").total_steps == 1
    assert "the optimizer starts afresh" in caplog.text
    assert run("model.safetensors", 1, "model.safetensors").total_steps == 1


def test_a_resume_goes_on_from_before_a_damaged_checkpoint(run, tmp_path):
    run("whole.safetensors", 6)
    run("model.safetensors", 2)
    run("model.safetensors", 2, "model.safetensors")
    flip_a_byte(tmp_path / "model.run" / "checkpoint-4" / "manifest.json")
    run("model.safetensors", 2, "model.safetensors")
    assert_same_weights(tmp_path / "model.safetensors", tmp_path / "whole.safetensors")


def test_without_model_cfg_the_sizes_follow_from_the_resumed_model(run, tmp_path, text):
    def resumed(name, start, **changes):
        config = TrainConfig(dataset_path=text, batch_size=4, seq_len=16, lr=1e-2, steps=1, device="cpu")
        paths = {"output_model_path": tmp_path / name, "resume_model_path": tmp_path / start}
        return train(dataclasses.replace(config, **paths, **changes), progress=False)

    sizes = TrainModelConfig(**SIZES, layer_norm_eps=1e-3)
    run("whole.safetensors", 3, model_cfg=sizes)
    run("parts.safetensors", 1, model_cfg=sizes)
    resumed("parts.safetensors", "parts.safetensors")
    resumed("branch.safetensors", "parts.safetensors")
    assert_same_weights(tmp_path / "branch.safetensors", tmp_path / "whole.safetensors")
    resumed("copy.safetensors", WEIGHTS_FILE, steps=0)
    assert_same_weights(tmp_path / "copy.safetensors", WEIGHTS_FILE)
    with pytest.raises(InputError, match=r"`model_cfg\.hidden_size` was 64.*Remove `model_cfg`"):
        resumed("other.safetensors", WEIGHTS_FILE, model_cfg=TrainModelConfig())
    with pytest.raises(InputError, match=r"new `output_model_path`.*another model"):
        resumed("whole.safetensors", WEIGHTS_FILE)
