"""The rate of each step, and the lengths of a warm-up and of a run."""

import pytest

from unified_trainer import InputError
from unified_trainer.config.files import config_as_yaml, parse_config
from unified_trainer.config.overrides import apply_overrides, parse_yaml
from unified_trainer.config.schema import OptimizerConfig
from unified_trainer.data.order import Position
from unified_trainer.loop.plan import Schedule


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, [4, 8, 8, 8, 8, 8, 8, 8]),
        ({"schedule": "linear"}, [4, 8, 8, 6, 4, 2, 0, 0]),
        ({"schedule": "linear", "min_learning_rate": 4}, [4, 8, 8, 7, 6, 5, 4, 4]),
        ({"schedule": "linear", "warmup_steps": 0, "min_learning_rate": 2}, [8, 7, 6, 5, 4, 3, 2, 2]),
        ({"schedule": "cosine"}, [4, 8, 8, 4 + 8**0.5, 4, 4 - 8**0.5, 0, 0]),
        ({"schedule": "wsd", "decay_steps": 3, "min_learning_rate": 2}, [4, 8, 8, 8, 6, 4, 2, 2]),
        ({"schedule": "wsd"}, [4, 8, 8, 8, 8, 4, 0, 0]),
        ({"schedule": "wsd", "decay_steps": 99}, [4, 8, 8, 6, 4, 2, 0, 0]),
        ({"schedule": "cosine", "warmup_steps": 8}, [1, 2, 3, 4, 5, 6, 7, 8]),
    ],
)
def test_the_rates_of_a_six_step_schedule_and_beyond(settings, rates):
    schedule = Schedule.of(OptimizerConfig(**{"learning_rate": 8, "warmup_steps": 2} | settings), length=6)
    assert [schedule(step) for step in range(1, 9)] == pytest.approx(rates)


def parse(*overrides, **sections):
    values = {
        "output_dir": "run",
        "model": {"layers": 1, "width": 16, "heads": 2},
        "data": {"train": "a.txt"},
    }
    return parse_config(apply_overrides(values | sections, overrides), "The config")


@pytest.mark.parametrize(
    ("ratio", "length", "steps"),
    [(0, 9, 0), (1e-9, 9, 1), (0.1, 25, 3), (0.25, 8, 2), (1, 9, 9), (0.07, 100, 8)],
)
def test_a_warmup_ratio_is_rounded_up(ratio, length, steps):
    """As in Transformers, the product is a float's, and 100 x 0.07 is a little over 7."""
    assert Schedule.of(OptimizerConfig(warmup_ratio=ratio), length).warmup == steps


def test_one_kind_of_warmup_replaces_the_other_in_a_stored_config():
    config = parse()
    for override, expected in (
        ("optimizer.warmup_ratio=0.1", (None, 0.1)),
        ("seed=1", (None, 0.1)),
        ("optimizer.warmup_steps=3", (3, None)),
        ("optimizer.warmup_ratio=0", (None, 0)),
        ("optimizer.warmup_ratio=null", (20, None)),
    ):
        config = parse(override, **parse_yaml(config_as_yaml(config)))
        assert (config.optimizer.warmup_steps, config.optimizer.warmup_ratio) == expected
    with pytest.raises(InputError, match="warmup_steps` and `warmup_ratio` are both set"):
        parse(optimizer={"warmup_steps": 20, "warmup_ratio": 0.1})


@pytest.mark.parametrize("value", ["-0.5", ".nan", ".inf", "true", "1e16"])
@pytest.mark.parametrize("field", ["training.epochs", "optimizer.warmup_ratio"])
def test_what_is_no_length_is_refused(field, value):
    with pytest.raises(InputError, match=f"The config: `{field}` is .*, but it should"):
        parse(f"{field}={value}")


def test_epochs_are_above_zero_and_whole_ones_stay_integers():
    for given, stored in (("2", "2"), ("2.0", "2"), ("0.25", "0.25")):
        assert f"  epochs: {stored}\n" in config_as_yaml(parse(f"training.epochs={given}"))
    with pytest.raises(InputError, match=r"`training.epochs` is 0, but it should be greater than 0"):
        parse("training.epochs=0")


@pytest.mark.parametrize(
    ("start", "epochs", "steps"),
    [
        (Position(), 1e-9, 1),
        (Position(), 0.25, 2),
        (Position(), 0.99, 7),
        (Position(), 1.5, 11),
        (Position(0, 3), 1.5, 10),  # After a branch with another batch size: 47 rows, then 32
        (Position(1, 3), 1.5, 4),
    ],
)
def test_a_fraction_of_epochs_ends_at_one_step_from_wherever_the_run_goes_on(start, epochs, steps):
    sizes = 50, 8  # 7 steps in an epoch
    left = [start.after(done, *sizes).steps_until(epochs, *sizes) for done in range(steps + 2)]
    assert left == list(range(steps, -2, -1))
