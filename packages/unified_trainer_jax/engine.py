"""Trains a model of JAX. A step of one batch is one compiled function, which updates its state in place."""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding

from unified_trainer.engine.activations import LOSS, record_outputs
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.long_rows import Pass, whole_passes
from unified_trainer.engine.protocol import (
    BUFFERS,
    EMA,
    OPTIMIZER,
    WEIGHTS,
    Array,
    Batch,
    Engine,
    LossOutput,
    Step,
    StepResult,
)
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.recurrent import double_bias_updates
from unified_trainer.engine.update_rule import Counters, UpdateRule
from unified_trainer.models.chunk_state import STATE, ChunkState, State
from unified_trainer.utils.allocator import releasing_holes
from unified_trainer_jax.device import device_info
from unified_trainer_jax.model_graph import Mode, ModelGraph
from unified_trainer_jax.optimizer import Groups, Optimizer, RecipeOptimizer, UpdateContext
from unified_trainer_jax.tensors import (
    Tensors,
    at_least_fp32,
    copied,
    in_own_pages,
    is_key,
    is_large,
    mesh_of,
    on_mesh,
    placed_like,
    spec_of,
    to_host,
    zeros_like,
)

LossFunction = Callable[[Any, Batch, jax.Array, bool], LossOutput]
"""Takes a model, a batch, a random key, and whether this is training."""


class Sums(NamedTuple):
    """Totals over a step's batches so far, each times its fraction of the expected weight."""

    gradients: Tensors
    loss: jax.Array
    fraction: jax.Array
    metrics: dict[str, jax.Array]
    by_state: State | None = None
    """For one chunk of long rows, the gradient by the state before it."""


