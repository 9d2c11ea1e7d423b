"""What `training.precision: auto` stands for."""

import pytest

from unified_trainer import InputError
from unified_trainer.config.schema import TrainingConfig
from unified_trainer.distributed.world import World
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.resolve.precision import choose_precision, keep_precision

H100, T4 = DeviceInfo("cuda", 80 << 30, has_bf16=True), DeviceInfo("cuda", 15 << 30)
AUTO = "training.precision=auto"
RWKV = "model={type: rwkv7, layers: 1, width: 64, heads: 1}"


@pytest.mark.parametrize(
    ("device", "settings", "expected"),
    [
        (DeviceInfo(), [], "fp32"),
        (H100, [], "bf16"),
        (H100, [RWKV], "bf16"),
        (H100, ["training.precision=fp32"], "fp32"),
        (DeviceInfo("metal", 12 << 30, has_bf16=True), [], "bf16"),
        (T4, [], "fp16"),
        (T4, ["training.loss_scale=dynamic"], "fp16"),
        (T4, [RWKV], "fp32"),
        (T4, ["training.skip_non_finite=false"], "fp32"),
        (T4, ["training.loss_scale=1"], "fp32"),
    ],
)
def test_a_new_run_follows_its_device(runs, device, settings, expected):
    recipe = Recipe.for_run(choose_precision(runs.config("run", AUTO, *settings), device, World()))
    assert recipe.precision == expected
    assert (recipe.rule.growth_interval is not None) == (expected == "fp16")


def test_it_is_the_default():
    assert TrainingConfig().precision == "auto"


def test_all_processes_take_what_the_oldest_gpu_can_do(runs):
    answers_of_a_t4 = iter([0, 1])  # It is no CPU, and lacks bf16.
    world = World(gather=lambda number: [number, next(answers_of_a_t4)])
    assert choose_precision(runs.config("run", AUTO), H100, world).training.precision == "fp16"


def test_a_run_in_fp16_goes_on_with_the_fixed_scale_that_it_needs(runs):
    unskipped = "training.skip_non_finite=false"
    stored = runs.config("run", unskipped, "training.precision=fp16", "training.loss_scale=128")
    assert keep_precision(runs.config("run", AUTO, unskipped), stored, None) == stored


def test_tuning_the_scale_needs_one_on_every_device(runs):
    with pytest.raises(InputError, match=r"no effect without .* or `training.precision: fp16`"):
        runs.config("run", AUTO, "training.initial_loss_scale=8")
