"""The fast path's parts, turned on and off. With none on, the model is as transformers and PEFT made it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nibbletune.devices import fusion
from nibbletune.devices.copies import Copier
from nibbletune.formats.layers import dequantize_with
from nibbletune.kernels import attention, attention_kernels, fused_lora, fused_mlp, fused_norm, fused_rotary, tiles
from nibbletune.kernels.mixers import Mixers
from nibbletune.model.adapted import AdaptedModel


class Optimization(StrEnum):
    PACKING = "packing"
    PREFIXES = "shared prefixes"
    LOSS = "tiled loss"
    LORA = "fused LoRA"
    MLP = "fused MLP"
    NORMS = "fused norms"
    ROTARY = "fused rotary"
    VARLEN = "varlen attention"
    FLEX = "flex attention"
    EXPERTS = "grouped experts"
    COMPILED = "compiled kernels"
    TILES = "tiled layers"
    STREAMS = "overlapped copies"


NEED_PACKING = {Optimization.PREFIXES, Optimization.ROTARY, Optimization.VARLEN, Optimization.FLEX}
GPU_ONLY = (
    Optimization.VARLEN,
    Optimization.FLEX,
    Optimization.COMPILED,
)  # Whether a model and a card have a use for these shows in a pass.


class FastPath:
    def __init__(self, model: AdaptedModel, device: torch.device, copier: Copier) -> None:
        self.model, self.dtype, self.device = model.module, model.precision.dtype, device
        self.experts, find = model.experts, self.model.get_submodule
        self.mixers = Mixers([*map(find, model.anatomy.mixers)], [*map(find, model.anatomy.delta_nets)])
        self.copier, self._autocast = copier, partial(model.precision.autocast, device)
        self.tile_tokens, self.recomputed_layers = tiles.TILE_TOKENS[device.type], 0
        layers, token_wise = model.anatomy.layers, model.anatomy.feed_forwards + model.anatomy.norms
        self._layer_of = {find(name): layers.index(name.rpartition(".")[0]) for name in token_wise}
        self.enabled: frozenset[Optimization] = frozenset()
        self.ran: set[Optimization] = set()  # The GPU parts that some pass has used.
        self._stock_attention = self.model.config._attn_implementation
        self._patched: list[nn.Module] = []
        attention.register()
        dequantize_with(self.model, self._fuse)

    def __str__(self) -> str:
        return ", ".join(part for part in Optimization if part in self.enabled) or "off"

    def candidates(self) -> list[Optimization]:
        """The parts that this model and device may have a use for, whatever the memory plan."""
        fused = [
            part
            for part in (Optimization.LORA, Optimization.MLP, Optimization.NORMS, Optimization.ROTARY)
            if self._fused_forwards({part})
        ]
        parts, config = (
            [Optimization.PACKING, Optimization.PREFIXES, Optimization.LOSS, *fused],
            self.model.config.get_text_config(),
        )
        if self.device.type != "cuda":
            return parts
        if self.experts and self.dtype == torch.bfloat16 and torch.cuda.get_device_capability(self.device) >= (8, 0):
            parts.append(Optimization.EXPERTS)
        has_dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        return [*parts, Optimization.COMPILED] if has_dropout else [*parts, *GPU_ONLY]

    def use(self, parts: Collection[Optimization]) -> None:
        self.enabled = frozenset(parts)
        for module in self._patched:
            del module.forward
        self._patched = []
        for module, forward in self._fused_forwards(self.enabled).items():
            module.forward = forward
            self._patched.append(module)
        self.copier.overlaps = Optimization.STREAMS in parts
        for experts in self.experts:
            experts.is_grouped = Optimization.EXPERTS in parts
        self.model.set_attn_implementation(
            attention.IMPLEMENTATION if Optimization.PACKING in parts else self._stock_attention
        )

    def reset(self) -> None:
        """Let go of any tensors that fused layers hold from a pass that failed."""
        self.use(self.enabled)

    @contextmanager
    def using(self, parts: Collection[Optimization]) -> Iterator[None]:
        before = self.enabled
        if before == frozenset(parts):
            yield
            return
        self.use(parts)
        try:
            yield
        finally:
            self.use(before)

    def attention_kernels(self) -> list[attention.Kernel]:
        return [
            partial(self._attend, part) for part in (Optimization.VARLEN, Optimization.FLEX) if part in self.enabled
        ]

    def _fused_forwards(self, parts: Collection[Optimization]) -> dict[nn.Module, Callable[..., Tensor]]:
        makers = {
            Optimization.LORA: partial(fused_lora.forwards, dtype=self.dtype),
            Optimization.MLP: partial(fused_mlp.forwards, dtype=self.dtype, fuse=self._fuse),
            Optimization.NORMS: partial(fused_norm.forwards, fuse=self._fuse),
            Optimization.ROTARY: partial(fused_rotary.forwards, fuse=self._fuse),
        }
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        off_the_pack = {module for mixer in self.mixers.modules for module in mixer.modules()}
        for part in makers.keys() & parts:
            for module in self.model.modules():
                if part != Optimization.ROTARY or module not in off_the_pack:
                    forwards |= makers[part](module)
        for module, layer in self._layer_of.items() if Optimization.TILES in parts else ():
            own = forwards.get(module, partial(type(module).forward, module))
            forwards[module] = partial(self._in_tiles, tiles.TokenWise(module, own, self.dtype, self._autocast), layer)
        return forwards | (self.mixers.forwards() if Optimization.PACKING in parts else {})

    def _in_tiles(self, work: tiles.TokenWise, layer: int, *arguments: Any, **named: Any) -> Any:
        """A layer that is not recomputed keeps its activations, where tiles would make it repeat its work."""
        is_free = layer < self.recomputed_layers or not torch.is_grad_enabled()
        count = tiles.count(arguments[0].shape[-2], self.tile_tokens) if len(arguments) == 1 and not named else 1
        return tiles.tiled(work, arguments[0], count) if count > 1 and is_free else work.forward(*arguments, **named)

    def _fuse(self, function: fusion.Function) -> fusion.Function:
        if Optimization.COMPILED not in self.enabled:
            return function
        self.ran.add(Optimization.COMPILED)
        return fusion.compiled(function)

    def _attend(self, part: Optimization, *arguments: Any) -> Tensor | None:
        output = (attention_kernels.varlen if part == Optimization.VARLEN else attention_kernels.flex)(*arguments)
        if output is not None:
            self.ran.add(part)
        return output
