"""Frozen layers whose weights stay quantized."""

from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.pytorch_utils import Conv1D

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats.codec import Codec, Encoded, count_stacked
from nibbletune.formats.dense import Dense

PIECE_BYTES = 4 << 20
_ALIGNMENT = 256  # Of each tensor in the buffer, in bytes.


class Quantized(nn.Module):
    """A module that holds a weight as a codec encoded it.

    Codes and scales share one buffer, `qweight`, typed as floating point so that FSDP shards all of it.
    The type must be float32: CUDA copies 16-bit floats by way of float32, which rewrites bytes that look like NaN.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.qweight = nn.Parameter(torch.empty(0, dtype=torch.float32, device="meta"), requires_grad=False)
        self.compute_dtype = dtype
        self.codec: Codec = Dense()
        self.fuse: Fuse = eager
        self._places: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self._views = WeakTensorKeyDictionary()  # FSDP replaces `qweight`, and its views go with it.

    def hold(self, codec: Codec, encoded: Encoded) -> None:
        """Copy these tensors into a new buffer."""
        self.codec = codec
        self._places = {}
        size = 0
        for name, tensor in encoded.items():
            self._places[name] = (slice(size, size + tensor.nbytes), tensor.dtype, tensor.shape)
            padding = -tensor.nbytes % _ALIGNMENT
            size += tensor.nbytes + padding
        device = next(iter(encoded.values())).device
        buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.qweight = nn.Parameter(buffer.view(self.qweight.dtype), requires_grad=False)
        for name, view in self.encoded().items():
            view.copy_(encoded[name])

    def share(self, other: "Quantized") -> Self:
        """Hold the other's buffer, with no copy."""
        self.codec = other.codec
        self._places = other._places
        self.qweight = other.qweight
        return self

    def bare_copy(self) -> "Quantized":
        """A module that shares the buffer, and refers to nothing else of the model."""
        return Quantized(self.compute_dtype).share(self)

    def encoded(self) -> Encoded:
        """The codec's tensors, as views of the buffer."""
        views = self._views.get(self.qweight)
        if views is None:
            buffer = self.qweight.detach().view(torch.uint8)
            views = {
                name: buffer[place].view(dtype).view(shape) for name, (place, dtype, shape) in self._places.items()
            }
            self._views[self.qweight] = views
        return views


class QuantizedStack(Quantized):
    """One projection of a layer's experts. An expert is one matrix, or two if its gate is stored apart."""

    def __init__(self, experts: int, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.experts = experts
        self.outputs = outputs
        self.inputs = inputs

    def weights(self, first: int, end: int) -> Tensor:
        """The dequantized weights of these experts, as (experts, outputs, inputs)."""
        encoded = self.encoded()
        matrices_per_expert = count_stacked(encoded) // self.experts
        matrices = slice(first * matrices_per_expert, end * matrices_per_expert)
        selected = {name: tensor[matrices] for name, tensor in encoded.items()}
        shape = (self.outputs // matrices_per_expert, self.inputs)
        rows = self.codec.decode_stack(selected, shape, self.compute_dtype, self.fuse)
        return rows.view(-1, self.outputs, self.inputs)


class QuantizedLinear(Quantized, nn.Linear):
    """A frozen linear layer. `weight` dequantizes, so PEFT and any model code that reads it see the true values."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.out_features, self.in_features = dense_weight(layer).shape
        self.bias = layer.bias  # type: ignore[assignment]
        self._keeps_weight = False
        self._kept_weight: Tensor | None = None

    def keep_dequantized(self, keeps: bool) -> None:
        """Whether to hold on to the weight from its next use on. Any that is held now is freed."""
        self._keeps_weight = keeps
        self._kept_weight = None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = (self.out_features, self.in_features)
        if self.qweight.is_meta:
            return self.qweight.new_empty(shape, dtype=self.compute_dtype)
        if self._kept_weight is not None:
            return self._kept_weight
        weight = self.codec.decode(self.encoded(), shape, self.compute_dtype, self.fuse)
        if self._keeps_weight:
            self._kept_weight = weight
        return weight

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(self.compute_dtype)
        output = self.product(x)
        return output if self.bias is None else output + self.bias.to(x.dtype)

    def product(self, x: Tensor) -> Tensor:
        """x W^T, without the bias."""
        shape = (self.out_features, self.in_features)
        output = None if self._keeps_weight else self.codec.linear(x, self.encoded(), shape)
        return FrozenProduct.apply(x, self) if output is None else output


class FrozenProduct(torch.autograd.Function):
    """x W^T, dequantizing W again for the backward pass instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Module) -> Tensor:
        ctx.layer = layer
        return F.linear(x, dense_weight(layer))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dense_weight(ctx.layer), None


def dequantize_with(model: nn.Module, fuse: Fuse) -> None:
    for module in model.modules():
        if isinstance(module, Quantized):
            module.fuse = fuse


def dense_weight(layer: Any) -> Tensor:
    """A linear layer's weight as (outputs, inputs)."""
    return layer.weight.T if is_transposed(layer) else layer.weight


def weight_in_pieces(layer: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    """`dense_weight` in `dtype`, a run of rows at a time. A piece stays in a CPU's cache, and needs no fresh pages."""
    if isinstance(layer, QuantizedLinear):
        shape = (layer.out_features, layer.in_features)
        return layer.codec.decode_in_pieces(layer.encoded(), shape, dtype, _rows_in_a_piece(shape[1], dtype))
    weight = dense_weight(layer)
    if weight.dtype == dtype:  # There is nothing to make.
        return iter([weight])
    return (piece.to(dtype) for piece in weight.split(_rows_in_a_piece(weight.shape[1], dtype)))


def _rows_in_a_piece(inputs: int, dtype: torch.dtype) -> int:
    return max(2, PIECE_BYTES // (inputs * dtype.itemsize))


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D)  # GPT-2's linear layer.


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is a product and a sum, as Falcon's is. Other subclasses of Linear, such as routers, are not."""
    plain = (nn.Linear.forward, Conv1D.forward, QuantizedLinear.forward)
    return type(module).forward in plain or type(module).__name__ == "FalconLinear"
