"""Attention on a CPU, a tile of queries at a time, each against only the keys up to its end.

torch's kernel computes nearly all the scores of a block, and then masks half of them. One autograd step serves the
whole pack, so it saves a shared prefix's keys once, and not for each block that sees them.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibbletune.kernels import attention
from nibbletune.kernels.attention import Layout, Scoring

_LONG_EXAMPLE = 1024  # In a longer one that needs no mask, the kernel skips enough by itself.
forward_with_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_TOKENS = 2  # The dimension, after the row and the heads.


class _Tile(NamedTuple):
    """Some queries of a block."""

    queries: slice  # Of the pack.
    keys: slice  # Of the block's keys.
    mask: Tensor | None  # None is plain causal.


class _Block(NamedTuple):
    """Tiles whose keys are gathered together."""

    keys: Tensor  # Their places in the pack.
    tiles: list[_Tile]


class _TiledAttention(torch.autograd.Function):
    """Its inputs have their heads before their tokens, and its output has them after."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float) -> Tensor:
        _, heads, tokens, width = query.shape
        by_token = query.new_empty(1, tokens, heads, width)
        output = by_token.transpose(1, _TOKENS)
        logsumexp = query.new_empty(1, heads, tokens, dtype=torch.float32)
        for block in blocks:
            k, v = (_gathered(x, block.keys) for x in (key, value))
            for queries, keys, mask in block.tiles:
                inputs = query[:, :, queries], k[:, :, keys], v[:, :, keys]
                results = forward_with_logsumexp(*inputs, is_causal=mask is None, attn_mask=mask, scale=scale)
                output[:, :, queries], logsumexp[:, :, queries] = results
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, by_token, logsumexp)
        return by_token

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, by_token, logsumexp = ctx.saved_tensors
        output = by_token.transpose(1, _TOKENS)
        dy = dy.transpose(1, _TOKENS)
        dquery = torch.empty_like(query)
        dkey, dvalue = (_zeros_for(x) for x in (key, value))
        for block in ctx.blocks:
            k, v = (_gathered(x, block.keys) for x in (key, value))
            dk, dv = (_zeros_for(x) for x in (k, v))
            for queries, keys, mask in block.tiles:
                inputs = query[:, :, queries], k[:, :, keys], v[:, :, keys]
                results = output[:, :, queries], logsumexp[:, :, queries]
                gradients = _backward(
                    dy[:, :, queries], *inputs, *results, 0.0, mask is None, attn_mask=mask, scale=ctx.scale
                )
                dquery[:, :, queries] = gradients[0]
                dk[:, :, keys].add_(gradients[1])
                dv[:, :, keys].add_(gradients[2])
            _tokens_first(dkey).index_add_(0, block.keys, _tokens_first(dk))
            _tokens_first(dvalue).index_add_(0, block.keys, _tokens_first(dv))
        return dquery, dkey, dvalue, None, None


def tiled(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor | None:
    """None where torch's kernel does not serve."""
    if scoring.cap or key.shape != value.shape or query.stride(-1) != 1:
        return None
    scale = scoring.scale or query.shape[-1] ** -0.5
    return _TiledAttention.apply(query, key, value, layout.prepared(_blocks, query), scale)


def _blocks(layout: Layout, like: Tensor) -> list[_Block]:
    tile_queries = layout.block_tokens // 2  # At most. In far smaller tiles, the kernel loses more than it skips.
    blocks = []
    for start, end in layout.block_spans():
        keys = layout.visible_from(start, end)
        mask = attention.block_mask(layout, start, end, keys, like)
        tiles = _tiles(start, end, len(keys), tile_queries, mask, like)
        blocks.append(_Block(torch.from_numpy(keys), list(tiles)))
    return blocks


def _tiles(
    start: int, end: int, key_count: int, tile_queries: int, mask: Tensor | None, like: Tensor
) -> Iterator[_Tile]:
    """A block's last keys are its own tokens."""
    size = end - start
    if mask is None and size > _LONG_EXAMPLE:
        yield _Tile(slice(start, end), slice(key_count), None)
        return
    if mask is None:
        mask = like.new_full((size, size), -torch.inf).triu_(1)
    count = math.ceil(size / tile_queries)
    for first, last in itertools.pairwise(size * edge // count for edge in range(count + 1)):
        keys = slice(key_count - size + last)
        yield _Tile(slice(start + first, start + last), keys, mask[first:last, keys])


def _tokens_first(x: Tensor) -> Tensor:
    """A view as (tokens, heads, width), which is how they lie in memory."""
    return x[0].transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    """The way back."""
    return x.transpose(0, 1)[None]


def _gathered(x: Tensor, tokens: Tensor) -> Tensor:
    return _heads_first(_tokens_first(x).index_select(0, tokens))


def _zeros_for(x: Tensor) -> Tensor:
    """A shared key's gradient is a sum over many tiles, and needs float32."""
    return _heads_first(torch.zeros(_tokens_first(x).shape, dtype=torch.float32))
