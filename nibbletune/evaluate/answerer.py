"""The greedy completions of the model that the engine holds.

A decoding step reads every weight, however few its rows. So prompts that are due at the same time share one batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nibbletune.engine.engine import Engine
from nibbletune.sampling.demand import CacheDemand
from nibbletune.sampling.requests import Completion, Request, SamplingSettings
from nibbletune.sampling.text import Detokenizer

_LONGEST_ROW_BESIDE_GENERAL_PROMPTS = 512  # Tokens.

_Key = tuple[tuple[int, ...], int, int]


class Answerer:
    """Completes prompts on all ranks."""

    def __init__(self, engine: Engine, detokenizer: Detokenizer) -> None:
        self.engine = engine
        self.detokenizer = detokenizer
        self._ready: dict[_Key, Completion] = {}

    def complete(self, requests: Sequence[Request], label: str) -> list[Completion] | None:
        """Under a progress bar with that label. None if the memory cannot hold one of them."""
        keys = list(map(_key, requests))
        if all(key in self._ready for key in keys):
            return [self._ready[key] for key in keys]
        settings = SamplingSettings(self.detokenizer.stop_ids, self.detokenizer.has_stop_string)
        return self.engine.sample(list(requests), settings, label)

    @contextmanager
    def in_advance(self, held_out: list[Request], general: list[Request]) -> Iterator[None]:
        """Complete these now, for the calls of `complete` in this block. The model must not change in it."""
        try:
            for batch in batches_of(held_out, general):
                distinct = {_key(request): request for request in batch}
                completions = self.complete(list(distinct.values()), "Answering prompts")
                if completions:
                    self._ready.update(zip(distinct, completions, strict=True))
            yield
        finally:
            self._ready = {}


def batches_of(held_out: list[Request], general: list[Request]) -> list[list[Request]]:
    """One batch, unless a held-out row is long. Each of the short general prompts would take as much memory as that."""
    if held_out and CacheDemand(held_out).longest_row > _LONGEST_ROW_BESIDE_GENERAL_PROMPTS:
        return [held_out, general]
    return [held_out + general]


def _key(request: Request) -> _Key:
    return tuple(request.ids), request.max_new_tokens, request.top_logprobs