class JaxEngine(Engine):
    """The JAX engine. It trains a copy of the weights, since a step donates them, and shares the buffers."""

    counters: Counters
    _is_built_in = False
    """True for a built-in model, which changes no buffer, and whose loss without targets is 0."""
    doubled_rows: Mapping[str, int] = {}
    """The leading rows of biases that train as two of torch's; see `CustomModel.doubled_rows`."""

    def __init__(
        self,
        graph: ModelGraph,
        model: Any,
        loss: LossFunction,
        optimizer: Optimizer,
        *,
        rule: UpdateRule,
        ema_decay: float | None,
        jit_compile: bool,
        matmul_precision: str | None = None,
        mode: Mode = "train",
    ) -> None:
        self.graph, self._mode = graph, mode
        self._loss, self._optimizer = loss, optimizer
        self._rule, self._ema_decay = rule, ema_decay
        self._jit_compile, self._matmul_precision = jit_compile, matmul_precision
        self._is_on_cpu = device_info().kind == "cpu"
        tensors = graph.tensors(model)
        shardings = self._shardings(graph)
        if is_abstract := any(isinstance(tensor, jax.ShapeDtypeStruct) for tensor in tensors.values()):
            tensors = self._zeros_like(tensors, shardings)
        elif shardings:
            tensors = jax.device_put(tensors, shardings)
        self.mesh = mesh_of(tensors)
        self.tensors: Groups = {}
        self.version = 0
        """A count that grows whenever a step or `put` changes the tensors."""
        self.take(tensors, copy=not is_abstract)
        self.tensors |= optimizer.init(self.tensors[WEIGHTS], self.mesh)
        if ema_decay:
            self.restart_average()
        self.write_counters(rule.initial_counters())
        self._layouts = self._make_layouts()
        self.use(graph)

    def _shardings(self, graph: ModelGraph) -> Mapping[str, Sharding] | None:
        """Return where each tensor is to lie, or None to leave them where they are."""
        return None

    def _zeros_like(self, tensors: Tensors, shardings: Mapping[str, Sharding] | None) -> Tensors:
        if shardings or not self._is_on_cpu:
            return zeros_like(tensors, shardings)
        large = {name for name, value in tensors.items() if is_large(value)} - set(self.graph.trained)
        small = zeros_like({name: value for name, value in tensors.items() if name not in large})
        return small | {name: in_own_pages(tensors[name]) for name in sorted(large)}

    def use(self, graph: ModelGraph) -> None:
        """Switch to another graph with the same tensors, and compile the step functions for it."""
        self.graph = graph
        options: dict[str, Any] = {"donate_argnums": (0, 1)}
        if self.mesh:  # Left to choose, XLA may shard the new state otherwise than the old.
            shardings = jax.tree.map(lambda value: value.sharding, (self.tensors, self.counters))
            options["out_shardings"] = (*shardings, None, None)
        self._step = self._compile(self._pure_step, **options)
        self._update = self._compile(self._pure_update, **options)
        self._gradients = self._compile(self._pure_gradients)
        self._add = self._compile(optax.tree.add, donate_argnums=0)
        self._evaluate = self._compile(self._pure_evaluate)

    def take(self, tensors: Tensors, *, copy: bool = True) -> None:
        """Replace the engine's weights and buffers with these tensors."""
        weights = {name: tensors[name] for name in self.graph.trained}
        self.tensors[WEIGHTS] = copied(weights, self.mesh) if copy else on_mesh(weights, self.mesh)
        others = {name: value for name, value in tensors.items() if name not in self.tensors[WEIGHTS]}
        self.buffers: Tensors = on_mesh(others, self.mesh)

    def restart_average(self) -> None:
        weights = {
            name: value.astype(at_least_fp32(value.dtype)) for name, value in self.tensors[WEIGHTS].items()
        }
        self.tensors[EMA] = copied(weights, self.mesh)

    def step(self, step: Step) -> StepResult:
        changed: Tensors = {}
        sums, scale = None, self.counters.loss_scale
        for batch, seed, is_last, state in self._passes(step):
            call, control = self._caller(batch), control_of(step, seed)
            if is_last and sums is None and state is None:
                return self._keep(
                    *call(self._step, self.tensors, self.counters, self.buffers, batch, control)
                )
            if state:
                batch = {**batch, STATE: (state.before, state.gradient)}
            weights, buffers = self.tensors[WEIGHTS], self.buffers | changed
            more, changed = call(self._gradients, weights, buffers, batch, control, scale)
            if state:
                state.gradient, more = more.by_state, more._replace(by_state=None)
            sums = more if sums is None else self._add(sums, more)
        control = control_of(step, step.dropout_seeds[0])
        return self._keep(*self._update(self.tensors, self.counters, self.buffers, sums, changed, control))

    def _keep(self, tensors: Groups, counters: Counters, changed: Tensors, result: StepResult) -> StepResult:
        self.tensors, self.counters = tensors, counters
        self.buffers |= changed
        self.version += 1
        return result

    def _passes(self, step: Step) -> Iterator[Pass]:
        return whole_passes(step)

    def _caller(self, batch: Batch) -> Callable[..., Any]:
        return _call_and_wait if self._waits_for(batch) else operator.call

    def _waits_for(self, batch: Batch) -> bool:
        """Return whether a micro-batch must be over before the next is started."""
        return False

    def evaluate(self, batch: Batch, seed: int = 0) -> LossOutput:
        return self._evaluate(
            self.tensors[WEIGHTS] | self.buffers, batch, np.array(divmod(seed, 2**32), np.uint32)
        )

    def gradients(self, batch: Batch) -> dict[str, Array]:
        def mean(weights: Tensors, buffers: Tensors, batch: Batch) -> jax.Array:
            return self._run(weights | buffers, batch, jax.random.key(0), "train without dropout")[0].mean

        gradients = self._compile(jax.grad(mean))(self.tensors[WEIGHTS], self.buffers, batch)
        layout = self._layouts[WEIGHTS].for_gradients()
        return {
            name: layout.gather(name, lambda native: to_host(gradients[native])) for name in layout.stored
        }

    def outputs(self, batch: Batch) -> dict[str, Array]:
        names: list[str] = []

        def watched(tensors: Tensors, batch: Batch) -> list[jax.Array]:
            model = self.graph.merge(tensors, "train without dropout", jax.random.key(0))
            with record_outputs(self.graph.layers(model), self._layouts[WEIGHTS].without_cells()) as outputs:
                outputs[LOSS] = self._loss(model, batch, jax.random.key(0), False).mean
            names.extend(outputs)
            return list(outputs.values())

        values = self._compile(watched)(self.tensors[WEIGHTS] | self.buffers, batch)
        return dict(zip(names, map(to_host, values), strict=True))

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def on_device(self, group: str) -> Tensors:
        return self.buffers if group == BUFFERS else self.tensors[group]

    def get(self, group: str, native_name: str) -> Array:
        return to_host(self.on_device(group)[native_name])

    def put(self, group: str, native_name: str, value: Array) -> None:
        tensors = self.on_device(group)
        old = tensors[native_name]
        if group == BUFFERS and self._is_on_cpu and is_large(old) and not getattr(old, "committed", False):
            tensors[native_name] = in_own_pages(old, value)
        else:
            tensors[native_name] = placed_like(value, old)
        self.version += 1

    def read_counters(self) -> Counters:
        return self.counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        typed = Counters(
            np.int32(counters.updates), np.float32(counters.loss_scale), np.int32(counters.streak)
        )
        self.counters = on_mesh(typed, self.mesh) if self.mesh else jax.device_put(typed)

    def mesh_context(self) -> AbstractContextManager[Any]:
        """Return a context that sets the mesh, which arrays with explicit shardings need."""
        return jax.set_mesh(self.mesh) if self.mesh and self.mesh.explicit_axes else nullcontext()

    def _make_layouts(self) -> dict[str, TensorLayout]:
        groups = self.tensors | {BUFFERS: self.buffers}
        return {
            group: TensorLayout(
                {name: spec_of(value) for name, value in tensors.items()},
                {} if group == OPTIMIZER else self.graph.layout.forms,
                holds_gradients=group not in (WEIGHTS, BUFFERS, EMA),
            )
            for group, tensors in groups.items()
        }

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def precise(*args: Any) -> Any:
            precision = self._matmul_precision
            with jax.default_matmul_precision(precision) if precision else nullcontext():
                return function(*args)

        def on_its_mesh(*args: Any) -> Any:
            with self.mesh_context():
                return compiled(*args)

        compiled = jax.jit(precise, **options) if self._jit_compile else precise
        return on_its_mesh if self.mesh and self.mesh.explicit_axes else compiled

    def _model(self, tensors: Tensors, mode: Mode, key: jax.Array) -> Any:
        return self.graph.merge(tensors, mode, key)

    def _run(self, tensors: Tensors, batch: Batch, key: jax.Array, mode: Mode) -> tuple[LossOutput, Any]:
        model = self._model(tensors, mode, key)
        return self._loss(model, batch, key, mode == "train"), model

    def _pure_evaluate(self, tensors: Tensors, batch: Batch, seed: jax.Array) -> LossOutput:
        return self._run(tensors, batch, key_of(seed), "evaluate")[0]

    def _pure_gradients(
        self, weights: Tensors, buffers: Tensors, batch: Batch, control: jax.Array, scale: jax.Array
    ) -> tuple[Sums, Tensors]:
        """Return one batch's part of the sums, and the buffers that it has changed.

        The `STATE` of a chunk of long rows is the state before it, and the gradient by that after it.
        """
        before, gradient = batch[STATE] if self._is_built_in and STATE in batch else (None, None)

        def objective(weights: Tensors, before: State | None) -> tuple[jax.Array, Any]:
            state = ChunkState(before, gradient) if before else None
            inputs: Any = {**batch, STATE: state} if state else batch
            output, model = self._run(weights | buffers, inputs, key_of(control), self._mode)
            fraction = jax.lax.stop_gradient(jnp.float32(output.weight) / _as_float(control[2]))
            now = self.graph.tensors(model) if buffers and not self._is_built_in else buffers
            changed = {name: now[name] for name, old in buffers.items() if now[name] is not old}
            # The factor fraction x scale is split: `inner` scales the loss, and `outer` the fp32 gradients.
            # `outer` takes what could overflow: a fraction above 1, and in fp16 a fixed scale above 2**15.
            is_capped = output.mean.dtype == jnp.float16 and self._rule.growth_interval is None
            inner = jnp.minimum(fraction, 1) * (jnp.minimum(scale, 2**15) if is_capped else scale)
            outer = jnp.maximum(fraction, 1) * (jnp.maximum(scale / 2**15, 1) if is_capped else 1)
            scaled = output.mean * inner
            return scaled + state.later_loss() / outer if state else scaled, (
                output,
                fraction,
                outer,
                changed,
            )

        (gradients, by_state), results = jax.grad(objective, (0, 1), has_aux=True)(weights, before)
        output, fraction, outer, changed = results

        def weighted(value: Any, factor: jax.Array = fraction) -> jax.Array:
            """Scale a value. A batch of weight zero adds nothing, though its mean is often 0 / 0."""
            value = jnp.asarray(value, at_least_fp32(jnp.result_type(value, 1.0))) * factor
            return value if self._is_built_in else jnp.where(fraction == 0, 0, value)

        gradients = {name: weighted(value, outer) for name, value in gradients.items()}
        metrics = {name: jnp.where(fraction == 0, 0, weighted(x)) for name, x in output.metrics.items()}
        sums = Sums(
            gradients, weighted(output.mean), fraction, metrics, jax.tree.map(outer.__mul__, by_state)
        )
        return sums, _select(fraction != 0, changed, buffers)

    def _pure_update(
        self,
        old: Groups,
        counters: Counters,
        buffers: Tensors,
        sums: Sums,
        changed: Tensors,
        control: jax.Array,
        loss_at: Callable[[Tensors], jax.Array] | None = None,
    ) -> tuple[Groups, Counters, Tensors, StepResult]:
        doubled = [sums.gradients[name][:rows] for name, rows in self.doubled_rows.items()]
        norm = optax.tree.norm([sums.gradients, doubled])
        decision = self._rule.clip_and_check(jnp, counters, loss=sums.loss, fraction=sums.fraction, norm=norm)
        context = UpdateContext(_as_float(control[3]), counters.updates, decision.loss, loss_at)
        factor = 1 / decision.divisor

        def updated(old: Groups) -> Groups:
            gradients = {name: gradient * factor for name, gradient in sums.gradients.items()}
            weights, new = self._optimizer.update(gradients, old[WEIGHTS], old, context)
            weights = double_bias_updates(jnp, self.doubled_rows, old[WEIGHTS], weights)
            new[WEIGHTS] = weights = _cast_like(weights, old[WEIGHTS])
            if self._ema_decay:
                ema_rate = 1 - self._ema_decay
                new[EMA] = {name: mean + ema_rate * (weights[name] - mean) for name, mean in old[EMA].items()}
            return {group: _cast_like(tensors, old[group]) for group, tensors in new.items()}

        # Choosing by element makes XLA copy the state on a CPU, and a branch makes a GPU wait for its host.
        if self._jit_compile and self._is_on_cpu:
            new = jax.lax.cond(decision.apply, updated, lambda old: old, old)
        else:
            new = {
                group: _select(decision.apply, tensors, old[group]) for group, tensors in updated(old).items()
            }
        metrics = {name: total / sums.fraction for name, total in sums.metrics.items()}
        result = StepResult(decision.loss, decision.grad_norm, decision.apply, metrics)
        counters = jax.tree.map(lambda value, was: value.astype(was.dtype), decision.counters, counters)
        return new, counters, _select(decision.apply, changed, buffers), result

    def _pure_step(
        self, old: Groups, counters: Counters, buffers: Tensors, batch: Batch, control: jax.Array
    ) -> tuple[Groups, Counters, Tensors, StepResult]:
        def loss_at(weights: Tensors) -> jax.Array:
            return self._run(weights | buffers, batch, key_of(control), self._mode)[0].mean

        sums, changed = self._pure_gradients(old[WEIGHTS], buffers, batch, control, counters.loss_scale)
        return self._pure_update(old, counters, buffers, sums, changed, control, loss_at)


