"""Before step 1, the fast path is compared with the stock path on the real model and device.

A part that disagrees or raises is turned off. That is how an architecture or a GPU that we never saw stays correct.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.devices import fusion
from nibbletune.devices.copies import FAULTY_COPIES
from nibbletune.engine.comparisons import LayerByLayer, WholeModel
from nibbletune.engine.policy import Policy
from nibbletune.formats.layers import QuantizedLinear, dequantize_with
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure, brief
from nibbletune.kernels import fused_norm, loss
from nibbletune.kernels.fast_path import GPU_ONLY, NEED_PACKING, Optimization
from nibbletune.memory.plan import MemoryPlan

_TEXT = (
    "A small boat left the harbour at dawn, and by noon it had passed the last of the islands. The crew ate bread "
    "and cheese, mended two nets, and watched the weather turn. When the rain came they were already on their way "
    "home, with enough fish to pay for the fuel and a little more."
)
_SHORT_LENGTH, _LONG_LENGTH = 22, 144
_TILE_TOKENS = 48
PACK_TOKENS = 3 * _LONG_LENGTH  # At most. They span several blocks of attention, and several tiles of a GPU's kernels.


@bars.phase("Checking the fast path")
def enable_what_passes(
    policy: Policy,
    plan: MemoryPlan,
    tokenizer: Any,
    on_any_rank: Callable[[bool], bool],
    recover: Callable[[], None],
    for_plan: Collection[Optimization] = (),
) -> None:
    """Turn on every part that runs and passes on every rank. `recover` cleans up after a pass that raised.

    `for_plan` are the parts that only some memory plans have a use for.
    """
    text_ids = tokenizer(_TEXT).input_ids
    context = policy.model.source.context_length or _LONG_LENGTH
    short, long = (_groups(text_ids, min(length, context)) for length in (_SHORT_LENGTH, _LONG_LENGTH))
    fast_path = policy.fast_path
    comparisons = _whole_model(policy, plan, short, on_any_rank), LayerByLayer(policy, long)

    def fault_of(parts: Collection[Optimization]) -> str | None:
        try:
            fast_path.use(parts)
            errors = [comparison.errors() for comparison in comparisons]
            leak = _leak(policy, short) if Optimization.PACKING in parts else None
            transform = _unknown_transform(policy) if Optimization.LOSS in parts else None
            fault = leak or transform
        except Exception as error:  # Whatever an unknown model raises, the answer is to do without the part.
            fault = brief(error)
            recover()
        if on_any_rank(fault is not None):
            return fault or "it failed on another rank"
        faults = (comparison.fault(own, on_any_rank) for comparison, own in zip(comparisons, errors, strict=True))
        return next(filter(None, faults), None)

    candidates = parts = [*_that_can_compile(policy, on_any_rank), *for_plan]
    tile_tokens, fast_path.tile_tokens = fast_path.tile_tokens, _TILE_TOKENS
    if fault_of(candidates):
        parts = []
        for part in candidates:
            if part in NEED_PACKING and Optimization.PACKING not in parts:
                continue
            fast_path.ran.discard(part)
            if fault := fault_of([*parts, part]):
                console.notice(f"the fast path runs without {part} on this model: {fault.rstrip('.')}.")
            else:
                parts.append(part)
    fast_path.tile_tokens = tile_tokens
    fast_path.use([part for part in parts if part not in GPU_ONLY or on_any_rank(part in fast_path.ran)])


def _whole_model(
    policy: Policy, plan: MemoryPlan, groups: list[Group], on_any_rank: Callable[[bool], bool]
) -> WholeModel:
    """Its reference keeps the layers' inputs on the device. Unlike a part, the plan cannot do without the host's."""
    policy.apply_plan(replace(plan, host_inputs=False))
    comparison = WholeModel(policy, groups)
    if plan.host_inputs:
        _ = comparison.noise  # Measured now, before any fault of the copies could count as noise.
    policy.apply_plan(plan)
    if plan.host_inputs and comparison.fault(comparison.errors(), on_any_rank):
        raise Failure(f"the gradient changes when the layers' inputs wait in host memory. {FAULTY_COPIES}")
    return comparison


def _that_can_compile(policy: Policy, on_any_rank: Callable[[bool], bool]) -> list[Optimization]:
    """The candidates. A missing compiler is found outside any pass, where FSDP's other ranks would be left waiting."""
    candidates, fault = policy.fast_path.candidates(), None
    if Optimization.COMPILED not in candidates:
        return candidates
    try:
        ones = torch.ones(2, 16, device=policy.device, dtype=policy.model.precision.dtype)
        fusion.compiled(fused_norm.normalize)(ones, ones[0], 1.0)
    except Exception as error:  # Most often the C compiler that Triton needs is missing.
        fault = brief(error).rstrip(".")
    if not on_any_rank(fault is not None):
        return candidates
    console.notice(f"the fast path runs without {Optimization.COMPILED}: {fault or 'they fail on another rank'}.")
    return [part for part in candidates if part not in (Optimization.COMPILED, Optimization.FLEX)]


def compile_dequantizing(policy: Policy) -> None:
    """For generation, which has no other use for the fast path. One layer of each kind and shape is checked."""
    model = policy.model
    host_layers = policy.offloader.host_layers
    kinds = {
        (linear.codec, linear.in_features): (index, linear)
        for index, layer in enumerate(model.layers)
        for linear in layer.modules()
        if isinstance(linear, QuantizedLinear)
    }
    try:
        for index, linear in kinds.values():
            if index < len(host_layers):
                host_layers.fetch(index)
            expected, linear.fuse = linear.weight, fusion.compiled
            torch.testing.assert_close(linear.weight, expected)
    except Exception as error:
        console.notice(f"generating without {Optimization.COMPILED}: {brief(error).rstrip('.')}.")
        dequantize_with(model.module, fusion.eager)
    else:
        dequantize_with(model.module, fusion.compiled)


def _groups(text_ids: list[int], length: int) -> list[Group]:
    """Two with a prefix in common, part of it trained, and one that stands apart."""
    first, second, third = np.resize(np.array(text_ids, np.int32), (3, length))
    shared = max(10, length // 4)
    sequences = first, np.concatenate([first[:shared], second[: shared - 1 : -1]]), third[: length * 2 // 3][::-1]
    return [Group(TokenSequence(sequence.copy(), np.arange(len(sequence)) >= 6)) for sequence in sequences]


@torch.no_grad()
def _unknown_transform(policy: Policy) -> str | None:
    _, returned = policy.replacing_head(policy.filler(), lambda hidden, head: None)
    is_known = torch.allclose(
        returned.float().cpu(), policy.logit_transform(torch.tensor(loss.TRIAL_LOGITS)), rtol=1e-2
    )
    return None if is_known else "the model changes its logits in a way that we do not know"


def _leak(policy: Policy, groups: list[Group]) -> str | None:
    """The last example's loss must have a gradient of exactly zero at the tokens of the others, in any precision."""
    (batch,) = policy.batches(groups, PACK_TOKENS)
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with policy.module.get_input_embeddings().register_forward_hook(watch):
        logprobs = policy.logprobs(batch).values
    logprobs[torch.from_numpy(batch.group_of_label == batch.group_of_label[-1])].mean().mul(2.0**-4).backward()
    policy.module.zero_grad()
    assert batch.reach is not None and embedded[0].grad is not None
    foreign = torch.from_numpy(batch.reach <= batch.starts[-1])
    return "packed examples would see each other" if embedded[0].grad[0].cpu()[foreign].any() else None
