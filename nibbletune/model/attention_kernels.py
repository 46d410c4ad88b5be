"""A whole pack's attention in one call, for GPUs: FlashAttention if it is installed, else flex attention."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nibbletune.model.attention import Layout


def bucket(tokens: int) -> int:
    """Flex attention compiles once for each length. The padding is masked out in whole blocks, and costs little."""
    return max(512, 1 << (tokens - 1).bit_length())


def flex(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scale: float | None, cap: float | None) -> Tensor:
    tokens = query.shape[2]
    padded = [F.pad(x, (0, 0, 0, bucket(tokens) - tokens)).contiguous() for x in (query, key, value)]
    score_mod = (lambda score, batch, head, q, k: (score / cap).tanh() * cap) if cap else None
    attend = _compiled(flex_attention, query.is_cuda)
    # Buckets, with and without gradients and windows, outnumber the eight compilations that torch allows by default.
    with torch._dynamo.config.patch(recompile_limit=64):
        output = attend(*padded, score_mod, layout.prepared(_block_mask, query), scale, enable_gqa=True)
    return output[:, :, :tokens].transpose(1, 2).contiguous()


def flash(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, scale: float | None, cap: float | None
) -> Tensor | None:
    """Each example's own queries against its whole path of keys; the kernel aligns a causal mask at the end."""
    from flash_attn import flash_attn_varlen_func

    if layout.rule:  # The kernel cannot apply the model's own rule.
        return None
    key_index, *lengths = layout.prepared(_sequences, query)
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    key, value = key.index_select(0, key_index), value.index_select(0, key_index)
    return flash_attn_varlen_func(query, key, value, *lengths, softmax_scale=scale, causal=True, softcap=cap or 0.0)[
        None
    ]


@functools.cache
def _compiled(function: Callable[..., Any], on_gpu: bool) -> Callable[..., Any]:
    """Uncompiled, both flex attention and its mask take memory quadratic in the pack."""
    return torch.compile(function, dynamic=False, disable=not on_gpu)


def _block_mask(layout: Layout, like: Tensor) -> Any:
    tokens, rule = len(layout.reach), layout.rule
    size = bucket(tokens)
    padded = np.concatenate([layout.reach, np.arange(tokens, size) + 1]), np.pad(layout.positions, (0, size - tokens))
    reach, positions = (torch.from_numpy(x).to(like.device, non_blocking=True) for x in padded)

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_path = (k <= q) & (q < reach[k])
        return in_path & rule(batch, head, positions[q], positions[k]) if rule else in_path

    return _compiled(create_block_mask, like.is_cuda)(visible, None, None, size, size, device=like.device)


def _sequences(layout: Layout, like: Tensor) -> tuple[Tensor, Tensor, Tensor, int, int]:
    query_edges = np.array([*layout.starts, len(layout.reach)])
    keys = [layout.visible_from(start, end) for start, end in itertools.pairwise(query_edges)]
    key_edges = np.cumsum([0, *map(len, keys)])
    index, queries, paths = (
        torch.from_numpy(x).int().to(like.device, non_blocking=True)
        for x in (np.concatenate(keys), query_edges, key_edges)
    )
    return index, queries, paths, int(np.diff(query_edges).max()), max(map(len, keys))
