"""The activations that training holds, counted from the model's anatomy.

Counts are of numbers in the compute dtype, for one token, unless a name says bytes. A "mixer" is the anatomy's word
for a recurrent layer, a convolution or indexed attention.
"""

import re
from collections.abc import Collection
from functools import cache
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch

from nibbletune.base.anatomy import Anatomy
from nibbletune.config.options import AdapterOptions
from nibbletune.kernels import tiles
from nibbletune.kernels.attention import BlockSizes
from nibbletune.kernels.fast_path import Optimization
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel

# What transformers' own code saves for each channel, as autograd counts it. Recurrences run partly in float32.
_SAVED_BY_CONVOLUTION = 7
_SAVED_BY_RECURRENCE = 16
_SAVED_BY_RECURRENCE_IN_FLOAT32 = 17
_SPELT_OUT_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation")  # Each of their steps saves a tensor.
_ATTENTION = re.compile(r"attn|attention|\b[qkvo]_proj")
_CAPPED_SCORE_COPIES = 7  # Scores, their tanh, the weights, and the gradients of these.
_MASK_MAKING_BYTES = 2  # By which the booleans that a mask is made from outweigh it.
_Value = TypeVar("_Value")


class MicroBatchSize(NamedTuple):
    """The measures of a micro-batch that its memory grows with."""

    tokens: int
    unpacked: int  # Its tokens as recurrent layers see them, with padding and with shared prefixes repeated.
    blocks: BlockSizes = BlockSizes()


class _Saved(NamedTuple):
    """What a layer saves outside its mixers."""

    untiled: float  # What tiles cannot reach.
    tileable: float  # What they can: the feed-forward's wide tensors.


