"""Expands a model's hyperparameter search into trials."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments import sections
from unified_trainer_lightning.experiments.config import with_settings
from unified_trainer_lightning.experiments.stored import digest

_MONITOR = ("optimize_for_loss", "monitor")
_SHARED: tuple[str, ...] = ("seed", "run_mode", "overwrite_data", *sections.WANDB_FIELDS, *_MONITOR)
"""The trainer's fields that no single model may override."""


@dataclass(frozen=True)
class Trial:
    """A model and a trainer, with the settings of one point in the search space."""

    model: sections.BaseModelConfig
    trainer: sections.BaseTrainer
    point: Mapping[str, Any]
    code: Sequence[str] = ()
    """A digest of each class of the user's that it names, with all that the class uses."""

    @property
    def is_neural(self) -> bool:
        return isinstance(self.model, sections.ModelDL)

    @property
    def key(self) -> str:
        """A digest of the settings on which the result depends."""
        trainer = self.trainer.to_dict(free=False)
        if not self.is_neural:
            for name in (*sections.NEURAL_ONLY, *_MONITOR):
                trainer.pop(name, None)
        return digest(self.model.to_dict(free=False), trainer)

    def settings(self) -> dict[str, Any]:
        return {"model": self.model.to_dict(), "trainer": self.trainer.to_dict()}


def build_trials(model: sections.BaseModelConfig, trainer: sections.BaseTrainer, seed: int) -> list[Trial]:
    """Return a checked trial for each point. The points are the same for every fold and seed."""
    trials = {}
    points = _random_points(model) if model.search_method == "random" else _grid_points(model)
    shared = _SHARED if isinstance(model, sections.ModelDL) else _SHARED + sections.NEURAL_ONLY
    for point in points:
        config = with_settings(model, point)
        if names := config.trainer.keys() & shared:
            raise model.input_error(f"`trainer.{min(names)}` cannot be set for it alone. Remove it there.")
        try:
            trial = Trial(config, trainer.with_values({**config.trainer, "seed": seed}), point)
        except InputError as error:
            raise model.input_error(error) from None
        trials[trial.key] = trial
    return list(trials.values())


def _grid_points(model: sections.BaseModelConfig) -> Iterator[dict[str, Any]]:
    for name, values in model.search.items():
        if not (values and isinstance(values, list)):
            raise model.input_error(f"`search.{name}` is no list. Give one, or set `search_method: random`.")
    if (count := math.prod(map(len, model.search.values()))) > sections.MAX_TRIALS:
        fix = "Set `search_method: random`."
        raise model.input_error(f"the grid has {count:,} points, over {sections.MAX_TRIALS}. {fix}")
    for values in itertools.product(*model.search.values()):
        yield dict(zip(model.search, values, strict=True))


def _random_points(model: sections.BaseModelConfig) -> Iterator[dict[str, Any]]:
    """Yield distinct points, as far as the space has enough. More trials keep the earlier points."""
    seen: list[dict[str, Any]] = []
    for number in range(20 * model.trials):
        point = {name: _sample(model, name, derive_seed(0, "search", name, number)) for name in model.search}
        if point not in seen and len(seen) < model.trials:
            seen.append(point)
            yield point


def _sample(model: sections.BaseModelConfig, name: str, bits: int) -> Any:
    """Return the value of one hyperparameter that 64 random bits select."""
    space, fraction = model.search[name], bits / 2**64
    if space and isinstance(space, list):
        return space[bits % len(space)]
    bounds: Any = space if isinstance(space, Mapping) and space.keys() <= {"low", "high", "log"} else {}
    low, high, is_log = bounds.get("low"), bounds.get("high"), bounds.get("log")
    is_range = isinstance(low, int | float) and isinstance(high, int | float) and low < high
    if not is_range or (is_log and low <= 0):
        example = "{low: 0.1, high: 10.0, log: true}"
        raise model.input_error(f"`search.{name}` should be a list, or as in {example}.")
    is_integer = isinstance(low, int) and isinstance(high, int)
    top = high + 1 if is_integer else high
    value = low * (top / low) ** fraction if is_log else low + (top - low) * fraction
    return min(math.floor(value), high) if is_integer else float(f"{value:.4g}")
