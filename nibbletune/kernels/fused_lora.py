"""Dequantization, the frozen product and LoRA as one autograd step that keeps no dequantized weight.

With u = the adapter's input (x after dropout, or pooled for QA-LoRA) and h = s u A^T:

    y  = h B^T + x W^T
    dB = dy^T h        dh = s dy B        dA = dh^T u        dx = (dh A) du/dx + dy W

LoRA's narrow products cost what it takes to read their wide operand. So layers that share an input stack their A and
read it once, and the frozen product comes last, where adding to its output is free. dA and dB go straight into `.grad`.

In the code, A is `down`, B is `up` and h is `low`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from nibbletune.formats.layers import FrozenProduct, dense_weight, is_plain_linear
from nibbletune.model.adapters import NAME, qalora_group

Forward = Callable[..., Any]

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Saved(NamedTuple):
    """What the backward pass needs beside x."""

    low: Tensor  # h, of all layers side by side.
    kept: Tensor | None  # Dropout's mask.
    down: Tensor  # Their A, stacked, and each one's B, in the compute type.
    ups: Sequence[Tensor]

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.low, self.kept, self.down, *self.ups

    @classmethod
    def from_tensors(cls, low: Tensor, kept: Tensor | None, down: Tensor, *ups: Tensor) -> "Saved":
        return cls(low, kept, down, ups)


class Projections:
    """The arithmetic of PEFT layers that read the same two-dimensional input."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bases = [layer.base_layer for layer in layers]
        self.downs = [layer.lora_A[NAME].weight for layer in layers]
        self.ups = [layer.lora_B[NAME].weight for layer in layers]
        self.factors = [*self.downs, *self.ups]
        self.widths = [len(up) for up in self.ups]

        self.layer = layers[0]  # The others have the same settings.
        self.rank = len(self.downs[0])
        self.scale = self.layer.scaling[NAME]
        self.group = qalora_group(self.layer)
        self.dropout = _dropout(self.layer)
        self.is_plain = is_plain(self.layer)

    def adapter_outputs(self, x: Tensor) -> tuple[list[Tensor], Saved]:
        """Each layer's h B^T, with its bias if that is frozen."""
        down = x.new_empty(len(self.downs) * self.rank, self.downs[0].shape[1])
        ups = x.new_empty(sum(self.widths), self.rank).split(self.widths)
        torch._foreach_copy_([*down.split(self.rank), *ups], self.factors)  # All the casts in one launch.
        kept = None
        if self.dropout and self.layer.training and not self.layer.use_dora[NAME]:
            kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - self.dropout)
        low = x.new_empty(len(x), len(down))
        low.addmm_(self._adapter_input(x, kept), down.T, beta=0, alpha=self._scale(kept))
        outputs = [
            F.linear(layer_low, up, base.bias if self.is_plain else None)
            for layer_low, up, base in zip(low.split(self.rank, 1), ups, self.bases, strict=True)
        ]
        return outputs, Saved(low, kept, down, ups)

    def add_frozen_products(self, outputs: Sequence[Tensor], x: Tensor) -> None:
        for y, base in zip(outputs, self.bases, strict=True):
            y.addmm_(x, dense_weight(base).to(self.dtype).T)

    def low_gradient(self, dys: Sequence[Tensor], saved: Saved) -> Tensor:
        """dh, of all layers side by side."""
        dlow = torch.empty_like(saved.low)
        for layer_dlow, dy, up in zip(dlow.split(self.rank, 1), dys, saved.ups, strict=True):
            layer_dlow.addmm_(dy, up, beta=0, alpha=self._scale(saved.kept))
        return dlow

    def input_gradient(self, dys: Sequence[Tensor], dlow: Tensor, saved: Saved) -> Tensor:
        down = saved.down.repeat_interleave(self.group, dim=1) / self.group if self.group else saved.down
        dx = dlow @ down
        if saved.kept is not None:
            dx.mul_(saved.kept)
        for dy, base in zip(dys, self.bases, strict=True):
            dx.addmm_(dy, dense_weight(base).to(self.dtype))
        return dx

    def factor_gradients(self, dys: Sequence[Tensor], dlow: Tensor, x: Tensor, saved: Saved) -> list[Tensor]:
        """Each dA and then each dB, in the order of `factors`."""
        ddowns = (dlow.T @ self._adapter_input(x, saved.kept)).split(self.rank)
        dups = [(low @ dy).T for low, dy in zip(saved.low.T.split(self.rank), dys, strict=True)]
        return [*ddowns, *dups]

    def accumulate(self, gradients: Sequence[Tensor]) -> None:
        """Add these to the factors' `.grad`. Returned to autograd, each would be widened first and then added."""
        for factor, gradient in zip(self.factors, gradients, strict=True):
            if factor.grad is None:
                factor.grad = torch.zeros_like(factor)
            factor.grad.add_(gradient)

    def _adapter_input(self, x: Tensor, kept: Tensor | None) -> Tensor:
        if kept is not None:
            x = x * kept
        return x.unflatten(1, (-1, self.group)).mean(2) if self.group else x

    def _scale(self, kept: Tensor | None) -> float:
        groups = self.downs[0].shape[1] if self.group else 1  # PEFT multiplies the pooled input by their number.
        kept_share = 1 if kept is None else 1 - self.dropout
        return self.scale * groups / kept_share


