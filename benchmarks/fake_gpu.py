"""The real model code on fake tensors, which have shapes and no values, with a count of kernels and of memory."""

# ruff: noqa: E402
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nibbletune.cli import libraries

libraries.import_bitsandbytes()  # As the scripts do, before anything else imports it.

from nibbletune.base.frozen import FrozenWeights
from nibbletune.devices import fusion
from nibbletune.devices.copies import Copier
from nibbletune.distributed.sharding import FullSharding, Sharding
from nibbletune.engine.policy import Policy
from nibbletune.formats.codec import Codec, Encoded, stack
from nibbletune.formats.grouped import Grouped
from nibbletune.formats.int8 import Int8
from nibbletune.formats.nf4 import NF4
from nibbletune.kernels import attention, attention_kernels, loss, tiles
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.offload import Offloader
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import adapters, experts
from nibbletune.model.adapted import AdaptedModel

Watcher = Callable[[str, list[Tensor], list[Tensor]], None]  # Gets each kernel's name, inputs and outputs.
Patch = tuple[Any, str, Any]  # An object, the name of its attribute, and what stands in for that.

_CPU = torch.device("cpu")
_NO_KERNELS = ("_unsafe_view", "lift_fresh")  # They run nothing, though torch does not call them views.
_NF4_BLOCK = 64  # The weights that share a scale,
_NF4_NESTED_BLOCK = 256  # and the scales that share a scale of their own.
_GPTQ_GROUP = 128


class Tally(TorchDispatchMode):
    """Counts the memory that the device's tensors hold, and shows each kernel to a watcher."""

    def __init__(self) -> None:
        super().__init__()
        self.watch: Watcher = lambda *kernel: None
        self.held = 0  # In bytes,
        self.peak = 0  # and the most that it has been.
        self._sizes: dict[int, int] = {}  # Of the living storages, by their ids.
        self._is_paused = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.__name__.partition(".")[0]
        if not (self._is_paused or function.is_view or name in _NO_KERNELS):
            self._count_kernel(name, _tensors(args), _tensors(result))
        return result

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, counted as if compiled: as one kernel, which a test confirms, that moves each tensor once."""

        def call(*arguments: Any) -> Any:
            arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
            result = self.uncounted(function)(*arguments)
            self._count_kernel(function.__name__, _tensors(arguments), _tensors(result))
            return result

        return call

    def uncounted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with its kernels and its memory left out of the count."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            with patch.object(self, "_is_paused", True):
                return function(*arguments, **keywords)

        return call

    def set_size(self, storage_id: int, size: int) -> None:
        self.held += size - self._sizes.get(storage_id, 0)
        self._sizes[storage_id] = size
        self.peak = max(self.peak, self.held)

    def _count_kernel(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in input_storages and id(storage) not in self._sizes:
                self.set_size(id(storage), storage.nbytes())
                weakref.finalize(storage, self._on_free, id(storage))
        self.peak = max(self.peak, self.held + _workspace_bytes(name, inputs))
        if (outputs or name.startswith("_foreach")) and "empty" not in name:
            self.watch(name, inputs, outputs)

    def _on_free(self, storage_id: int) -> None:
        self.held -= self._sizes.pop(storage_id)


def _workspace_bytes(kernel: str, inputs: list[Tensor]) -> int:
    """What a kernel holds besides its outputs while it runs. The second input of these is the query."""
    if kernel == "_varlen_attn_backward":  # FlashAttention sums dq in float32, and makes dk and dv for every head.
        return 4 * inputs[1].nbytes
    if kernel == "_scaled_dot_product_flash_attention_for_cpu_backward":  # The kernel of older cards: only dq.
        return 4 * inputs[1].numel()
    return 0


@contextmanager
def loaded(
    model: AdaptedModel, plan: MemoryPlan, weight_format: str = "nf4", shards: int = 1, has_flash: bool = True
) -> Iterator[tuple[Policy, Tally]]:
    """The model on fake tensors with the whole fast path on, and the tally that has counted its loading."""
    tally = Tally()
    vars(model.weights)["units"] = None  # Patching it reads it first, which would look for the checkpoint.
    with ExitStack() as undo:
        for owner, name, stand_in in _weight_patches(model, weight_format) + _device_patches(tally, has_flash):
            undo.enter_context(patch.object(owner, name, stand_in))
        for sizes in (loss.TILE_ELEMENTS, tiles.TILE_TOKENS):
            undo.enter_context(patch.dict(sizes, cpu=sizes["cuda"]))
        sharding = undo.enter_context(_first_rank_of(shards, model, plan))
        offloader = Offloader(model, _CPU)

        def shard_and_offload(unit: str) -> None:
            _shard(sharding, model, plan, tally, unit)
            offloader.offload(unit, plan)

        with FakeTensorMode(allow_non_fake_inputs=True) as fake, tally:
            model.load([_CPU], after_unit=shard_and_offload)
        policy = Policy(model, _CPU, offloader)
        policy.fast_path.use(set(Optimization) - {Optimization.CPU_ATTENTION})
        policy.apply_plan(plan)
        policy.module.train()
        with fake, tally:
            yield policy, tally


def _weight_patches(model: AdaptedModel, weight_format: str) -> list[Patch]:
    """Stand-ins for all that would read a checkpoint, or need a tensor's values."""
    weights = model.weights
    anatomy = model.anatomy
    units = {unit: [name for name in names if name not in anatomy.buffers] for unit, names in anatomy.units.items()}
    return [
        (weights, "units", units),
        (weights, "encoded", lambda name, device: _quantized(weights, name, weight_format)),
        (weights, "read", lambda name, device: torch.empty(anatomy.shapes[name], dtype=weights.dtype_of(name))),
        (adapters, "allocate", _allocate),
        (adapters, "initialize", lambda module, generator: None),
        (experts, "_row_starts", _even_row_starts),
    ]


