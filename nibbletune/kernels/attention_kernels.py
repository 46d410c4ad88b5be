"""A whole pack's attention in one call, for GPUs. A kernel returns None where it does not serve."""

import functools
import inspect
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from nibbletune.devices import fusion
from nibbletune.devices.copies import on_device_of
from nibbletune.kernels.attention import Layout, Scoring

# torch 2.11 has no such argument, and shares keys among heads unasked.
_VARLEN_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _VARLEN_TAKES_GQA else {}
_FLEX_TILE = 128
_USUAL_HEAD_SIZE = 128
_LARGE_SHARED_MEMORY = 160 << 10  # Flex attention's tiles need this much for wider heads.


class _Paths(NamedTuple):
    """A pack for FlashAttention. An example's path is all the keys that it sees: any shared prefix, and its own."""

    key_index: Tensor | None  # None when no prefix is shared.
    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int


class _Tiles(NamedTuple):
    """A pack for flex attention, padded to whole tiles."""

    reach: Tensor
    positions: Tensor
    earliest: Tensor  # The first position that each query's window lets it see.
    by_query: tuple[Tensor, Tensor]  # For each tile of queries, how many tiles of keys it needs, and which.
    by_key: tuple[Tensor, Tensor]


def varlen(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor | None:
    """torch's FlashAttention: each example's own queries against its whole path of keys, aligned at their ends."""
    if scoring.cap or not _has_flash_kernel(query, key, value):
        return None
    key_index, *lengths = layout.prepared(_paths, query)
    tokens_behind = scoring.window - 1 if scoring.window else -1  # -1 is all of them.
    window = (tokens_behind, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if key_index is not None:  # A shared key's gradient is a sum over many examples, and needs float32.
            k, v = (x.float().index_select(0, key_index).to(q.dtype) for x in (k, v))
        return varlen_attn(q, k, v, *lengths, scale=scoring.scale, window_size=window, **_GROUPED_HEADS)

    by_token = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    if key_index is None:
        return attend(*by_token)[None]
    # Saving the gathered keys would keep a shared prefix once for each example, in every layer.
    return checkpoint(attend, *by_token, use_reentrant=False, preserve_rng_state=False)[None]


def flex(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor | None:
    """Flex attention, only for capped scores, which no other fused kernel computes. It takes the longest to compile."""
    if not scoring.cap or not _suits_flex(query):
        return None
    tokens = query.shape[2]
    tiles = layout.prepared(_tiles, query, scoring.window)
    padded = [F.pad(x, (0, 0, 0, len(tiles.reach) - tokens)).contiguous() for x in (query, key, value)]
    for tensor in padded:
        torch._dynamo.maybe_mark_dynamic(tensor, 2)
    fusion.allow_many_variants()
    output = _compiled_flex()(*padded, tiles, scoring.scale, scoring.cap)
    return output[:, :, :tokens].transpose(1, 2).contiguous()


def capped_attention(query: Tensor, key: Tensor, value: Tensor, tiles: _Tiles, scale: float | None, cap: float) -> Any:
    """The function that is compiled for flex attention.

    The mask is put together in here, where its length is a symbol. From outside, each length would compile anew.
    """

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < tiles.reach[k]) & (tiles.positions[k] >= tiles.earliest[q])

    lengths = (query.shape[2], key.shape[2])
    tile_shape = (_FLEX_TILE, _FLEX_TILE)
    # Each None stands for a list of tiles that need no mask.
    mask = BlockMask(lengths, *tiles.by_query, None, None, *tiles.by_key, None, None, tile_shape, visible)
    return flex_attention(query, key, value, lambda score, *_: (score / cap).tanh() * cap, mask, scale, enable_gqa=True)


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch knows which cards, types and head sizes it has one for."""
    return torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
    )


def _suits_flex(query: Tensor) -> bool:
    card: Any = torch.cuda.get_device_properties(query.device)
    is_ampere_or_later = card.major >= 8  # On older cards it uses no tensor cores, and compiles for minutes.
    fits = query.shape[-1] <= _USUAL_HEAD_SIZE or card.shared_memory_per_block_optin >= _LARGE_SHARED_MEMORY
    return is_ampere_or_later and query.dtype != torch.float32 and fits


@functools.cache
def _compiled_flex() -> fusion.Function:
    return torch.compile(capped_attention, dynamic=False, fullgraph=True)


def _paths(layout: Layout, like: Tensor) -> _Paths:
    query_edges = np.array([*layout.starts, len(layout.reach)])
    keys = [layout.visible_from(start, end) for start, end in itertools.pairwise(query_edges)]
    key_edges = np.cumsum([0, *map(len, keys)])
    shares_a_prefix = key_edges[-1] > query_edges[-1]
    return _Paths(
        key_index=_int32(np.concatenate(keys), like) if shares_a_prefix else None,
        query_edges=_int32(query_edges, like),
        key_edges=_int32(key_edges, like),
        most_queries=int(np.diff(query_edges).max()),
        most_keys=max(map(len, keys)),
    )


def _tiles(layout: Layout, like: Tensor, window: int | None) -> _Tiles:
    tokens = len(layout.reach)
    size = max(2, math.ceil(tokens / _FLEX_TILE)) * _FLEX_TILE  # A single tile would be compiled apart.
    reach = np.concatenate([layout.reach, np.arange(tokens, size) + 1])  # Padding sees only itself.
    positions = np.pad(layout.positions, (0, size - tokens))
    earliest = positions - window + 1 if window else np.zeros_like(positions)
    tile_reach = reach.reshape(-1, _FLEX_TILE).max(1)
    tile_starts = np.arange(0, size, _FLEX_TILE)
    needed = np.tril(tile_reach > tile_starts[:, None])  # (tiles of queries, tiles of keys)

    def dynamic(array: np.ndarray, *dimensions: int) -> Tensor:
        tensor = _int32(array, like)
        torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))
        return tensor

    def listed(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        counts = rows.sum(1)
        needed_first = np.argsort(~rows, kind="stable")
        return dynamic(counts[None, None], 2), dynamic(needed_first[None, None], 2, 3)

    return _Tiles(dynamic(reach, 0), dynamic(positions, 0), dynamic(earliest, 0), listed(needed), listed(needed.T))


def _int32(array: np.ndarray, like: Tensor) -> Tensor:
    return on_device_of(like, np.ascontiguousarray(array, np.int32))
