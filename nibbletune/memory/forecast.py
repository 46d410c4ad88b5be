"""What a dry run adds to the plan: the time on the cards of --plan_for, and whether 8 bits would cost nothing."""

from statistics import fmean
from typing import NamedTuple

from nibbletune.base.anatomy import Anatomy
from nibbletune.config.gpus import Card
from nibbletune.data import packing
from nibbletune.data.groups import Group
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.memory.workload import Workload

# The operations of a forward and a backward pass together, as a multiple of the forward's.
_PRODUCT_COST = 2
_ATTENTION_COST = 3.5


class _Case(NamedTuple):
    """How fast a machine is taken to be. These are assumptions: no card has been measured."""

    share_of_published_rate: float
    host_bytes_per_second: float
    launch_seconds_per_layer: float  # What the host needs to launch a layer's kernels, forwards and backwards.
    has_nvlink: bool  # Without it, FSDP's gathers cross the same bus as copies from the host.
    overlaps: bool  # Computing, copying and launching go on at the same time.


_BEST = _Case(0.65, host_bytes_per_second=25e9, launch_seconds_per_layer=1e-3, has_nvlink=True, overlaps=True)
_WORST = _Case(0.25, host_bytes_per_second=10e9, launch_seconds_per_layer=4e-3, has_nvlink=False, overlaps=False)


def describe(planner: Planner, plan: MemoryPlan) -> dict[str, str]:
    """The rows `time` and `8 bits` for a table, where they apply."""
    rows = {}
    machine = planner.world.machine
    if machine:
        best = _duration(_training_seconds(planner, plan, machine.card, _BEST))
        worst = _duration(_training_seconds(planner, plan, machine.card, _WORST))
        rows["time"] = f"an estimate: {best} to {worst}, without {_left_out(planner.workload)}"
    if _has_room_for_eight_bits(planner, plan):
        rows["8 bits"] = "--bits 8 would fit at the same speed, and changes the base less than 4 bits do"
    return rows


def _left_out(workload: Workload) -> str:
    parts = ["loading"]
    if workload.sampling:
        parts.append("sampling")
    if workload.teacher:
        parts.append("the teacher's passes")
    return f"{', '.join(parts)} and evaluation"


def _has_room_for_eight_bits(planner: Planner, plan: MemoryPlan) -> bool:
    model = planner.model
    can_choose = model.precision.bits == 4 and not model.precision.qalora and not model.source.quantization
    if not can_choose or plan.host_layers:
        return False
    extra = planner.estimator.weights.extra_for_eight_bits() / planner.shards / len(planner.world.devices)
    return planner.needed(plan) + extra <= planner.limit


def _training_seconds(planner: Planner, plan: MemoryPlan, card: Card, case: _Case) -> float:
    """The time of all steps, from the mean of a rank's sampled ones."""
    anatomy = planner.model.anatomy
    steps = planner.steps
    layer_bytes = planner.estimator.weights.layer_bytes
    copied_layers = len(layer_bytes) if planner.shards > 1 and not case.has_nvlink else plan.host_layers
    copied_bytes = 2 * sum(layer_bytes[:copied_layers])  # For a micro-batch: forwards, and again backwards.

    recomputed_share = plan.checkpointed_layers / len(anatomy.layers)
    # The reference reads a row of the data once, and samples are always new.
    share_of_new_rows = 1 if planner.workload.sampling else min(1, steps.per_epoch / steps.total)
    reference_forwards = share_of_new_rows if planner.workload.has_reference else 0
    product_cost = _PRODUCT_COST + recomputed_share + reference_forwards
    attention_cost = _ATTENTION_COST + recomputed_share + reference_forwards
    operations_per_second = card.teraflops * 1e12 * case.share_of_published_rate

    def step_seconds(groups: list[Group]) -> float:
        batches = packing.pack(groups, plan.token_budget, planner.options.micro_batch_size)
        products, attention = _forward_operations(anatomy, groups, sum(batch.input_ids.size for batch in batches))
        computing = (products * product_cost + attention * attention_cost) / operations_per_second
        copying = len(batches) * copied_bytes / case.host_bytes_per_second
        launching = len(batches) * len(anatomy.layers) * case.launch_seconds_per_layer
        if case.overlaps:
            return max(computing, copying, launching)
        return computing + copying + launching

    return steps.total * fmean(map(step_seconds, planner.sampled_shares))


def _forward_operations(anatomy: Anatomy, groups: list[Group], tokens: int) -> tuple[float, float]:
    """The operations of the products with frozen weights, and those of attention, as if it had no window."""
    active_weights = sum(shape.numel() for shape in anatomy.linears.values())
    active_weights += anatomy.active_experts * sum(stack.outputs * stack.inputs for stack in anatomy.stacks.values())
    in_the_head = anatomy.vocab_size * anatomy.hidden_size * sum(group.label_count for group in groups)
    products = 2 * (active_weights * tokens + in_the_head)

    squared_lengths = sum(len(sequence.ids) ** 2 for group in groups for sequence in group.sequences)
    attention_layers = len(anatomy.layers) - len(anatomy.mixers)
    attention = 2 * squared_lengths * anatomy.hidden_size * attention_layers
    return products, attention


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
