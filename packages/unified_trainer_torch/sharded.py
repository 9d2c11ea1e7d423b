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
    """The optimizer and the average work on this process's rows, as plain tensors.

    Gradients are reduced after each micro-batch. To wait for the last, FSDP2 would have to keep them whole.
    """

    def _place(self) -> dict[str, Tensor]:
        self._mesh = init_device_mesh(self.device.type, (self.assignment.devices,))
        for layer in self.model.modules():
            if isinstance(layer, FrozenLayer):
                layer.keep_as_parameter()
        # The embedding's norm lies in the first block but runs before it, so it is gathered by itself.
        *_, embedding_norm = self.model.embeddings()
        for unit in (embedding_norm, *self.model.block_list(), self.objective):
            if unit is not None:
                fully_shard(unit, mesh=self._mesh)
        self._whole = cast(dict[str, DTensor], model_tensors(self.model.to_empty(device=self.device)))
        return dict(self._whole)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local()

    def _total(self, sums: Sums) -> tuple[Sums, list[Tensor], Tensor]:
        gradients = []
        for name, own in self._parameters.items():
            whole = self._whole[name]
            own.data = self._own_part(whole)  # FSDP2 may have moved it, to pad it.
            own.grad = torch.zeros_like(own) if whole.grad is None else self._own_part(whole.grad)
            whole.grad = None
            gradients.append(own.grad)
        square = nn.utils.get_total_norm(gradients).square() * self.assignment.devices
        loss, fraction, square = mean_over_ranks(sums.loss, sums.fraction, square)
        return Sums(loss, fraction, {}), gradients, square.sqrt()

    def _autocast(self) -> AbstractContextManager[object]:
        """Its cache would keep every block's matrices."""
        return torch.autocast(self.device.type, DTYPES[self._recipe.precision], cache_enabled=False)

    def evaluate(self, batch: Batch) -> LossOutput:
        outcome = super().evaluate(batch)
        cast(FSDPModule, self.objective).reshard()  # Only a backward pass does that by itself.
        return outcome

    def get(self, group: str, native_name: str) -> Array:
        whole = self._whole[native_name]
        like: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        own = self._tensor(group, native_name)
        return to_numpy(DTensor.from_local(own, self._mesh, [Shard(0)], **like).full_tensor())

    def put(self, group: str, native_name: str, value: Array) -> None:
        rows = self.rows(group, native_name)
        super().put(group, native_name, value[rows.start : rows.stop])

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice:
        own = to_numpy(self._tensor(group, name))
        return TensorSlice((self.rows(group, name).start, *[0] * (own.ndim - 1)), own)

    def rows(self, group: str, name: str) -> range:
        """As `torch.chunk` cuts, so the last processes may have fewer, or none."""
        count = len(self._whole[name])
        each = -(-count // self.assignment.devices)
        return range(count)[self.assignment.first * each :][:each]

    def _buffer(self, name: str) -> Tensor:
        return self._own_part(self._whole[name])
