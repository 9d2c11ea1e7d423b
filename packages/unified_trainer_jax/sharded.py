"""A built-in language model on several devices, whole on each or sharded over them."""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LossOutput, TensorSlice
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_jax.distributed import AXIS, ROWS, WHOLE, all_gather, by_rows, mesh_for
from unified_trainer_jax.engine import Sums
from unified_trainer_jax.language import JaxLanguageEngine
from unified_trainer_jax.model_state import Mode, ModelState
from unified_trainer_jax.tensors import Tensors

log = logging.getLogger("unified_trainer.jax")


class ShardedEngine(JaxLanguageEngine):
    """Each device differentiates its own rows. The gradients of whole tensors are summed once, by the update.

    A sharded matrix is gathered where it is used, and the transpose of that scatters its gradient.
    """

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        self._assignment, self._mesh = recipe.assignment, mesh_for(recipe)
        self._axes: dict[str, int] = {}
        """Along which each sharded matrix is cut."""
        super().__init__(config, recipe)

    def _shardings(self, parts: ModelState) -> dict[str, NamedSharding]:
        """A matrix is cut by its stored rows if the devices divide them, or else by its columns."""
        left = 0
        for name, spec in parts.layout.native.items():
            if self._assignment.sharded and len(spec.shape) == 2:
                axes = parts.layout.forms[name].axes or (0, 1)
                fitting = [axis for axis in axes if spec.shape[axis] % self._assignment.devices == 0]
                if fitting:
                    self._axes[name] = fitting[0]
                else:
                    left += math.prod(spec.shape)
        if left:
            log.warning(
                "`parallel.devices` divides neither side of some matrices, so %s parameters are not sharded. "
                "Choose a divisor of `model.width`.",
                f"{left:,}",
            )
        return {name: NamedSharding(self._mesh, self._spec(name)) for name in parts.layout.native}

    def _spec(self, name: str) -> PartitionSpec:
        return PartitionSpec(*[None] * self._axes[name], AXIS) if name in self._axes else WHOLE

    def _run(self, tensors: Tensors, batch: Batch, key: jax.Array, mode: Mode) -> tuple[LossOutput, Any]:
        if not self._assignment.sharded:
            return super()._run(tensors, batch, key, mode)
        model = self.parts.merge(tensors, mode, key)
        in_blocks = {id(one) for block in model.block_list() for _, one in nnx.iter_graph(block)}
        for path, one in nnx.iter_graph(model):
            if (name := self._name_of(path, one)) in self._axes:
                one.set_metadata(cut_along=self._axes[name])
                if id(one) not in in_blocks:
                    one.set_value(all_gather(one).get_value())
        model.gathers_blocks = True
        return self._loss(model, batch, key, mode == "train"), model

    @staticmethod
    def _name_of(path: tuple[Any, ...], node: Any) -> str:
        return ".".join(map(str, path)) if isinstance(node, nnx.Param) else ""

    def use(self, parts: ModelState) -> None:
        super().use(parts)
        weights, buffers = (
            {name: self._spec(name) for name in one} for one in (self.tensors[WEIGHTS], self.buffers)
        )
        of_sums = Sums({name: spec or ROWS for name, spec in weights.items()}, ROWS, ROWS, {})  # type: ignore[arg-type, misc]
        inputs = weights, buffers, ROWS, ROWS, WHOLE
        self._differentiate = self._compile(self._on_each_device(self._own_gradients, inputs, of_sums))
        kept = jax.tree.map(lambda one: one.sharding, (self.tensors, self.counters))
        whole = NamedSharding(self._mesh, WHOLE)
        self._apply = self._compile(
            self._summed_update, donate_argnums=(0, 1), out_shardings=(*kept, {}, whole)
        )
        scores = self._on_each_device(self._own_scores, (weights | buffers, ROWS), WHOLE)
        self._scores = self._compile(scores)
        self._gradients, self._update, self._step = (
            self._spread_gradients,
            self._spread_update,
            self._spread_step,
        )

    def _on_each_device(self, function: Any, inputs: Any, outputs: Any) -> Any:
        return jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _own_gradients(
        self, weights: Tensors, buffers: Tensors, batch: Batch, controls: jax.Array, scale: jax.Array
    ) -> Sums:
        """What is not summed yet gets an axis for the devices."""
        sums, _ = self._pure_gradients(weights, buffers, batch, controls[0], scale)
        gradients = {name: one if name in self._axes else one[None] for name, one in sums.gradients.items()}
        return Sums(gradients, sums.loss[None], sums.fraction[None], {})

    def _summed_update(self, old: Any, counters: Any, sums: Sums, control: jax.Array) -> Any:
        gradients = {name: one if name in self._axes else one.sum(0) for name, one in sums.gradients.items()}
        total = Sums(gradients, sums.loss.sum(), sums.fraction.sum(), {})
        return self._pure_update(old, counters, {}, total, {}, control)

    def _own_scores(self, tensors: Tensors, batch: Batch) -> LossOutput:
        mean, weight, _ = self._pure_evaluate(tensors, batch, jnp.zeros(2, jnp.uint32))
        total, weight = jax.lax.psum((mean * weight, weight), AXIS)
        return LossOutput(total / jnp.maximum(weight, 1), weight)

    def _spread_gradients(
        self, weights: Tensors, buffers: Tensors, batch: Batch, control: Array, scale: Any
    ) -> Any:
        controls = np.tile(control, (self._assignment.local, 1))
        controls[:, 0] += np.arange(
            self._assignment.local, dtype=np.uint32
        )  # A key for each device's dropout
        return self._differentiate(weights, buffers, *by_rows((batch, controls), self._mesh), scale), {}

    def _spread_update(
        self, old: Any, counters: Any, buffers: Any, sums: Sums, changed: Any, control: Array
    ) -> Any:
        return self._apply(old, counters, sums, control * np.array([0, 0, 1, 1], np.uint32))  # No rank's key

    def _spread_step(self, old: Any, counters: Any, buffers: Tensors, batch: Batch, control: Array) -> Any:
        sums, changed = self._spread_gradients(old[WEIGHTS], buffers, batch, control, counters.loss_scale)
        return self._spread_update(old, counters, buffers, sums, changed, control)

    def evaluate(self, batch: Batch, seed: int = 0) -> LossOutput:
        return self._scores(self.tensors[WEIGHTS] | self.buffers, by_rows(batch, self._mesh))

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice | None:
        [own] = self._layouts[group].native_names(name)
        tensor = self.on_device(group)[own]
        [shard] = (one for one in tensor.addressable_shards if one.device == self._mesh.devices[device])
        axes = self._layouts[group].forms[own].axes or range(tensor.ndim)
        if shard.replica_id:
            return None
        start = tuple(shard.index[axis].start or 0 for axis in axes)
        return TensorSlice(start, np.array(np.asarray(shard.data).transpose(axes), order="C"))

    def rows(self, group: str, name: str) -> range | None:
        layout, assignment = self._layouts[group], self._assignment
        [own] = layout.native_names(name)
        if self._axes.get(own) != (layout.forms[own].axes or (0,))[0]:
            return None
        each = layout.stored[name].shape[0] // assignment.devices
        return range(assignment.first * each, (assignment.first + assignment.local) * each)
