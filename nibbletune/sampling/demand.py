"""The memory that the sampler takes for some requests. It needs no weights."""

import heapq

import torch

from nibbletune.kernels import tiles
from nibbletune.memory.kv_cache import SAMPLED_ROWS_AT_ONCE, Footprint, GenerationBytes, cache_bytes, reading_bytes
from nibbletune.model.adapted import AdaptedModel
from nibbletune.sampling import spans
from nibbletune.sampling.requests import PROMPT_TOKENS_AT_ONCE, Capacity, Request


class CacheDemand:
    """The most that our loop's cache holds for these requests. Every slot is as long as the longest row."""

    def __init__(self, requests: list[Request]) -> None:
        self.own_spans = spans.leaves([request.ids for request in requests])
        rows = zip(self.own_spans, requests, strict=True)
        self.longest_row = max(len(own.ids) + request.max_new_tokens for own, request in rows)
        self._longest_own_prompt = max(len(own.ids) for own in self.own_spans)
        self._longest_shared = max(own.start for own in self.own_spans)
        self._all_shared = sum(len(span.ids) for span in spans.shared_by(self.own_spans))

    def bytes(self, slots: int, footprint: Footprint) -> int:
        """Rows that wait for a slot have their prompts read beside the full cache, before they move into it."""
        joining = min(slots, len(self.own_spans) - slots)
        tokens = self._tokens(slots, self.longest_row) + self._tokens(joining, self._longest_own_prompt)
        return tokens * footprint.per_token + (slots + joining) * footprint.per_row

    def slots_within(self, capacity: Capacity, footprint: Footprint) -> int:
        """How many rows to run at once, and at least one."""
        slots = min(capacity.rows, len(self.own_spans))
        while slots > 1 and self.bytes(slots, footprint) > capacity.spare_bytes:
            slots -= 1
        return slots

    def _tokens(self, rows: int, own_length: int) -> int:
        return rows * own_length + min(self._all_shared, rows * self._longest_shared)


def bytes_at_full_speed(model: AdaptedModel, requests: list[Request], device: torch.device, is_padded: bool) -> int:
    """For their keys and values and for reading their prompts, in a run that has memory to spare."""
    if not requests:
        return 0
    rows = min(len(requests), SAMPLED_ROWS_AT_ONCE[device.type])
    if is_padded:
        longest = heapq.nlargest(rows, requests, key=lambda request: len(request.ids))
        return sum(padded_bytes(model, longest, device))
    dtype = model.precision.dtype
    cache = CacheDemand(requests).bytes(rows, Footprint.expected(model.anatomy, dtype))
    lengths = [len(request.ids) for request in requests]
    piece = min(sum(lengths), PROMPT_TOKENS_AT_ONCE[device.type])
    return cache + reading_bytes(model.anatomy, dtype, piece, max(lengths))


def padded_bytes(model: AdaptedModel, batch: list[Request], device: torch.device) -> GenerationBytes:
    """What transformers' loop takes for one batch."""
    dtype = model.precision.dtype
    width = max(len(request.ids) for request in batch)
    piece = prefill_chunk_size(model, batch, device) or width
    cache = cache_bytes(model.source, len(batch), padded_length(batch), len(batch) * piece, dtype)
    return GenerationBytes(cache, working=len(batch) * reading_bytes(model.anatomy, dtype, piece, width))


def padded_length(batch: list[Request]) -> int:
    """Each row has room for the longest prompt and the longest completion."""
    return max(len(request.ids) for request in batch) + max(request.max_new_tokens for request in batch)


def prefill_chunk_size(model: AdaptedModel, batch: list[Request], device: torch.device) -> int | None:
    """The tokens of each prompt that transformers' loop reads at once. None is all."""
    width = max(len(request.ids) for request in batch)
    tile = tiles.TILE_TOKENS[device.type]
    if width <= tile or any(request.has_pictures for request in batch):
        return None
    # Some rotary scales follow a chunk's length, and some recurrent layers go on from a cache only token by token.
    is_rescaled = width > (model.source.unscaled_length or width)
    can_go_on = model.anatomy.mixers == model.anatomy.delta_nets and model.module._supports_default_dynamic_cache()
    return max(2, tile // len(batch)) if can_go_on and not is_rescaled else None
