"""The memory plan in words, and what to change when no plan fits."""

import math

from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner


def describe(planner: Planner, plan: MemoryPlan) -> dict[str, str]:
    parts, world = planner.estimate(plan), planner.world
    is_tiled = (
        plan.checkpointed_layers
        and Optimization.TILES in planner.optimizations
        and Optimization.TILES in planner.optimizations_for(plan)
    )
    in_host = {
        "the embedding": plan.host_embedding,
        "the recomputed layers' inputs": plan.host_inputs,
        f"the weights of {console.counted(plan.host_layers, 'layer')}": plan.host_layers,
    }
    rungs = f"up to {planner.micro_batch_tokens(plan):,} tokens a micro-batch, "
    rungs += f"{plan.checkpointed_layers} of {planner.layers} layers recomputed{' in tiles' if is_tiled else ''}"
    if 1 < planner.shards < world.size:
        rungs += f", weights sharded within each node of {planner.shards}"
    if plan != plan.resident():
        rungs += f"; in host memory: {', '.join(what for what, is_there in in_host.items() if is_there)}"
    sizes = ", ".join(f"{name} {console.size(count)}" for name, count in parts.items())
    rows = {
        "plan": rungs,
        "memory": f"about {console.size(sum(parts.values()))} of {console.size(planner.limit)}: {sizes}",
    }
    if needed := planner.host_needed(plan):
        rows["host memory"] = f"about {console.size(needed * world.local_size)} a node"
    return rows


def refuse_if_too_large(planner: Planner, plan: MemoryPlan, judges_device: bool = True) -> None:
    """A job that resumes or only evaluates may try a device that seems too small. A host that is would kill it."""
    if judges_device and (needed := planner.needed(plan)) > planner.limit:
        raise UsageError(
            f"this run needs about {console.size(needed)} a device at the least, and the limit is "
            f"{console.size(planner.limit)}. {remedies(planner, plan)} --max_memory sets another limit."
        )
    if (needed := planner.host_needed(plan)) > planner.host_limit:
        wanted, free = (console.size(size * planner.world.local_size) for size in (needed, planner.host_limit))
        raise UsageError(
            f"to fit the GPU, this run needs about {wanted} of host memory, and {free} is free. "
            f"Use a machine with more. {remedies(planner, planner.resident_plans()[-1])}"
        )


def fitting_length(planner: Planner, plan: MemoryPlan) -> int:
    """About the longest example that the device could hold under this plan."""
    parts = planner.estimate(plan)
    room = planner.limit - sum(parts.values()) + parts["activations"]
    tokens = planner.micro_batch_tokens(plan) * room / parts["activations"]
    return int(tokens / len(set(planner.largest_groups[0].sides))) // 16 * 16


def remedies(planner: Planner, plan: MemoryPlan) -> str:
    parts, model, fitting = planner.estimate(plan), planner.model, fitting_length(planner, plan)
    helps = {
        f"--cutoff_len {fitting}": 32 <= fitting < planner.longest,
        "a smaller --cutoff_len": fitting >= planner.longest,
        "--gradient_checkpointing": plan.checkpointed_layers < planner.layers,
        "--bits 4": model.precision.bits > 4 and not model.source.quantization,
        "--fast": not planner.options.fast,
        f"a smaller --lora_r or --optim adamw_8bit (the adapter takes {console.size(parts['adapter'])})": (
            parts["adapter"] > planner.limit / 20
        ),
        "a lower --max_memory, to shard over all nodes": 1 < planner.shards < planner.world.size,
        f"--fsdp on more devices (the weights take {console.size(parts['weights'])})": plan.host_layers
        < planner.layers,
    }
    return f"What would help: {'; '.join([*(remedy for remedy in helps if helps[remedy]), 'or a smaller model'])}."


def warn_of_idle_ranks(planner: Planner) -> None:
    ranks, rows, full = planner.world.size, len(planner.steps.dataset), planner.full_speed_tokens
    batch, length = min(planner.steps.batch_size, rows), float(planner.steps.dataset.column("tokens").mean())
    if batch < ranks:
        problem = f"with {console.counted(batch, 'example')} a step, {ranks - batch} of {ranks} ranks are idle"
    elif ranks > 1 and (share := batch * length / ranks) < full / 4:
        problem = f"the {ranks} ranks are underfed, with about {share:,.0f} tokens each a step"
    else:
        return
    filling = ranks * math.ceil(full / 2 / length)
    remedy = f"--batch_size {filling} would fill them" if filling <= rows else "Add data"
    console.notice(f"{problem}. {remedy}, or use fewer ranks.")
