"""A token-wise module over pieces of a long pass, so that nothing as wide as an MLP is held for all its tokens.

Only the input is saved. The backward pass runs each tile again, which a recomputed layer would have done anyway.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TILE_TOKENS = {"cpu": 3072, "cuda": 5120}  # At most. A pass of the usual size, with a shared prompt, stays whole.

# The module that is running a tile again. Its own output is never read, and it may leave that unfinished.
repeating: ContextVar[nn.Module | None] = ContextVar("repeating", default=None)


class TokenWise(NamedTuple):
    module: nn.Module
    forward: Callable[..., Any]
    dtype: torch.dtype
    autocast: Callable[[], AbstractContextManager[Any]]


def count(tokens: int, tile_tokens: int) -> int:
    return max(1, math.ceil(tokens / tile_tokens))


def tiled(work: TokenWise, x: Tensor, tiles: int) -> Any:
    y = _Tiled.apply(x, torch.empty(0, requires_grad=True), work, tiles)
    # Recomputing a layer stops at the last tensor that it saves, which spares it all of this.
    with torch.no_grad():
        for tile, place in zip(x.tensor_split(tiles, -2), y.detach().tensor_split(tiles, -2), strict=True):
            place.copy_(_first(output := work.forward(tile)))
    return y if isinstance(output, Tensor) else (y, *[None] * (len(output) - 1))


class _Tiled(torch.autograd.Function):
    """Returns room for the output. `anchor` makes that ask for a gradient where x does not, for the adapter's sake."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, work: TokenWise, tiles: int) -> Tensor:
        ctx.work, ctx.tiles, ctx.gpus = work, tiles, [x.device] if x.is_cuda else []
        ctx.random_states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, ctx.gpus)
        ctx.save_for_backward(x)
        return x.new_empty(x.shape, dtype=work.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        with torch.random.fork_rng(ctx.gpus):  # Dropout draws the same masks again.
            torch.set_rng_state(ctx.random_states[0])
            for gpu, state in zip(ctx.gpus, ctx.random_states[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            for tile, gradient, place in zip(*(each.tensor_split(ctx.tiles, -2) for each in (x, dy, dx)), strict=True):
                place.copy_(_backward(ctx.work, tile.detach().requires_grad_(), gradient))
        return dx, None, None, None


def _backward(work: TokenWise, tile: Tensor, gradient: Tensor) -> Any:
    token = repeating.set(work.module)
    try:
        with torch.enable_grad(), work.autocast():
            output = _first(work.forward(tile))
    finally:
        repeating.reset(token)
    output.backward(gradient)
    return tile.grad


def _first(output: Any) -> Tensor:
    """Some mixtures also return their router's scores."""
    return output if isinstance(output, Tensor) else output[0]
