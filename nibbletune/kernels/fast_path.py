"""The fast path's optimizations, turned on and off. With none on, the model is as transformers and PEFT made it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nibbletune.data.packing import Batch
from nibbletune.devices import fusion
from nibbletune.devices.copies import Copier
from nibbletune.formats.layers import dequantize_with
from nibbletune.kernels import (
    attention,
    attention_kernels,
    cpu_attention,
    fused_lora,
    fused_mlp,
    fused_norm,
    fused_rotary,
    last_layer,
    tiles,
)
from nibbletune.kernels.mixers import Mixers
from nibbletune.kernels.patching import set_text_attention
from nibbletune.model.adapted import AdaptedModel


class Optimization(StrEnum):
    """One thing that the fast path does its own way, under the name that users see."""

    PACKING = "packing"
    PREFIXES = "shared prefixes"
    LOSS = "tiled loss"
    LORA = "fused LoRA"
    MLP = "fused MLP"
    NORMS = "fused norms"
    ROTARY = "fused rotary"
    LAST_LAYER = "trimmed last layer"
    CPU_ATTENTION = "tiled attention"
    VARLEN = "varlen attention"
    FLEX = "flex attention"
    EXPERTS = "grouped experts"
    COMPILED = "compiled kernels"
    TILES = "tiled layers"
    STREAMS = "overlapped copies"


_ATTENTION_KERNELS = (Optimization.CPU_ATTENTION, Optimization.VARLEN, Optimization.FLEX)
NEED_PACKING = {Optimization.PREFIXES, Optimization.ROTARY, *_ATTENTION_KERNELS}
# Whether a model and a device have a use for these shows only when a micro-batch runs.
MAY_BE_IDLE = (*_ATTENTION_KERNELS, Optimization.COMPILED)
_FUSED_LAYERS = (Optimization.LORA, Optimization.MLP, Optimization.NORMS, Optimization.ROTARY)
_AMPERE = (8, 0)

_Forwards = dict[nn.Module, Callable[..., Tensor]]


class FastPath:
    """Patches a loaded model for the optimizations that are on, and takes the patches off again."""

    def __init__(self, model: AdaptedModel, device: torch.device, copier: Copier) -> None:
        self.model = model.module
        self._text_modules = model.text_modules()
        self.experts = model.experts
        self.dtype = model.precision.dtype
        self.device = device
        self.copier = copier
        self._autocast = partial(model.precision.autocast, device)

        anatomy = model.anatomy
        self.mixers = Mixers(
            [self.model.get_submodule(name) for name in anatomy.mixers],
            [self.model.get_submodule(name) for name in anatomy.delta_nets],
        )
        self._layer_of_token_wise = {
            self.model.get_submodule(name): anatomy.layers.index(name.rpartition(".")[0])
            for name in anatomy.feed_forwards + anatomy.norms
        }
        last_layer_name = anatomy.layers[-1]
        self.last_feed_forwards = [
            self.model.get_submodule(name) for name in anatomy.feed_forwards if name.startswith(f"{last_layer_name}.")
        ]
        self.tile_tokens = tiles.TILE_TOKENS[device.type]
        self.block_tokens = attention.BLOCK_TOKENS
        self.recomputed_layers = 0

        self.enabled: frozenset[Optimization] = frozenset()
        self.ran: set[Optimization] = set()  # Those of MAY_BE_IDLE that some micro-batch has used.
        self._original_attention = self.model.config._attn_implementation
        self._patched: list[nn.Module] = []
        self._batch: Batch | None = None
        attention.register()
        dequantize_with(self.model, self._fuse)

    def __str__(self) -> str:
        return ", ".join(optimization for optimization in Optimization if optimization in self.enabled) or "off"

    def candidates(self) -> list[Optimization]:
        """The optimizations that this model and device may have a use for, whatever the memory plan."""
        candidates = [Optimization.PACKING, Optimization.PREFIXES, Optimization.LOSS]
        candidates += [optimization for optimization in _FUSED_LAYERS if self._fused_forwards(optimization)]
        if self.last_feed_forwards:
            candidates.append(Optimization.LAST_LAYER)
        if self.device.type != "cuda":
            return candidates if self._has_attention_dropout() else [*candidates, Optimization.CPU_ATTENTION]
        if self.experts and self.dtype == torch.bfloat16 and torch.cuda.get_device_capability(self.device) >= _AMPERE:
            candidates.append(Optimization.EXPERTS)
        if not self._has_attention_dropout():
            candidates += [Optimization.VARLEN, Optimization.FLEX]
        candidates.append(Optimization.COMPILED)
        return candidates

    def use(self, optimizations: Collection[Optimization]) -> None:
        """Turn these on, and all others off."""
        self.enabled = frozenset(optimizations)
        for module in self._patched:
            del module.forward
        self._patched = []
        for module, forward in self._forwards().items():
            module.forward = forward
            self._patched.append(module)
        self.copier.overlaps = Optimization.STREAMS in self.enabled
        for experts in self.experts:
            experts.is_grouped = Optimization.EXPERTS in self.enabled
        packs = Optimization.PACKING in self.enabled
        set_text_attention(self.model, attention.IMPLEMENTATION if packs else self._original_attention)

    def reset(self) -> None:
        """Let go of any tensors that fused layers hold from a micro-batch that failed."""
        self.use(self.enabled)

    @contextmanager
    def using(self, optimizations: Collection[Optimization]) -> Iterator[None]:
        before = self.enabled
        if before == frozenset(optimizations):
            yield
            return
        self.use(optimizations)
        try:
            yield
        finally:
            self.use(before)

    @contextmanager
    def in_smaller_pieces(self, tile_tokens: int, block_tokens: int) -> Iterator[None]:
        """So that a short text takes several tiles, and several blocks of attention, as a long one does."""
        usual = self.tile_tokens, self.block_tokens
        self.tile_tokens, self.block_tokens = tile_tokens, block_tokens
        try:
            yield
        finally:
            self.tile_tokens, self.block_tokens = usual

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """For a micro-batch's forward pass. Layers know it until the next, since recomputing them needs it."""
        self._batch = batch
        self.mixers.begin(batch)
        kernels = [partial(self._attend, kernel) for kernel in _ATTENTION_KERNELS if kernel in self.enabled]
        token = attention.current.set(attention.RunningPack(batch, kernels, self.block_tokens))
        try:
            yield
        finally:
            attention.current.reset(token)  # It would keep the model alive.

    def _has_attention_dropout(self) -> bool:
        config = self.model.config.get_text_config()
        return any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))

    def _forwards(self) -> _Forwards:
        """The modules that the enabled optimizations patch, each with its new forward."""
        forwards: _Forwards = {}
        for optimization in _FUSED_LAYERS:
            if optimization in self.enabled:
                forwards |= self._fused_forwards(optimization)
        if Optimization.TILES in self.enabled:
            for module, layer in self._layer_of_token_wise.items():
                untiled = forwards.get(module, partial(type(module).forward, module))
                work = tiles.TokenWise(module, untiled, self.dtype, self._autocast)
                forwards[module] = partial(self._in_tiles, work, layer)
        if Optimization.LAST_LAYER in self.enabled:
            for module in self.last_feed_forwards:
                whole = forwards.get(module, partial(type(module).forward, module))
                forwards[module] = partial(self._at_labels, whole)
        if Optimization.PACKING in self.enabled:
            forwards |= self.mixers.forwards()
        return forwards

    def _fused_forwards(self, optimization: Optimization) -> _Forwards:
        """The modules that one kind of fused layer fits, each with its new forward."""
        forwards_of = {
            Optimization.LORA: partial(fused_lora.forwards, dtype=self.dtype),
            Optimization.MLP: partial(fused_mlp.forwards, dtype=self.dtype, fuse=self._fuse),
            Optimization.NORMS: partial(fused_norm.forwards, fuse=self._fuse),
            Optimization.ROTARY: partial(fused_rotary.forwards, fuse=self._fuse),
        }[optimization]
        skipped = set()
        if optimization == Optimization.ROTARY:  # It works on a pack, and mixers run on padded rows.
            skipped = {module for mixer in self.mixers.modules for module in mixer.modules()}
        forwards: _Forwards = {}
        for module in self._text_modules:
            if module not in skipped:
                forwards |= forwards_of(module)
        return forwards

    def _in_tiles(self, work: tiles.TokenWise, layer: int, *arguments: Any, **named: Any) -> Any:
        # A layer that is not recomputed keeps its activations, where tiles would make it repeat its work.
        costs_nothing = layer < self.recomputed_layers or not torch.is_grad_enabled()
        if costs_nothing and len(arguments) == 1 and not named:
            (x,) = arguments
            count = tiles.count(x.shape[-2], self.tile_tokens)
            if count > 1:
                return tiles.tiled(work, x, count)
        return work.forward(*arguments, **named)

    def _at_labels(self, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._batch and len(arguments) == 1 and not named:
            return last_layer.at_labels(forward, *arguments, batch=self._batch)
        return forward(*arguments, **named)

    def _fuse(self, function: fusion.Function) -> fusion.Function:
        if Optimization.COMPILED not in self.enabled:
            return function
        self.ran.add(Optimization.COMPILED)
        return fusion.compiled(function)

    def _attend(self, optimization: Optimization, *arguments: Any) -> Tensor | None:
        kernel = {
            Optimization.CPU_ATTENTION: cpu_attention.tiled,
            Optimization.VARLEN: attention_kernels.varlen,
            Optimization.FLEX: attention_kernels.flex,
        }[optimization]
        output = kernel(*arguments)
        if output is not None:
            self.ran.add(optimization)
        return output
