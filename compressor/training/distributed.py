"""The `torch.distributed` process group of a `torchrun` job. A single process has a world size of 1."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and world size. Every rank must make the same calls in the same order."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls, device: str) -> DistributedContext:
        """Use the caller's process group, or initialize the one that the environment describes."""
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
            distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
            atexit.register(distributed.destroy_process_group)
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def select_device(self, name: str) -> str:
        """Map `cuda` to the GPU of this process's local rank."""
        if name == "cuda" and self.world_size > 1:
            torch.cuda.set_device(name := f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        return name

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 only, and return its result or raise its error on every rank."""
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = function() if self.is_rank_zero else None
        except (ValueError, OSError) as error:
            outcome[1] = error
        distributed.broadcast_object_list(outcome, 0)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """A wrapper whose backward pass averages the gradients over the ranks. A single process needs none."""
        if self.world_size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def average(self, tensor: Tensor) -> Tensor:
        """The mean of `tensor` over the ranks."""
        if self.world_size > 1:
            distributed.all_reduce(tensor := tensor / self.world_size)
        return tensor

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with its value on rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            distributed.broadcast(buffer := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(buffer)
