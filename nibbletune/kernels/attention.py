"""Attention inside a pack, plugged in through transformers' AttentionInterface.

The model asks for its masks as usual and gets a `Layout`, which keeps the model's own rule (causal, sliding or
chunked) and applies it to the tokens' positions in their examples. Each block of queries is then computed against
only the keys that it can see, so the cost is linear in the number of examples.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from nibbletune.data.packing import Batch
from nibbletune.devices.copies import on_device_of

IMPLEMENTATION = "nibbletune_packed"
# Short examples share a call up to this size. Splitting it to skip masked scores saves 2% at best, and takes memory.
BLOCK_TOKENS = 192
_ALIGNMENT = 16  # Of a mask's rows.
_SINK_WIDTH = 8  # Kernels want heads whose size divides by it.


class Scoring(NamedTuple):
    """How a layer turns queries and keys into scores."""

    scale: float | None
    cap: float | None
    window: int | None  # How many tokens a query sees, its own included.


Kernel = Callable[["Layout", Tensor, Tensor, Tensor, Scoring], Tensor | None]


class RunningPack(NamedTuple):
    """The pack that the model is running on, and how to attend in it."""

    batch: Batch
    kernels: Sequence[Kernel]  # To try before attention by blocks.
    block_tokens: int


current: ContextVar[RunningPack] = ContextVar("pack")


class Blocks(NamedTuple):
    """A pack's queries cut into blocks, each with the keys that it can see."""

    query_sizes: list[int]
    key_sizes: list[int]
    key_index: Tensor | None  # None when no block sees outside itself.
    masks: list[Tensor | None]  # None is plain causal.


class BlockSizes(NamedTuple):
    """What the memory of attention by blocks grows with."""

    gathered_keys: int = 0  # A shared prefix counts once for each block that sees it.
    masked_pairs: int = 0  # Of a query and a key, in all the blocks that need a mask.
    most_pairs: int = 0  # In one block.


@dataclass
class Layout:
    """Which tokens of a pack see which. The model passes it to its layers in place of a mask.

    Query q sees key k if k <= q < reach[k], and the rule, if there is one, allows it. In Gemma, the rule also
    lets a picture's tokens see its later ones.
    """

    reach: np.ndarray
    positions: np.ndarray
    starts: tuple[int, ...]
    rule: Callable[..., Tensor] | None = None  # Set when a window hides some token from a later one of its example.
    rule_size: int | None = None  # Of that window or chunk.
    kernels: Sequence[Kernel] = ()
    looks_ahead: bool = False
    block_tokens: int = BLOCK_TOKENS
    _prepared: dict[Any, Any] = field(default_factory=dict, init=False)

    def prepared(self, prepare: Callable[..., Any], like: Tensor, *arguments: Any) -> Any:
        """The result of `prepare`, cached, so that index tensors and masks are made once a pack, not once a layer."""
        key = (prepare, like.device, *arguments)
        if key not in self._prepared:
            self._prepared[key] = prepare(self, like, *arguments)
        return self._prepared[key]

    def __getitem__(self, index: tuple[slice, ...]) -> "Layout":
        """Gemma 4 cuts its mask to the queries that get logits, which here are all."""
        if any(cut.start or cut.stop for cut in index):
            raise NotImplementedError("the model cuts its attention mask")
        return self

    def visible_from(self, start: int, end: int) -> np.ndarray:
        """The tokens that some query in start..end can see."""
        return np.flatnonzero(self.reach[:end] > start)

    def block_spans(self) -> list[tuple[int, int]]:
        return block_spans(self.starts, len(self.reach), self.block_tokens)

    def is_one_example(self, start: int, end: int, keys: int) -> bool:
        """Whether a block with so many keys is plain causal, windows aside."""
        return keys == end - start and self.reach[start:end].min() >= end


def block_spans(starts: Sequence[int], size: int, block_tokens: int = BLOCK_TOKENS) -> list[tuple[int, int]]:
    """Where each block of queries starts and ends. It holds whole examples, which begin at `starts`."""
    edges = [starts[0]]
    for start, end in zip(starts[1:], [*starts[2:], size], strict=False):
        if end - edges[-1] > block_tokens:
            edges.append(start)
    return list(zip(edges, [*edges[1:], size], strict=True))


