"""The sampler's own loop. Rows that end leave the batch, and waiting ones join it."""

from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune.sampling.cache import Cache
from nibbletune.sampling.decode import Decode, Shape
from nibbletune.sampling.drafts import Draft, extend
from nibbletune.sampling.graphs import Graphs
from nibbletune.sampling.requests import OnCompletion, SamplingSettings
from nibbletune.sampling.spans import Span
from nibbletune.vision.sight import Sight

# Reading prompts takes a pass over the weights, so rows join only once this share of the slots is free.
_FREE_SHARE = 1 / 4


class ContinuousBatch:
    """The rows that are being completed. The model must be plugged in, by `passes.plugged_into`."""

    def __init__(
        self,
        module: nn.Module,
        cache: Cache,
        device: torch.device,
        prompt_tokens: int,
        replays: bool,
        sight: Sight | None = None,
    ) -> None:
        """It reads `prompt_tokens` at once. With `replays`, steps have few shapes, and run as CUDA graphs."""
        self.module = module
        self.cache = cache
        self.prompt_tokens = prompt_tokens
        self.sight = sight
        self.drafts: list[Draft] = []  # In the order of the cache's rows.
        # For each slot: its new token, that token's position, its column in the slot, and its rotary position.
        self._inputs = torch.zeros(4, cache.slots, 1, dtype=torch.long, device=device)
        self._graphs = Graphs() if replays else None
        self._graphs_made_at = cache.moves

    def complete(self, rows: dict[Draft, Span], settings: SamplingSettings, on_completion: OnCompletion) -> None:
        """`rows` has each draft with its own part of its prompt. They join in that order."""
        waiting = deque(rows)
        while waiting or self.drafts:
            free = self.cache.slots - len(self.drafts)
            if waiting and free >= min(len(waiting), self.cache.slots * _FREE_SHARE):
                joining = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                self.cache.add([rows[draft] for draft in joining], self.module, self.prompt_tokens, self.sight)
                self.drafts += joining
                for draft in joining:
                    draft.shift = int(self.sight.shifts(np.array(draft.request.ids)).sum()) if self.sight else 0
            extend(self.drafts, self.next_logits(), settings)
            for draft in self.drafts:
                if draft.completion:
                    on_completion(draft.index, draft.completion)
            self._drop_finished()

    def next_logits(self) -> Tensor:
        """Run a decoding step."""
        cache = self.cache
        rows = len(self.drafts)
        inputs = np.zeros((4, cache.slots, 1), np.int64)
        for slot, (draft, own) in enumerate(zip(self.drafts, cache.rows, strict=True)):
            position = draft.length - 1
            inputs[:, slot, 0] = draft.last_token, position, position - own.start, position + draft.shift
        if self.sight:
            inputs[0] = self.sight.model_ids(inputs[0])
        own_tokens = int(inputs[2].max()) + 1
        cache.make_room(own_tokens)
        self._inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        if not self._graphs:
            return self._decode(Shape(rows, cache.shared_length, own_tokens))

        if self._graphs_made_at != cache.moves:
            self._graphs = Graphs()
            self._graphs_made_at = cache.moves
        power_of_two = 1 << (rows - 1).bit_length()
        shape = Shape(min(power_of_two, cache.slots), len(cache.shared_positions), cache.own_room)
        return self._graphs.run(shape, lambda: self._decode(shape))[:rows]

    def _decode(self, shape: Shape) -> Tensor:
        ids, positions, columns, rotary_positions = self._inputs[:, : shape.rows]
        return Decode(self.cache, shape, positions, columns).run(self.module, ids, position_ids=rotary_positions)

    def _drop_finished(self) -> None:
        """The last rows fill the gaps, so that few rows move."""
        going_on = [slot for slot, draft in enumerate(self.drafts) if not draft.completion]
        count = len(going_on)
        slots = [going_on.pop() if self.drafts[slot].completion else slot for slot in range(count)]
        self.drafts = [self.drafts[slot] for slot in slots]
        self.cache.keep(slots)
