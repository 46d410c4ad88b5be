"""The bytes that a device holds at the peak of a step, worked out from the model's anatomy. It needs no weights."""

import math
import re
from collections.abc import Collection
from functools import cache
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch

from nibbletune.config.options import AdapterOptions
from nibbletune.kernels import loss, tiles
from nibbletune.kernels.attention import BlockSizes
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.offload import FETCHED_LAYERS
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import adapters, experts
from nibbletune.model.adapted import AdaptedModel

_RUNTIME_BYTES = {"cpu": 560 << 20, "cuda": 512 << 20}  # Python and the libraries; on a GPU, kernels' workspaces.
# What transformers' own code saves for each channel, as autograd counts it. Recurrences run partly in float32.
_CONVOLUTION, _RECURRENCE, _RECURRENCE_IN_FLOAT32 = 7, 16, 17
_SPELT_OUT_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation")  # Each of their steps saves a tensor.
_ATTENTION = re.compile(r"attn|attention|\b[qkvo]_proj")
_HOST_RUNTIME_BYTES = 3 << 30  # Beside a GPU: the libraries, CUDA's, and a tensor on its way from the disk.
_LOGIT_BYTES = 12  # Three copies in float32.
_CAPPED_SCORE_COPIES = 7  # Scores, their tanh, the weights, and the gradients of these.
_MASK_MAKING_BYTES = 2  # By which the booleans that a mask is made from outweigh it.
_AT_THE_HEAD = 6  # Tensors as wide as the hidden states.
_SLACK, _HEAP_SLACK = 1.05, 1.25
_Value = TypeVar("_Value")


class MicroBatchSize(NamedTuple):
    tokens: int
    unpacked: int  # As mixers see them, with padding and with shared prefixes repeated.
    blocks: BlockSizes = BlockSizes()


