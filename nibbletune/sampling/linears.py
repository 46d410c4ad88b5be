"""Linear layers for decoding, where a step has so few rows that reading the weights is most of its time.

As many weights as there is room for are dequantized once, and not for every token. Those copies last for one call of
the sampler, so they never go stale, and training has their memory back.
"""

import itertools
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibbletune.formats.layers import QuantizedLinear, dense_weight, is_plain_linear, weight_in_pieces
from nibbletune.kernels.fused_lora import SIBLINGS, is_fusable
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapters import NAME, LoraLayer, qalora_group
from nibbletune.model.tables import NarrowHead
from nibbletune.sampling import cpu_products
from nibbletune.sampling.cpu_products import Product


class _Adapter(NamedTuple):
    """One layer's LoRA, in whichever variant: the weight is `gain` (W + `up` `down`)."""

    down: Tensor
    up: Tensor
    gain: Tensor | None  # DoRA's, for each output.

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "_Adapter":
        down = layer.lora_A[NAME].weight
        up = layer.lora_B[NAME].weight * layer.scaling[NAME]
        group = qalora_group(layer)
        if group:  # PEFT takes each group's mean, and multiplies it by the number of groups.
            down = down.repeat_interleave(group, dim=1) * (down.shape[1] / group)
        gain = None
        if layer.use_dora[NAME]:
            with torch.autocast(down.device.type, enabled=False):
                norm = torch.addmm(dense_weight(layer.base_layer).float(), up, down).norm(dim=1)
            gain = layer.lora_magnitude_vector[NAME].weight / norm
        return cls(down.to(dtype), up.to(dtype), gain)

    def merged_with(self, weight: Tensor) -> Tensor:
        merged = torch.addmm(weight, self.up, self.down)
        return merged if self.gain is None else merged.mul_(self.gain[:, None])

    def beside(self, frozen: Product, x: Tensor) -> Tensor:
        y = frozen(x)
        y.view(-1, y.shape[-1]).addmm_(F.linear(x, self.down).view(-1, len(self.down)), self.up.T)
        return y if self.gain is None else y.mul_(self.gain)


class _Linear:
    """The forward of a frozen layer, with its adapter if `lora` has one."""

    def __init__(self, frozen: Any, lora: Any, dtype: torch.dtype, device: torch.device, is_copied: bool) -> None:
        self.frozen = frozen
        self.lora = lora
        self.dtype = dtype
        self.is_copied = is_copied
        self._bias = frozen.bias
        self.uses_cpu_products = cpu_products.are_available(dtype, device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.with_bias(self._product(x.to(self.dtype)))

    def with_bias(self, y: Tensor) -> Tensor:
        return y if self._bias is None else y.add_(self._bias)

    @cached_property
    def _product(self) -> Product:
        """Made at the first call. Only then is the weight of an offloaded or a sharded layer at hand."""
        if self.is_copied and self.lora and self.dtype == torch.float32:  # Half precision would round the adapter away.
            return self._with_copy(self.merged_weight())
        frozen = self._with_copied_weight() if self.is_copied else self._with_held_weight
        return partial(_Adapter.of(self.lora, self.dtype).beside, frozen) if self.lora else frozen

    def merged_weight(self) -> Tensor:
        return _Adapter.of(self.lora, self.dtype).merged_with(self._weight()) if self.lora else self._weight()

    def _weight(self) -> Tensor:
        return dense_weight(self.frozen).to(self.dtype)

    def _with_held_weight(self, x: Tensor) -> Tensor:
        if self.uses_cpu_products:
            pieces = weight_in_pieces(self.frozen, self.dtype)
            return _side_by_side([cpu_products.linear(x, piece) for piece in pieces])
        if isinstance(self.frozen, QuantizedLinear):
            return self.frozen.product(x)
        return F.linear(x, self._weight())

    def _with_copied_weight(self) -> Product:
        if not self.uses_cpu_products:
            return self._with_copy(self._weight())
        # Prepared whole, a head would be held twice for a moment.
        products = list(map(cpu_products.prepared, weight_in_pieces(self.frozen, self.dtype)))
        return lambda x: _side_by_side([product(x) for product in products])

    def _with_copy(self, weight: Tensor) -> Product:
        if self.uses_cpu_products:
            return cpu_products.prepared(weight)
        return partial(F.linear, weight=weight)


class _Siblings:
    """Layers that read one input, as one product. Whichever is called first computes them all."""

    def __init__(self, layers: list[_Linear]) -> None:
        self.layers = layers
        self._widths = [layer.frozen.out_features for layer in layers]
        self._input: Tensor | None = None
        self._outputs: dict[_Linear, Tensor] = {}

    def forward(self, layer: _Linear, x: Tensor) -> Tensor:
        if x is not self._input or layer not in self._outputs:
            self._input = x
            self._outputs = dict(zip(self.layers, self._product(x).split(self._widths, -1), strict=True))
        output = layer.with_bias(self._outputs.pop(layer))
        if not self._outputs:
            self._input = None
        return output

    @cached_property
    def _product(self) -> Product:
        return cpu_products.prepared(torch.cat([layer.merged_weight() for layer in self.layers]))


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


def forwards(model: AdaptedModel, device: torch.device, rows: int, room: float) -> dict[nn.Module, Product]:
    """A forward for each linear layer that gains by one, in steps of so many rows. Copies take at most `room` bytes."""
    dtype = model.precision.dtype
    head = model.module.get_output_embeddings()
    lora_of = {layer.base_layer: layer for layer in model.module.modules() if isinstance(layer, LoraLayer)}
    replaced: dict[nn.Module, _Linear] = {}
    for frozen in dict.fromkeys([*head.modules(), *model.text_modules()]):  # The head's copy saves the most.
        if not is_plain_linear(frozen) and not isinstance(frozen, NarrowHead):
            continue
        lora = lora_of.get(frozen)
        if lora is not None and (lora.disable_adapters or not is_fusable(lora)):  # PEFT runs it.
            lora = None
        size = _copy_bytes(frozen, dtype, device, rows)
        is_copied = 0 < size <= room
        if is_copied:
            room -= size
        if is_copied or lora or cpu_products.are_available(dtype, device):
            replaced[lora or frozen] = _Linear(frozen, lora, dtype, device, is_copied)
    return {**replaced, **_stacked(model.module, replaced)}


def _stacked(model: nn.Module, layers: dict[nn.Module, _Linear]) -> dict[nn.Module, Product]:
    """On a CPU, the forwards of copied layers that share an input."""
    stacked: dict[nn.Module, Product] = {}
    for parent, names in itertools.product(model.modules(), SIBLINGS):
        children = [child for name, child in parent.named_children() if name in names and child in layers]
        if len(children) > 1 and all(layers[child].is_copied and layers[child].uses_cpu_products for child in children):
            siblings = _Siblings([layers[child] for child in children])
            stacked |= {child: partial(siblings.forward, layers[child]) for child in children}
    return stacked


def _copy_bytes(frozen: Any, dtype: torch.dtype, device: torch.device, rows: int) -> int:
    """The size of a layer's weight in the compute type, or 0 if the layer is as fast without such a copy."""
    is_quantized = isinstance(frozen, QuantizedLinear)
    if is_quantized and device.type == "cuda" and rows <= frozen.codec.kernel_rows:
        return 0
    if is_quantized or isinstance(frozen, NarrowHead):
        return frozen.in_features * frozen.out_features * dtype.itemsize
    return 0
