"""Losses of batches, through the fast path or any subset of its parts. With no part on, it is the stock path."""

import importlib.util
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
from nibbletune.model import attention, attention_kernels, fused_lora, fused_norm, loss
from nibbletune.model.loader import LazyModel


class Part(StrEnum):
    PACKING = "packing"
    PREFIXES = "shared prefixes"
    LOSS = "tiled loss"
    LORA = "fused LoRA"
    MLP = "fused MLP"
    NORMS = "fused norms"
    FLEX = "flex attention"
    FLASH = "FlashAttention"
    LIGER = "Liger kernels"


NEED_PACKING = {Part.PREFIXES, Part.FLEX, Part.FLASH}


class Scorer:
    def __init__(self, lazy: LazyModel, device: torch.device) -> None:
        self.lazy, self.model, self.device = lazy, lazy.model, device
        self.parts: frozenset[Part] = frozenset()
        self.transform = loss.LogitTransform.of(lazy.base.text_config)
        self.verify_transform = False
        self._stock_attention = self.model.config._attn_implementation
        self._patched: list[nn.Module] = []
        attention.register()

    def candidates(self) -> list[Part]:
        """The parts that this model and device have a use for."""
        parts = [Part.PACKING, Part.PREFIXES, Part.LOSS]
        parts += [part for part in (Part.LORA, Part.MLP, Part.NORMS) if self._fused_forwards({part})]
        if self.device.type == "cuda":
            extras = {Part.FLEX: "triton", Part.FLASH: "flash_attn", Part.LIGER: "liger_kernel"}
            parts += [part for part, package in extras.items() if importlib.util.find_spec(package)]
        return parts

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
        """The model as transformers and PEFT made it, for generation."""
        with self.using(()), torch.no_grad(), self.lazy.precision.autocast(self.device):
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
                batch, lambda hidden, head: loss.token_losses(hidden, head, _to(batch.labels, hidden), self.transform)
            )
        logits = self._labelled(batch, self._forward(batch)).float()
        labels = _to(batch.labels, logits)
        return F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels

    def logits(self, batch: Batch, tokens: list[int]) -> Tensor:
        """These tokens' logits, wherever the batch has a label."""
        if Part.LOSS in self.parts:
            return self._at_head(batch, lambda hidden, head: loss.chosen_logits(hidden, head, tokens, self.transform))
        return self._labelled(batch, self._forward(batch))[:, tokens].float()

    def _fused_forwards(self, parts: Collection[Part]) -> dict[nn.Module, Callable[..., Tensor]]:
        dtype, liger = self.lazy.precision.dtype, Part.LIGER in parts
        makers = {
            Part.LORA: partial(fused_lora.linear_forward, dtype=dtype),
            Part.MLP: partial(fused_lora.mlp_forward, dtype=dtype, liger=liger),
            Part.NORMS: partial(fused_norm.norm_forward, liger=liger),
        }
        chosen = [make for part, make in makers.items() if part in parts]
        return {module: forward for module in self.model.modules() for make in chosen if (forward := make(module))}

    def _forward(self, batch: Batch) -> Tensor:
        on_device = torch.empty(0, device=self.device)
        inputs = {"input_ids": _to(batch.input_ids, on_device), "use_cache": False}
        if batch.positions is not None:
            inputs["position_ids"] = _to(batch.positions[None], on_device)
        # Given no mask, transformers would guess a pack's boundaries from its positions.
        mask = np.ones_like(batch.input_ids) if batch.attention_mask is None else batch.attention_mask
        kernels = {Part.FLASH: attention_kernels.flash, Part.FLEX: attention_kernels.flex}
        attention.current.set((batch, next((kernel for part, kernel in kernels.items() if part in self.parts), None)))
        with self.lazy.precision.autocast(self.device):
            return self.model(**inputs, attention_mask=_to(mask, on_device)).logits

    def _labelled(self, batch: Batch, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, _to(batch.label_at, values))

    def _at_head(self, batch: Batch, compute: Callable[[Tensor, nn.Module], Any]) -> Any:
        """Run `compute` in the head's place, where FSDP has gathered its weight.

        The model gets a few made-up logits back. What it does to them shows whether we know its logit transform.
        """
        head, results = self.model.get_output_embeddings(), []
        made_up = torch.linspace(-200, 200, 9, device=self.device).view(1, 1, -1)

        def forward(hidden: Tensor) -> Tensor:
            with torch.autocast(hidden.device.type, enabled=False):
                results.append(compute(self._labelled(batch, hidden), head))
            return made_up.clone()

        head.forward = forward
        try:
            returned = self._forward(batch)
        finally:
            del head.forward
        if self.verify_transform and not torch.allclose(returned.float(), self.transform(made_up), rtol=1e-2):
            raise NotImplementedError("the model changes its logits in a way that we do not know")
        return results[0]


def _to(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
