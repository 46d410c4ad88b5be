"""The keys and values of generation: their size, and a cache in host memory for those that the GPU cannot hold."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from nibbletune.base.source import ModelSource
from nibbletune.devices import allocator
from nibbletune.kernels import tiles


class GenerationBytes(NamedTuple):
    cache: int
    working: int  # One layer's, while it reads a piece of a prompt.

    @classmethod
    def of(cls, source: ModelSource, rows: int, length: int, dtype: torch.dtype) -> "GenerationBytes":
        anatomy, tokens, config = source.anatomy, rows * length, source.text_config
        hidden, layers, piece = anatomy.hidden_size, len(anatomy.layers), min(tokens, tiles.TILE_TOKENS["cuda"])
        held = [
            min(tokens, rows * config.sliding_window + piece) if kind == "sliding_attention" else tokens
            for kind in getattr(config, "layer_types", None) or ["full_attention"]
        ]
        cached = sum(outputs for name, (outputs, _) in anatomy.linears.items() if re.search(r"\b[kv]_proj", name))
        cached = cached or 2 * hidden * layers  # At most.
        projected = sum(outputs for outputs, _ in anatomy.linears.values())
        projected += anatomy.active_experts * sum(stack.outputs for stack in anatomy.stacks.values())
        # The layer's cache is copied as it grows and again for all heads, and the piece has a mask.
        working = tokens * (2 * cached // layers + 2 * hidden + 2 * piece) + 2 * piece * projected // layers
        return cls(sum(held) // len(held) * cached * dtype.itemsize, working * dtype.itemsize)

    def needs_host(self, device: torch.device) -> bool:
        """And the host has room. If not, running out of memory is better than being killed."""
        room = (allocator.available(device, 1) - torch.cuda.memory_allocated(device)) * allocator.USABLE_SHARE
        return sum(self) > room and self.cache < allocator.available(torch.device("cpu"), 1)


class HostCache(DynamicCache):
    """Unlike transformers' own offloading, it copies on the stream that computes, where nothing can race."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        DynamicLayer.prefetch(self.layers[layer])
        whole = super().update(keys, values, layer, *args, **kwargs)
        DynamicLayer.offload(self.layers[layer])
        return whole
