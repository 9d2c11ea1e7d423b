"""Keeps a user's model and the engine's tensors in step."""

from typing import Any

from unified_trainer.engine.protocol import EMA, WEIGHTS
from unified_trainer.utils.errors import InputError
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.model_graph import split_model
from unified_trainer_jax.tensors import Tensors, copied, spec_of

_CHANGED = "The model's arrays have changed in name, shape, dtype or which ones train. Make a new `Trainer`."


class StateSync:
    """Copies the engine's tensors into the model, since a step donates them, and a user's changes back."""

    def __init__(self, engine: JaxEngine, model: Any) -> None:
        self._engine = engine
        self._given: Tensors = engine.graph.leaves(model)
        self._version: Any = engine.version
        self._structure = engine.graph.structure(model)

    def update_model(self, model: Any) -> Any:
        """Return the model with the newest weights: another object if its containers are frozen."""
        engine = self._engine
        if self._version != engine.version:
            model = engine.graph.update(model, copied(engine.tensors[WEIGHTS], engine.mesh) | engine.buffers)
            self._given, self._version = engine.graph.leaves(model), engine.version
        return model

    def update_engine(self, model: Any, *, restarts_average: bool) -> None:
        self._follow_structure(model)
        engine, now = self._engine, self._engine.graph.leaves(model)
        if now.keys() == self._given.keys() and all(now[name] is old for name, old in self._given.items()):
            return
        tensors = engine.graph.tensors(model)
        if {name: spec_of(value) for name, value in tensors.items()} != engine.graph.layout.native:
            raise InputError(_CHANGED)
        changed = {name: tensors[name] for name, old in self._given.items() if now[name] is not old}
        engine.take(engine.tensors[WEIGHTS] | engine.buffers | changed)
        if restarts_average and EMA in engine.tensors:
            engine.restart_average()
        self._given = now

    def _follow_structure(self, model: Any) -> None:
        """Trace again if a setting, such as the dropout rate, has changed. Each step sets its own mode."""
        old = self._engine.graph
        structure = old.structure(model)
        if structure == self._structure:
            return
        new = split_model(model)
        if (new.trained, new.layout.native) != (old.trained, old.layout.native):
            raise InputError(_CHANGED)
        before, after = (graph.structure(graph.merge(new.tensors(model), "train")) for graph in (old, new))
        if before != after:
            self._engine.use(new)
        self._structure = structure
