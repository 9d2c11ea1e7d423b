"""Keeps a user's model and the engine's tensors in step."""

from typing import Any

from unified_trainer.engine.protocol import EMA, WEIGHTS
from unified_trainer.errors import InputError
from unified_trainer_jax.arrays import Tensors, copied, spec_of
from unified_trainer_jax.engine import JaxEngine


class Lender:
    """The model gets copies, since a step donates the engine's arrays.

    What a user puts into it is taken up.
    """

    def __init__(self, engine: JaxEngine, model: Any) -> None:
        self._engine = engine
        self._lent: Tensors = engine.parts.leaves(model)
        self._version: Any = engine.version

    def lend(self, model: Any) -> Any:
        """Returns the model, which is another object only if its containers cannot change."""
        engine = self._engine
        if self._version != engine.version:
            model = engine.parts.update(model, copied(engine.tensors[WEIGHTS], engine.mesh) | engine.buffers)
            self._lent, self._version = engine.parts.leaves(model), engine.version
        return model

    def take_back(self, model: Any, *, restarts_average: bool) -> None:
        engine, now = self._engine, self._engine.parts.leaves(model)
        if now.keys() == self._lent.keys() and all(now[name] is old for name, old in self._lent.items()):
            return
        tensors = engine.parts.tensors(model)
        if {name: spec_of(value) for name, value in tensors.items()} != engine.parts.layout.own:
            raise InputError("The model's arrays have changed in name, shape or type. Make a new `Trainer`.")
        changed = {name: tensors[name] for name, old in self._lent.items() if now[name] is not old}
        engine.take(engine.tensors[WEIGHTS] | engine.buffers | changed)
        if restarts_average and EMA in engine.tensors:
            engine.restart_average()
        self._lent = now
