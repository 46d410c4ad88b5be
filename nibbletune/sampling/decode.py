"""A decoding step: one more token for each row.

All rows' queries meet the shared keys in one product, and each row's own keys in another. One softmax joins the two.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nibbletune.kernels.mixers import Carry
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.passes import Attention, Pass, Window, run_mixer
from nibbletune.sampling.prefill import KeysAndValues


class Shape(NamedTuple):
    """The part of the cache that a step works on."""

    rows: int
    shared_tokens: int
    own_tokens: int


class Decode(Pass):
    """It reads no value on the host, so that a CUDA graph can capture it."""

    def __init__(self, cache: Cache, shape: Shape, positions: Tensor, columns: Tensor) -> None:
        """For each row, the position of its new token, and where in its slot that goes. Both are (rows, 1)."""
        super().__init__()
        self.cache = cache
        self.shape = shape
        self.positions = positions
        self.columns = columns
        self._masks: dict[tuple[Window, torch.device], Tensor] = {}

    def store(self, layer: nn.Module, keys: Tensor, values: Tensor) -> None:
        new = KeysAndValues(keys, values)
        columns = self.columns.to(keys.device)[:, :, None, None]
        for own, tensor in zip(self.cache.own_of(layer, new), new, strict=True):
            own.scatter_(2, columns.expand_as(tensor), tensor)

    def attend(self, call: Attention) -> Tensor:
        rows, shared_tokens, own_tokens = self.shape
        own_keys, own_values = (x[:rows, :, :own_tokens] for x in self.cache.own[call.owner])
        key_heads = own_keys.shape[1]
        # (rows, key heads, the query heads of each, width)
        query = call.query.reshape(rows, key_heads, -1, own_keys.shape[-1]) * call.scale

        with torch.autocast(query.device.type, enabled=False):
            scores = _scores(query.flatten(0, 1), own_keys.flatten(0, 1)).unflatten(0, (rows, key_heads))
            if not shared_tokens:
                mixed = self._softmax(scores, call).to(query.dtype) @ own_values
                return mixed.view(rows, 1, -1, mixed.shape[-1])
            shared_keys, shared_values = (x[:, :shared_tokens] for x in self.cache.shared[call.owner])
            shared_scores = _by_row(_scores(_by_head(query), shared_keys), rows)
            weights = self._softmax(torch.cat([shared_scores, scores], dim=-1), call).to(query.dtype)
            on_shared, on_own = weights.split([shared_tokens, own_tokens], dim=-1)
            mixed = (on_own @ own_values).add_(_by_row(_by_head(on_shared) @ shared_values, rows))
        return mixed.view(rows, 1, -1, mixed.shape[-1])

    def recur(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        slots = slice(self.shape.rows)
        carry = self.cache.states.get(mixer, Carry()).map(lambda state: state[slots])
        output = run_mixer(mixer, hidden, carry)
        self.cache.set_state(mixer, slots, carry)
        return output

    def _softmax(self, scores: Tensor, call: Attention) -> Tensor:
        if call.cap:
            scores = (scores / call.cap).tanh() * call.cap
        scores += self._mask(call.window, scores.device)
        if call.sinks is None:
            return scores.softmax(-1)
        sinks = call.sinks.view(*scores.shape[1:3], 1).expand(*scores.shape[:3], 1)  # One more key, with no value.
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def _mask(self, window: Window, device: torch.device) -> Tensor:
        """To add to the scores. It is made once a step, not once a layer."""
        if (window, device) not in self._masks:
            rows, shared_tokens, own_tokens = self.shape
            cache = self.cache
            behind = self.columns - torch.arange(own_tokens, device=self.columns.device)
            sees_own = (behind >= 0) & window.allows(self.positions, self.positions - behind)
            in_window = window.allows(self.positions, cache.shared_positions[:shared_tokens])
            visible = torch.cat([cache.sees_shared[:rows, :shared_tokens] & in_window, sees_own], dim=1)
            self._masks[window, device] = visible.float().log()[:, None, None].to(device)
        return self._masks[window, device]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as fused attention has them. In some models they are too large for half precision."""
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float().mT)


def _by_head(x: Tensor) -> Tensor:
    """From (rows, key heads, query heads, n) to (key heads, rows and query heads, n)."""
    return x.transpose(0, 1).flatten(1, 2)


def _by_row(x: Tensor, rows: int) -> Tensor:
    """The way back."""
    return x.unflatten(1, (rows, -1)).transpose(0, 1)
