"""A decoding step: one more token for each row.

All rows' queries meet the shared keys in one product, and each row's own keys in another. One softmax joins the two.
On a CPU, each is a call of its fused attention, and they are joined by their log-sum-exps.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nibbletune.kernels import cpu_attention
from nibbletune.kernels.mixers import Carry
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.passes import Attention, Pass, Window, run_mixer
from nibbletune.sampling.prefill import KeysAndValues

_BELOW_ANY_SCORE = -1e30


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
        self._cpu_masks: dict[tuple[Window, int], tuple[Tensor, Tensor]] = {}

    def store(self, layer: nn.Module, keys: Tensor, values: Tensor) -> None:
        new = KeysAndValues(keys, values)
        columns = self.columns.to(keys.device)[:, :, None, None]
        for own, tensor in zip(self.cache.own_of(layer, new), new, strict=True):
            own.scatter_(2, columns.expand_as(tensor), tensor)

    def attend(self, call: Attention) -> Tensor:
        rows, shared_tokens, own_tokens = self.shape
        own = KeysAndValues(*(x[:rows, :, :own_tokens] for x in self.cache.own[call.owner]))
        shared = None
        if shared_tokens:
            shared = KeysAndValues(*(x[:, :shared_tokens] for x in self.cache.shared[call.owner]))
        # (rows, key heads, the query heads of each, width)
        query = call.query.reshape(rows, own.keys.shape[1], -1, own.keys.shape[-1])

        is_plain = not call.cap and call.sinks is None and own.keys.shape == own.values.shape
        attend = (
            self._by_cpu_kernel if is_plain and query.is_cpu and query.dtype == torch.float32 else self._by_products
        )
        with torch.autocast(query.device.type, enabled=False):
            mixed = attend(query, own, shared, call)
        return mixed.reshape(rows, 1, -1, mixed.shape[-1])

    def _by_products(self, query: Tensor, own: KeysAndValues, shared: KeysAndValues | None, call: Attention) -> Tensor:
        rows, shared_tokens, own_tokens = self.shape
        query = query * call.scale
        scores = _scores(query.flatten(0, 1), own.keys.flatten(0, 1)).unflatten(0, query.shape[:2])
        if not shared:
            return self._softmax(scores, call).to(query.dtype) @ own.values
        shared_scores = _by_row(_scores(_by_head(query), shared.keys), rows)
        weights = self._softmax(torch.cat([shared_scores, scores], dim=-1), call).to(query.dtype)
        on_shared, on_own = weights.split([shared_tokens, own_tokens], dim=-1)
        return (on_own @ own.values).add_(_by_row(_by_head(on_shared) @ shared.values, rows))

    def _by_cpu_kernel(
        self, query: Tensor, own: KeysAndValues, shared: KeysAndValues | None, call: Attention
    ) -> Tensor:
        shared_mask, own_mask = self._masks_for_cpu(call.window, query)
        of_own, own_total = cpu_attention.forward_with_logsumexp(query, *own, attn_mask=own_mask, scale=call.scale)
        if not shared:
            return of_own
        of_shared, shared_total = cpu_attention.forward_with_logsumexp(
            _by_head(query)[None], shared.keys[None], shared.values[None], attn_mask=shared_mask, scale=call.scale
        )
        rows = self.shape.rows
        share = (_by_row(shared_total[0], rows) - own_total).sigmoid_()
        return of_own.lerp_(_by_row(of_shared[0], rows), share[..., None])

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

    def _masks_for_cpu(self, window: Window, query: Tensor) -> tuple[Tensor, Tensor]:
        """`_mask` of the shared keys, with a row for each query of a key head, and of the own ones."""
        query_heads = query.shape[2]
        if (window, query_heads) not in self._cpu_masks:
            _, shared_tokens, own_tokens = self.shape
            # Finite, so that a row which sees no shared key gets a total that gives them no weight.
            mask = self._mask(window, query.device).clamp(min=_BELOW_ANY_SCORE)
            shared, own = mask.split([shared_tokens, own_tokens], dim=-1)
            self._cpu_masks[window, query_heads] = shared[:, 0, 0].repeat_interleave(query_heads, 0), own.contiguous()
        return self._cpu_masks[window, query_heads]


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
