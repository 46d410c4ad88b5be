"""The keys and values of generation: their size, and a cache in host memory for those that the GPU cannot hold."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.source import ModelSource
from nibbletune.devices import allocator
from nibbletune.kernels import tiles
from nibbletune.memory.activations import forward_bytes_per_token

SAMPLED_ROWS_AT_ONCE = {"cpu": 32, "cuda": 128}  # In a run. With more, a decoding step takes about as much longer.


class Footprint(NamedTuple):
    """The bytes that a model's cache takes."""

    per_token: int
    per_row: int  # The recurrent layers' states.

    @classmethod
    def expected(cls, anatomy: Anatomy, dtype: torch.dtype) -> "Footprint":
        """From the model's shapes, for a plan. The sampler measures its own."""
        per_row = sum(_state_bytes(anatomy, mixer, dtype) for mixer in anatomy.mixers)
        return cls(numbers_per_token(anatomy) * dtype.itemsize, per_row)


def _state_bytes(anatomy: Anatomy, mixer: str, dtype: torch.dtype) -> int:
    """One row's. A convolution keeps an input for each of its weights, and a recurrence a state for each channel."""
    shapes = (shape for name, shape in anatomy.shapes.items() if name.startswith(f"{mixer}."))
    in_convolutions = sum(shape.numel() for shape in shapes if len(shape) == 3)
    in_recurrence = anatomy.channels_of(mixer) * anatomy.state_size if anatomy.is_recurrent(mixer) else 0
    return in_convolutions * dtype.itemsize + in_recurrence * torch.float32.itemsize


def numbers_per_token(anatomy: Anatomy) -> int:
    """In the keys and values of all layers."""
    numbers = sum(outputs for name, (outputs, _) in anatomy.linears.items() if re.search(r"\b[kv]_proj", name))
    return numbers or 2 * anatomy.hidden_size * len(anatomy.layers)  # At most, where the projections have other names.


def reading_bytes(anatomy: Anatomy, dtype: torch.dtype, piece: int, context: int) -> int:
    """What one layer holds while it reads `piece` tokens of a prompt, which see up to `context`."""
    layers = len(anatomy.layers)
    # The layer's cache is copied as it grows and again for all heads, and the piece has a mask.
    copies_and_mask = context * (2 * numbers_per_token(anatomy) // layers + 2 * anatomy.hidden_size + 2 * piece)
    return copies_and_mask * dtype.itemsize + piece * forward_bytes_per_token(anatomy, dtype)


def cache_bytes(source: ModelSource, rows: int, length: int, piece: int, dtype: torch.dtype) -> int:
    """Of transformers' cache, where it reads `piece` tokens of all the rows together at once."""
    per_token, per_row = Footprint.expected(source.anatomy, dtype)
    return _mean_cached_tokens(source.text_config, rows, rows * length, piece) * per_token + rows * per_row


class GenerationBytes(NamedTuple):
    """The memory that generation needs for its tokens."""

    cache: int  # The keys, values and recurrent states of all layers.
    working: int  # What one layer holds while it reads a piece of a prompt.

    @classmethod
    def of(cls, source: ModelSource, rows: int, length: int, dtype: torch.dtype) -> "GenerationBytes":
        tokens = rows * length
        piece = min(tokens, tiles.TILE_TOKENS["cuda"])
        cache = cache_bytes(source, rows, length, piece, dtype)
        return cls(cache, reading_bytes(source.anatomy, dtype, piece, tokens))

    def needs_host(self, device: torch.device) -> bool:
        """Whether the GPU lacks room for the cache, and the host has it.

        Where the host lacks it too, running out of memory is better than being killed.
        """
        room = (allocator.available(device, 1) - torch.cuda.memory_allocated(device)) * allocator.USABLE_SHARE
        return self.cache + self.working > room and self.cache < allocator.available(torch.device("cpu"), 1)


def _mean_cached_tokens(config: Any, rows: int, tokens: int, piece: int) -> int:
    """How many tokens a layer caches, as a mean. One with a sliding window keeps only that and the piece it reads."""
    layer_types = getattr(config, "layer_types", None) or ["full_attention"]
    by_layer = [
        min(tokens, rows * config.sliding_window + piece) if layer_type == "sliding_attention" else tokens
        for layer_type in layer_types
    ]
    return sum(by_layer) // len(by_layer)


class HostCache(DynamicCache):
    """Keys and values that wait in host memory while their layer is not running.

    Unlike transformers' own offloading, it copies on the stream that computes, where nothing can race.
    """

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        DynamicLayer.prefetch(self.layers[layer])
        keys_and_values = super().update(keys, values, layer, *args, **kwargs)
        DynamicLayer.offload(self.layers[layer])
        return keys_and_values
