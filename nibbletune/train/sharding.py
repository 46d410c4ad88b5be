"""FSDP2 for the frozen weights. Adapters stay replicated, so optimizers and checkpoints never see a shard."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nibbletune.data.batches import Batch
from nibbletune.errors import Failure
from nibbletune.model.loader import LazyModel
from nibbletune.train.world import World


class Replicas:
    """Plain data parallelism: no collective runs inside a pass, so ranks need not keep in step."""

    is_sharded = False

    def shard(self, unit: str) -> None:
        pass

    def in_step(self, batches: list[Batch], filler: Batch) -> list[Batch]:
        return batches

    def recover(self) -> None:
        pass

    def run_passes(self, batches: list[Batch], filler: Batch, run: Callable[[Batch], None]) -> bool:
        """False if memory ran out."""
        return all(_fits(run, batch) for batch in batches)


class Shards(Replicas):
    is_sharded = True

    def __init__(self, lazy: LazyModel, world: World) -> None:
        self.lazy, self.world = lazy, world
        self.mesh = init_device_mesh(world.device.type, (world.size,))
        self.gathers = _CountedGathers()

    def shard(self, unit: str) -> None:
        """Called for each unit as it is loaded. A tied embedding and head stay together in the root."""
        lazy = self.lazy
        if unit in lazy.layer_names or (unit in (lazy.embedding_name, lazy.head_name) and not lazy.twin_of):
            self._shard(lazy.model.get_submodule(unit))
        if unit == list(lazy.units)[-1]:
            self._shard(lazy.model)

    def _shard(self, module: nn.Module) -> None:
        def is_sharded(name: str, parameter: nn.Parameter) -> bool:
            is_frozen_matrix = parameter.ndim > 1 and not parameter.requires_grad
            return name.endswith("qweight") or (is_frozen_matrix and parameter.dtype == self.lazy.precision.dtype)

        replicated = {parameter for name, parameter in module.named_parameters() if not is_sharded(name, parameter)}
        fully_shard(module, mesh=self.mesh, ignored_params=replicated).set_custom_all_gather(self.gathers)  # type: ignore[arg-type]

    def in_step(self, batches: list[Batch], filler: Batch) -> list[Batch]:
        """Every pass gathers weights from all ranks, so all must make as many."""
        return batches + [filler] * (max(self.world.gather(len(batches))) - len(batches))

    def recover(self) -> None:
        if not hasattr(self.lazy.model, "reset_iter_state"):
            raise Failure(
                "a pass failed under --fsdp, and this torch cannot recover. Upgrade it, or lower --max_memory."
            )
        self.lazy.model.reset_iter_state()

    def run_passes(self, batches: list[Batch], filler: Batch, run: Callable[[Batch], None]) -> bool:
        """A rank that runs out of memory still owes its shards to the others. It pays with filler."""
        fitted = True
        for batch in self.in_step(batches, filler):
            self.gathers.count = 0
            if not fitted:
                run(filler)
            elif not (fitted := _fits(run, batch)):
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


def _fits(run: Callable[[Batch], None], batch: Batch) -> bool:
    try:
        run(batch)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            return False
        raise
    return True
