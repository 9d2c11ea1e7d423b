"""`parallel.strategy: fsdp`, through FSDP2. Each process of a group has some rows of every matrix."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from unified_trainer.distributed.assignment import is_multiplied
from unified_trainer.engine.protocol import Array, Batch, LossOutput, Step, TensorSlice
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.distributed import split_like
from unified_trainer_torch.driver import Driver, Sums
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.frozen import FrozenLayer
from unified_trainer_torch.language import TorchLanguageEngine
from unified_trainer_torch.tensors import model_tensors, to_numpy

_REPLICA, _SHARD = "replica", "shard"


class Sharding(TorchEngine):
    """The part of an engine that shards it. The optimizer and the average work on this process's rows.

    A block's matrices are gathered in the run's precision whenever it runs, and their gradients are reduced
    within the group after each micro-batch. Those outside the blocks are gathered and reduced once a step, as
    they are stored: an embedding starts the fp32 residual stream, and a head's gradient is a long sum.
    FSDP2 gives all tensors of a block one dtype, so those that must stay in fp32 are kept whole.
    """

    def _block_matrices(self) -> dict[nn.Module, Sequence[nn.Parameter]]:
        """Return the blocks, which every pass must run, each with the tensors that autocast would cast."""
        raise NotImplementedError

    def _materialize(self) -> dict[str, Tensor]:
        _frozen_as_parameters(self.model)
        self._shard(self._block_matrices())
        self.loss_module.to_empty(device=self.device)
        self._root = cast(FSDPModule, self.loss_module)
        self._tensors = model_tensors(self.model)
        return dict(self._tensors)

    def _shard(self, blocks: dict[nn.Module, Sequence[nn.Parameter]]) -> None:
        sizes = {_REPLICA: self.assignment.groups} if self.assignment.groups > 1 else {}
        sizes[_SHARD] = self.assignment.shard_size
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self._group = mesh[_SHARD]
        dtype = None if self._recipe.precision == "fp32" else DTYPES[self._recipe.precision]
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for block, matrices in blocks.items():
            whole = set(block.parameters()) - set(matrices)
            fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=whole)
        vectors = {weight for weight in self.model.parameters() if weight.ndim < 2}
        fully_shard(self.loss_module, mesh=mesh, ignored_params=vectors)

    def _local_shard(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor

    def _accumulate(self, step: Step, driver: Driver) -> Sums:
        return super()._accumulate(step, driver._replace(no_sync=self._no_sync))

    @contextmanager
    def _no_sync(self) -> Iterator[None]:
        """Put off all traffic that can wait for a step's last micro-batch without keeping a block whole."""
        self._set_is_last(False)
        try:
            yield
        finally:
            self._set_is_last(True)

    def _set_is_last(self, is_last: bool) -> None:
        self._root.set_requires_all_reduce(is_last)
        self._root.set_requires_gradient_sync(is_last, recurse=False)
        self._root.set_reshard_after_backward(is_last, recurse=False)

    def _all_reduce(self, sums: Sums) -> tuple[Sums, list[Tensor], Tensor]:
        """Collect FSDP2's gradients, and reduce the sums and those of whole tensors in one collective."""
        of_shards: list[Tensor] = []
        of_whole: list[Tensor] = []
        for name, local in self._parameters.items():
            weight = self._tensors[name]
            grad, weight.grad = weight.grad, None
            local.grad = torch.zeros_like(local) if grad is None else self._local_shard(grad)
            (of_whole if weight is local else of_shards).append(local.grad)
        square = nn.utils.get_total_norm(of_shards).square() * self.assignment.shard_size
        values = [square.to(self.device), *sums.values()]
        means = torch.cat([x.flatten() for x in (*values, *of_whole)]) / self.assignment.devices
        distributed.all_reduce(means)
        parts = split_like(means, [*values, *of_whole])
        if of_whole:
            torch._foreach_copy_(of_whole, parts[len(values) :])
        flat, (square, *values) = means[sum(map(Tensor.numel, values)) :], parts[: len(values)]
        return sums.with_values(values), of_shards + of_whole, (square + flat.square().sum()).sqrt()

    def evaluate(self, batch: Batch) -> LossOutput:
        output = super().evaluate(batch)
        self._root.reshard()  # Only a backward pass does that by itself.
        return output

    def _with_whole_weights(self, function: Callable[[], Any]) -> Any:
        """Call a function in the place of the loss, where the weights outside the blocks are gathered."""
        loss, self.loss_module.loss = self.loss_module.loss, lambda model, batch: function()
        try:
            return self.loss_module({})
        finally:
            self.loss_module.loss = loss
            self._root.reshard()

    def get(self, group: str, native_name: str) -> Array:
        whole, local = self._tensors[native_name], self._tensor(group, native_name)
        if isinstance(whole, DTensor):
            like: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
            local = DTensor.from_local(local, self._group, [Shard(0)], **like).full_tensor()
        return to_numpy(local)

    def put(self, group: str, native_name: str, value: Array) -> None:
        rows = self.rows(group, native_name)
        super().put(group, native_name, value if rows is None else value[rows.start : rows.stop])

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice | None:
        if (rows := self.rows(group, name)) is None:
            return super().local_slice(group, name, device)
        local = to_numpy(self._tensor(group, name))
        return TensorSlice((rows.start, *[0] * (local.ndim - 1)), local)

    def rows(self, group: str, name: str) -> range | None:
        """Return this process's rows as `torch.chunk` cuts them, so the last may have fewer, or none."""
        if not isinstance(whole := self._tensors[name], DTensor):
            return None
        per_device = -(-len(whole) // self.assignment.shard_size)
        return range(len(whole))[self.assignment.shards.start * per_device :][:per_device]

    def _buffer(self, name: str) -> Tensor:
        tensor = self._tensors[name]  # Lightning moves the model, which replaces its buffers.
        return (
            self._local_shard(tensor).detach() if isinstance(tensor, nn.Parameter) else super()._buffer(name)
        )


class ShardedEngine(Sharding, TorchLanguageEngine):
    """The sharded engine for the built-in models."""

    def _block_matrices(self) -> dict[nn.Module, Sequence[nn.Parameter]]:
        # A block's carry may be a view, but nothing writes to it.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPBlock\) returned a view")
        width = self.model.spec.embedding.width
        return {
            block: [weight for weight in block.parameters() if is_multiplied(weight.shape, width)]
            for block in self.model.block_list()
        }


def _frozen_as_parameters(model: nn.Module) -> None:
    """Turn the frozen matrices into parameters, since FSDP2 shards no buffer. A tied one stays one."""
    parameters: dict[Tensor, nn.Parameter] = {}
    for layer in model.modules():
        if isinstance(layer, FrozenLayer):
            stored = layer.stored
            del layer._buffers["weight"]
            layer._parameters["weight"] = parameters.setdefault(stored, nn.Parameter(stored, False))
