"""Layers that mix tokens in a way of their own, inside a pack.

Such a module gets the pack's examples back as padded batches, and runs its own forward, so a new family needs no code
here. Its linear layers work token by token, and still see each of the pack's tokens once. DeltaNet also runs a
shared prompt once, and its examples go on from the state that this leaves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nibbletune.data import packing
from nibbletune.data.packing import Batch
from nibbletune.devices.copies import on_device_of
from nibbletune.formats.layers import is_plain_linear
from nibbletune.kernels.attention import Layout
from nibbletune.kernels.outputs import in_form_of, main_output
from nibbletune.model.adapters import LoraLayer


class _Rows(NamedTuple):
    """`packing.Rows` on a device."""

    tokens: Tensor
    grid: Tensor
    cells: Tensor
    own_cells: Tensor
    after: int | None

    def spread(self, packed: Tensor) -> Tensor:
        """These tokens as padded rows."""
        return packed[0].index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape)

    def gather(self, padded: Tensor) -> Tensor:
        """Padded rows as these tokens, each once."""
        return padded.flatten(0, 1).index_select(0, self.cells)[None]


class Carry:
    """Stands in for transformers' cache, which copies its states in place, and so would cut their gradient."""

    def __init__(self) -> None:
        self.tails: dict[int, Tensor] = {}  # The last inputs of each convolution.
        self.states: dict[int, Tensor] = {}

    def tensors(self) -> list[Tensor]:
        return [*self.tails.values(), *self.states.values()]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Carry":
        carry = Carry()
        carry.tails = {index: function(tail) for index, tail in self.tails.items()}
        carry.states = {index: function(state) for index, state in self.states.items()}
        return carry

    def branched(self, rows: int) -> "Carry":
        """This one row's state, for so many rows that go on from it."""
        return self.map(lambda tensor: tensor.expand(rows, *tensor.shape[1:]))

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # Otherwise a layer would change its convolution's state in place.

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tails.get(state_idx)

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        whole = torch.cat([self.tails[state_idx], x], dim=-1) if state_idx in self.tails else x
        self.tails[state_idx] = F.pad(whole, (conv_kernel_size - whole.shape[-1], 0))  # Cut, or filled with zeros.
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states[state_idx].contiguous() if state_idx in self.states else None

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self.states[state_idx] = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


class Mixers:
    """A model's mixers, and the pack that they are running on."""

    def __init__(self, modules: list[nn.Module], delta_nets: list[nn.Module]) -> None:
        self.modules = modules
        self.delta_nets = set(delta_nets)
        self._prepared: dict[tuple[torch.device, bool, bool], tuple[list[_Rows], Tensor]] = {}

    def forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        outermost = [mixer for mixer in self.modules if not any(_is_inside(mixer, other) for other in self.modules)]
        return {mixer: partial(self._forward, mixer) for mixer in outermost}

    def begin(self, batch: Batch) -> None:
        """Take up a pack. It holds until the next, since recomputed layers need it in the backward pass."""
        self._batch = batch
        self._prepared = {}

    def _forward(self, module: nn.Module, *arguments: Any, **named: Any) -> Any:
        hidden = arguments[0] if arguments else named["hidden_states"]
        if len(self._batch.starts) == 1 and not isinstance(named.get("attention_mask"), Layout):
            return type(module).forward(module, *arguments, **named)
        pads = not hasattr(module, "indexer")  # How an indexer breaks a tie depends on the length of its row.
        batches, order = self._unpacked(hidden, pads, carries=module in self.delta_nets)

        # A batch that is a shared prompt leaves its state here, for the batches that go on from it.
        prompt_states = {rows.after: Carry() for rows in batches if rows.after is not None}
        outputs = []
        for index, rows in enumerate(batches):
            if rows.after is None:
                carry = prompt_states.get(index)
            else:
                carry = prompt_states[rows.after].branched(len(rows.grid))
            with_cache = named | {"cache": carry} if carry else named
            outputs.append(_run_padded(module, rows, hidden, arguments, with_cache))

        pieces = [
            main_output(output).flatten(0, 1).index_select(0, rows.own_cells)
            for rows, output in zip(batches, outputs, strict=True)
        ]
        packed = torch.cat(pieces).index_select(0, order)[None]
        return in_form_of(outputs[0], packed)

    def _unpacked(self, like: Tensor, pads: bool, carries: bool) -> tuple[list[_Rows], Tensor]:
        """`packing.unpack` on the device of `like`, made once a pack."""
        key = (like.device, pads, carries)
        if key not in self._prepared:
            batches, order = packing.unpack(self._batch, pads, carries)
            upload = partial(on_device_of, like)
            uploaded = [
                _Rows(upload(tokens), upload(grid), upload(cells), upload(own_cells), after)
                for tokens, grid, cells, own_cells, after in batches
            ]
            self._prepared[key] = uploaded, upload(order)
        return self._prepared[key]


def _run_padded(module: nn.Module, rows: _Rows, hidden: Tensor, arguments: Any, named: dict[str, Any]) -> Any:
    """Run a mixer's own forward on padded rows, while its linear layers see each token once."""
    packed = hidden.index_select(1, rows.tokens)
    padded = rows.spread(packed)

    def as_padded(value: Tensor) -> Tensor:
        if value is hidden:
            return padded
        is_per_token = value.shape[:2] == hidden.shape[:2]
        return rows.spread(value.index_select(1, rows.tokens)) if is_per_token else value

    def on_pack(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        (x,) = inputs
        if x is padded:
            return (packed,)
        if x.shape[:-1] == rows.grid.shape:
            return (rows.gather(x),)
        return inputs

    def back_to_rows(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return rows.spread(output) if output.shape[:-1] == packed.shape[:-1] else output

    mask = _padded_mask(named.get("attention_mask"), padded, hidden.shape[1])
    arguments, named = tree_map_only(Tensor, as_padded, (arguments, named))
    if mask is not None:
        named = named | {"attention_mask": mask}
    with ExitStack() as hooks:
        for child in module.children():
            if isinstance(child, LoraLayer) or is_plain_linear(child):
                hooks.enter_context(child.register_forward_pre_hook(on_pack))
                hooks.enter_context(child.register_forward_hook(back_to_rows))
        return type(module).forward(module, *arguments, **named)


def _padded_mask(mask: Any, padded: Tensor, pack_size: int) -> Tensor | None:
    """The mask for padded rows, or None to leave the given one. No real token sees the padding, on the right."""
    count, width = padded.shape[:2]
    if isinstance(mask, Layout):
        return padded.new_full((width, width), torch.finfo(padded.dtype).min).triu(1).expand(count, 1, -1, -1)
    if isinstance(mask, Tensor) and mask.shape == (1, pack_size + 1):
        return torch.arange(width + 1, device=mask.device).repeat(count, 1)  # An indexer's: the tokens before each.
    return None


def _is_inside(module: nn.Module, other: nn.Module) -> bool:
    return module is not other and module in other.modules()