class RecipeEngine(JaxEngine):
    """The engine of a config's run. The model may be abstract: its weights then start as zeros."""

    def __init__(self, graph: ModelGraph, model: Any, loss: LossFunction, recipe: Recipe) -> None:
        super().__init__(
            graph,
            model,
            loss,
            RecipeOptimizer(recipe, graph.layout),
            rule=recipe.rule,
            ema_decay=recipe.ema_decay,
            jit_compile=bool(recipe.jit_compile),
            # By default, GPUs and TPUs multiply fp32 matrices with fewer bits.
            matmul_precision="highest" if recipe.precision == "fp32" else None,
            mode="train" if recipe.dropout else "train without dropout",
        )


def control_of(step: Step, seed: int) -> Array:
    """Pack a key, the expected weight and the learning rate into one array, to save transfers."""
    packed = struct.pack("=2I2f", *divmod(seed, 2**32), step.batch.weight, step.learning_rate)
    return np.frombuffer(packed, np.uint32)


def key_of(control: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(control[:2], impl="threefry2x32")


def _as_float(word: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(word, jnp.float32)


def _cast_like(new: Tensors, old: Tensors) -> Tensors:
    """Return the new tensors with the dtypes and the explicit shardings of the old ones."""

    def cast(value: jax.Array, was: jax.Array) -> jax.Array:
        value = value if is_key(was) else jnp.asarray(value, was.dtype)
        sharding = jax.typeof(was).sharding
        if sharding.mesh.explicit_axes and jax.typeof(value).sharding.spec != sharding.spec:
            return jax.sharding.reshard(value, sharding)
        return value

    return {name: cast(value, old[name]) for name, value in new.items()}


def _select(apply: jax.Array, new: Tensors, old: Tensors) -> Tensors:
    return {name: jnp.where(apply, value, old[name]) for name, value in _cast_like(new, old).items()}


def _call_and_wait(function: Callable[..., Any], /, *arguments: Any) -> Any:
    with releasing_holes():
        return jax.block_until_ready(function(*arguments))
