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
from nibbletune.kernels.outputs import main_output
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model.adapted import AdaptedModel

FETCHED_LAYERS = 2  # The one in use, and the next.


class Offloader:
    """Moves a model's frozen weights to host memory, a unit at a time. They never come back."""

    def __init__(self, model: AdaptedModel, device: torch.device) -> None:
        self.model = model
        self.copier = Copier(device)
        self.host_layers = HostLayers(self.copier)

    @property
    def holds_weights(self) -> bool:
        """Whether any weight waits in host memory."""
        embedding = self.model.slots[f"{self.model.anatomy.embedding}.weight"].owner
        return len(self.host_layers) > 0 or "forward" in vars(embedding)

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
                weights = [model.held(name) for name in model.matrices(unit)]
                matrices = [weight.qweight if isinstance(weight, Quantized) else weight for weight in weights]
                self.host_layers.add(layer, matrices)


class _HostLayer(NamedTuple):
    matrices: list[Tensor]  # On the device. Their storages have no size until the layer is fetched.
    copies: list[Tensor]  # In host memory.


class HostLayers:
    """The layers whose matrices wait in host memory. Each is fetched while the one before it runs, either way."""

    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self._layers: list[_HostLayer] = []
        self._fetched: dict[int, Callable[[], None]] = {}  # By a layer's index, a call that waits for its copy.

    def __len__(self) -> int:
        return len(self._layers)

    def add(self, layer: nn.Module, matrices: list[Tensor]) -> None:
        """Move a layer's matrices to host memory. Layers come in their order."""
        index = len(self)
        copies = [self.copier.checked_copy(matrix) for matrix in matrices]
        self._layers.append(_HostLayer(matrices, copies))
        self._free(index)
        layer.register_forward_pre_hook(lambda *_: self.fetch(index))
        layer.register_forward_hook(partial(self._fetch_for_backward, index))

    def fetch(self, index: int, direction: int = 1) -> None:
        """Have this layer on the device, start to copy the next one in that direction, and free the others."""
        wanted = [layer for layer in (index, index + direction) if 0 <= layer < len(self)]
        is_turning = wanted == [index] and index in self._fetched  # At either end, the layer before is needed next.
        if not is_turning:
            for layer in self._fetched.keys() - wanted:
                wait_for_copy = self._fetched.pop(layer)
                wait_for_copy()
                self._free(layer)
        for layer in wanted:
            if layer not in self._fetched:
                self._start_copy(layer)
        wait_for_copy = self._fetched[index]
        wait_for_copy()

    def _start_copy(self, index: int) -> None:
        matrices, copies = self._layers[index]
        for matrix in matrices:
            matrix.untyped_storage().resize_(matrix.nbytes)
        self._fetched[index] = self.copier.start(matrices, copies)

    def _fetch_for_backward(self, index: int, layer: nn.Module, inputs: object, output: Any) -> None:
        hidden = main_output(output)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.fetch(index, direction=-1))

    def _free(self, index: int) -> None:
        for matrix in self._layers[index].matrices:
            matrix.untyped_storage().resize_(0)


@contextmanager
def saving_in_host(copier: Copier, hidden: Tensor) -> Iterator[None]:
    """Have autograd save a layer's input, `hidden`, in host memory.

    It leaves while the layer runs. The way back is short beside the layer's work.
    """
    shape = hidden.shape
    waits = []

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor.shape != shape:
            return tensor, False
        copy = copier.host_for_input(tensor)
        waits.append(copier.start([copy], [tensor]))
        return copy, True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        tensor, is_in_host = packed
        return copier.to_device(tensor) if is_in_host else tensor

    try:
        with saved_tensors_hooks(pack, unpack):
            yield
    finally:
        for wait in waits:
            wait()


def _look_up_in_host(copier: Copier, embedding: Any, dtype: torch.dtype) -> None:
    """Move an embedding's table to host memory, and look tokens up there.

    Its parameter stays on the device as one NaN, since transformers takes a model's device from there.
    """
    weight = embedding.weight
    table = copier.checked_copy(weight, pinned=False)
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)
    embedding.forward = lambda ids: copier.to_device(F.embedding(ids.cpu(), table)).to(dtype)
