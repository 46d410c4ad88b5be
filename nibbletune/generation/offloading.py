"""Which weights wait in host memory while generate.py answers on a GPU that cannot hold them all."""

from dataclasses import replace

import torch

from nibbletune.devices import allocator
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.memory.kv_cache import GenerationBytes
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.weights import WeightSizes

NOTHING_IN_HOST = MemoryPlan(token_budget=0)  # Of a plan, generation reads only what it offloads.


def plan_offloading(weights: WeightSizes, for_tokens: GenerationBytes, rows: int, room: float) -> MemoryPlan:
    """As few weights in host memory as leave room for all rows; failing that, the fewest copies for each row."""
    plans = _plans(weights)
    room_for_cache = {plan: room - weights.on_device(plan) - for_tokens.working for plan in plans}
    fitting_device = [plan for plan in plans if room_for_cache[plan] >= 0] or plans[-1:]
    fitting = _fitting_host(fitting_device, weights)

    def copies_per_row(plan: MemoryPlan) -> float:
        rows_at_once = rows * room_for_cache[plan] // max(1, for_tokens.cache)
        return plan.host_layers / max(1, rows_at_once)  # One row's cache can be in host memory.

    for_all_rows = [plan for plan in fitting if room_for_cache[plan] >= for_tokens.cache]
    chosen = for_all_rows[0] if for_all_rows else min(fitting, key=copies_per_row)
    if chosen.host_layers:
        layers = len(weights.model.layers)
        console.notice(
            f"to fit the GPU, {chosen.host_layers} of {layers} layers are copied from host memory for every token."
        )
    return chosen


def _plans(weights: WeightSizes) -> list[MemoryPlan]:
    """All plans, with ever more in host memory."""
    model = weights.model
    with_embedding = replace(NOTHING_IN_HOST, host_embedding=model.can_offload_embedding)
    return [NOTHING_IN_HOST, *(replace(with_embedding, host_layers=count) for count in range(len(model.layers) + 1))]


def _fitting_host(plans: list[MemoryPlan], weights: WeightSizes) -> list[MemoryPlan]:
    """Those that the host can hold. It refuses the job if there is none."""
    free = allocator.available(torch.device("cpu"), 1)
    fitting = [plan for plan in plans if not plan.host_layers or weights.in_host(plan) <= free]
    if not fitting:
        raise UsageError(
            f"to fit the GPU, this model needs about {console.size(weights.in_host(plans[0]))} of host memory, and "
            f"{console.size(free)} is free. Try --bits 4, or a larger machine."
        )
    return fitting
