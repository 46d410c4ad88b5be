"""RMS normalization that saves its input and one number a token.

With r = (mean(x^2) + eps)^(-1/2), y = x r w and g = dy w:    dx = r g - x r^3 mean(g x)
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nibbletune.devices.fusion import Function, Fuse


class Settings(NamedTuple):
    """All that a plain RMS norm computes with."""

    gain: Tensor
    eps: float


def normalize(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse_rms = x.norm(dim=-1, keepdim=True, dtype=torch.float32).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse_rms).mul_(gain).to(x.dtype), inverse_rms


def normalize_backward(dy: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor) -> Tensor:
    scaled = dy * gain
    along_x = (scaled * x).mean(-1, keepdim=True).mul_(inverse_rms**3)
    return scaled.mul_(inverse_rms).addcmul_(x, along_x, value=-1).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, fuse: Fuse) -> Tensor:
        y, inverse_rms = fuse(normalize)(x, gain, eps)
        ctx.fuse = fuse
        ctx.save_for_backward(x, gain, inverse_rms)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.fuse(normalize_backward)(dy, *ctx.saved_tensors), None, None, None


def forwards(norm: nn.Module, fuse: Fuse) -> dict[nn.Module, Function]:
    """The fused forward of a module, if it is a plain RMS norm."""
    settings = settings_of(norm)
    if not settings:
        return {}
    return {norm: lambda x: _RMSNorm.apply(x.flatten(0, -2), *settings, fuse).view(x.shape)}


def settings_of(norm: Any) -> Settings | None:
    """None unless the module is a plain RMS norm."""
    if not type(norm).__name__.endswith("RMSNorm") or len(inspect.signature(type(norm).forward).parameters) != 2:
        return None
    weight = getattr(norm, "weight", None)
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    is_in_groups = getattr(norm, "group_size", None)
    if weight is None or eps is None or weight.ndim != 1 or is_in_groups:
        return None
    # Gemma scales by 1 + weight. The module's answer to a row of ones tells which kind it is.
    answer = type(norm).forward(norm, torch.ones_like(weight))
    offset = (answer.float() - weight).median().round()
    return Settings(weight.float() + offset, eps)
