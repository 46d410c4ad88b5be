"""Norms and rotary embeddings in float32 on a CPU, in half the operations of transformers' own.

Between two products, the weights have emptied the caches. So an operation on a few rows costs what it takes to call it.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from nibbletune.devices.fusion import Function
from nibbletune.kernels import fused_norm, fused_rotary


def forwards(modules: list[nn.Module]) -> dict[nn.Module, Function]:
    """A forward for each plain RMS norm, and for each attention that rotates as Llama's does."""
    rotation = _Rotation()
    replaced: dict[nn.Module, Function] = {}
    for module in modules:
        replaced |= _norm_forwards(module) | fused_rotary.rotating_with(module, rotation)
    return replaced


def _norm_forwards(norm: nn.Module) -> dict[nn.Module, Function]:
    settings = fused_norm.settings_of(norm)
    if not settings:
        return {}
    width = len(settings.gain)
    least_length = torch.tensor(math.sqrt(settings.eps * width))
    forward = partial(_normalize, settings.gain * math.sqrt(width), least_length)
    trial = torch.arange(float(width))[None]  # Some norms only look plain.
    return {norm: forward} if torch.allclose(forward(trial), type(norm).forward(norm, trial)) else {}


def _normalize(gain: Tensor, least_length: Tensor, x: Tensor) -> Tensor:
    """sqrt(mean(x^2) + eps) is hypot(|x|, sqrt(eps n)) / sqrt(n), and `gain` has that last factor."""
    return x.div(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(least_length)).mul_(gain)


class _Rotation:
    """Llama's `apply_rotary_pos_emb`. The layers of a pass share their tables, so the signs are set once."""

    def __init__(self) -> None:
        self._sin: Tensor | None = None
        self._signed_sin = torch.empty(0)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> list[Tensor]:
        if sin is not self._sin:
            first_half, second_half = sin.chunk(2, dim=-1)
            self._signed_sin = torch.cat([-first_half, second_half], dim=-1)
            self._sin = sin
        tables = cos.unsqueeze(unsqueeze_dim), self._signed_sin.unsqueeze(unsqueeze_dim)
        return [_rotate(query, *tables), _rotate(key, *tables)]


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """The end of a head that is wider than `cos` stays as it is."""
    width = cos.shape[-1]
    if x.shape[-1] > width:
        return torch.cat([_rotate(x[..., :width], cos, signed_sin), x[..., width:]], dim=-1)
    return x.roll(width // 2, -1).mul_(signed_sin).addcmul_(x, cos)