class MemoryEstimator:
    def __init__(
        self,
        model: AdaptedModel,
        adapter: AdapterOptions,
        optim: str,
        devices: list[torch.device],
        heap_has_holes: bool,
        has_reference: bool = False,
    ) -> None:
        self.model, self.adapter, self.devices, self.kind = model, adapter, devices, devices[0].type
        self.anatomy, self.slack = model.anatomy, _HEAP_SLACK if heap_has_holes else _SLACK
        self.unit_bytes = {unit: sum(map(self._bytes, names)) for unit, names in self.anatomy.units.items()}
        self._trained = sum(parameter.numel() for parameter in adapters.parameters(model.module).values())
        # A weight, its gradient, two moments, and the reference's copy.
        self._bytes_per_trained = (10 if "8bit" in optim else 16) + 4 * has_reference
        matrices = (math.prod(model.weights.matrix_shape(name)) for name in model.weights.quantized)
        grouped = experts.GROUP_WEIGHTS if self.anatomy.stacks and devices[0].type == "cuda" else 0
        self._most_dequantized = max([grouped, *matrices])
        is_spelt_out = any(type(module).__name__ in _SPELT_OUT_ACTIVATIONS for module in model.layers[-1].modules())
        self._activation_copies = 5 if is_spelt_out else 2
        self.layer_bytes = [self.unit_bytes[layer] for layer in self.anatomy.layers]
        self._embedding_bytes = self.unit_bytes[self.anatomy.embedding]
        self._caps_scores = bool(getattr(model.source.text_config, "attn_logit_softcapping", None))
        self._saved = cache(self._saved_by_mean_layer)

    def estimate(
        self, plan: MemoryPlan, size: MicroBatchSize, parts: Collection[Optimization], shards: int
    ) -> dict[str, int]:
        anatomy, itemsize, spread = self.anatomy, self.model.precision.dtype.itemsize, len(self.devices)
        kept, hidden = len(anatomy.layers) - plan.checkpointed_layers, anatomy.hidden_size
        inputs = 0 if plan.host_inputs else plan.checkpointed_layers * hidden
        held = (kept * self.saved_per_token(size, parts) + inputs) / spread
        working, number_bytes = self._working(size, parts, is_recomputed=not kept), size.tokens * itemsize * self.slack
        logits = loss.TILE_ELEMENTS[self.kind] if Optimization.LOSS in parts else size.tokens * anatomy.vocab_size
        # The loss has freed its memory when the last layer's backward pass begins.
        loss_excess = max(0, _LOGIT_BYTES * logits + (_AT_THE_HEAD * hidden - working) * number_bytes)
        cast_copy = itemsize * kept / len(anatomy.layers)  # Of the adapter, in the layers that save theirs.
        return {
            "weights": int(self.weights(plan, shards)),
            "adapter": int(self._trained * (self._bytes_per_trained + cast_copy) / spread),
            "activations": int((held + working) * number_bytes + self._masks_and_scores(size, parts)),
            "workspace": int(self._most_dequantized * itemsize + loss_excess),
            "runtime": _RUNTIME_BYTES[self.kind],
        }

    def weights(self, plan: MemoryPlan, shards: int = 1) -> float:
        layers = self.layer_bytes
        others = sum(self.unit_bytes.values()) - sum(layers) - plan.host_embedding * self._embedding_bytes
        # FSDP holds the layer in use, and the next one both in its buffer and copied out of that.
        at_hand = 3 if shards > 1 else min(FETCHED_LAYERS, plan.host_layers)
        return (others + sum(layers[plan.host_layers :]) / shards) / len(self.devices) + at_hand * max(layers)

    def in_host(self, plan: MemoryPlan, tokens: int, shards: int) -> int:
        """A GPU rank's. torch pins memory in powers of two."""

        def pinned(size: float) -> int:
            return 2 ** math.ceil(math.log2(max(1, size)))

        matrices = (name for layer in self.anatomy.layers[: plan.host_layers] for name in self.model.matrices(layer))
        one_input = pinned(tokens * self.anatomy.hidden_size * self.model.precision.dtype.itemsize)
        return int(
            sum(pinned(self._bytes(name) / shards) for name in matrices)
            + plan.host_inputs * plan.checkpointed_layers * one_input
            + plan.host_embedding * self._embedding_bytes
            + _HOST_RUNTIME_BYTES
        )

    def for_generation(self) -> int:
        """Beside the weights and the tokens: the adapter, and room to dequantize."""
        dequantized = self._most_dequantized * self.model.precision.dtype.itemsize
        return dequantized + 4 * self._trained + _RUNTIME_BYTES[self.kind]

    def eight_bits_extra(self) -> float:
        """What the weights would take beyond their 4 bits."""
        return sum(self.anatomy.shapes[name].numel() - self._bytes(name) for name in self.model.weights.quantized)

    def saved_per_token(self, size: MicroBatchSize, parts: Collection[Optimization]) -> float:
        """Numbers that a layer keeps for the backward pass, as a mean over the layers."""
        in_mixers = sum(self._saved_by_mixer(name, size.tokens) for name in self.anatomy.mixers)
        in_mixers *= size.unpacked / size.tokens / len(self.anatomy.layers)
        return sum(self._saved(frozenset(parts))) + in_mixers + self._copied_keys(size, parts)

    def _copied_keys(self, size: MicroBatchSize, parts: Collection[Optimization]) -> float:
        """Numbers a token by which attention without a GPU's fused kernels saves more keys and values than it gets."""
        if _has_attention_kernel(parts):
            return 0
        anatomy = self.anatomy
        saved_heads = anatomy.query_heads if self.kind == "cuda" or self._caps_scores else anatomy.key_heads
        copies = max(size.blocks.gathered_keys, size.tokens) / size.tokens
        head_size = anatomy.head_size or anatomy.hidden_size // anatomy.query_heads
        return 2 * head_size * (saved_heads * copies - anatomy.key_heads)

    def _masks_and_scores(self, size: MicroBatchSize, parts: Collection[Optimization]) -> int:
        """The bytes of attention without those kernels that grow with the square of an example's length."""
        if _has_attention_kernel(parts):
            return 0
        blocks, itemsize = size.blocks, self.model.precision.dtype.itemsize
        making = min(blocks.masked_pairs, blocks.most_pairs) * _MASK_MAKING_BYTES
        scores = blocks.most_pairs * self.anatomy.query_heads if self._caps_scores else 0
        return blocks.masked_pairs * itemsize + max(making, scores * _CAPPED_SCORE_COPIES * itemsize)

    def _working(self, size: MicroBatchSize, parts: Collection[Optimization], is_recomputed: bool) -> float:
        """Numbers a token that one layer's backward pass holds, as benchmarks/long_context.py counts them."""
        saved, hidden = self.saved_per_token(size, parts), self.anatomy.hidden_size
        _, wide = self._saved(frozenset(parts))
        narrow, is_fused = saved - wide, self.kind == "cuda" and Optimization.COMPILED in parts
        is_tiled = is_recomputed and Optimization.TILES in parts
        at_once = min(1, tiles.TILE_TOKENS[self.kind] / size.tokens) if is_tiled else 1
        in_feed_forward = narrow + wide * at_once * (3 if is_fused else 4) + (2 if is_fused else 4) * hidden
        in_attention = narrow * (1.7 if is_fused and not self.anatomy.mixers else 2.5)
        return max(in_feed_forward, in_attention) - (0 if is_recomputed else saved)

    def _bytes(self, name: str) -> float:
        model = self.model
        count = 0 if name in self.anatomy.tied else self.anatomy.shapes[name].numel()
        if name not in model.weights.quantized:
            return count * model.dtype_of(name).itemsize
        return count * model.weights.bytes_per_quantized_weight

    def _saved_by_mean_layer(self, parts: Collection[Optimization]) -> tuple[float, float]:
        whole, in_tiles = zip(*(self._saved_by_layer(name, parts) for name in self.anatomy.layers), strict=True)
        return fmean(whole), fmean(in_tiles)

    def _saved_by_layer(self, layer: str, parts: Collection[Optimization]) -> tuple[float, float]:
        """Outside its mixers: what tiles cannot reach, and what they can."""
        anatomy, hidden = self.anatomy, self.anatomy.hidden_size
        recurrent = tuple(f"{name}." for name in anatomy.mixers if self._has_convolution(name))
        linears = _within(layer, anatomy.linears)
        linears = {name: shape for name, shape in linears.items() if not name.startswith(recurrent)}
        tensors = _within(layer, anatomy.shapes)
        norms = sum(shape == (hidden,) for name, shape in tensors.items() if name.endswith("weight")) or 2
        saved: float = norms * (2 if Optimization.NORMS in parts else 3) * hidden
        if attention := [shape for name, shape in linears.items() if _ATTENTION.search(name)]:
            projected, queries = sum(outputs for outputs, _ in attention) - hidden, attention[-1][1]
            has_head_norms = any(".q_norm." in name for name in tensors)
            saved += projected * (2 if has_head_norms else 1) + 2 * queries
        wide = self._saved_by_mlp({name: own for name, own in linears.items() if not _ATTENTION.search(name)}, parts)
        # Each active expert keeps the outputs of its two projections.
        wide += anatomy.active_experts * sum(stack.outputs for stack in _within(layer, anatomy.stacks).values())
        saved += self._saved_by_lora(layer, parts)
        blocks = tuple(f"{name}." for name in anatomy.feed_forwards if name.startswith(f"{layer}."))
        is_reached = blocks and all(name.startswith(blocks) for name in _within(layer, anatomy.stacks))
        return (saved, wide) if is_reached else (saved + wide, 0)

    def _saved_by_mlp(self, linears: dict[str, torch.Size], parts: Collection[Optimization]) -> float:
        """What its first projections give; and as much again for the activation, unless that is fused."""
        hidden, names = self.anatomy.hidden_size, " ".join(linears)
        widened = sum(outputs for outputs, _ in linears.values() if outputs != hidden) or 2 * hidden * bool(linears)
        is_fused = "gate_proj" in names and Optimization.MLP in parts and not self.adapter.use_dora
        saved = widened if is_fused else self._activation_copies * widened
        unstacked = len(set(re.findall(r"\.experts\.(\w+)", names)))  # A repository's own code may have a module each.
        active = getattr(self.model.source.text_config, "num_experts_per_tok", 1)
        return active * (saved / unstacked + 3 * hidden) if unstacked else saved

    def _saved_by_lora(self, layer: str, parts: Collection[Optimization]) -> float:
        adapted = adapters.lora_layers(self.model.module.get_submodule(layer))
        saved: float = sum(own.r[adapters.NAME] for own in adapted)
        if self.adapter.lora_dropout:  # A mask on the fast path; a mask and a copy on the stock path.
            saved += sum(own.in_features for own in adapted) * (0.5 if Optimization.LORA in parts else 2)
        if self.adapter.use_dora:
            saved += sum(own.out_features for own in adapted)
        return saved

    def _has_convolution(self, mixer: str) -> bool:
        return any(len(shape) == 3 for shape in _within(mixer, self.anatomy.shapes).values())

    def _saved_by_mixer(self, mixer: str, tokens: int) -> float:
        if not self._has_convolution(mixer):
            return 2 * tokens  # An indexer's mask.
        hidden, linears = self.anatomy.hidden_size, _within(mixer, self.anatomy.linears).values()
        channels = max((inputs for outputs, inputs in linears if outputs == hidden), default=hidden)
        if f"{mixer}.A_log" not in self.anatomy.shapes:
            return channels * _CONVOLUTION
        return channels * (_RECURRENCE + _RECURRENCE_IN_FLOAT32 * 4 / self.model.precision.dtype.itemsize)


def _has_attention_kernel(parts: Collection[Optimization]) -> bool:
    return Optimization.VARLEN in parts or Optimization.FLEX in parts


def _within(module: str, by_name: dict[str, _Value]) -> dict[str, _Value]:
    return {name: value for name, value in by_name.items() if name.startswith(f"{module}.")}
