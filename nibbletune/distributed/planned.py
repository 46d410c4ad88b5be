"""The ranks of another machine, for a dry run with --plan_for. No process is started, and no GPU is touched."""

import math
from collections.abc import Callable
from functools import cached_property

import torch

from nibbletune.config.gpus import Machine
from nibbletune.distributed.world import Value, World

_CUDA_CONTEXT_GIB = 0.5


class PlannedWorld(World):
    """The first rank of the `machine` that is planned for. It answers for all the others, which are alike."""

    machine: Machine

    def __init__(self, machine: Machine, split_layers: bool) -> None:
        self.machine = machine
        self.rank = 0
        self.is_main = True
        self.size = self.local_size = machine.ranks(split_layers)
        self.devices = [torch.device("cuda", index) for index in range(machine.cards // self.size)]
        self.device = self.devices[0]

    def __exit__(self, *error: object) -> None:
        pass

    @cached_property
    def native_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.machine.card.is_ampere_or_later else torch.float16

    def free_memory(self) -> float:
        return (self.machine.card.gib - _CUDA_CONTEXT_GIB) * 2**30

    def free_host_memory(self) -> float:
        return math.inf

    def all_gather(self, value: Value) -> list[Value]:
        return [value] * self.size

    def from_main(self, compute: Callable[[], Value]) -> Value:
        return compute()

    def any(self, flag: bool) -> bool:
        return flag
