"""A built-in language model on several devices, replicated on each or sharded over them."""

import logging
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from unified_trainer.distributed.assignment import is_multiplied
from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LossOutput, TensorSlice
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer.models.chunk_state import STATE
from unified_trainer_jax.engine import Sums
from unified_trainer_jax.language import JaxLanguageEngine
from unified_trainer_jax.mesh import (
    AXES,
    REPLICA,
    REPLICATED,
    ROWS,
    SHARD,
    all_gather,
    by_rows,
    mesh_for,
    own_rows,
    replicated,
)
from unified_trainer_jax.model_graph import Mode, ModelGraph
from unified_trainer_jax.objective import TEACHER, Teacher
from unified_trainer_jax.tensors import Tensors

log = logging.getLogger("unified_trainer.jax")
_BATCH = object()
"""Stands for the specs of a batch, which depend on its fields."""


class ShardedEngine(JaxLanguageEngine):
    """An engine in which each device differentiates its own rows.

    A sharded matrix is gathered where it is used, and the transpose of that scatters its gradient over the
    group. The gradients of a tensor's copies are summed once, by the update.
    """

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        self._assignment, self._mesh = recipe.assignment, mesh_for(recipe)
        self._axes: dict[str, int] = {}
        """The axis along which each sharded matrix is cut."""
        super().__init__(config, recipe)

    def _shardings(self, graph: ModelGraph) -> dict[str, NamedSharding]:
        """Shard each matrix by its stored rows if a group's devices divide them, or else by its columns.

        Stacked experts are sharded by expert if they can be.
        """
        unsharded = 0
        for name, spec in graph.layout.native.items():
            if self._assignment.sharded and (len(spec.shape) == 2 or is_multiplied(spec.shape, 0)):
                axes = graph.layout.forms[name].axes or range(len(spec.shape))
                fitting = [axis for axis in axes if spec.shape[axis] % self._assignment.shard_size == 0]
                if fitting:
                    self._axes[name] = fitting[0]
                else:
                    unsharded += math.prod(spec.shape)
        if unsharded:
            log.warning(
                "%d devices divide neither side of some matrices, so %s parameters are not sharded. Set "
                "`parallel.devices` or `parallel.shard_size` to a divisor of `model.width`.",
                self._assignment.shard_size,
                f"{unsharded:,}",
            )
        return {name: NamedSharding(self._mesh, self._spec(name)) for name in graph.layout.native}

    def _spec(self, name: str) -> PartitionSpec:
        return PartitionSpec(*[None] * self._axes[name], SHARD) if name in self._axes else REPLICATED

    def _as_teacher(self, engine: JaxLanguageEngine) -> Teacher:
        return jax.tree.map(lambda tensor: replicated(tensor, self._mesh), super()._as_teacher(engine))

    def _model(self, tensors: Tensors, mode: Mode, key: jax.Array) -> Any:
        model = super()._model(tensors, mode, key)
        if not self._assignment.sharded:
            return model
        in_blocks = {id(node) for block in model.block_list() for _, node in nnx.iter_graph(block)}
        for path, node in nnx.iter_graph(model):
            if (name := self._name_of(path, node)) in self._axes:
                is_cast = id(node) in in_blocks and self._is_cast_anyway(tensors[name], name, model)
                dtype = model.dtype if is_cast else tensors[name].dtype
                node.set_metadata(cut_along=self._axes[name], travels_in=dtype)
                if id(node) not in in_blocks:
                    node.set_value(all_gather(node).get_value())
        model.gathers_blocks = True
        return model

    def _is_cast_anyway(self, shard: jax.Array, name: str, model: Any) -> bool:
        """Return whether a block's matrix is in fp32, and is used only in products in the run's precision."""
        shape = self.graph.layout.native[name].shape
        return shard.dtype == jnp.float32 and is_multiplied(shape, model.spec.embedding.width)

    @staticmethod
    def _name_of(path: tuple[Any, ...], node: Any) -> str:
        return ".".join(map(str, path)) if isinstance(node, nnx.Param) else ""

    def use(self, graph: ModelGraph) -> None:
        super().use(graph)
        weights, buffers = (
            {name: self._spec(name) for name in group} for group in (self.tensors[WEIGHTS], self.buffers)
        )
        copies = {name: PartitionSpec(REPLICA, *spec) if spec else ROWS for name, spec in weights.items()}
        sum_specs = Sums(copies, ROWS, ROWS, ROWS, ROWS)  # type: ignore[arg-type]
        inputs = weights, buffers, _BATCH, ROWS, REPLICATED
        self._differentiate = self._compile(self._on_each_device(self._local_gradients, inputs, sum_specs))
        shardings = jax.tree.map(lambda array: array.sharding, (self.tensors, self.counters))
        everywhere = NamedSharding(self._mesh, REPLICATED)
        self._apply = self._compile(
            self._summed_update, donate_argnums=(0, 1), out_shardings=(*shardings, {}, everywhere)
        )
        scores = self._on_each_device(self._pure_scores, (weights | buffers, _BATCH), REPLICATED)
        values = self._on_each_device(self._pure_token_values, (weights | buffers, _BATCH), ROWS)
        self._scores, self._token_values = self._compile(scores), self._compile(values)
        self._gradients, self._update = self._sharded_gradients, self._sharded_update
        self._step = self._sharded_step

    def _on_each_device(self, function: Any, inputs: Any, outputs: Any) -> Any:
        @wraps(function)
        def mapped(*arguments: Any) -> Any:
            batch = arguments[inputs.index(_BATCH)]
            of_batch = {name: REPLICATED if name == TEACHER else ROWS for name in batch}
            specs = tuple(of_batch if spec is _BATCH else spec for spec in inputs)
            options = {"mesh": self._mesh, "in_specs": specs, "out_specs": outputs, "check_vma": False}
            return jax.shard_map(function, **options)(*arguments)

        return mapped

    def _by_rows(self, batch: Batch) -> Batch:
        return {name: x if name in (TEACHER, STATE) else self._put_rows(x) for name, x in batch.items()}

    def _put_rows(self, rows: Array) -> Any:
        return by_rows(rows, self._mesh)

    def _own_rows(self, array: jax.Array) -> Array:
        return own_rows(array)

    def _for_each_device(self, control: Array) -> Any:
        controls = np.tile(control, (self._assignment.local, 1))
        controls[:, 0] += np.arange(len(controls), dtype=np.uint32)
        return self._put_rows(controls)

    def _compile_chunk(self, function: Callable[..., Any], by_rows: bool) -> Callable[..., Any]:
        tensors = {name: self._spec(name) for name in self.tensors[WEIGHTS] | self.buffers}
        outputs = ROWS if by_rows else REPLICATED, ROWS
        return self._compile(self._on_each_device(function, (tensors, _BATCH, ROWS), outputs))

    def _local_gradients(
        self, weights: Tensors, buffers: Tensors, batch: Batch, controls: jax.Array, scale: jax.Array
    ) -> Sums:
        """Return this device's sums, each with a new axis for the copies that are still to be summed."""
        sums, _ = self._pure_gradients(weights, buffers, batch, controls[0], scale)
        copies = jax.tree.map(lambda total: total[None], sums._replace(by_state=None))
        return copies._replace(by_state=sums.by_state)

    def _summed_update(self, old: Any, counters: Any, sums: Sums, control: jax.Array) -> Any:
        total = jax.tree.map(lambda copies: copies.sum(0), sums)
        return self._pure_update(old, counters, {}, total, {}, control)

    def _pure_scores(self, tensors: Tensors, batch: Batch, seed: jax.Array | None = None) -> LossOutput:
        mean, weight, metrics = super()._pure_scores(tensors, batch)
        totals = jax.tree.map(lambda x: jnp.where(weight == 0, 0, jnp.float32(x) * weight), (mean, metrics))
        totals, count = jax.lax.psum((totals, weight), AXES)
        mean, metrics = jax.tree.map(lambda total: total / (count + (count == 0)), totals)
        return LossOutput(mean, count, metrics)

    def _sharded_gradients(
        self, weights: Tensors, buffers: Tensors, batch: Batch, control: Array, scale: Any
    ) -> Any:
        inputs = self._by_rows(batch), self._for_each_device(control)
        return self._differentiate(weights, buffers, *inputs, scale), {}

    def _sharded_update(
        self, old: Any, counters: Any, buffers: Any, sums: Sums, changed: Any, control: Array
    ) -> Any:
        return self._apply(old, counters, sums, control * np.array([0, 0, 1, 1], np.uint32))  # No rank's key

    def _sharded_step(self, old: Any, counters: Any, buffers: Tensors, batch: Batch, control: Array) -> Any:
        sums, changed = self._sharded_gradients(old[WEIGHTS], buffers, batch, control, counters.loss_scale)
        return self._sharded_update(old, counters, buffers, sums, changed, control)

    def _evaluate_whole(self, inputs: Batch, seed: int) -> LossOutput:
        return self._scores(self.tensors[WEIGHTS] | self.buffers, self._by_rows(inputs))

    def _inference_tensors(self) -> Tensors:
        """Return sharded tensors as they are, and else this process's first copy: no collective reads it."""
        tensors = super()._inference_tensors()
        if self._assignment.sharded:
            return tensors
        first = self._mesh.local_devices[0]
        shards = ((name, shard) for name, tensor in tensors.items() for shard in tensor.addressable_shards)
        return {name: shard.data for name, shard in shards if shard.device == first}

    def _inference_sharding(self) -> Sharding:
        if self._assignment.sharded:
            return NamedSharding(self._mesh, REPLICATED)
        return SingleDeviceSharding(self._mesh.local_devices[0])

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice | None:
        [native] = self._layouts[group].native_names(name)
        tensor = self.on_device(group)[native]
        holder = self._mesh.devices.flat[device]
        [shard] = (shard for shard in tensor.addressable_shards if shard.device == holder)
        axes = self._layouts[group].forms[native].axes or range(tensor.ndim)
        if shard.replica_id:
            return None
        start = tuple(shard.index[axis].start or 0 for axis in axes)
        return TensorSlice(start, np.array(np.asarray(shard.data).transpose(axes), order="C"))

    def rows(self, group: str, name: str) -> range | None:
        layout, assignment = self._layouts[group], self._assignment
        [native] = layout.native_names(name)
        if self._axes.get(native) != (layout.forms[native].axes or (0,))[0]:
            return None
        per_device = layout.stored[name].shape[0] // assignment.shard_size
        return range(assignment.shards.start * per_device, assignment.shards.stop * per_device)
