"""Reading prompts: their spans lie in one row, and each token attends to its own span and that span's ancestors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune.devices.copies import on_device_of
from nibbletune.kernels import attention
from nibbletune.kernels.mixers import Carry
from nibbletune.sampling.passes import Attention, Pass, Window, run_mixer
from nibbletune.sampling.spans import Span
from nibbletune.vision.sight import Sight

Carries = dict[nn.Module, Carry]  # The state of each recurrent layer.


class KeysAndValues(NamedTuple):
    """One layer's. Tokens are the last dimension but one."""

    keys: Tensor
    values: Tensor


class Pack:
    """Spans end to end, parents before their children, and what the model has made of those that it has read."""

    def __init__(self, spans: list[Span], layers: dict[nn.Module, KeysAndValues], carries: dict[Span, Carries]) -> None:
        """The first spans may have been read already. `layers` and `carries` then have what they left."""
        self.spans = spans
        self.layers = layers  # Each is (heads, tokens, width).
        self.carries = carries
        lengths = [len(span.ids) for span in spans]
        self.edges = np.cumsum([0, *lengths])
        self.ids = np.concatenate([span.ids for span in spans])
        self.positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
        self.span_of_token = np.repeat(np.arange(len(spans)), lengths)
        paths = [{*span.ancestors(), span} for span in spans]
        self.span_sees = np.array([[other in path for other in spans] for path in paths])

    def read(self, module: nn.Module, device: torch.device, start: int, chunk_tokens: int, sight: Sight | None) -> None:
        """Run the model on the tokens from `start` on, so many at a time."""
        like = torch.empty(0, device=device)
        all_positions = self.positions + self._sums_before(sight.shifts(self.ids)) if sight else self.positions
        for first in range(start, len(self.ids), chunk_tokens):
            end = min(first + chunk_tokens, len(self.ids))
            ids = self.ids[None, first:end]
            positions = all_positions[None, first:end]
            if sight:
                inputs = sight.inputs(ids, positions)
            else:
                inputs = {"input_ids": on_device_of(like, ids), "position_ids": on_device_of(like, positions)}
            _Prefill(self, first, end).run(module, **inputs)

    def _sums_before(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each token, the sum of those before it in its span and in that span's ancestors."""
        by_span = np.split(values, self.edges[1:-1])
        totals = np.array([own.sum() for own in by_span])
        of_ancestors = self.span_sees @ totals - totals
        return np.concatenate([own.cumsum() - own for own in by_span]) + of_ancestors[self.span_of_token]

    def carries_after(self, span: Span) -> Carries:
        """The recurrent layers' states after the span."""
        last_read = span if len(span.ids) else span.parent
        return self.carries.get(last_read, {}) if last_read else {}


class _Block(NamedTuple):
    """Queries that share one call of attention."""

    size: int
    key_index: Tensor  # Into the pack: the keys that some query sees.
    mask: Tensor | None  # None is plain causal.


class _Prefill(Pass):
    """The pass over a pack's tokens from `start` to `end`."""

    def __init__(self, pack: Pack, start: int, end: int) -> None:
        super().__init__()
        self.pack = pack
        self.start = start
        self.end = end
        inner_edges = pack.edges[(start < pack.edges) & (pack.edges < end)]
        self.edges = sorted({start, *inner_edges.tolist(), end})  # Of its pieces, each of which lies in one span.
        self._blocks: dict[tuple[Window, torch.device], list[_Block]] = {}

    def store(self, layer: nn.Module, keys: Tensor, values: Tensor) -> None:
        new = KeysAndValues(keys[0], values[0])
        earlier = self.pack.layers.get(layer)
        if earlier:
            new = KeysAndValues(*(torch.cat(pair, dim=1) for pair in zip(earlier, new, strict=True)))
        self.pack.layers[layer] = new

    def attend(self, call: Attention) -> Tensor:
        blocks = self._blocks_for(call.window, call.query)
        outputs = []
        for block, query in zip(blocks, call.query.split([block.size for block in blocks], dim=2), strict=True):
            keys, values = (stored.index_select(1, block.key_index)[None] for stored in self.pack.layers[call.owner])
            keys, values = attention.for_each_head(query, keys, values, call.scoring)
            outputs.append(attention.one_block(query, keys, values, block.mask, call.scoring, 0.0, call.sinks))
        return torch.cat(outputs, dim=1)

    def recur(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        pack = self.pack
        outputs = []
        for start, piece in zip(self.edges, hidden.split(np.diff(self.edges).tolist(), dim=1), strict=False):
            span = pack.spans[pack.span_of_token[start]]
            carries = pack.carries.setdefault(span, {})
            if mixer not in carries:
                carries[mixer] = pack.carries[span.parent][mixer].branched(1) if span.parent else Carry()
            outputs.append(run_mixer(mixer, piece, carries[mixer]))
        return torch.cat(outputs, dim=1)

    def _blocks_for(self, window: Window, like: Tensor) -> list[_Block]:
        """Made once a pass, not once a layer."""
        key = (window, like.device)
        if key not in self._blocks:
            spans = attention.block_spans(self.edges[:-1], self.end)
            self._blocks[key] = [self._block(start, end, window, like) for start, end in spans]
        return self._blocks[key]

    def _block(self, start: int, end: int, window: Window, like: Tensor) -> _Block:
        pack = self.pack
        query_spans = pack.span_of_token[start:end]
        is_span_seen = np.logical_or.reduce(pack.span_sees[np.unique(query_spans)])
        keys = np.flatnonzero(is_span_seen[pack.span_of_token[:end]])
        key_index = on_device_of(like, keys)
        is_one_span = query_spans[0] == query_spans[-1]
        if is_one_span and len(keys) == end - start and not window.rule:
            return _Block(end - start, key_index, None)

        query_positions = on_device_of(like, pack.positions[start:end, None])
        key_positions = on_device_of(like, pack.positions[keys])
        visible = (key_positions <= query_positions) & window.allows(query_positions, key_positions)
        if not is_one_span:
            visible &= on_device_of(like, pack.span_sees[np.ix_(query_spans, pack.span_of_token[keys])])
        return _Block(end - start, key_index, attention.additive_mask(visible, like))
