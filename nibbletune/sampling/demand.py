"""The memory that the sampler's own loop takes for some requests. It needs no weights."""

import torch

from nibbletune.memory.kv_cache import SAMPLED_ROWS_AT_ONCE, Footprint, reading_bytes
from nibbletune.model.adapted import AdaptedModel
from nibbletune.sampling import spans
from nibbletune.sampling.requests import PROMPT_TOKENS_AT_ONCE, Capacity, Request


class CacheDemand:
    """The most that one cache holds while it completes these requests. Every slot is as long as the longest row."""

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


def bytes_at_full_speed(model: AdaptedModel, requests: list[Request], device: torch.device) -> int:
    """For their keys and values and for reading their prompts, in a run that has memory to spare."""
    if not requests:
        return 0
    dtype = model.precision.dtype
    footprint = Footprint.expected(model.anatomy, dtype)
    slots = min(len(requests), SAMPLED_ROWS_AT_ONCE[device.type])
    lengths = [len(request.ids) for request in requests]
    piece = min(sum(lengths), PROMPT_TOKENS_AT_ONCE[device.type])
    return CacheDemand(requests).bytes(slots, footprint) + reading_bytes(model.anatomy, dtype, piece, max(lengths))
