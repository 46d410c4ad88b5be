"""Dequantization, the frozen product and LoRA as one autograd step that keeps no dequantized weight.

With u = the adapter's input (x after dropout, or pooled for QA-LoRA) and h = s u A^T:

    y  = x W^T + h B^T
    dB = dy^T h        dh = s dy B        dA = dh^T u        dx = dy W + (dh A) du/dx

Only x, the narrow h and dropout's mask are saved. A gated MLP is one step too: it saves the two projections, and
recomputes the activation and their product.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from nibbletune.model.adapters import NAME, qalora_group
from nibbletune.model.quantized import FrozenProduct, dense_weight, is_plain_linear

Forward = Callable[..., Tensor]


class Projection:
    """The arithmetic of one PEFT layer, on two-dimensional inputs."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.layer, self.base, self.dtype = layer, layer.base_layer, dtype
        self.factors = (layer.lora_A[NAME].weight, layer.lora_B[NAME].weight)
        self.scale, self.group = layer.scaling[NAME], qalora_group(layer)
        self.dropout = getattr(layer.lora_dropout[NAME], "p", 0.0)
        # Otherwise autograd adds the bias and DoRA's magnitude outside the fused step.
        self.is_plain = not layer.use_dora[NAME] and not (self.base.bias is not None and self.base.bias.requires_grad)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        down, up = (factor.to(self.dtype) for factor in self.factors)
        kept = None
        if self.dropout and self.layer.training and not self.layer.use_dora[NAME]:
            kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - self.dropout)
        low = (self._adapter_input(x, kept) @ down.T).mul_(self._scale(kept))
        y = F.linear(x, dense_weight(self.base), self.base.bias if self.is_plain else None)
        return y.addmm_(low, up.T), low, kept

    def backward(
        self, dy: Tensor, x: Tensor, low: Tensor, kept: Tensor | None, needs_dx: bool, dx: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Gradients of x, A and B. The first is added to `dx` if that is given."""
        down, up = (factor.to(self.dtype) for factor in self.factors)
        dlow = (dy @ up).mul_(self._scale(kept))
        if needs_dx:
            weight = dense_weight(self.base)
            dx = dy @ weight if dx is None else dx.addmm_(dy, weight)
            if self.group:
                down = down.repeat_interleave(self.group, dim=1) / self.group
            dx = dx.addmm_(dlow, down) if kept is None else dx.addcmul_(dlow @ down, kept)
        return dx, dlow.T @ self._adapter_input(x, kept), (low.T @ dy).T

    def _adapter_input(self, x: Tensor, kept: Tensor | None) -> Tensor:
        x = x if kept is None else x * kept
        return x.unflatten(1, (-1, self.group)).mean(2) if self.group else x

    def _scale(self, kept: Tensor | None) -> float:
        groups = self.factors[0].shape[1] if self.group else 1  # PEFT multiplies the pooled input by their number.
        return self.scale * groups / (1 if kept is None else 1 - self.dropout)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *factors: Tensor) -> Tensor:
        y, *saved = projection.forward(x)
        ctx.projection = projection
        ctx.save_for_backward(x, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, *factors = ctx.projection.backward(dy, *ctx.saved_tensors, ctx.needs_input_grad[0])
        return dx, None, *factors


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gating: Forward, projections: list[Projection], *factors: Tensor) -> Tensor:
        gate, *for_gate = projections[0].forward(x)
        up, *for_up = projections[1].forward(x)
        y, *for_down = projections[2].forward(gating(gate, up))
        ctx.gating, ctx.projections = gating, projections
        ctx.save_for_backward(x, gate, up, *for_gate, *for_up, *for_down)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, *saved = ctx.saved_tensors
        with torch.enable_grad():
            inputs = gate.detach().requires_grad_(), up.detach().requires_grad_()
            hidden = ctx.gating(*inputs)
        dhidden, *for_down = ctx.projections[2].backward(dy, hidden.detach(), *saved[4:], True)
        dgate, dup = torch.autograd.grad(hidden, inputs, dhidden)
        dx, *for_gate = ctx.projections[0].backward(dgate, x, *saved[:2], ctx.needs_input_grad[0])
        dx, *for_up = ctx.projections[1].backward(dup, x, *saved[2:4], ctx.needs_input_grad[0], dx)
        return dx, None, None, *for_gate, *for_up, *for_down


def _is_fusable(module: Any) -> bool:
    return type(module) is lora.Linear and is_plain_linear(module.base_layer) and not module.lora_bias[NAME]


def linear_forward(layer: Any, dtype: torch.dtype) -> Forward | None:
    if not _is_fusable(layer):
        return None
    projection = Projection(layer, dtype)

    def forward(x: Tensor) -> Tensor:
        flat = x.flatten(0, -2).to(dtype)
        y = _dora(projection, flat) if layer.use_dora[NAME] else _Linear.apply(flat, projection, *projection.factors)
        if not projection.is_plain and projection.base.bias is not None:
            y = y + projection.base.bias.to(dtype)
        return y.unflatten(0, x.shape[:-1])

    return forward


def _dora(projection: Projection, x: Tensor) -> Tensor:
    """PEFT's formula: the rescaled layer sees the input after dropout, and the frozen layer sees the rest."""
    layer, (down, up) = projection.layer, projection.factors
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        norm = torch.addmm(dense_weight(projection.base).float(), up, down, alpha=projection.scale).norm(dim=1)
    dropped = layer.lora_dropout[NAME](x)
    y = (_Linear.apply(dropped, projection, down, up) * (layer.lora_magnitude_vector[NAME].weight / norm)).to(x.dtype)
    return y + FrozenProduct.apply(x - dropped, projection.base) if projection.dropout and layer.training else y


def mlp_forward(mlp: Any, dtype: torch.dtype, liger: bool = False) -> Forward | None:
    names = ("gate_proj", "up_proj", "down_proj")
    children = dict(mlp.named_children())
    if children.keys() != {*names, "act_fn"} or not all(_is_fusable(children[name]) for name in names):
        return None
    projections = [Projection(children[name], dtype) for name in names]
    if not all(projection.is_plain for projection in projections) or any(True for _ in mlp.act_fn.parameters()):
        return None
    factors = [factor for projection in projections for factor in projection.factors]

    def gating(gate: Tensor, up: Tensor) -> Tensor:
        if liger and (isinstance(mlp.act_fn, nn.SiLU) or type(mlp.act_fn).__name__ == "SiLUActivation"):
            from liger_kernel.transformers.functional import liger_swiglu

            return liger_swiglu(gate, up)
        return mlp.act_fn(gate) * up

    return lambda x: _GatedMLP.apply(x.flatten(0, -2).to(dtype), gating, projections, *factors).unflatten(
        0, x.shape[:-1]
    )