class ActivationCounter:
    """Counts what a layer saves for the backward pass, and what that pass holds while it runs."""

    def __init__(self, model: AdaptedModel, adapter: AdapterOptions, device_type: str) -> None:
        self.model = model
        self.anatomy = model.anatomy
        self.adapter = adapter
        self.device_type = device_type
        is_spelt_out = any(type(module).__name__ in _SPELT_OUT_ACTIVATIONS for module in model.layers[-1].modules())
        self._activation_copies = 5 if is_spelt_out else 2
        self._caps_scores = bool(getattr(model.source.text_config, "attn_logit_softcapping", None))
        self._saved_by_mean_layer = cache(self._average_over_layers)

    def saved_per_token(self, size: MicroBatchSize, optimizations: Collection[Optimization]) -> float:
        """What a layer keeps for the backward pass, as a mean over the layers."""
        outside_mixers = sum(self._saved_by_mean_layer(frozenset(optimizations)))
        in_mixers = sum(self._saved_by_mixer(name, size.tokens) for name in self.anatomy.mixers)
        in_mixers *= size.unpacked / size.tokens / len(self.anatomy.layers)
        return outside_mixers + in_mixers + self._copied_keys(size, optimizations)

    def working_per_token(
        self, size: MicroBatchSize, optimizations: Collection[Optimization], is_recomputed: bool
    ) -> float:
        """What one layer's backward pass holds, beyond what the forward pass has left it.

        The factors are as benchmarks/long_context.py counts them.
        """
        saved = self.saved_per_token(size, optimizations)
        tileable = self._saved_by_mean_layer(frozenset(optimizations)).tileable
        untiled = saved - tileable
        is_tiled = is_recomputed and Optimization.TILES in optimizations
        share_at_once = min(1, tiles.TILE_TOKENS[self.device_type] / size.tokens) if is_tiled else 1

        is_compiled = self.device_type == "cuda" and Optimization.COMPILED in optimizations
        tileable_copies = 3 if is_compiled else 4
        hidden_copies = 2 if is_compiled else 4
        untiled_copies = 1.7 if is_compiled and not self.anatomy.mixers else 2.5
        in_feed_forward = (
            untiled + tileable * share_at_once * tileable_copies + hidden_copies * self.anatomy.hidden_size
        )
        in_attention = untiled * untiled_copies
        peak = max(in_feed_forward, in_attention)
        return peak if is_recomputed else peak - saved

    def mask_and_score_bytes(self, size: MicroBatchSize, optimizations: Collection[Optimization]) -> int:
        """The bytes that grow with the square of an example's length. A GPU's attention kernels have none."""
        if _has_attention_kernel(optimizations):
            return 0
        blocks = size.blocks
        itemsize = self.model.precision.dtype.itemsize
        masks = blocks.masked_pairs * itemsize
        making_a_mask = min(blocks.masked_pairs, blocks.most_pairs) * _MASK_MAKING_BYTES
        score_count = blocks.most_pairs * self.anatomy.query_heads if self._caps_scores else 0
        return masks + max(making_a_mask, score_count * _CAPPED_SCORE_COPIES * itemsize)

    def _copied_keys(self, size: MicroBatchSize, optimizations: Collection[Optimization]) -> float:
        """The keys and values that attention by blocks saves, beyond those that it is given."""
        if _has_attention_kernel(optimizations) or self._is_tiled(optimizations):
            return 0
        anatomy = self.anatomy
        saved_heads = anatomy.query_heads if self.device_type == "cuda" or self._caps_scores else anatomy.key_heads
        copies = max(size.blocks.gathered_keys, size.tokens) / size.tokens
        head_size = anatomy.head_size or anatomy.hidden_size // anatomy.query_heads
        return 2 * head_size * (saved_heads * copies - anatomy.key_heads)

    def _is_tiled(self, optimizations: Collection[Optimization]) -> bool:
        return Optimization.CPU_ATTENTION in optimizations and not self._caps_scores

    def _average_over_layers(self, optimizations: Collection[Optimization]) -> _Saved:
        by_layer = [self._saved_by_layer(name, optimizations) for name in self.anatomy.layers]
        return _Saved(fmean(saved.untiled for saved in by_layer), fmean(saved.tileable for saved in by_layer))

    def _saved_by_layer(self, layer: str, optimizations: Collection[Optimization]) -> _Saved:
        anatomy = self.anatomy
        recurrent = tuple(f"{name}." for name in anatomy.mixers if self._has_convolution(name))
        linears = _within(layer, anatomy.linears)
        linears = {name: shape for name, shape in linears.items() if not name.startswith(recurrent)}
        attention = [shape for name, shape in linears.items() if _ATTENTION.search(name)]
        mlp = {name: shape for name, shape in linears.items() if not _ATTENTION.search(name)}
        stacks = _within(layer, anatomy.stacks)

        untiled: float = self._saved_by_norms(layer, optimizations) + self._saved_by_attention(
            layer, attention, optimizations
        )
        untiled += self._saved_by_lora(layer, optimizations)
        in_feed_forward = self._saved_by_mlp(mlp, optimizations)
        # Each active expert keeps the outputs of its two projections.
        in_feed_forward += anatomy.active_experts * sum(stack.outputs for stack in stacks.values())

        tiled_modules = tuple(f"{name}." for name in anatomy.feed_forwards if name.startswith(f"{layer}."))
        if tiled_modules and all(name.startswith(tiled_modules) for name in stacks):
            return _Saved(untiled, tileable=in_feed_forward)
        return _Saved(untiled + in_feed_forward, tileable=0)

    def _saved_by_norms(self, layer: str, optimizations: Collection[Optimization]) -> int:
        hidden = self.anatomy.hidden_size
        tensors = _within(layer, self.anatomy.shapes)
        weighted_norms = sum(shape == (hidden,) for name, shape in tensors.items() if name.endswith("weight"))
        norms = weighted_norms or 2
        copies = 2 if Optimization.NORMS in optimizations else 3
        return norms * copies * hidden

    def _saved_by_attention(
        self, layer: str, projections: list[torch.Size], optimizations: Collection[Optimization]
    ) -> int:
        """`projections` are the shapes of its linear layers, with the output's last."""
        if not projections:
            return 0
        queries_keys_values = sum(outputs for outputs, _ in projections) - self.anatomy.hidden_size
        _, query_width = projections[-1]
        has_head_norms = any(".q_norm." in name for name in _within(layer, self.anatomy.shapes))
        copies = 2 if has_head_norms else 1
        outputs = 1 if self._is_tiled(optimizations) else 2  # The kernel's, and the next projection's input.
        return queries_keys_values * copies + outputs * query_width

    def _saved_by_mlp(self, linears: dict[str, torch.Size], optimizations: Collection[Optimization]) -> float:
        """What its first projections give; and as much again for the activation, unless that is fused."""
        if not linears:
            return 0
        hidden = self.anatomy.hidden_size
        names = " ".join(linears)
        widened = sum(outputs for outputs, _ in linears.values() if outputs != hidden) or 2 * hidden
        is_fused = "gate_proj" in names and Optimization.MLP in optimizations and not self.adapter.use_dora
        saved = widened if is_fused else self._activation_copies * widened

        # A repository's own code may have a module for each expert, in place of a stack.
        expert_modules = len(set(re.findall(r"\.experts\.(\w+)", names)))
        if not expert_modules:
            return saved
        active_experts = getattr(self.model.source.text_config, "num_experts_per_tok", 1)
        return active_experts * (saved / expert_modules + 3 * hidden)

    def _saved_by_lora(self, layer: str, optimizations: Collection[Optimization]) -> float:
        adapted = adapters.lora_layers(self.model.module.get_submodule(layer))
        saved: float = sum(linear.r[adapters.NAME] for linear in adapted)
        if self.adapter.lora_dropout:
            # A mask on the fast path; a mask and a copy without it.
            per_input = 0.5 if Optimization.LORA in optimizations else 2
            saved += sum(linear.in_features for linear in adapted) * per_input
        if self.adapter.use_dora:
            saved += sum(linear.out_features for linear in adapted)
        return saved

    def _has_convolution(self, mixer: str) -> bool:
        return any(len(shape) == 3 for shape in _within(mixer, self.anatomy.shapes).values())

    def _saved_by_mixer(self, mixer: str, tokens: int) -> float:
        if not self._has_convolution(mixer):
            return 2 * tokens  # An indexer's mask.
        channels = self.anatomy.channels_of(mixer)
        if not self.anatomy.is_recurrent(mixer):
            return channels * _SAVED_BY_CONVOLUTION
        in_float32 = _SAVED_BY_RECURRENCE_IN_FLOAT32 * torch.float32.itemsize / self.model.precision.dtype.itemsize
        return channels * (_SAVED_BY_RECURRENCE + in_float32)


def forward_bytes_per_token(anatomy: Anatomy, dtype: torch.dtype) -> int:
    """What a pass with no gradient holds: one layer's projections, and what is made of them."""
    return 2 * anatomy.projected_per_token // len(anatomy.layers) * dtype.itemsize


def _has_attention_kernel(optimizations: Collection[Optimization]) -> bool:
    return Optimization.VARLEN in optimizations or Optimization.FLEX in optimizations


def _within(module: str, by_name: dict[str, _Value]) -> dict[str, _Value]:
    return {name: value for name, value in by_name.items() if name.startswith(f"{module}.")}
