"""FSDP2 for the layers' frozen weights. Adapters stay replicated, so optimizers and checkpoints never see a shard.

So do the embedding and the head: gathering a tensor takes twice its size, which is more than sharding it saves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from nibbletune.data.packing import Batch
from nibbletune.devices import allocator
from nibbletune.distributed.world import World
from nibbletune.io.errors import Failure
from nibbletune.model.adapted import AdaptedModel


class Replicas:
    """Plain data parallelism: no collective runs inside a pass, so ranks need not keep in step."""

    can_hold_model = True  # Whether one rank can run the model without the others.

    def shard(self, unit: str) -> None:
        pass

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        yield

    def recover(self) -> None:
        pass

    def run_batches(self, run: Callable[[Batch], None], batches: list[Batch], make_filler: Callable[[], Batch]) -> bool:
        """Call `run` on each batch. False if memory ran out."""
        return all(allocator.fits(run, batch) for batch in batches)


class Shards(Replicas):
    """Each run of `ranks` neighbours holds one copy of the frozen weights."""

    def __init__(self, model: AdaptedModel, world: World, ranks: int, host_layers: int, can_hold_model: bool) -> None:
        self.module, self.anatomy, self.dtype = model.module, model.anatomy, model.precision.dtype
        self.world, self.host_layers, self.can_hold_model = world, host_layers, can_hold_model
        group = dist.group.WORLD if ranks == world.size else dist.new_subgroups(ranks, timeout=world.timeout)[0]
        self.mesh = DeviceMesh.from_group(group, world.device.type)  # type: ignore[arg-type]
        self.gathers = _CountedGathers()

    def shard(self, unit: str) -> None:
        """Called for each unit as it is loaded."""
        layers = self.anatomy.layers
        if unit in layers:
            layer, in_host = self.module.get_submodule(unit), unit in layers[: self.host_layers]
            policy = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda") if in_host else OffloadPolicy()
            replicated = {
                parameter for name, parameter in layer.named_parameters() if not self._is_sharded(name, parameter)
            }
            sharded = fully_shard(layer, mesh=self.mesh, offload_policy=policy, ignored_params=replicated)
            sharded.set_custom_all_gather(self.gathers)
        if unit == list(self.anatomy.units)[-1]:  # The root holds nothing, and orders the layers' gathers.
            rest = {parameter for parameter in self.module.parameters() if not isinstance(parameter, DTensor)}
            fully_shard(self.module, mesh=self.mesh, ignored_params=rest)

    def _is_sharded(self, name: str, parameter: nn.Parameter) -> bool:
        is_frozen_matrix = parameter.ndim > 1 and not parameter.requires_grad
        return name.endswith("qweight") or (is_frozen_matrix and parameter.dtype == self.dtype)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Gather the weights once, where generation would gather them for every token."""
        _, *units = (module for module in self.module.modules() if isinstance(module, FSDPModule))
        for unit in units:
            unit.set_reshard_after_forward(False)
        try:
            for unit in units:
                unit.unshard()
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(True)
                unit.reshard()

    def recover(self) -> None:
        if not hasattr(self.module, "reset_iter_state"):
            raise Failure(
                "a pass failed under --fsdp, and this torch cannot recover. Upgrade it, or lower --max_memory."
            )
        self.module.reset_iter_state()

    def run_batches(self, run: Callable[[Batch], None], batches: list[Batch], make_filler: Callable[[], Batch]) -> bool:
        """Every pass gathers weights from all ranks. One that has fewer passes, or no memory left, runs filler."""
        fitted = True
        filler = make_filler()
        most = max(self.world.all_gather(len(batches)))
        for batch in batches + [filler] * (most - len(batches)):
            self.gathers.count = 0
            if not fitted:
                run(filler)
            elif not (fitted := allocator.fits(run, batch)):
                self.recover()
                self.gathers.already_done = self.gathers.count
                run(filler)
        return fitted


class _CountedGathers:
    """FSDP's all-gather, able to skip those of a repeated pass that the other ranks have already seen."""

    count = already_done = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        if self.already_done:
            self.already_done -= 1
            output_tensor.zero_()
            return None
        self.count += 1
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group=group, async_op=async_op)
