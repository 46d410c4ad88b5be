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


class Sharding:
    """How the frozen weights lie on the ranks. This base class shards nothing: every rank holds them all.

    No collective then runs inside a micro-batch, so ranks need not keep in step, and most methods have nothing to do.
    """

    can_hold_model = True  # Whether one rank can run the model without the others.

    def shard(self, unit: str) -> None:
        """Spread a unit's weights over the ranks. Called for each unit as it is loaded."""

    def run_alone(self, run: Callable[[], None], run_filler: Callable[[], None]) -> bool:
        """Call `run`, which makes any number of forward passes, another on each rank. False if memory ran out."""
        return allocator.fits(run)

    def recover(self) -> None:
        """Make the model usable again after a micro-batch has failed midway."""

    def run_batches(self, run: Callable[[Batch], None], batches: list[Batch], make_filler: Callable[[], Batch]) -> bool:
        """Call `run` on each batch. False if memory ran out."""
        return all(allocator.fits(run, batch) for batch in batches)


class FullSharding(Sharding):
    """FSDP, where each run of `ranks` neighbours holds one copy of the frozen weights."""

    def __init__(self, model: AdaptedModel, world: World, ranks: int, host_layers: int, can_hold_model: bool) -> None:
        self.module = model.module
        self.anatomy = model.anatomy
        self.dtype = model.precision.dtype
        self.world = world
        self.host_layers = host_layers
        self.can_hold_model = can_hold_model
        group = dist.group.WORLD if ranks == world.size else dist.new_subgroups(ranks, timeout=world.timeout)[0]
        self.mesh = DeviceMesh.from_group(group, world.device.type)  # type: ignore[arg-type]
        self.gathers = _CountedGathers()

    def shard(self, unit: str) -> None:
        if unit in self.anatomy.layers:
            self._shard_layer(unit)
        is_last = unit == list(self.anatomy.units)[-1]
        if is_last:
            self._wrap_root()

    def _shard_layer(self, unit: str) -> None:
        layer = self.module.get_submodule(unit)
        is_in_host = unit in self.anatomy.layers[: self.host_layers]
        policy = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda") if is_in_host else OffloadPolicy()
        replicated = {
            parameter for name, parameter in layer.named_parameters() if not self._is_sharded(name, parameter)
        }
        sharded = fully_shard(layer, mesh=self.mesh, offload_policy=policy, ignored_params=replicated)
        sharded.set_custom_all_gather(self.gathers)

    def _wrap_root(self) -> None:
        """The root holds nothing, and orders the layers' gathers."""
        replicated = {parameter for parameter in self.module.parameters() if not isinstance(parameter, DTensor)}
        fully_shard(self.module, mesh=self.mesh, ignored_params=replicated)

    def _is_sharded(self, name: str, parameter: nn.Parameter) -> bool:
        is_frozen_matrix = parameter.ndim > 1 and not parameter.requires_grad
        return name.endswith("qweight") or (is_frozen_matrix and parameter.dtype == self.dtype)

    def run_alone(self, run: Callable[[], None], run_filler: Callable[[], None]) -> bool:
        if not self.can_hold_model:
            return self._run_in_step(run, run_filler)
        with self._whole_model():
            fitted = allocator.fits(run)
            run_filler()  # The next backward pass prefetches by the last forward one, so all ranks must end alike.
        return fitted

    def _run_in_step(self, run: Callable[[], None], run_filler: Callable[[], None]) -> bool:
        """Every pass gathers weights from all ranks. So each is announced, and ranks that are done run filler."""
        is_in_pass = False

        def begin(*_: object) -> None:
            nonlocal is_in_pass
            self.world.any(True)
            self.gathers.count = 0
            is_in_pass = True

        def end(*_: object) -> None:
            nonlocal is_in_pass
            is_in_pass = False

        with self.module.register_forward_pre_hook(begin, prepend=True), self.module.register_forward_hook(end):
            fitted = allocator.fits(run)
        if is_in_pass:  # The other ranks wait for the rest of its gathers.
            self._abandon_pass()
            run_filler()
        while self.world.any(False):
            run_filler()
        return fitted

    def _abandon_pass(self) -> None:
        """Let the next pass take the place of one that has failed midway."""
        self.recover()
        self.gathers.to_skip = self.gathers.count

    @contextmanager
    def _whole_model(self) -> Iterator[None]:
        """Gather the weights once, where generation would gather them for every token."""
        _root, *units = (module for module in self.module.modules() if isinstance(module, FSDPModule))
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
                "a micro-batch failed under --fsdp, and this torch cannot recover. Upgrade it, or lower --max_memory."
            )
        self.module.reset_iter_state()

    def run_batches(self, run: Callable[[Batch], None], batches: list[Batch], make_filler: Callable[[], Batch]) -> bool:
        """Call `run` on each batch. False if memory ran out.

        Every micro-batch gathers weights from all ranks. A rank that has fewer, or no memory left, runs filler.
        """
        fitted = True
        filler = make_filler()
        most_batches = max(self.world.all_gather(len(batches)))
        for batch in batches + [filler] * (most_batches - len(batches)):
            self.gathers.count = 0
            if fitted and not allocator.fits(run, batch):
                fitted = False
                self._abandon_pass()
            if not fitted:
                run(filler)
        return fitted


class _CountedGathers:
    """FSDP's all-gather, able to skip those of a repeated micro-batch that the other ranks have already seen."""

    def __init__(self) -> None:
        self.count = 0
        self.to_skip = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        if self.to_skip:
            self.to_skip -= 1
            output_tensor.zero_()
            return None
        self.count += 1
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group=group, async_op=async_op)
