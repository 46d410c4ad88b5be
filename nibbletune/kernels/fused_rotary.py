"""Llama's kind of rotary embedding as one step each way. Its gradient is the rotation by the opposite angle.

transformers has no hook for it. So an attention module gets a copy of its own `forward`, in which the name
`apply_rotary_pos_emb` means ours. Its class and all else that it does stay as they are.
"""

import functools
import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibbletune.devices.fusion import Function, Fuse, eager

_NAME = "apply_rotary_pos_emb"


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Turn each pair (x[i], x[i + half]) of a head. The end of a head that is wider than `cos` stays as it is."""
    half = cos.shape[-1] // 2
    rest = x.shape[-1] - cos.shape[-1]
    y = x * (F.pad(cos, (0, rest), value=1) if rest else cos)
    sin = sin[..., :half]
    y[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-direction)
    y[..., half : 2 * half].addcmul_(x[..., :half], sin, value=direction)
    return y


class _Rotation(torch.autograd.Function):
    """The autograd step, on a pack with its tokens first, which is how they lie in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, fuse: Fuse) -> Tensor:
        ctx.fuse = fuse
        ctx.save_for_backward(cos, sin)
        return fuse(rotate)(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.fuse(rotate)(dy, *ctx.saved_tensors, -1), None, None, None


def _rotate_pack(fuse: Fuse, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    cos, sin = (table.view(query.shape[2], 1, 1, -1) for table in (cos, sin))
    return [_Rotation.apply(x.transpose(0, 2), cos, sin, fuse).transpose(0, 2) for x in (query, key)]


@functools.cache
def _is_llamas(apply: Function) -> bool:
    """Whether a function gives our result. Other families' pair other elements, or take other arguments."""
    heads = torch.arange(24.0).view(1, 1, 3, 8)
    angles = torch.arange(12.0).view(1, 3, 4).repeat(1, 1, 2)
    arguments = heads, heads, angles.cos(), angles.sin()
    try:
        theirs = torch.stack(apply(*arguments))
        ours = torch.stack(_rotate_pack(eager, *arguments))
        return torch.allclose(theirs, ours, atol=1e-4)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


def forwards(attention: nn.Module, fuse: Fuse) -> dict[nn.Module, Function]:
    """A module's forward for a pack, if it calls Llama's rotation."""
    return rotating_with(attention, functools.partial(_rotate_pack, fuse))


def rotating_with(attention: nn.Module, rotation: Function) -> dict[nn.Module, Function]:
    """A copy of a module's forward that calls this rotation, if the original calls Llama's."""
    original = inspect.unwrap(type(attention).forward)
    if not inspect.isfunction(original) or _NAME not in original.__code__.co_names:
        return {}
    if not _is_llamas(original.__globals__.get(_NAME)):
        return {}
    names = original.__globals__ | {_NAME: rotation}
    copy = types.FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)
    copy.__kwdefaults__ = original.__kwdefaults__
    return {attention: types.MethodType(copy, attention)}
