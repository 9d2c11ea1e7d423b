"""`parallel.strategy: fsdp`, through FSDP2. Each process has some rows of every tensor."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from unified_trainer.engine.protocol import Array, Batch, LossOutput, TensorSlice
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.distributed import mean_over_ranks
from unified_trainer_torch.driver import Sums
from unified_trainer_torch.frozen import FrozenLayer
from unified_trainer_torch.language import TorchLanguageEngine
from unified_trainer_torch.tensors import model_tensors, to_numpy


class ShardedEngine(TorchLanguageEngine):
    """An engine whose optimizer and average work on this process's rows, as plain tensors.

    Gradients are reduced after each micro-batch. To wait for the last, FSDP2 would have to keep them
    unsharded.
    """

    def _materialize(self) -> dict[str, Tensor]:
        self._mesh = init_device_mesh(self.device.type, (self.assignment.devices,))
        for layer in self.model.modules():
            if isinstance(layer, FrozenLayer):
                layer.keep_as_parameter()
        # The embedding's norm lies in the first block but runs before it, so it is gathered by itself.
        *_, embedding_norm = self.model.embeddings()
        for unit in (embedding_norm, *self.model.block_list(), self.objective):
            if unit is not None:
                fully_shard(unit, mesh=self._mesh)
        self._sharded = cast(dict[str, DTensor], model_tensors(self.model.to_empty(device=self.device)))
        return dict(self._sharded)

    def _local_shard(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local()

    def _all_reduce(self, sums: Sums) -> tuple[Sums, list[Tensor], Tensor]:
        gradients = []
        for name, local in self._parameters.items():
            sharded = self._sharded[name]
            local.data = self._local_shard(sharded)  # FSDP2 may have moved it, to pad it.
            local.grad = torch.zeros_like(local) if sharded.grad is None else self._local_shard(sharded.grad)
            sharded.grad = None
            gradients.append(local.grad)
        square = nn.utils.get_total_norm(gradients).square() * self.assignment.devices
        loss, fraction, square = mean_over_ranks(sums.loss, sums.fraction, square)
        return Sums(loss, fraction, {}), gradients, square.sqrt()

    def _autocast(self) -> AbstractContextManager[object]:
        """Autocast without its cache, which would keep every block's matrices."""
        return torch.autocast(self.device.type, DTYPES[self._recipe.precision], cache_enabled=False)

    def evaluate(self, batch: Batch) -> LossOutput:
        output = super().evaluate(batch)
        cast(FSDPModule, self.objective).reshard()  # Only a backward pass does that by itself.
        return output

    def get(self, group: str, native_name: str) -> Array:
        sharded = self._sharded[native_name]
        like: dict[str, Any] = {"shape": sharded.shape, "stride": sharded.stride()}
        local = self._tensor(group, native_name)
        return to_numpy(DTensor.from_local(local, self._mesh, [Shard(0)], **like).full_tensor())

    def put(self, group: str, native_name: str, value: Array) -> None:
        rows = self.rows(group, native_name)
        super().put(group, native_name, value[rows.start : rows.stop])

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice:
        local = to_numpy(self._tensor(group, name))
        return TensorSlice((self.rows(group, name).start, *[0] * (local.ndim - 1)), local)

    def rows(self, group: str, name: str) -> range:
        """Return this process's rows as `torch.chunk` cuts them, so the last may have fewer, or none."""
        count = len(self._sharded[name])
        per_device = -(-count // self.assignment.devices)
        return range(count)[self.assignment.first * per_device :][:per_device]

    def _buffer(self, name: str) -> Tensor:
        return self._local_shard(self._sharded[name])
