"""A gated MLP that saves its two wide projections, and recomputes their product in the backward pass."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibbletune.devices.fusion import Function, Fuse
from nibbletune.kernels import fused_lora, tiles
from nibbletune.kernels.fused_lora import Forward, Projections, Saved


class Activation(NamedTuple):
    """An activation function and its derivative."""

    forward: Function
    backward: Function  # From the output's gradient and the input.


_SILU = Activation(F.silu, torch.ops.aten.silu_backward)
_GELU = Activation(F.gelu, torch.ops.aten.gelu_backward)
_GELU_TANH = Activation(partial(_GELU.forward, approximate="tanh"), partial(_GELU.backward, approximate="tanh"))
_ACTIVATIONS = {
    "SiLU": _SILU,
    "SiLUActivation": _SILU,
    "GELUActivation": _GELU,
    "GELUTanh": _GELU_TANH,
    "NewGELUActivation": _GELU_TANH,
}


def gating(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activation.forward(gate).mul_(up)


def gating_backward(gate: Tensor, up: Tensor, dhidden: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and the product again."""
    activated = activation.forward(gate)
    return activation.backward(dhidden * up, gate), dhidden * activated, activated.mul_(up)


class _GatedDown(torch.autograd.Function):
    """The gating and the down projection as one autograd step.

    It returns the adapter's part of the output, and the input for the frozen product. The gradient is that of both.
    """

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: Activation, fuse: Fuse, down: Projections, *factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = fuse(gating)(gate, up, activation)
        (y,), saved = down.adapter_outputs(hidden)
        ctx.activation = activation
        ctx.fuse = fuse
        ctx.down = down
        ctx.save_for_backward(gate, up, *saved.tensors())
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return y, hidden

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        gate, up, *tensors = ctx.saved_tensors
        saved = Saved.from_tensors(*tensors)
        down = ctx.down
        dlow = down.low_gradient([dy], saved)
        # The input gradient is as wide as the MLP. It gets no name, so that it is freed at once.
        dgate, dup, hidden = ctx.fuse(gating_backward)(gate, up, down.input_gradient([dy], dlow, saved), ctx.activation)
        down.accumulate(down.factor_gradients([dy], dlow, hidden, saved))
        return dgate, dup, None, None, None, None, None


def forwards(mlp: Any, dtype: torch.dtype, fuse: Fuse) -> dict[nn.Module, Forward]:
    """The fused forward of a module, if it is a gated MLP whose down projection has a plain adapter."""
    if dict(mlp.named_children()).keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return {}
    activation = _ACTIVATIONS.get(type(mlp.act_fn).__name__)
    if not (activation and fused_lora.is_fusable(mlp.down_proj) and fused_lora.is_plain(mlp.down_proj)):
        return {}
    down = Projections([mlp.down_proj], dtype)

    def forward(x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        gate = mlp.gate_proj(flat).to(dtype)
        up = mlp.up_proj(flat).to(dtype)
        y, hidden = _GatedDown.apply(gate, up, activation, fuse, down, *down.factors)
        # Recomputing a layer stops at the last tensor that it saves, which spares it this product.
        if tiles.repeating.get() is not mlp:
            down.add_frozen_products([y.detach()], hidden)
        return y.unflatten(0, x.shape[:-1])

    return {mlp: fused_lora.unless_disabled(mlp.down_proj, mlp, forward)}
