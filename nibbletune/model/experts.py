"""A layer's experts with LoRA, plugged in through transformers' ExpertsInterface.

Tokens are sorted by expert. A few experts at a time are dequantized, and again in the backward pass. LoRA runs beside
the frozen product, where PEFT would add B A to the whole stack, and keeps no copy of its input. The host waits once a
layer, for the experts' loads.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

from nibbletune.formats.layers import QuantizedStack
from nibbletune.model.adapters import expert_factors

IMPLEMENTATION = "nibbletune_experts"
GROUP_WEIGHTS = 1 << 25  # How many are dequantized at once for a grouped product.


@dataclass(frozen=True)
class _Group:
    """Neighbouring experts, and their rows."""

    first: int
    end: int
    loads: list[int]  # How many rows each one has.
    row_ends: Tensor | None  # Where each one's rows end, on a card that has a kernel for grouped products.
    expert_of_row: Tensor

    def multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        if len(weights) == 1:
            return x @ weights[0]
        if self.row_ends is None:
            return torch.cat([rows @ weight for rows, weight in zip(x.split(self.loads), weights, strict=True)])
        return F.grouped_mm(x.contiguous(), weights, offs=self.row_ends)


def _has_grouped_kernel(device: torch.device) -> bool:
    """Whether `grouped_mm` is one kernel. Elsewhere torch loops, and waits for the host to learn the experts' loads."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)


class _Recipe(NamedTuple):
    """How to make a projection's input again, from tensors that the backward pass keeps anyway."""

    make: Callable[..., Tensor]
    ingredients: tuple[Tensor, ...]


class Projection:
    """The up or the down projection of all a layer's experts, with its adapter if it has one."""

    def __init__(self, module: Any, name: str, lora: Any) -> None:
        """`lora` is PEFT's wrapper of this parameter, if it has one. It then only holds the factors."""
        self.module = module
        self.name = name
        self.lora = lora
        if lora is not None:
            lora.forward = lambda *arguments, **named: lora.base_layer(*arguments, **named)

    def weights(self, first: int, end: int) -> Tensor:
        """The frozen weights of these experts, as (experts, outputs, inputs)."""
        held = getattr(self.module, self.name)
        if isinstance(held, QuantizedStack):
            return held.weights(first, end)
        return held[first:end].mT if self.module.is_transposed else held[first:end]

    def factors(self, at_once: int, dtype: torch.dtype) -> dict[int, tuple[Tensor, Tensor]]:
        """Each group's A and scaled B, as (experts, rank, width). `split` has one backward step for them all."""
        if self.lora is None or self.lora.disable_adapters:
            return {}
        downs, ups = expert_factors(self.lora)
        by_group = zip(downs.to(dtype).split(at_once), ups.to(dtype).split(at_once), strict=True)
        return dict(enumerate(by_group))

    def __call__(self, x: Tensor, recipe: _Recipe, group: _Group, factors: tuple[Tensor, Tensor] | None) -> Tensor:
        y = _FrozenProduct.apply(x, self, group)
        if factors:  # All of a group's adapters are narrow enough to run, and mask, as one.
            down, up = factors
            low = _RecomputingLinear.apply(x, down.flatten(0, 1), recipe.make, *recipe.ingredients)
            if len(down) > 1:
                is_routed = group.expert_of_row[:, None] == torch.arange(group.first, group.end, device=x.device)
                low = low * is_routed.repeat_interleave(down.shape[1], dim=1)
            y = y.addmm_(low, up.flatten(0, 1))
        if self.module.has_bias:
            y = y + getattr(self.module, f"{self.name}_bias")[group.expert_of_row].to(y.dtype)
        return y


class _FrozenProduct(torch.autograd.Function):
    """A group's x W^T, which dequantizes W again in the backward pass instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, group: _Group) -> Tensor:
        ctx.projection = projection
        ctx.group = group
        return group.multiply(x, projection.weights(group.first, group.end).to(x.dtype).mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        group = ctx.group
        return group.multiply(grad, ctx.projection.weights(group.first, group.end).to(grad.dtype)), None, None


class _RecomputingLinear(torch.autograd.Function):
    """x W^T, which makes x again in the backward pass instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
        ctx.make = make
        ctx.save_for_backward(weight, *ingredients)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *ingredients = ctx.saved_tensors
        dx = grad @ weight
        dweight = grad.T @ ctx.make(*ingredients)
        return dx, dweight, None, *(None for _ in ingredients)


@dataclass
class Experts:
    """The forward of a layer's experts. A row is one token on its way through one of its experts."""

    up: Projection  # With the gate, if there is one.
    down: Projection
    count: int
    weights_per_expert: int  # Of the larger projection.
    dtype: torch.dtype
    is_grouped: bool = False

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module = self.up.module
        tokens, active = top_k_index.shape
        at_once = max(1, GROUP_WEIGHTS // self.weights_per_expert) if self.is_grouped else 1

        # Sort the rows by expert, and cut them into groups of `at_once` experts.
        expert_of_row, order = top_k_index.flatten().sort(stable=True)
        starts, host_starts = _row_starts(expert_of_row, self.count)
        loads = [end - start for start, end in itertools.pairwise(host_starts)]
        spans = list(itertools.pairwise([*range(0, self.count, at_once), self.count]))
        sizes = [sum(loads[first:end]) for first, end in spans]
        has_kernel = self.is_grouped and _has_grouped_kernel(order.device)

        # Run each group that has rows.
        hidden = hidden_states.to(self.dtype)
        token_of_row = order // active
        inputs = _rows_of(hidden, token_of_row).split(sizes)
        up_factors = self.up.factors(at_once, self.dtype)
        down_factors = self.down.factors(at_once, self.dtype)
        outputs = []
        by_group = zip(inputs, token_of_row.split(sizes), expert_of_row.split(sizes), strict=True)
        for index, (x, group_tokens, group_experts) in enumerate(by_group):
            if len(x) == 0:
                continue
            first, end = spans[index]
            row_ends = starts[first + 1 : end + 1] - host_starts[first] if has_kernel else None
            group = _Group(first, end, loads[first:end], row_ends, group_experts)
            y = self.up(x, _Recipe(_rows_of, (hidden, group_tokens)), group, up_factors.get(index))
            x = checkpoint(self._activate, y, use_reentrant=False, preserve_rng_state=False)
            outputs.append(self.down(x, _Recipe(self._activate, (y,)), group, down_factors.get(index)))
        y = torch.cat(outputs)
        if module.has_post_expert_norm:
            y = module._apply_post_expert_norm(y, expert_of_row)

        # Give each token the weighted sum of its rows.
        by_token = y.index_select(0, order.argsort()).view(tokens, active, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _activate(self, y: Tensor) -> Tensor:
        module = self.up.module
        return (module._apply_gate(y) if module.has_gate else module.act_fn(y)).to(self.dtype)


def _row_starts(expert_of_row: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """Where each expert's rows begin: on the device, and for the host, which waits here."""
    starts = torch.searchsorted(expert_of_row, torch.arange(count + 1, device=expert_of_row.device), out_int32=True)
    return starts, starts.tolist()


def _rows_of(hidden: Tensor, tokens: Tensor) -> Tensor:
    return hidden.index_select(0, tokens)


def plug_in(layers: list[Experts]) -> None:
    """Have transformers call these in place of its own experts' forward."""
    ExpertsInterface.register(IMPLEMENTATION, lambda module, *routed, **named: module.runner(*routed, **named))
    for experts in layers:
        experts.up.module.runner = experts
        experts.up.module.config._experts_implementation_internal = IMPLEMENTATION