class _Linears(torch.autograd.Function):
    """The autograd step. The factors are passed only so that the outputs ask for a gradient where x does not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projections: Projections, *factors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = projections.adapter_outputs(x)
        projections.add_frozen_products(outputs, x)
        ctx.projections = projections
        ctx.save_for_backward(x, *saved.tensors())
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *tensors = ctx.saved_tensors
        saved = Saved.from_tensors(*tensors)
        projections = ctx.projections
        dlow = projections.low_gradient(dys, saved)
        projections.accumulate(projections.factor_gradients(dys, dlow, x, saved))
        dx = projections.input_gradient(dys, dlow, saved) if ctx.needs_input_grad[0] else None
        return dx, None, *(None for _ in projections.factors)


class _SharedInput:
    """Whichever of some layers is called first computes them all. The others, given the same tensor, only collect."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.layers = layers
        self.projections = Projections(layers, dtype)
        self.waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # A layer's input and its output.

    def forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        if layer not in self.waiting or self.waiting[layer][0] is not x:
            flat = x.flatten(0, -2).to(self.projections.dtype)
            outputs = _Linears.apply(flat, self.projections, *self.projections.factors)
            self.waiting = {sibling: (x, y) for sibling, y in zip(self.layers, outputs, strict=True)}
        _, output = self.waiting.pop(layer)
        return _shaped_like(x, output)


def forwards(module: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Forward]:
    """The fused forward of each adapted child of `module`."""
    layers = {name: child for name, child in module.named_children() if is_fusable(child)}
    fused: dict[nn.Module, Forward] = {layer: partial(_alone, Projections([layer], dtype)) for layer in layers.values()}
    for names in SIBLINGS:
        siblings = [layers[name] for name in names if name in layers]
        if _can_share_input(siblings):
            shared = _SharedInput(siblings, dtype)
            fused |= {layer: partial(shared.forward, layer) for layer in siblings}
    return {layer: unless_disabled(layer, layer, forward) for layer, forward in fused.items()}


def unless_disabled(layer: Any, module: nn.Module, fused: Forward) -> Forward:
    """While PEFT has `layer`'s adapter turned off, `module` runs its own forward."""
    return lambda x: type(module).forward(module, x) if layer.disable_adapters else fused(x)


def is_fusable(module: Any) -> bool:
    return type(module) is lora.Linear and is_plain_linear(module.base_layer) and not module.lora_bias[NAME]


def is_plain(layer: Any) -> bool:
    """Whether the fused step is the whole layer. If not, autograd adds the bias and DoRA's magnitude outside it."""
    bias = layer.base_layer.bias
    has_trained_bias = bias is not None and bias.requires_grad
    return not layer.use_dora[NAME] and not has_trained_bias


def _can_share_input(layers: Sequence[Any]) -> bool:
    """Whether their A can be stacked. With dropout, each layer's adapter has an input of its own."""
    kinds = {(layer.in_features, layer.r[NAME], layer.scaling[NAME]) for layer in layers}
    return len(kinds) == 1 and all(is_plain(layer) and not _dropout(layer) for layer in layers)


def _dropout(layer: Any) -> float:
    return getattr(layer.lora_dropout[NAME], "p", 0.0)


def _alone(projection: Projections, x: Tensor) -> Tensor:
    """The forward of a layer that shares its input with no other."""
    flat = x.flatten(0, -2).to(projection.dtype)
    if projection.layer.use_dora[NAME]:
        y = _dora(projection, flat)
    else:
        (y,) = _Linears.apply(flat, projection, *projection.factors)
    bias = projection.layer.base_layer.bias
    if bias is not None and not projection.is_plain:
        y = y + bias.to(y.dtype)
    return _shaped_like(x, y)


def _dora(projection: Projections, x: Tensor) -> Tensor:
    """PEFT's formula: the rescaled layer sees the input after dropout, and the frozen layer sees the rest."""
    layer = projection.layer
    down, up = projection.factors
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        norm = torch.addmm(dense_weight(layer.base_layer).float(), up, down, alpha=projection.scale).norm(dim=1)
    dropped = layer.lora_dropout[NAME](x)
    (y,) = _Linears.apply(dropped, projection, down, up)
    y = (y * (layer.lora_magnitude_vector[NAME].weight / norm)).to(x.dtype)
    if projection.dropout and layer.training:
        return y + FrozenProduct.apply(x - dropped, layer.base_layer)
    return y


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 2 else y.unflatten(0, x.shape[:-1])
