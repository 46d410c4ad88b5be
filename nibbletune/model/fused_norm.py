"""RMS normalization that saves its input and one number a token.

With r = (mean(x^2) + eps)^(-1/2), y = x r w and g = dy w:    dx = r g - x r^3 mean(g x)
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        inverse = x.float().norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, inverse)
        return (x * inverse).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        x, gain, inverse = ctx.saved_tensors
        scaled = dy * gain
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(inverse**3)
        return scaled.mul_(inverse).addcmul_(x, along_x, value=-1).to(x.dtype), None, None


def norm_forward(norm: Any, liger: bool = False) -> Callable[[Tensor], Tensor] | None:
    if not type(norm).__name__.endswith("RMSNorm") or len(inspect.signature(type(norm).forward).parameters) != 2:
        return None
    weight, eps = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if weight is None or eps is None or weight.ndim != 1:
        return None
    # Gemma scales by 1 + weight. The module's answer to a row of ones tells which kind it is.
    offset = (type(norm).forward(norm, torch.ones_like(weight)).float() - weight).median().round()
    gain = weight.float() + offset
    if liger:
        from liger_kernel.transformers.functional import liger_rms_norm

        return lambda x: liger_rms_norm(x, gain, eps, casting_mode="gemma", in_place=False)
    if weight.is_cuda and not offset:  # torch has a fused kernel there, which autocast would run in float32.
        return torch.autocast("cuda", enabled=False)(lambda x: F.rms_norm(x, weight.shape, weight.to(x.dtype), eps))
    return lambda x: _RMSNorm.apply(x, gain, eps)
