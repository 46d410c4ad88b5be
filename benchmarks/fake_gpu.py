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
from nibbletune.distributed.sharding import Replicas, Shards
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


class Tally(TorchDispatchMode):
    """The most memory that the device's tensors hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.watch: Watcher = lambda *kernel: None
        self.peak, self.held, self._sizes, self._is_blind = 0, 0, dict[int, int](), False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.__name__.partition(".")[0]
        if not (self._is_blind or function.is_view or name in ("_unsafe_view", "lift_fresh")):
            self._run(name, _tensors(args), _tensors(result))
        return result

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function is one kernel, which a test confirms, and reads and writes each tensor once."""

        def call(*arguments: Any) -> Any:
            arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
            result = self.unseen(function)(*arguments)
            self._run(function.__name__, _tensors(arguments), _tensors(result))
            return result

        return call

    def unseen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            with patch.object(self, "_is_blind", True):
                return function(*arguments, **named)

        return call

    def resized(self, key: int, size: int) -> None:
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.held)

    def _run(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in known and id(storage) not in self._sizes:
                self.resized(id(storage), storage.nbytes())
                weakref.finalize(storage, self._freed, id(storage))
        if name == "_varlen_attn_backward":  # FlashAttention sums dq in float32, and makes dk and dv for every head.
            self.peak = max(self.peak, self.held + 4 * inputs[1].nbytes)
        if name == "_scaled_dot_product_flash_attention_for_cpu_backward":  # The kernel of older cards: only dq.
            self.peak = max(self.peak, self.held + 4 * inputs[1].numel())
        if (outputs or name.startswith("_foreach")) and "empty" not in name:
            self.watch(name, inputs, outputs)

    def _freed(self, key: int) -> None:
        self.held -= self._sizes.pop(key)


@contextmanager
def loaded(
    model: AdaptedModel, plan: MemoryPlan, weight_format: str = "nf4", shards: int = 1, has_flash: bool = True
) -> Iterator[tuple[Policy, Tally]]:
    """With the whole fast path on. Each token of a mixture goes to the experts in turn."""
    tally, resize, weights = Tally(), torch.UntypedStorage.resize_, model.weights

    def resized(storage: Any, size: int) -> None:
        resize(storage, size)
        tally.resized(id(storage), size)

    def even_loads(expert_of_row: Tensor, count: int) -> tuple[Tensor, list[int]]:
        return torch.empty(count + 1, dtype=torch.int32), [
            len(expert_of_row) * each // count for each in range(count + 1)
        ]

    changes: list[tuple[Any, str, Any]] = [
        (
            weights,
            "units",
            {unit: [n for n in names if n not in model.anatomy.buffers] for unit, names in model.anatomy.units.items()},
        ),
        (weights, "encoded", lambda name, device: _quantized(weights, name, weight_format)),
        (weights, "read", lambda name, device: torch.empty(model.anatomy.shapes[name], dtype=weights.dtype_of(name))),
        (adapters, "allocate", _allocate),
        (adapters, "initialize", lambda module, generator: None),
        (experts, "_row_starts", even_loads),
        (fusion, "compiled", tally.fused),
        (attention_kernels, "_has_flash_kernel", lambda *tensors: has_flash),
        (attention_kernels, "_suits_flex", lambda query: False),
        (attention, "repeats_keys", lambda query: True),
        (Copier, "_in_host", tally.unseen(Copier._in_host)),
        (Copier, "_comes_back_as", lambda copier, copy, original: True),
        (Copier, "to_device", lambda copier, tensor: tensor.clone()),
        (torch.UntypedStorage, "resize_", resized),
    ]
    vars(weights)["units"] = None  # Reading it would look for the checkpoint.
    with ExitStack() as undo:
        for change in changes:
            undo.enter_context(patch.object(*change))
        for sizes in (loss.TILE_ELEMENTS, tiles.TILE_TOKENS):
            undo.enter_context(patch.dict(sizes, cpu=sizes["cuda"]))
        sharding = undo.enter_context(_first_rank_of(shards, model, plan))
        offloader = Offloader(model, torch.device("cpu"))

        def shard_and_offload(unit: str) -> None:
            _shard(sharding, model, plan, tally, unit)
            offloader.offload(unit, plan)

        with FakeTensorMode(allow_non_fake_inputs=True) as fake, tally:
            model.load([torch.device("cpu")], after_unit=shard_and_offload)
        policy = Policy(model, torch.device("cpu"), offloader)
        policy.fast_path.use(list(Optimization))
        policy.apply_plan(plan)
        policy.module.train()
        with fake, tally:
            yield policy, tally


@contextmanager
def _first_rank_of(shards: int, model: AdaptedModel, plan: MemoryPlan) -> Iterator[Replicas]:
    """Real FSDP, in a process group whose collectives do nothing."""
    if shards == 1:
        yield Replicas()
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=shards)
    world: Any = SimpleNamespace(size=shards, device=torch.device("cpu"))
    try:
        yield Shards(model, world, shards, plan.host_layers, can_hold_model=False)
    finally:
        dist.destroy_process_group()


def _shard(sharding: Replicas, model: AdaptedModel, plan: MemoryPlan, tally: Tally, unit: str) -> None:
    """Here the device is the CPU too, so the shards that FSDP has sent to the host are taken off the count."""
    sharding.shard(unit)
    for parameter in model.module.get_submodule(unit).parameters():
        if isinstance(parameter, DTensor) and unit in model.anatomy.layers[: plan.host_layers]:
            tally.resized(id(parameter._local_tensor.untyped_storage()), 0)


def _allocate(module: nn.Module, device: torch.device) -> None:
    """The adapter, with its gradient."""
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
    if weight_format == "nf4":
        count = rows * columns
        codes, absmax = torch.empty(count // 2, 1, dtype=torch.uint8), torch.empty(count // 64, dtype=torch.uint8)
        nested = {"offset": torch.empty(()), "absmax2": torch.empty(count // 64 // 256), "code2": torch.empty(256)}
        return NF4(), {"codes": codes, "absmax": absmax, "code": torch.empty(16)} | nested
    if weight_format == "int8":
        return Int8(), {"codes": torch.empty(rows, columns, dtype=torch.int8), "absmax": torch.empty(rows)}
    codes, zeros = (torch.empty(rows, columns // share, dtype=torch.uint8) for share in (2, 128))
    return Grouped(4), {"codes": codes, "scales": zeros.half(), "zeros": zeros}


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