def _device_patches(tally: Tally, has_flash: bool) -> list[Patch]:
    """Stand-ins that make the CPU choose a GPU's kernels, and keep host memory out of the count."""
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: Any, size: int) -> None:
        resize(storage, size)
        tally.set_size(id(storage), size)

    return [
        (fusion, "compiled", tally.fused),
        (attention_kernels, "_has_flash_kernel", lambda *tensors: has_flash),
        (attention_kernels, "_suits_flex", lambda query: False),
        (attention, "repeats_keys", lambda query: True),
        (Copier, "_in_host", tally.uncounted(Copier._in_host)),
        (Copier, "_comes_back_as", lambda copier, copy, original: True),
        (Copier, "to_device", lambda copier, tensor: tensor.clone()),
        (torch.UntypedStorage, "resize_", counted_resize),
    ]


def _even_row_starts(expert_of_row: Tensor, expert_count: int) -> tuple[Tensor, list[int]]:
    """Where each expert's rows start, if a mixture's tokens go to its experts in turn."""
    starts = [len(expert_of_row) * expert // expert_count for expert in range(expert_count + 1)]
    return torch.empty(expert_count + 1, dtype=torch.int32), starts


@contextmanager
def _first_rank_of(shards: int, model: AdaptedModel, plan: MemoryPlan) -> Iterator[Sharding]:
    """Real FSDP, in a process group whose collectives do nothing."""
    if shards == 1:
        yield Sharding()
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=shards)
    world: Any = SimpleNamespace(size=shards, device=_CPU)
    try:
        yield FullSharding(model, world, shards, plan.host_layers, can_hold_model=False)
    finally:
        dist.destroy_process_group()


def _shard(sharding: Sharding, model: AdaptedModel, plan: MemoryPlan, tally: Tally, unit: str) -> None:
    """Shard a unit. Here the device is the CPU too, so the shards that FSDP sends to the host are counted off."""
    sharding.shard(unit)
    for parameter in model.module.get_submodule(unit).parameters():
        if isinstance(parameter, DTensor) and unit in model.anatomy.layers[: plan.host_layers]:
            tally.set_size(id(parameter._local_tensor.untyped_storage()), 0)


def _allocate(module: nn.Module, device: torch.device) -> None:
    """Allocate the adapter, with its gradient."""
    for owner in module.modules():
        for name, empty in list(owner.named_parameters(recurse=False)):
            if empty.is_meta and empty.requires_grad:
                parameter = nn.Parameter(torch.empty(empty.shape))
                parameter.grad = torch.empty_like(parameter)
                setattr(owner, name, parameter)


def _quantized(weights: FrozenWeights, name: str, weight_format: str) -> tuple[Codec, Encoded]:
    matrix = _matrix(*weights.matrix_shape(name), weight_format)
    if name in weights.anatomy.stacks:
        return stack([matrix] * weights.anatomy.stacks[name].experts)
    return matrix


def _matrix(rows: int, columns: int, weight_format: str) -> tuple[Codec, Encoded]:
    """Empty tensors in the shapes that a format stores a matrix in."""
    if weight_format == "nf4":
        count = rows * columns
        blocks = count // _NF4_BLOCK
        return NF4(), {
            "codes": torch.empty(count // 2, 1, dtype=torch.uint8),
            "absmax": torch.empty(blocks, dtype=torch.uint8),
            "code": torch.empty(16),
            "offset": torch.empty(()),
            "absmax2": torch.empty(blocks // _NF4_NESTED_BLOCK),
            "code2": torch.empty(256),
        }
    if weight_format == "int8":
        return Int8(), {"codes": torch.empty(rows, columns, dtype=torch.int8), "absmax": torch.empty(rows)}
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8)
    zeros = torch.empty(rows, columns // _GPTQ_GROUP, dtype=torch.uint8)
    return Grouped(4), {"codes": codes, "scales": zeros.half(), "zeros": zeros}


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
