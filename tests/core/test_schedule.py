import pytest

from unified_trainer.config.schema import OptimizerConfig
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
    schedule = Schedule(OptimizerConfig(**{"learning_rate": 8, "warmup_steps": 2} | settings), length=6)
    assert [schedule(step) for step in range(1, 9)] == pytest.approx(rates)
