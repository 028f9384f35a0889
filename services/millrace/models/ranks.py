"""The processes over which a model is sharded with FSDP2. One process alone is the plain case."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh


@dataclass(frozen=True)
class Ranks:
    """Every rank must call `gather`, `broadcast` and `whole` in the same order."""

    index: int = 0
    size: int = 1
    mesh: Any = None
    group: Any = None  # for Python objects, on the host

    @classmethod
    def join(cls, device: torch.device, rendezvous: str, index: int, size: int) -> "Ranks":
        if size == 1:
            return cls()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, rendezvous, rank=index, world_size=size)
        # Ranks wait in this group between steps and between jobs, for however long that is.
        group = distributed.new_group(backend="gloo", timeout=timedelta(days=3650))
        return cls(index, size, init_device_mesh(device.type, (size,)), group)

    def gather[T](self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0, self.group)
        return values[0]

    def shard(self, model: nn.Module, layers: Iterable[nn.Module]) -> "Root":
        """Moves this rank's part of each layer to its device, a layer at a time."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in layers:
            fully_shard(layer, mesh=self.mesh, mp_policy=precision)
        # The head stays whole after the forward pass, so ranks may differ in their chunks.
        fully_shard(
            root := Root(model), mesh=self.mesh, mp_policy=precision, reshard_after_forward=False
        )
        return root

    def rows(self, count: int) -> range:
        """This rank's share of that many rows, as FSDP2 cuts them."""
        each = -(-count // self.size)
        return range(count)[self.index * each : (self.index + 1) * each]

    def part(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        return tensor[(rows := self.rows(len(tensor))).start : rows.stop]

    def local(self, parameter: Any) -> Tensor:
        """This rank's rows of a sharded parameter or gradient, to read or write in place."""
        found: Tensor = parameter.detach() if self.size == 1 else parameter.detach().to_local()
        return found

    def whole(self, parameter: Any, dtype: torch.dtype) -> Tensor:
        """A copy of a sharded parameter, gathered in `dtype`."""
        copy: Any = parameter.detach().to(dtype, copy=True)
        found: Tensor = copy if self.size == 1 else copy.full_tensor()
        return found


class Root(nn.Module):
    """Whatever runs through it counts, for FSDP2, as one forward pass of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


ALONE = Ranks()
