"""Token ids in, token ids out: the one sampler of generate.py, evaluation, the report and objectives that sample.

It runs on the weights that training holds. A prompt's beginning that several rows share is read once and remembered
once, and a completion is the one that its request would get alone.
"""

from functools import partial
from typing import NamedTuple

import torch

from nibbletune.kernels.patching import forwards_replaced
from nibbletune.memory.kv_cache import Footprint, reading_bytes
from nibbletune.model.adapted import AdaptedModel
from nibbletune.sampling import cpu_layers, cpu_products, linears, passes
from nibbletune.sampling.batching import ContinuousBatch
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.demand import CacheDemand
from nibbletune.sampling.drafts import Draft
from nibbletune.sampling.padded import PaddedBatches
from nibbletune.sampling.requests import Capacity, Completion, OnCompletion, Request, SamplingSettings
from nibbletune.sampling.spans import Span
from nibbletune.vision.sight import Sight

_SHARE_FOR_READING = 1 / 2  # Of the spare memory.
_SMALLEST_PIECE = 32  # Tokens of prompts, read at once.


class OwnLoop(NamedTuple):
    """How our own loop runs one model. `engine/sampler_check.py` finds that out."""

    replays: bool  # Whether its steps are CUDA graphs.
    footprint: Footprint = Footprint(0, 0)


class Sampler:
    """Completes prompts with our own loop, or through transformers if `own_loop` is None."""

    def __init__(
        self, model: AdaptedModel, device: torch.device, own_loop: OwnLoop | None, sight: Sight | None = None
    ) -> None:
        self.model = model
        self.device = device
        self.own_loop = own_loop
        self.sight = sight
        self.footprint = Footprint(0, 0)  # That of the last cache.

    def generate(
        self,
        requests: list[Request],
        settings: SamplingSettings,
        capacity: Capacity,
        on_completion: OnCompletion = lambda index, completion: None,
    ) -> list[Completion]:
        """A completion for each request. They begin in about this order, and `on_completion` gets each as it ends."""
        context_length = self.model.source.context_length
        drafts = [Draft(index, request.within(context_length)) for index, request in enumerate(requests)]
        ours = [draft for draft in drafts if self._suits_own_loop(draft, capacity)]
        if ours:
            self._complete_in_own_loop(ours, settings, self._with_room_to_read(ours, capacity), on_completion)
        others = [draft for draft in drafts if not draft.completion]
        PaddedBatches(self.model, self.device, capacity, self.sight).complete(others, settings, on_completion)
        return [draft.completion for draft in drafts if draft.completion]

    def _suits_own_loop(self, draft: Draft, capacity: Capacity) -> bool:
        if not self.own_loop:
            return False
        if self.sight and self.sight.looks_both_ways and draft.request.has_pictures:  # Our passes are causal.
            return False
        length = draft.length + draft.request.max_new_tokens
        per_token, per_row = self.own_loop.footprint
        if length * per_token + per_row > capacity.spare_bytes:
            return False  # transformers' cache drops what has left a window, and can be in host memory.
        return length <= (self.model.source.unscaled_length or length)  # Rescaling would move other rows' positions.

    def _with_room_to_read(self, drafts: list[Draft], capacity: Capacity) -> Capacity:
        """Set aside the memory in which prompts are read. Where that is short, they are read in smaller pieces."""
        lengths = [draft.length for draft in drafts]
        bytes_to_read = partial(reading_bytes, self.model.anatomy, self.model.precision.dtype, context=max(lengths))
        piece = min(capacity.prompt_tokens, sum(lengths))
        while piece > _SMALLEST_PIECE and bytes_to_read(piece) > _SHARE_FOR_READING * capacity.spare_bytes:
            piece = max(_SMALLEST_PIECE, piece // 2)
        return capacity._replace(prompt_tokens=piece, spare_bytes=capacity.spare_bytes - bytes_to_read(piece))

    def _complete_in_own_loop(
        self, drafts: list[Draft], settings: SamplingSettings, capacity: Capacity, on_completion: OnCompletion
    ) -> None:
        assert self.own_loop
        model = self.model
        replays = self.own_loop.replays
        demand = CacheDemand([draft.request for draft in drafts])
        rows = dict(zip(drafts, demand.own_spans, strict=True))
        slots = demand.slots_within(capacity, self.own_loop.footprint)
        cache_bytes = demand.bytes(slots, self.own_loop.footprint)
        room = min(capacity.copy_bytes, capacity.spare_bytes - cache_bytes)
        mixers = [model.module.get_submodule(name) for name in model.anatomy.mixers]
        forwards = linears.forwards(model, self.device, slots, room)
        if cpu_products.are_available(model.precision.dtype, self.device):
            forwards |= cpu_layers.forwards([module for module in model.text_modules() if module not in mixers])

        def complete_in_a_new_cache(rows: dict[Draft, Span]) -> None:
            cache = Cache(slots, demand.longest_row, self.device)
            batch = ContinuousBatch(model.module, cache, self.device, capacity.prompt_tokens, replays, self.sight)
            batch.complete(rows, settings, on_completion)
            self.footprint = cache.footprint()

        with passes.plugged_into(model.module, mixers), forwards_replaced(forwards):
            if cache_bytes <= capacity.spare_bytes:
                complete_in_a_new_cache(rows)
            else:  # Not even one slot leaves room to read the next prompt.
                for draft, own in rows.items():
                    complete_in_a_new_cache({draft: own})
