"""What a dry run adds to the plan: the time on the cards of --plan_for, and whether 8 bits would cost nothing."""

from statistics import fmean

from nibbletune.base.anatomy import Anatomy
from nibbletune.config.gpus import Card
from nibbletune.data import packing
from nibbletune.data.groups import Group
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner

_BEST, _WORST = 0, 1
# At best and at worst. These are assumptions: no card has been measured.
_SHARE_OF_PUBLISHED_RATE = 0.65, 0.25
_HOST_BYTES_A_SECOND = 25e9, 10e9
_SECONDS_A_LAYER = 1e-3, 4e-3  # What the host needs to launch a layer's kernels, forwards and backwards.


def describe(planner: Planner, plan: MemoryPlan) -> dict[str, str]:
    rows, model = {}, planner.model
    if machine := planner.world.machine:
        best, worst = (_duration(_seconds(planner, plan, machine.card, case)) for case in (_BEST, _WORST))
        rows["time"] = f"an estimate: {best} to {worst}, without loading and evaluation"
    can_choose = model.precision.bits == 4 and not model.precision.qalora and not model.source.quantization
    extra = planner.estimator.eight_bits_extra() / planner.shards / len(planner.world.devices)
    if can_choose and not plan.host_layers and planner.needed(plan) + extra <= planner.limit:
        rows["8 bits"] = "--bits 8 would fit at the same speed, and changes the base less than 4 bits do"
    return rows


def _seconds(planner: Planner, plan: MemoryPlan, card: Card, case: int) -> float:
    """From the mean of a rank's sampled steps."""
    anatomy, steps, options = planner.model.anatomy, planner.steps, planner.options
    layer_bytes = planner.estimator.layer_bytes
    # At best, FSDP's gathers have NVLink. At worst they cross the same bus as copies from the host.
    copied = len(layer_bytes) if planner.shards > 1 and case == _WORST else plan.host_layers
    recomputed = plan.checkpointed_layers / len(anatomy.layers)
    extra_forwards = planner.has_reference * min(1, steps.per_epoch / steps.total)

    def of_step(groups: list[Group]) -> float:
        batches = packing.pack(groups, plan.token_budget, options.micro_batch_size)
        products, attention = _forward_operations(anatomy, groups, sum(batch.input_ids.size for batch in batches))
        operations = products * (2 + recomputed + extra_forwards) + attention * (3.5 + recomputed + extra_forwards)
        computing = operations / (card.teraflops * 1e12 * _SHARE_OF_PUBLISHED_RATE[case])
        copying = 2 * len(batches) * sum(layer_bytes[:copied]) / _HOST_BYTES_A_SECOND[case]
        launching = len(batches) * len(anatomy.layers) * _SECONDS_A_LAYER[case]
        return (max if case == _BEST else sum)([computing, copying, launching])  # At best they overlap.

    return steps.total * fmean(map(of_step, planner.sample))


def _forward_operations(anatomy: Anatomy, groups: list[Group], tokens: int) -> tuple[float, float]:
    """Of the products with frozen weights, and of attention, as if every layer saw the whole context."""
    weights = sum(shape.numel() for shape in anatomy.linears.values())
    weights += anatomy.active_experts * sum(stack.outputs * stack.inputs for stack in anatomy.stacks.values())
    head = anatomy.vocab_size * anatomy.hidden_size * sum(group.label_count for group in groups)
    squares = sum(len(sequence.ids) ** 2 for group in groups for sequence in group.sequences)
    attending = len(anatomy.layers) - len(anatomy.mixers)
    return 2 * (weights * tokens + head), 2 * squares * anatomy.hidden_size * attending


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
