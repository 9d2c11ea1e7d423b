"""From a model's search space to the trials that are to be run."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments.config import with_settings
from unified_trainer_lightning.experiments.model_config import MAX_TRIALS, BaseModelConfig, ModelDL
from unified_trainer_lightning.experiments.stored import digest
from unified_trainer_lightning.experiments.trainers import NEURAL_ONLY, WANDB_FIELDS, BaseTrainer

_OF_THE_EXPERIMENT = ("seed", "run_mode", "overwrite_data", *WANDB_FIELDS)
_MONITOR = ("optimize_for_loss", "monitor")


@dataclass(frozen=True)
class Trial:
    model: BaseModelConfig
    trainer: BaseTrainer
    point: Mapping[str, Any]
    """Its place in the search space."""
    code: Sequence[str] = ()
    """A digest of each class of the user's that it names, with all that the class uses."""

    @property
    def key(self) -> str:
        """Return a digest of the settings on which the result depends."""
        trainer = self.trainer.plain(free=False)
        if not isinstance(self.model, ModelDL):
            trainer = {name: trainer[name] for name in trainer if name not in (*NEURAL_ONLY, *_MONITOR)}
        return digest(self.model.plain(free=False), trainer)


def trials_of(model: BaseModelConfig, trainer: BaseTrainer, seed: int) -> list[Trial]:
    """Each is checked as a config of its own is. The points are the same for every fold and seed."""
    trials = {}
    for point in _drawn(model) if model.search_method == "random" else _grid(model):
        own = with_settings(model, point)
        shared = (*_OF_THE_EXPERIMENT, *_MONITOR, *(() if isinstance(own, ModelDL) else NEURAL_ONLY))
        for name in own.trainer.keys() & shared:
            raise _refuse(model, f"`trainer.{name}` cannot be set for it alone. Remove it there.")
        try:
            trial = Trial(own, trainer.with_values({**own.trainer, "seed": seed}), point)
        except InputError as error:
            raise _refuse(model, str(error)) from None
        trials[trial.key] = trial
    return list(trials.values())


def _grid(model: BaseModelConfig) -> Iterator[dict[str, Any]]:
    for name, values in model.search.items():
        if not (values and isinstance(values, list)):
            raise _refuse(model, f"`search.{name}` is no list. Give one, or set `search_method: random`.")
    if (count := math.prod(map(len, model.search.values()))) > MAX_TRIALS:
        raise _refuse(
            model, f"the grid has {count:,} points, over {MAX_TRIALS}. Set `search_method: random`."
        )
    for values in itertools.product(*model.search.values()):
        yield dict(zip(model.search, values, strict=True))


def _drawn(model: BaseModelConfig) -> Iterator[dict[str, Any]]:
    """Distinct ones, if the space has so many. More trials keep the earlier ones."""
    seen: list[dict[str, Any]] = []
    for number in range(20 * model.trials):
        point = {name: _draw(model, name, derive_seed(0, "search", name, number)) for name in model.search}
        if point not in seen and len(seen) < model.trials:
            seen.append(point)
            yield point


def _draw(model: BaseModelConfig, name: str, bits: int) -> Any:
    space, share = model.search[name], bits / 2**64
    if space and isinstance(space, list):
        return space[bits % len(space)]
    given = space if isinstance(space, Mapping) and space.keys() <= {"low", "high", "log"} else {}
    low, high, is_log = given.get("low"), given.get("high"), given.get("log")
    if not (
        isinstance(low, int | float)
        and isinstance(high, int | float)
        and (low > 0 or not is_log)
        and low < high
    ):
        raise _refuse(
            model, f"`search.{name}` should be a list, or as in {{low: 0.1, high: 10.0, log: true}}."
        )
    is_whole = isinstance(low, int) and isinstance(high, int)
    top = high + is_whole
    value = low * (top / low) ** share if is_log else low + (top - low) * share
    return min(math.floor(value), high) if is_whole else float(f"{value:.4g}")


def _refuse(model: BaseModelConfig, problem: str) -> InputError:
    return InputError(f"In the model `{model.label}`, {problem}")
