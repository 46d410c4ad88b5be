"""Tensors that wait in host memory: the embedding, frozen layers, and the inputs of recomputed layers.

A layer keeps its parameters on the device, with storages of no size, as under FSDP. So views of them, and whatever
autograd has saved, are whole again once the layer is fetched.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule

from nibbletune.devices.copies import Copier
from nibbletune.formats.layers import Quantized
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model.adapted import AdaptedModel

FETCHED_LAYERS = 2  # The one in use, and the next.


class Offloader:
    """Moves a model's frozen weights to host memory, a unit at a time. They never come back."""

    def __init__(self, model: AdaptedModel, device: torch.device) -> None:
        self.model = model
        self.copier = Copier(device)
        self.host_layers = HostLayers(self.copier)

    def offload(self, unit: str, plan: MemoryPlan) -> None:
        """Move a loaded unit, if the plan has it in host memory and it is not there yet."""
        model = self.model
        if unit == model.anatomy.embedding and plan.host_embedding:
            embedding = model.slots[f"{unit}.weight"].owner
            if "forward" not in vars(embedding):
                _look_up_in_host(self.copier, embedding, model.precision.dtype)
        elif unit in model.anatomy.layers[len(self.host_layers) : plan.host_layers]:
            layer = model.module.get_submodule(unit)
            if not isinstance(layer, FSDPModule):  # FSDP offloads its own layers.
                held = [model.held(name) for name in model.matrices(unit)]
                self.host_layers.add(layer, [each.qweight if isinstance(each, Quantized) else each for each in held])


class _Stored(NamedTuple):
    matrices: list[Tensor]
    copies: list[Tensor]


class HostLayers:
    """Each is fetched while the one before it runs, forwards or backwards."""

    def __init__(self, copier: Copier) -> None:
        self.copier, self._stored = copier, list[_Stored]()
        self._fetched: dict[int, Callable[[], None]] = {}  # With what waits for the copy.

    def __len__(self) -> int:
        return len(self._stored)

    def add(self, layer: nn.Module, matrices: list[Tensor]) -> None:
        """Layers come in their order."""
        index, copies = len(self), [self.copier.checked_copy(matrix) for matrix in matrices]
        self._stored.append(_Stored(matrices, copies))
        self._free(index)
        layer.register_forward_pre_hook(lambda *_: self.fetch(index))
        layer.register_forward_hook(partial(self._fetch_for_backward, index))

    def fetch(self, index: int, direction: int = 1) -> None:
        wanted = [own for own in (index, index + direction) if 0 <= own < len(self)]
        is_turning = wanted == [index] and index in self._fetched  # At either end, the layer before is needed next.
        if not is_turning:
            for other in self._fetched.keys() - wanted:
                self._fetched.pop(other)()
                self._free(other)
        for own in wanted:
            if own not in self._fetched:
                matrices, copies = self._stored[own]
                for matrix in matrices:
                    matrix.untyped_storage().resize_(matrix.nbytes)
                self._fetched[own] = self.copier.start(matrices, copies)
        self._fetched[index]()

    def _fetch_for_backward(self, index: int, layer: nn.Module, inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.fetch(index, direction=-1))

    def _free(self, index: int) -> None:
        for matrix in self._stored[index].matrices:
            matrix.untyped_storage().resize_(0)


@contextmanager
def saving_in_host(copier: Copier, hidden: Tensor) -> Iterator[None]:
    """Autograd's copy of `hidden` leaves while the layer runs. The way back is short beside the layer's work."""
    shape, waits = hidden.shape, []

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor.shape != shape:
            return tensor, False
        copy = copier.host_for_input(tensor)
        waits.append(copier.start([copy], [tensor]))
        return copy, True

    try:
        with saved_tensors_hooks(pack, lambda packed: copier.to_device(packed[0]) if packed[1] else packed[0]):
            yield
    finally:
        for wait in waits:
            wait()


def _look_up_in_host(copier: Copier, embedding: Any, dtype: torch.dtype) -> None:
    """Its parameter stays on the device as one NaN, since transformers takes a model's device from there."""
    weight = embedding.weight
    table = copier.checked_copy(weight, pinned=False)
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)
    embedding.forward = lambda ids: copier.to_device(F.embedding(ids.cpu(), table)).to(dtype)