def block_sizes(batch: Batch, window: int | None) -> BlockSizes:
    assert batch.reach is not None and batch.positions is not None
    layout = Layout(batch.reach, batch.positions, batch.starts)
    is_windowed = window is not None and batch.positions.max() >= window
    all_keys = masked_pairs = most_pairs = 0
    for start, end in layout.block_spans():
        keys = len(layout.visible_from(start, end))
        pairs = (end - start) * keys
        all_keys += keys
        most_pairs = max(most_pairs, pairs)
        if is_windowed:
            masked_pairs += pairs
        if not layout.is_one_example(start, end, keys):  # Layers with no window have a mask of their own.
            masked_pairs += pairs
    gathered_keys = all_keys if all_keys > len(batch.reach) else 0
    return BlockSizes(gathered_keys, masked_pairs, most_pairs)


def repeats_keys(query: Tensor) -> bool:
    """Whether each head needs its own copy of the keys that it shares. CUDA's kernel for masks does."""
    return query.is_cuda


def _layout(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> Layout:
    """What the model gets when it asks for a mask. `local_size` is that of its window or chunk."""
    batch, kernels, block_tokens = current.get()
    assert batch.reach is not None and batch.positions is not None
    causal = Layout(batch.reach, batch.positions, batch.starts, block_tokens=block_tokens)
    adds_to_mask = kwargs.get("use_vmap")
    if (batch.input_ids < 0).any() and (adds_to_mask or _looks_ahead(mask_function, batch, kwargs["device"])):
        return replace(causal, rule=mask_function, rule_size=local_size, looks_ahead=True)
    if adds_to_mask:
        raise NotImplementedError("the model adds to its attention mask")
    if local_size is None or batch.positions.max() < local_size:
        return replace(causal, kernels=kernels)
    return replace(causal, rule=mask_function, rule_size=local_size, kernels=kernels)


def _looks_ahead(rule: Callable[..., Tensor], batch: Batch, device: torch.device) -> bool:
    places = torch.arange(batch.input_ids.size, device=device)
    return bool(rule(0, 0, places[:-1], places[1:]).any())


def _blocks(layout: Layout, like: Tensor) -> Blocks:
    spans = layout.block_spans()
    keys_by_block = [layout.visible_from(start, end) for start, end in spans]
    masks = [block_mask(layout, *span, keys, like) for span, keys in zip(spans, keys_by_block, strict=True)]
    all_keys = np.concatenate(keys_by_block)
    return Blocks(
        query_sizes=[end - start for start, end in spans],
        key_sizes=[len(keys) for keys in keys_by_block],
        key_index=on_device_of(like, all_keys) if len(all_keys) > len(layout.reach) else None,
        masks=masks,
    )


def block_mask(layout: Layout, start: int, end: int, keys: np.ndarray, like: Tensor) -> Tensor | None:
    """The mask of the queries in start..end against these keys. None if it is plain causal."""
    if layout.is_one_example(start, end, len(keys)) and layout.rule is None:
        return None
    queries = np.arange(start, end)[:, None]
    visible = on_device_of(like, (keys <= queries) & (queries < layout.reach[keys]))
    if layout.rule:
        query_positions = on_device_of(like, layout.positions[queries])
        key_positions = on_device_of(like, layout.positions[keys])
        visible &= layout.rule(0, 0, query_positions, key_positions)  # A rule also takes the row and the head.
        if layout.looks_ahead:  # A picture lies in one piece, and the rule knows it by its place in the pack.
            query_places = on_device_of(like, queries)
            key_places = on_device_of(like, keys)
            visible |= (key_places > query_places) & layout.rule(0, 0, query_places, key_places)
    return additive_mask(visible, like)


def additive_mask(visible: Tensor, like: Tensor) -> Tensor:
    """A mask to add to the scores. Unless its rows are aligned, CUDA's kernel pads a copy of it in every layer."""
    queries, keys = visible.shape
    padding = -keys % _ALIGNMENT
    mask = like.new_full((queries, keys + padding), -torch.inf)
    return mask[:, :keys].masked_fill_(visible, 0.0)


def _by_blocks(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dropout: float, sinks: Tensor | None
) -> Tensor:
    """Attention a block at a time, which serves every device and every kind of scoring."""
    blocks: Blocks = layout.prepared(_blocks, query)
    key, value = for_each_head(query, key, value, scoring)
    if blocks.key_index is not None:
        key, value = (x.transpose(1, 2).index_select(1, blocks.key_index).transpose(1, 2) for x in (key, value))
    # `split` has one backward step for all blocks. Slicing would make a gradient of the whole pack for each.
    pieces = query.split(blocks.query_sizes, 2), key.split(blocks.key_sizes, 2), value.split(blocks.key_sizes, 2)
    outputs = [
        one_block(q, k, v, mask, scoring, dropout, sinks) for q, k, v, mask in zip(*pieces, blocks.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def for_each_head(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The keys and values as `one_block` needs them: repeated for each query head, unless its kernel shares them."""
    if not repeats_keys(query) and not scoring.cap:
        return key, value
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def one_block(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring, dropout: float, sinks: Tensor | None
) -> Tensor:
    """One block's attention, with its tokens before its heads. With no mask, it is plain causal."""
    scale = scoring.scale or q.shape[-1] ** -0.5
    if scoring.cap:  # Saved, the scores would take memory quadratic in the length, in every layer.
        output = checkpoint(_capped, q, k, v, mask, scale, scoring.cap, dropout, use_reentrant=False)
    elif sinks is not None:
        output = _with_sinks(q, k, v, mask, scale, sinks, dropout)
    else:
        output = _sdpa(q, k, v, mask, scale, dropout)
    return output.transpose(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=True)


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float, dropout: float) -> Tensor:
    scores = (q @ k.mT * (scale / cap)).tanh() * cap
    scores = scores + (_causal_mask(scores) if mask is None else mask)
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), dropout) @ v


def _causal_mask(scores: Tensor) -> Tensor:
    return torch.full_like(scores[0, 0], -torch.inf).triu(1)


def _with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sinks: Tensor, dropout: float
) -> Tensor:
    """Attention with a sink, which is one more key, with no value.

    Its score comes from dimensions of its own, so fused kernels still serve. It stands first, with an idle query,
    which keeps a causal block causal.
    """
    scores = (sinks / scale / _SINK_WIDTH).to(q.dtype).view(1, -1, 1, 1).expand(*q.shape[:-1], _SINK_WIDTH)
    q = F.pad(torch.cat([q, scores], dim=-1), (0, 0, 1, 0))
    k, v = (F.pad(x, (0, _SINK_WIDTH, 1, 0)) for x in (k, v))
    k[:, :, 0, -_SINK_WIDTH:] = 1
    if mask is not None:
        mask = F.pad(mask, (1, 0, 1, 0))
    output = _sdpa(q, k, v, mask, scale, dropout)
    return output[:, :, 1:, :-_SINK_WIDTH]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """What the model calls for attention: the first kernel that serves, or else attention by blocks."""
    if not isinstance(attention_mask, Layout):
        if kwargs.get("indices") is None:
            raise NotImplementedError("the model builds its own attention mask")
        # Indexed attention, which runs on padded rows as a mixer, with the mask that it has chosen.
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling)

    layout = attention_mask
    sinks = kwargs.get("s_aux")
    scoring = Scoring(scaling, softcap, layout.rule_size)
    if kwargs.get("position_bias") is not None or (sinks is not None and softcap):
        raise NotImplementedError("the model adds a bias to its attention scores")
    query = query.to(value.dtype)
    key = key.to(value.dtype)

    # The kernels know one rule, the sliding window, and a layer that has one says so.
    if not dropout and sinks is None and layout.rule_size in (None, kwargs.get("sliding_window")):
        for kernel in layout.kernels:
            output = kernel(layout, query, key, value, scoring)
            if output is not None:
                return output, None
    return _by_blocks(layout, query, key, value, scoring, dropout, sinks), None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _layout)
