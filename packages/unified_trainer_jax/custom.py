"""The engine for a user's model and loss in a config's run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.layout import Names, TensorLayout
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, LossOutput, Step, StepResult, TensorState
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.restore import load_model
from unified_trainer.utils.errors import DataflowError, InputError
from unified_trainer.utils.trees import describe, is_array, is_numpy, map_leaves
from unified_trainer_jax.engine import LossFunction, RecipeEngine
from unified_trainer_jax.mesh import REPLICATED, ROWS, mesh_for
from unified_trainer_jax.model_graph import ModelGraph, split_model
from unified_trainer_jax.tensors import Tensors, placed_like, to_host


def extras_for(loss: Loss, model: Any, key: jax.Array, train: bool) -> dict[str, Any]:
    """Return what a loss may name besides its batch. Linen's `apply` takes its streams as a dict."""
    extras = {"rng": key, "train": train}
    if "rngs" in loss.extras:
        stream_key = jax.random.fold_in(key, 2**31)  # The model's own streams fold in small numbers.
        keys = dict(zip(("params", "dropout"), jax.random.split(stream_key), strict=True))
        extras["rngs"] = keys if isinstance(model, Mapping) else nnx.Rngs(stream_key)
    return extras


def adapt(loss: Loss, *, needs_metrics: bool = False) -> LossFunction:
    """Return a user's loss as the engine calls it. Linen's changed collections may come back as metrics."""

    def adapted(model: Any, call: Call, key: jax.Array, train: bool) -> LossOutput:
        extras = extras_for(loss, model, key, train)
        mean, metrics = loss.mean_and_metrics(model, call, needs_metrics=needs_metrics, **extras)
        if isinstance(model, dict):
            for name in [name for name in metrics if name in model and isinstance(metrics[name], Mapping)]:
                model[name] = metrics.pop(name)
        return loss.to_output(mean, metrics, call.size)

    return adapted


def check_traceable(batch: Any, switch: str) -> None:
    for leaf in jax.tree.leaves(batch):
        if not (is_numpy(leaf) or isinstance(leaf, jax.Array | int | float | complex)):
            raise DataflowError(
                f"A compiled step takes only arrays and numbers, but the batch, {describe(batch)}, holds "
                f"{describe(leaf)}. Leave that out with `collate` or `bind`, or turn `{switch}` off."
            )


def as_jax_input(leaf: Any) -> Any:
    """Convert another framework's tensor, as from a torch `DataLoader`, to NumPy's."""
    if not is_array(leaf) or isinstance(leaf, jax.Array):
        return leaf
    return jnp.from_dlpack(leaf).copy() if str(leaf.dtype).endswith(".bfloat16") else np.asarray(leaf)


class JaxCustomEngine(RecipeEngine):
    """Trains a user's model. It converts each batch to JAX's arrays before the base class gets it."""

    def step(self, step: Step) -> StepResult:
        batches = [self._converted(call) for call in step.batch.micro_batches]
        return super().step(step._replace(batch=replace(step.batch, micro_batches=batches)))

    def evaluate(self, batch: Call, seed: int = 0) -> LossOutput:
        return super().evaluate(self._converted(batch), seed)

    def gradients(self, batch: Call) -> dict[str, Array]:
        return super().gradients(self._converted(batch))

    def outputs(self, batch: Call) -> dict[str, Array]:
        return super().outputs(self._converted(batch))

    def loss_and_gradients(self, batch: Call, seed: int) -> tuple[float, Callable[[str], Array]]:
        arguments = self.tensors[WEIGHTS], self.buffers, self._converted(batch), np.uint32(seed)
        loss, gradients = self._evaluate_with_gradients(*arguments)
        return float(loss), lambda name: to_host(gradients[name])

    @cached_property
    def _evaluate_with_gradients(self) -> Callable[..., Any]:
        def mean(weights: Tensors, buffers: Tensors, batch: Call, seed: jax.Array) -> jax.Array:
            return self._run(weights | buffers, batch, jax.random.key(seed), "evaluate")[0].mean

        # With excess precision, the gradients would not show that the model computes in half precision.
        return self._compile(jax.value_and_grad(mean), compiler_options={"xla_allow_excess_precision": False})

    def _converted(self, call: Call) -> Call:
        call = map_leaves(as_jax_input, call)
        if self._jit_compile:
            check_traceable(call.kwargs or call.args, "training.jit_compile")
            return call
        return map_leaves(lambda leaf: jax.device_put(leaf) if is_numpy(leaf) else leaf, call)


class DataParallelCustomEngine(JaxCustomEngine):
    """An engine whose work the compiler divides, so the loss sees whole batches, as on one device."""

    def __init__(self, graph: ModelGraph, model: Any, loss: LossFunction, recipe: Recipe) -> None:
        self._mesh = mesh_for(recipe)
        super().__init__(graph, model, loss, recipe)

    def _shardings(self, graph: ModelGraph) -> dict[str, NamedSharding]:
        return dict.fromkeys(graph.layout.native, NamedSharding(self._mesh, REPLICATED))

    def _converted(self, call: Call) -> Call:
        def placed(leaf: Any) -> Any:
            divides = np.ndim(leaf) and len(leaf) % self._mesh.size == 0
            return jax.device_put(leaf, NamedSharding(self._mesh, ROWS if divides else REPLICATED))

        return map_leaves(lambda leaf: placed(leaf) if is_array(leaf) else leaf, super()._converted(call))


def custom_engine(custom_model: CustomModel) -> JaxCustomEngine:
    custom_model.refuse_mixed_precision()
    if custom_model.assignment.local < custom_model.assignment.devices:
        raise InputError(
            "`parallel.devices` spans several processes, which `model.type: custom` lacks on JAX. Use the "
            "devices of one machine, or `unified_trainer_jax.Trainer`."
        )
    model = custom_model.build_model(rngs=nnx.Rngs(custom_model.seed))
    graph = split_model(model)
    graph.layout = custom_model.layout(graph.layout)
    engine_class = DataParallelCustomEngine if custom_model.assignment.devices > 1 else JaxCustomEngine
    engine = engine_class(
        graph, model, adapt(custom_model.loss), custom_model.recipe(graph.layout, graph.trained)
    )
    engine.doubled_rows = custom_model.doubled_rows(graph.layout, graph.trained)
    return engine


class _ModelTensors(TensorState):
    def __init__(self, model: Any, names: Names | None) -> None:
        self.graph = split_model(model)
        self.tensors = self.graph.tensors(model)
        self._layouts = {WEIGHTS: self.graph.layout.renamed(names), BUFFERS: TensorLayout({})}

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return to_host(self.tensors[native_name])

    def put(self, group: str, native_name: str, value: Array) -> None:
        self.tensors[native_name] = placed_like(value, self.tensors[native_name])


def load_into(
    model: Any, saved: str | os.PathLike[str], *, ema: bool = False, names: Names | None = None
) -> Any:
    """Give an NNX module, Linen's variables or a pytree the weights of a run or checkpoint of any backend.

    The model changes in place, as far as its containers allow, and is returned. No code is imported.
    """
    state = _ModelTensors(model, names)
    load_model(state, open_model(saved), ema=ema)
    return state.graph.update(model, state.tensors)
