"""Before step 1, the fast path is compared with transformers' own code on the real model and device.

An optimization that disagrees or raises is turned off. That is how an architecture or a GPU that we never saw stays
correct. A verdict that finds no fault is kept, and a fault is looked for again in every run.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.devices import fusion
from nibbletune.devices.copies import FAULTY_COPIES
from nibbletune.engine.comparisons import FAILED_ELSEWHERE, Comparison, ForwardOnly, LayerByLayer, WholeModel
from nibbletune.engine.policy import Policy
from nibbletune.engine.verdicts import KeptVerdict
from nibbletune.formats.layers import QuantizedLinear, dequantize_with
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure, brief
from nibbletune.kernels import fused_norm, loss
from nibbletune.kernels.fast_path import MAY_BE_IDLE, NEED_PACKING, Optimization
from nibbletune.kernels.outputs import in_form_of, main_output
from nibbletune.memory.plan import MemoryPlan

_TEXT = (
    "A small boat left the harbour at dawn, and by noon it had passed the last of the islands. The crew ate bread "
    "and cheese, mended two nets, and watched the weather turn. When the rain came they were already on their way "
    "home, with enough fish to pay for the fuel and a little more."
)
_SHORT_LENGTH = 22
_MEDIUM_LENGTH = 48
_LONG_LENGTH = 144
_PROMPT_TOKENS = 6  # Of each sequence, which are not trained.
_TILE_TOKENS = 40  # So that a long text takes several, packed or not.
_LEAK_LOSS_SCALE = 2.0**-4
PACK_TOKENS = 3 * _LONG_LENGTH  # A step of so many takes at least the memory that the check does.


@bars.phase("Checking the fast path")
def enable_what_passes(
    policy: Policy,
    plan: MemoryPlan,
    tokenizer: Any,
    on_any_rank: Callable[[bool], bool],
    recover: Callable[[], None],
    for_plan: Collection[Optimization] = (),
) -> None:
    """Turn on every optimization that runs and passes on every rank.

    `recover` cleans up after a micro-batch that raised. `for_plan` are the optimizations that only some memory plans
    have a use for.
    """

    def prepare() -> _Check:
        short, long = _short_and_long_groups(policy, tokenizer)
        comparisons = [_whole_model(policy, plan, short, on_any_rank), LayerByLayer(policy, long)]
        return _Check(policy, comparisons, short, on_any_rank, recover)

    candidates = [*_candidates(policy, on_any_rank), *for_plan]
    uses_host = plan != plan.resident()  # Its copies depend on the machine, and not only on its kind.
    verdict = None if uses_host else KeptVerdict(policy, "training", candidates, bool(plan.checkpointed_layers))
    _enable(policy, prepare, candidates, verdict, on_any_rank)


@bars.phase("Checking the teacher's fast path")
def enable_for_teacher(
    policy: Policy, tokenizer: Any, on_any_rank: Callable[[bool], bool], recover: Callable[[], None]
) -> None:
    """The same for a model that only runs forwards."""

    def prepare() -> _Check:
        short, long = _short_and_long_groups(policy, tokenizer)
        return _Check(policy, [ForwardOnly(policy, long)], short, on_any_rank, recover)

    candidates = _candidates(policy, on_any_rank)
    _enable(policy, prepare, candidates, KeptVerdict(policy, "teaching", candidates), on_any_rank)


def _short_and_long_groups(policy: Policy, tokenizer: Any) -> tuple[list[Group], list[Group]]:
    text_ids = tokenizer(_TEXT).input_ids
    long_length = _long_length(policy)
    context = policy.model.source.context_length or long_length
    return _groups(text_ids, min(_SHORT_LENGTH, context)), _groups(text_ids, min(long_length, context))


def _long_length(policy: Policy) -> int:
    """Enough to span a GPU kernel's tiles or a recurrent layer's chunks, which cannot shrink as our blocks can."""
    return _LONG_LENGTH if policy.device.type == "cuda" or policy.model.anatomy.mixers else _MEDIUM_LENGTH


def _enable(
    policy: Policy,
    prepare: Callable[[], "_Check"],
    candidates: list[Optimization],
    verdict: KeptVerdict | None,
    on_any_rank: Callable[[bool], bool],
) -> None:
    """`prepare` measures the references, which a kept verdict spares."""
    fast_path = policy.fast_path
    kept: Any = verdict.read() if verdict else None
    if not on_any_rank(kept is None):
        fast_path.use([optimization for optimization in candidates if optimization in kept])
        return

    check = prepare()
    passed = candidates
    with fast_path.in_smaller_pieces(_TILE_TOKENS, block_tokens=_long_length(policy)):
        if check.fault(candidates):  # Usually all pass together, which is much quicker to find.
            passed = check.one_by_one(candidates)

    useful = [
        optimization
        for optimization in passed
        if optimization not in MAY_BE_IDLE or on_any_rank(optimization in fast_path.ran)
    ]
    fast_path.use(useful)
    if verdict and passed == candidates and not any(comparison.is_swamped for comparison in check.comparisons):
        verdict.keep(useful)


@dataclass
class _Check:
    """Tries sets of optimizations, on all ranks together."""

    policy: Policy
    comparisons: list[Comparison]
    short_groups: list[Group]
    on_any_rank: Callable[[bool], bool]
    recover: Callable[[], None]

    def fault(self, optimizations: Collection[Optimization]) -> str | None:
        """Turn these on, and say what is wrong with them, if anything."""
        policy = self.policy
        try:
            policy.fast_path.use(optimizations)
            all_errors = [comparison.errors() for comparison in self.comparisons]
            leak = _leak(policy, self.short_groups) if Optimization.PACKING in optimizations else None
            transform = unknown_transform(policy) if Optimization.LOSS in optimizations else None
            loop = _loop(policy, self.short_groups) if Optimization.LAST_LAYER in optimizations else None
            fault = leak or transform or loop
        except Exception as error:  # Whatever an unknown model raises, the answer is to do without the optimization.
            fault = brief(error)
            self.recover()
        if self.on_any_rank(fault is not None):
            return fault or FAILED_ELSEWHERE
        for comparison, errors in zip(self.comparisons, all_errors, strict=True):
            fault = comparison.fault(errors, self.on_any_rank)
            if fault:
                return fault
        return None

    def one_by_one(self, candidates: list[Optimization]) -> list[Optimization]:
        """The candidates that pass, each tried together with those that passed before it."""
        passed: list[Optimization] = []
        for optimization in candidates:
            if optimization in NEED_PACKING and Optimization.PACKING not in passed:
                continue
            self.policy.fast_path.ran.discard(optimization)
            fault = self.fault([*passed, optimization])
            if fault:
                console.notice(f"the fast path runs without {optimization} on this model: {fault.rstrip('.')}.")
            else:
                passed.append(optimization)
        return passed


def _whole_model(
    policy: Policy, plan: MemoryPlan, groups: list[Group], on_any_rank: Callable[[bool], bool]
) -> WholeModel:
    """The comparison of the whole model, whose reference keeps the layers' inputs on the device.

    A plan that keeps them in host memory cannot do without that, as it could without an optimization. So a fault there
    ends the run.
    """
    policy.apply_plan(replace(plan, host_inputs=False))
    comparison = WholeModel(policy, groups)
    if plan.host_inputs:
        _ = comparison.noise  # Measured now, before any fault of the copies could count as noise.
    policy.apply_plan(plan)
    if plan.host_inputs and comparison.fault(comparison.errors(), on_any_rank):
        raise Failure(f"the gradient changes when the layers' inputs wait in host memory. {FAULTY_COPIES}")
    return comparison


def _candidates(policy: Policy, on_any_rank: Callable[[bool], bool]) -> list[Optimization]:
    """The fast path's candidates, without the compiled ones if some rank cannot compile.

    A missing compiler is found here. Inside a micro-batch, it would leave FSDP's other ranks waiting.
    """
    candidates = policy.fast_path.candidates()
    if Optimization.COMPILED not in candidates:
        return candidates
    fault = _compiler_fault(policy)
    if not on_any_rank(fault is not None):
        return candidates
    console.notice(f"the fast path runs without {Optimization.COMPILED}: {fault or 'they fail on another rank'}.")
    need_a_compiler = (Optimization.COMPILED, Optimization.FLEX)
    return [optimization for optimization in candidates if optimization not in need_a_compiler]


def _compiler_fault(policy: Policy) -> str | None:
    try:
        ones = torch.ones(2, 16, device=policy.device, dtype=policy.model.precision.dtype)
        fusion.compiled(fused_norm.normalize)(ones, ones[0], 1.0)
    except Exception as error:  # Most often the C compiler that Triton needs is missing.
        return brief(error).rstrip(".")
    return None


def compile_dequantizing(policy: Policy) -> None:
    """Have the quantized layers decode with compiled kernels, if one layer of each kind and shape agrees with eager.

    This is for generation, which has no other use for the fast path.
    """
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
            expected = linear.weight
            linear.fuse = fusion.compiled
            torch.testing.assert_close(linear.weight, expected)
    except Exception as error:
        console.notice(f"generating without {Optimization.COMPILED}: {brief(error).rstrip('.')}.")
        dequantize_with(model.module, fusion.eager)
    else:
        dequantize_with(model.module, fusion.compiled)


def _groups(text_ids: list[int], length: int) -> list[Group]:
    """Three examples: two with a prefix in common, part of it trained, and one that stands apart."""
    first, second, third = np.resize(np.array(text_ids, np.int32), (3, length))
    shared = max(10, length // 4)
    with_same_prefix = np.concatenate([first[:shared], second[shared:][::-1]])
    apart = third[: length * 2 // 3][::-1]
    groups = []
    for ids in (first, with_same_prefix, apart):
        is_trained = np.arange(len(ids)) >= _PROMPT_TOKENS
        groups.append(Group(TokenSequence(ids.copy(), is_trained)))
    return groups


@torch.no_grad()
def unknown_transform(policy: Policy) -> str | None:
    """A fault if the model does something else to trial logits than the tiled loss would."""
    _, returned = policy.replacing_head(policy.filler(), lambda hidden, head: None)
    expected = policy.logit_transform(torch.tensor(loss.TRIAL_LOGITS))
    is_known = torch.allclose(returned.float().cpu(), expected, rtol=1e-2)
    return None if is_known else "the model changes its logits in a way that we do not know"


@torch.no_grad()
def _loop(policy: Policy, groups: list[Group]) -> str | None:
    """A fault if what the trimmed layer leaves out is read after all, as in a model that runs its layers in cycles.

    Its zeros are turned into NaN, which shows in any precision.
    """

    def poison(module: nn.Module, inputs: object, output: Any) -> Any:
        values = main_output(output)
        return in_form_of(output, values.masked_fill(~values.any(-1, keepdim=True), torch.nan))

    batch = policy.batches(groups, PACK_TOKENS)[0]
    with ExitStack() as undo:
        for module in policy.fast_path.last_feed_forwards:
            undo.enter_context(module.register_forward_hook(poison))
        is_unread = policy.logprobs(batch).values.isfinite().all()
    return None if is_unread else "other layers run after it"


def _leak(policy: Policy, groups: list[Group]) -> str | None:
    """A fault if packed examples see each other.

    The last example's loss must have a gradient of exactly zero at the tokens of the others, in any precision.
    """
    (batch,) = policy.batches(groups, PACK_TOKENS)
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with policy.module.get_input_embeddings().register_forward_hook(watch):
        logprobs = policy.logprobs(batch).values
    in_last_example = torch.from_numpy(batch.group_of_label == batch.group_of_label[-1])
    logprobs[in_last_example].mean().mul(_LEAK_LOSS_SCALE).backward()
    policy.module.zero_grad()
    assert batch.reach is not None and embedded[0].grad is not None
    gradient_by_token = embedded[0].grad[0].cpu()
    in_other_examples = torch.from_numpy(batch.reach <= batch.starts[-1])
    return "packed examples would see each other" if gradient_by_token[in_other_examples].any() else None
