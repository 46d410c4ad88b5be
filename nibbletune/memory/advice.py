"""The memory plan in words, and what to change when no plan fits."""

import math

from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner

_CUTOFF_STEP = 16  # A suggested --cutoff_len is a multiple of this.
_SHORTEST_SUGGESTED_CUTOFF = 32


def describe(planner: Planner, plan: MemoryPlan) -> dict[str, str]:
    """The rows `plan`, `memory`, and perhaps `spare memory`, `sampling` and `host memory`, for a table."""
    estimate = planner.estimate_for_run(plan)
    by_category = ", ".join(f"{category} {console.size(size)}" for category, size in estimate.items())
    rows = {
        "plan": _plan_in_words(planner, plan),
        "memory": f"about {console.size(sum(estimate.values()))} of {console.size(planner.limit)}: {by_category}",
    }
    copies = planner.dequantized_copies(plan)
    if copies.layers:
        rows["spare memory"] = (
            f"{console.size(copies.bytes)} more keeps {copies.layers} of {planner.layers} layers dequantized, for speed"
        )
    completions, cache_bytes = planner.keys_and_values(plan)
    if completions:
        rows["sampling"] = (
            f"{console.counted(completions, 'completion')} at once, with {console.size(cache_bytes)} of keys and "
            "values at full length, in the activations' place"
        )
    in_host = planner.host_needed(plan)
    if in_host:
        rows["host memory"] = f"about {console.size(in_host * planner.world.local_size)} a node"
    return rows


def _plan_in_words(planner: Planner, plan: MemoryPlan) -> str:
    words = f"up to {planner.micro_batch_tokens(plan):,} tokens a micro-batch"
    words += f", {plan.checkpointed_layers} of {planner.layers} layers recomputed"
    has_tiles = Optimization.TILES in planner.optimizations and Optimization.TILES in planner.optimizations_for(plan)
    if plan.checkpointed_layers and has_tiles:
        words += " in tiles"
    if _is_sharded_within_nodes(planner):
        words += f", weights sharded within each node of {planner.shards}"

    offloaded = []
    if plan.host_embedding:
        offloaded.append("the embedding")
    if plan.host_inputs:
        offloaded.append("the recomputed layers' inputs")
    if plan.host_layers:
        offloaded.append(f"the weights of {console.counted(plan.host_layers, 'layer')}")
    if offloaded:
        words += f"; in host memory: {', '.join(offloaded)}"
    return words


def refuse_if_too_large(planner: Planner, plan: MemoryPlan, checks_device: bool = True) -> None:
    """Raise if the plan does not fit the host or, with `checks_device`, the device.

    A job that resumes or only evaluates may try a device that seems too small. A host that is too small would kill it.
    """
    on_device = planner.needed(plan)
    if checks_device and on_device > planner.limit:
        raise UsageError(
            f"this run needs about {console.size(on_device)} a device at the least, and the limit is "
            f"{console.size(planner.limit)}. {remedies(planner, plan)} --max_memory sets another limit."
        )
    in_host = planner.host_needed(plan)
    if in_host > planner.host_limit:
        needed = console.size(in_host * planner.world.local_size)
        free = console.size(planner.host_limit * planner.world.local_size)
        raise UsageError(
            f"to fit the GPU, this run needs about {needed} of host memory, and {free} is free. "
            f"Use a machine with more. {remedies(planner, planner.resident_plans()[-1])}"
        )


def fitting_length(planner: Planner, plan: MemoryPlan) -> int:
    """About the longest example that the device could hold under this plan."""
    estimate = planner.estimate(plan)
    room_for_activations = planner.limit - sum(estimate.values()) + estimate["activations"]
    tokens = planner.micro_batch_tokens(plan) * room_for_activations / estimate["activations"]
    sides = len(set(planner.largest_groups[0].sides))  # Two for a preference pair, which is never split.
    return int(tokens / sides) // _CUTOFF_STEP * _CUTOFF_STEP


def remedies(planner: Planner, plan: MemoryPlan) -> str:
    """A sentence that lists the flags that would lower this job's memory."""
    estimate = planner.estimate(plan)
    model = planner.model
    length = fitting_length(planner, plan)
    helps = []
    if planner.workload.pictures:
        helps.append("a smaller --max_pixels")
    if planner.workload.sampling:
        helps.append("a smaller --max_completion_length or --source_max_len")
    elif length >= planner.longest:
        helps.append("a smaller --cutoff_len")
    elif length >= _SHORTEST_SUGGESTED_CUTOFF:
        helps.append(f"--cutoff_len {length}")
    if plan.checkpointed_layers < planner.layers:
        helps.append("--gradient_checkpointing")
    if model.precision.bits > 4 and not model.source.quantization:
        helps.append("--bits 4")
    teacher = planner.workload.teacher
    if teacher:
        fewer_bits = "--teacher_bits 4 or " if teacher.precision.bits > 4 and not teacher.source.quantization else ""
        helps.append(f"{fewer_bits}a smaller --teacher (it takes {console.size(estimate['teacher'])})")
    if not planner.options.fast:
        helps.append("--fast")
    if estimate["adapter"] > planner.limit / 20:
        adapter_size = console.size(estimate["adapter"])
        helps.append(f"a smaller --lora_r or --optim adamw_8bit (the adapter takes {adapter_size})")
    if _is_sharded_within_nodes(planner):
        helps.append("a lower --max_memory, to shard over all nodes")
    if plan.host_layers < planner.layers:
        helps.append(f"--fsdp on more devices (the weights take {console.size(estimate['weights'])})")
    helps.append("or a smaller model")
    return f"What would help: {'; '.join(helps)}."


def warn_of_idle_ranks(planner: Planner) -> None:
    """Say so if a step has too few examples, or too few tokens, for this many ranks."""
    ranks = planner.world.size
    dataset = planner.steps.dataset
    batch_size = min(planner.steps.batch_size, len(dataset))
    sampling = planner.workload.sampling
    mean_length = float(dataset.column("tokens").mean()) + (
        sampling.group_size * sampling.max_tokens if sampling else 0
    )
    tokens_per_rank = batch_size * mean_length / ranks
    if batch_size < ranks:
        idle = ranks - batch_size
        problem = f"with {console.counted(batch_size, 'example')} a step, {idle} of {ranks} ranks are idle"
    elif ranks > 1 and tokens_per_rank < planner.full_speed_tokens / 4:
        problem = f"the {ranks} ranks are underfed, with about {tokens_per_rank:,.0f} tokens each a step"
    else:
        return
    filling_size = ranks * math.ceil(planner.full_speed_tokens / 2 / mean_length)
    remedy = f"--batch_size {filling_size} would fill them" if filling_size <= len(dataset) else "Add data"
    console.notice(f"{problem}. {remedy}, or use fewer ranks.")


def _is_sharded_within_nodes(planner: Planner) -> bool:
    return 1 < planner.shards < planner.world.size
