"""The bytes of a model's weights on a device and in host memory, for training and generation alike."""

import math
from typing import NamedTuple

import torch

from nibbletune.memory.offload import FETCHED_LAYERS
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import adapters, experts
from nibbletune.model.adapted import AdaptedModel

SHARE_FOR_COPIES = 0.5  # Of the spare memory, the most that dequantized weights take.
_HOST_RUNTIME_BYTES = 3 << 30  # Beside a GPU: the libraries, CUDA's, and a tensor on its way from the disk.
_GATHERED_LAYERS = 3  # FSDP holds the layer in use, and the next one both in its buffer and copied out of that.


class DequantizedCopies(NamedTuple):
    """The first so many layers keep their weights in the compute type too, and are not dequantized for every use."""

    layers: int = 0
    bytes: int = 0


class WeightSizes:
    """What a model's weights take under a memory plan. It works from their shapes, and reads none."""

    def __init__(self, model: AdaptedModel, devices: list[torch.device]) -> None:
        self.model = model
        self.anatomy = model.anatomy
        self.devices = devices

        unit_bytes = {unit: sum(map(self._bytes_of, names)) for unit, names in self.anatomy.units.items()}
        self.layer_bytes = [unit_bytes[layer] for layer in self.anatomy.layers]
        self._embedding_bytes = unit_bytes[self.anatomy.embedding]
        self._bytes_outside_layers = sum(unit_bytes.values()) - sum(self.layer_bytes)
        self.dequantizing_bytes = self._most_dequantized_at_once() * model.precision.dtype.itemsize
        self.adapter_weight_count = sum(parameter.numel() for parameter in adapters.parameters(model.module).values())

    def on_device(self, plan: MemoryPlan, shards: int = 1) -> float:
        """The bytes of frozen weights on one device, with the layers that have been gathered or fetched for use."""
        outside_layers = self._bytes_outside_layers
        if plan.host_embedding:
            outside_layers -= self._embedding_bytes
        in_layers = sum(self.layer_bytes[plan.host_layers :]) / shards
        layers_at_hand = _GATHERED_LAYERS if shards > 1 else min(FETCHED_LAYERS, plan.host_layers)
        return (outside_layers + in_layers) / len(self.devices) + layers_at_hand * max(self.layer_bytes)

    def in_host(self, plan: MemoryPlan, tokens: int = 0, shards: int = 1) -> int:
        """The host memory that a GPU's rank needs: all that the plan offloads for so many tokens, and the runtime."""
        needed = _HOST_RUNTIME_BYTES + sum(
            _pinned(self._bytes_of(name) / shards)
            for layer in self.anatomy.layers[: plan.host_layers]
            for name in self.model.matrices(layer)
        )
        if plan.host_inputs:
            one_input = tokens * self.anatomy.hidden_size * self.model.precision.dtype.itemsize
            needed += plan.checkpointed_layers * _pinned(one_input)
        if plan.host_embedding:
            needed += int(self._embedding_bytes)
        return needed

    def copies_within(self, room: float) -> DequantizedCopies:
        """Of as many layers as `room` holds. Stacks of experts are left out: a token uses few of them."""
        weights = self.model.weights
        linears = weights.quantized - self.anatomy.stacks.keys()
        copies = DequantizedCopies()
        for layer in self.anatomy.layers if linears else ():
            count = sum(self.anatomy.shapes[name].numel() for name in self.anatomy.units[layer] if name in linears)
            size = copies.bytes + count * self.model.precision.dtype.itemsize
            if size > room:
                break
            copies = DequantizedCopies(copies.layers + 1, size)
        return copies

    def sampler_copy_bytes(self) -> int:
        """The most that the sampler keeps in the compute type: all the layers, and a head that is stored in less."""
        head = f"{self.anatomy.head}.weight"
        head_weights = self.anatomy.shapes[head].numel() if head in self.model.narrow else 0
        return self.copies_within(math.inf).bytes + head_weights * self.model.precision.dtype.itemsize

    def extra_for_eight_bits(self) -> float:
        """The bytes that the quantized weights would take in 8 bits, beyond what they take in 4."""
        return sum(self.anatomy.shapes[name].numel() - self._bytes_of(name) for name in self.model.weights.quantized)

    def _bytes_of(self, name: str) -> float:
        model = self.model
        count = 0 if name in self.anatomy.tied else self.anatomy.shapes[name].numel()
        if name not in model.weights.quantized:
            return count * model.dtype_of(name).itemsize
        return count * model.weights.bytes_per_quantized_weight

    def _most_dequantized_at_once(self) -> int:
        """The number of weights in the largest matrix, or in a GPU's group of experts."""
        weights = self.model.weights
        in_a_matrix = (math.prod(weights.matrix_shape(name)) for name in weights.quantized)
        in_a_group = experts.GROUP_WEIGHTS if self.anatomy.stacks and self.devices[0].type == "cuda" else 0
        return max([in_a_group, *in_a_matrix])


def _pinned(size: float) -> int:
    """The bytes that pinning this many takes. torch pins memory in powers of two."""
    return 2 ** math.ceil(math.log2(max(1, size)))
