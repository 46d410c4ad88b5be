"""A token-wise module over tiles of a long micro-batch, so that nothing as wide as an MLP is held for all its tokens.

Only the input is saved. The backward pass runs each tile again, which a recomputed layer would have done anyway.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nibbletune.kernels.outputs import in_form_of, main_output

# At most. A micro-batch of the usual size, with a shared prompt, stays whole.
TILE_TOKENS = {"cpu": 3072, "cuda": 5120}

# The module that is running a tile again. Its own output is never read, and it may leave that unfinished.
repeating: ContextVar[nn.Module | None] = ContextVar("repeating", default=None)


class TokenWise(NamedTuple):
    """A module that treats every token alone, and how to run it."""

    module: nn.Module
    forward: Callable[..., Any]
    dtype: torch.dtype
    autocast: Callable[[], AbstractContextManager[Any]]


def count(tokens: int, tile_tokens: int) -> int:
    return max(1, math.ceil(tokens / tile_tokens))


def tiled(work: TokenWise, x: Tensor, tiles: int) -> Any:
    """The module's output, computed in so many tiles."""
    y = _Tiled.apply(x, torch.empty(0, requires_grad=True), work, tiles)
    # Recomputing a layer stops at the last tensor that it saves, which spares it all of this.
    with torch.no_grad():
        for x_tile, y_tile in zip(x.tensor_split(tiles, -2), y.detach().tensor_split(tiles, -2), strict=True):
            output = work.forward(x_tile)
            y_tile.copy_(main_output(output))
    return in_form_of(output, y)


class _Tiled(torch.autograd.Function):
    """Returns room for the output. `anchor` makes that ask for a gradient where x does not, for the adapter's sake."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, work: TokenWise, tiles: int) -> Tensor:
        ctx.work = work
        ctx.tiles = tiles
        ctx.gpus = [x.device] if x.is_cuda else []
        ctx.cpu_rng_state = torch.get_rng_state()
        ctx.gpu_rng_states = [torch.cuda.get_rng_state(gpu) for gpu in ctx.gpus]
        ctx.save_for_backward(x)
        return x.new_empty(x.shape, dtype=work.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        with torch.random.fork_rng(ctx.gpus):  # Dropout draws the same masks again.
            torch.set_rng_state(ctx.cpu_rng_state)
            for gpu, state in zip(ctx.gpus, ctx.gpu_rng_states, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            in_tiles = [tensor.tensor_split(ctx.tiles, -2) for tensor in (x, dy, dx)]
            for x_tile, dy_tile, dx_tile in zip(*in_tiles, strict=True):
                dx_tile.copy_(_backward(ctx.work, x_tile.detach().requires_grad_(), dy_tile))
        return dx, None, None, None


def _backward(work: TokenWise, tile: Tensor, gradient: Tensor) -> Any:
    """Run one tile again, and return the gradient at its input."""
    token = repeating.set(work.module)
    try:
        with torch.enable_grad(), work.autocast():
            output = main_output(work.forward(tile))
    finally:
        repeating.reset(token)
    output.backward(gradient)
    return tile.grad
