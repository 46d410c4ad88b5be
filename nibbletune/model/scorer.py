"""Losses of batches, through the fast path or any subset of its parts. With no part on, it is the stock path."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nibbletune.data import batches
from nibbletune.data.batches import Batch
from nibbletune.data.examples import Example
from nibbletune.model import attention, attention_kernels, fused_lora, fused_mlp, fused_norm, fused_rotary, fusion, loss
from nibbletune.model.devices import beside
from nibbletune.model.loader import LazyModel
from nibbletune.model.quantized import dequantize_with


class Part(StrEnum):
    PACKING = "packing"
    PREFIXES = "shared prefixes"
    LOSS = "tiled loss"
    LORA = "fused LoRA"
    MLP = "fused MLP"
    NORMS = "fused norms"
    ROTARY = "fused rotary"
    VARLEN = "varlen attention"
    FLEX = "flex attention"
    COMPILED = "compiled kernels"


NEED_PACKING = {Part.PREFIXES, Part.ROTARY, Part.VARLEN, Part.FLEX}
GPU_PARTS = (Part.VARLEN, Part.FLEX, Part.COMPILED)  # Whether a model and a card have a use for these shows in a pass.


class Scorer:
    def __init__(self, lazy: LazyModel, device: torch.device) -> None:
        self.lazy, self.model, self.device = lazy, lazy.model, device
        self.parts: frozenset[Part] = frozenset()
        self.ran: set[Part] = set()  # The GPU parts that some pass has used.
        self.transform = loss.LogitTransform.of(lazy.base.text_config)
        self.verify_transform = False
        self._stock_attention = self.model.config._attn_implementation
        self._patched: list[nn.Module] = []
        attention.register()
        dequantize_with(self.model, self._fuse)

    def candidates(self) -> list[Part]:
        """The parts that this model and device may have a use for."""
        fused = [part for part in (Part.LORA, Part.MLP, Part.NORMS, Part.ROTARY) if self._fused_forwards({part})]
        parts, config = [Part.PACKING, Part.PREFIXES, Part.LOSS, *fused], self.lazy.base.text_config
        if self.device.type != "cuda":
            return parts
        has_dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        return [*parts, Part.COMPILED] if has_dropout else [*parts, *GPU_PARTS]

    def use(self, parts: Collection[Part]) -> None:
        self.parts = frozenset(parts)
        for module in self._patched:
            del module.forward
        self._patched = []
        for module, forward in self._fused_forwards(self.parts).items():
            module.forward = forward
            self._patched.append(module)
        self.model.set_attn_implementation(attention.IMPLEMENTATION if Part.PACKING in parts else self._stock_attention)

    @contextmanager
    def using(self, parts: Collection[Part]) -> Iterator[None]:
        before = self.parts
        self.use(parts)
        try:
            yield
        finally:
            self.use(before)

    @contextmanager
    def stock(self) -> Iterator[Any]:
        """The model as transformers and PEFT made it, for generation. Only dequantizing stays compiled."""
        with self.using(self.parts & {Part.COMPILED}), torch.no_grad(), self.lazy.precision.autocast(self.device):
            yield self.model.eval()

    def checkpoint_layers(self, count: int) -> None:
        """Recompute the first `count` layers in the backward pass, when the later ones have freed their memory."""
        for index, layer in enumerate(self.lazy.layers):
            vars(layer).pop("forward", None)
            if index < count:
                layer.forward = partial(_checkpointed, layer.forward)

    def batches(self, examples: list[Example], budget: int, at_most: int | None = None) -> list[Batch]:
        if Part.PACKING in self.parts:
            return batches.pack(examples, budget, at_most, share=Part.PREFIXES in self.parts)
        return batches.pad(examples, budget, at_most)

    def filler(self) -> Batch:
        """A batch with no labels, for a rank that must keep in step with the others."""
        return self.batches([Example(np.zeros(2, np.int32), np.zeros(2, bool))], 2)[0]

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each label's loss, and whether it was the likeliest token."""
        if Part.LOSS in self.parts:
            return self._at_head(
                batch,
                lambda hidden, head: loss.token_losses(hidden, head, beside(hidden, batch.labels), self.transform),
            )
        logits = self._labelled(batch, self._forward(batch)).float()
        labels = beside(logits, batch.labels)
        return F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels

    def logits(self, batch: Batch, tokens: list[int]) -> Tensor:
        """These tokens' logits, wherever the batch has a label."""
        if Part.LOSS in self.parts:
            return self._at_head(batch, lambda hidden, head: loss.chosen_logits(hidden, head, tokens, self.transform))
        return self._labelled(batch, self._forward(batch))[:, tokens].float()

    def _fused_forwards(self, parts: Collection[Part]) -> dict[nn.Module, Callable[..., Tensor]]:
        dtype = self.lazy.precision.dtype
        makers = {
            Part.LORA: partial(fused_lora.forwards, dtype=dtype),
            Part.MLP: partial(fused_mlp.forwards, dtype=dtype, fuse=self._fuse),
            Part.NORMS: partial(fused_norm.forwards, fuse=self._fuse),
            Part.ROTARY: partial(fused_rotary.forwards, fuse=self._fuse),
        }
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for part in makers.keys() & parts:
            for module in self.model.modules():
                forwards |= makers[part](module)
        return forwards

    def _fuse(self, function: fusion.Function) -> fusion.Function:
        if Part.COMPILED not in self.parts:
            return function
        self.ran.add(Part.COMPILED)
        return fusion.compiled(function)

    def _attend(self, part: Part, *arguments: Any) -> Tensor | None:
        output = (attention_kernels.varlen if part == Part.VARLEN else attention_kernels.flex)(*arguments)
        if output is not None:
            self.ran.add(part)
        return output

    def _forward(self, batch: Batch) -> Tensor:
        on_device = torch.empty(0, device=self.device)
        inputs = {"input_ids": beside(on_device, batch.input_ids), "use_cache": False}
        if batch.positions is not None:
            inputs["position_ids"] = beside(on_device, batch.positions[None])
        # Given no mask, transformers would guess a pack's boundaries from its positions.
        mask = np.ones_like(batch.input_ids) if batch.attention_mask is None else batch.attention_mask
        kernels = [partial(self._attend, part) for part in (Part.VARLEN, Part.FLEX) if part in self.parts]
        attention.current.set((batch, kernels))
        with self.lazy.precision.autocast(self.device):
            return self.model(**inputs, attention_mask=beside(on_device, mask)).logits

    def _labelled(self, batch: Batch, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, beside(values, batch.label_at))

    def _at_head(self, batch: Batch, compute: Callable[[Tensor, nn.Module], Any]) -> Any:
        """Run `compute` in the head's place, where FSDP has gathered its weight.

        The model gets a few made-up logits back. What it does to them shows whether we know its logit transform.
        """
        head, results = self.model.get_output_embeddings(), []
        made_up = torch.linspace(-200, 200, 9, device=self.device).view(1, 1, -1)

        def forward(hidden: Tensor) -> Tensor:
            with torch.autocast(hidden.device.type, enabled=False):
                results.append(compute(self._labelled(batch, hidden), head))
            return made_up.to(hidden.device, copy=True)

        head.forward = forward
        try:
            returned = self._forward(batch)
        finally:
            del head.forward
        if self.verify_transform and not torch.allclose(returned.to(made_up), self.transform(made_up), rtol=1e-2):
            raise NotImplementedError("the model changes its logits in a way that we do not know")
        return results[0]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
