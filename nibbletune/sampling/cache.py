"""What the model remembers of the rows that it is completing.

A layer has the keys and values of shared spans once, and those of each row's own tokens in a slot of that row. The rows
fill the first slots, so a decoding step works on a slice. Tensors stay in place until they have to grow, which lets a
CUDA graph replay a step.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibbletune.devices import allocator
from nibbletune.devices.copies import on_device_of
from nibbletune.kernels.mixers import Carry
from nibbletune.memory.kv_cache import Footprint
from nibbletune.sampling.prefill import Carries, KeysAndValues, Pack
from nibbletune.sampling.spans import Span, shared_by
from nibbletune.vision.sight import Sight

_TOKEN_MULTIPLE = 64  # Of a tensor's room.
_GROWTH = 1.5
_MOST_BYTES_IN_HOLES = 64 << 20  # Less is not worth the page faults that follow a trim.


class Cache:
    """Keys, values and recurrent states for up to `slots` rows."""

    def __init__(self, slots: int, longest: int, device: torch.device) -> None:
        """No row will have more than `longest` tokens of its own."""
        self.slots = slots
        self.longest = longest
        self.rows: list[Span] = []  # Each one's own part of its prompt.
        self.moves = 0  # How often tensors have been replaced.

        self.own: dict[nn.Module, KeysAndValues] = {}  # Each is (slots, heads, own_room, width).
        self.own_room = 0
        self.states: Carries = {}  # Each tensor has a row for each slot.

        self.shared_spans: list[Span] = []
        self.shared: dict[nn.Module, KeysAndValues] = {}  # Each is (heads, shared room, width).
        self.shared_length = 0
        self.shared_positions = torch.zeros(0, dtype=torch.long, device=device)
        self.sees_shared = torch.zeros(slots, 0, dtype=torch.bool, device=device)
        self._shared_carries: dict[Span, Carries] = {}

    def add(self, rows: list[Span], module: nn.Module, chunk_tokens: int, sight: Sight | None) -> None:
        """Read these rows' prompts, but for the spans that are here already, and give each the next slot."""
        needed = shared_by(self.rows + rows)
        kept = [span for span in self.shared_spans if span in needed]
        shared_spans = list(dict.fromkeys(kept + needed))
        carries = {span: self._shared_carries[span] for span in kept if span in self._shared_carries}
        pack = Pack(shared_spans + rows, self._shared_of(kept), carries)
        pack.read(module, self.sees_shared.device, pack.edges[len(kept)], chunk_tokens, sight)

        slots = np.arange(len(self.rows), len(self.rows) + len(rows))
        self.rows += rows
        self.make_room(max(len(span.ids) for span in rows) + 1)
        self._take_states(pack, slots)
        self._set_shared_spans(shared_spans, pack)
        self._take_keys_and_values(pack, slots)

    def keep(self, slots: list[int]) -> None:
        """Let all other rows go. The row in `slots[n]` moves to the slot n."""
        self.rows = [self.rows[slot] for slot in slots]
        moved = [(target, source) for target, source in enumerate(slots) if target != source]
        if not moved:
            return
        targets, sources = on_device_of(self.sees_shared, np.array(moved).T)
        own = [tensor for layer in self.own.values() for tensor in layer]
        for tensor in (self.sees_shared, *own, *self._state_tensors()):
            tensor[targets.to(tensor.device)] = tensor[sources.to(tensor.device)]

    def make_room(self, tokens: int) -> None:
        """Let each slot hold this many."""
        if tokens <= self.own_room:
            return
        room = min(self.longest, _rounded_up(max(tokens, self.own_room * _GROWTH)))
        outgrown_bytes = self.slots * self.own_room * self.footprint().per_token
        for layer in self.own:
            self.own[layer] = KeysAndValues(*(F.pad(x, (0, 0, 0, room - self.own_room)) for x in self.own[layer]))
            if self.sees_shared.is_cpu and outgrown_bytes > _MOST_BYTES_IN_HOLES:
                allocator.trim_heap()  # No later tensor fits in the holes that the old ones leave.
        self.own_room = room
        self.moves += 1

    def own_of(self, layer: nn.Module, like: KeysAndValues) -> KeysAndValues:
        """A layer's slots. They are made when its first keys and values show their shape."""
        if layer not in self.own:
            zeros = (x.new_zeros(self.slots, x.shape[-3], self.own_room, x.shape[-1]) for x in like)
            self.own[layer] = KeysAndValues(*zeros)
        return self.own[layer]

    def set_state(self, mixer: nn.Module, slots: slice, carry: Carry) -> None:
        if mixer not in self.states:
            self.states[mixer] = carry.map(lambda x: x.new_zeros(self.slots, *x.shape[1:]))
        for stored, new in zip(self.states[mixer].tensors(), carry.tensors(), strict=True):
            stored[slots] = new

    def footprint(self) -> Footprint:
        per_token = sum(tensor[0, :, 0].nbytes for layer in self.own.values() for tensor in layer)
        return Footprint(per_token, sum(tensor[0].nbytes for tensor in self._state_tensors()))

    def _state_tensors(self) -> list[Tensor]:
        return [tensor for carry in self.states.values() for tensor in carry.tensors()]

    def _shared_of(self, kept: list[Span]) -> dict[nn.Module, KeysAndValues]:
        """The keys and values of some of the shared spans."""
        if kept == self.shared_spans:
            tokens: slice | np.ndarray = slice(self.shared_length)
        else:
            tokens = np.flatnonzero(_is_token_of(self.shared_spans, kept))
        return {layer: KeysAndValues(*(x[:, tokens] for x in stored)) for layer, stored in self.shared.items()}

    def _take_states(self, pack: Pack, slots: np.ndarray) -> None:
        for slot in slots:
            carries = pack.carries_after(self.rows[slot])
            for mixer, carry in carries.items():
                self.set_state(mixer, slice(slot, slot + 1), carry)
            if not carries:  # Nothing comes before the prompt's last token.
                for tensor in self._state_tensors():
                    tensor[slot] = 0

    def _set_shared_spans(self, spans: list[Span], pack: Pack) -> None:
        self.shared_spans = spans
        self.shared_length = length = int(pack.edges[len(spans)])
        self._shared_carries = {span: pack.carries[span] for span in spans if span in pack.carries}
        if length > len(self.shared_positions):
            room = _rounded_up(length)
            self.shared = {}
            self.shared_positions = self.shared_positions.new_zeros(room)
            self.sees_shared = self.sees_shared.new_zeros(self.slots, room)
            self.moves += 1
        sees = np.zeros(self.sees_shared.shape, bool)
        for slot, row in enumerate(self.rows):
            sees[slot, :length] = _is_token_of(spans, row.ancestors())
        self.sees_shared.copy_(on_device_of(self.sees_shared, sees))
        self.shared_positions[:length] = on_device_of(self.shared_positions, pack.positions[:length])

    def _take_keys_and_values(self, pack: Pack, slots: np.ndarray) -> None:
        """Move them out of the pack a layer at a time, so that they are never all held twice."""
        length = self.shared_length
        room = len(self.shared_positions)
        spans = pack.span_of_token[length:]
        slot_of_token = slots[spans - len(self.shared_spans)]
        column_of_token = np.arange(length, len(pack.ids)) - pack.edges[spans]
        places = on_device_of(self.sees_shared, np.stack([slot_of_token, column_of_token]))
        while pack.layers:
            layer, read = pack.layers.popitem()
            if layer not in self.shared:
                self.shared[layer] = KeysAndValues(*(x.new_zeros(len(x), room, x.shape[2]) for x in read))
            slot, column = places.to(read.keys.device)
            for tensor, shared, own in zip(read, self.shared[layer], self.own_of(layer, read), strict=True):
                shared[:, :length] = tensor[:, :length]
                own[slot, :, column] = tensor[:, length:].transpose(0, 1)


def _is_token_of(spans: list[Span], chosen: list[Span]) -> np.ndarray:
    """For each token of `spans`, whether it belongs to one of those `chosen`."""
    return np.repeat(np.array([span in chosen for span in spans], bool), [len(span.ids) for span in spans])


def _rounded_up(tokens: float) -> int:
    return math.ceil(tokens / _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
