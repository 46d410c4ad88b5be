"""Choosing the memory plan: the cheapest that fits the device and the host, and the next one when memory runs out."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import torch

from nibbletune.base.anatomy import Anatomy
from nibbletune.config.options import TrainConfig
from nibbletune.data import packing
from nibbletune.data.steps import DatasetSteps, split_over_ranks
from nibbletune.devices import allocator
from nibbletune.distributed.sharding import Replicas, Shards
from nibbletune.distributed.world import World
from nibbletune.io import console
from nibbletune.kernels import attention, tiles
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.estimate import MemoryEstimator, MicroBatchSize
from nibbletune.memory.offload import FETCHED_LAYERS
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model.adapted import AdaptedModel

# Beyond these, a larger pass is no faster: dequantizing and launching kernels have become a small share of it.
_FULL_SPEED_TOKENS = {"cpu": 2048, "cuda": 4096}
_SMALLEST_BUDGET = 64
_SAMPLED_STEPS = 16


class Planner:
    """Knows what one job needs under any memory plan, and what its devices have. It reads no weights."""

    def __init__(
        self, config: TrainConfig, model: AdaptedModel, steps: DatasetSteps, world: World, has_reference: bool = False
    ) -> None:
        options = config.speed
        kind = world.device.type
        self.options = options
        self.model = model
        self.steps = steps
        self.world = world
        self.has_reference = has_reference
        self.layers = len(model.layers)
        self.longest = int(steps.dataset.lengths.max())
        self.full_speed_tokens = _FULL_SPEED_TOKENS[kind]
        self.can_offload = kind == "cuda" and len(world.devices) == 1
        usable = int(world.free_memory() * allocator.USABLE_SHARE)
        self.limit = min(world.all_gather(allocator.parse_size(options.max_memory) if options.max_memory else usable))
        self.host_limit = world.free_host_memory()
        self.optimizations: Collection[Optimization] = _expected_optimizations(model, world) if options.fast else []
        self.largest_kept = _largest_kept(model.anatomy) if kind == "cpu" and not options.fsdp else 0
        self.estimator = MemoryEstimator(
            model, config.adapter, config.training.optim, world.devices, self.largest_kept > 0, has_reference
        )

        sampled = (steps[step] for step in range(1, min(steps.total, _SAMPLED_STEPS) + 1))
        self.sample = [share for groups in sampled for share in split_over_ranks(groups, world.size) if share]
        # A pair is never split, so the largest may need a larger pass than any in the sample.
        self.largest_groups = [
            steps.dataset[int(steps.dataset.column(size).argmax())] for size in ("tokens", "longest")
        ]
        self.largest_micro_batch: Callable[[int, bool], MicroBatchSize] = cache(self._simulate)
        self.shards = self._choose_shards()

    def choose(self, saved: MemoryPlan | None = None) -> MemoryPlan:
        """The fastest plan that fits. A resumed run keeps its passes if it can: dropout's masks depend on them."""
        return self._first_fitting(self._like(saved) + self._plans())

    def assuming(self, optimizations: Collection[Optimization]) -> "Planner":
        """A planner for just these parts of the fast path. A new one expects all that can run on its devices."""
        planner = copy.copy(self)
        planner.optimizations = optimizations
        return planner

    def revise(self, announced: MemoryPlan, saved: MemoryPlan | None) -> MemoryPlan:
        """Choose again for a model that has been loaded under the `announced` plan, which stays if it fits."""
        plans = self._plans()
        if announced.host_layers:  # They have been moved, so the long passes that hide their copies come first.
            plans.sort(key=lambda plan: not plan.host_layers)
        plan = self._first_fitting([self._after(announced, plan) for plan in (announced, *self._like(saved), *plans)])
        if saved and plan.resident() != self._like(saved)[0]:
            console.notice("the saved memory plan does not fit here, so the run goes on with a new one.")
        return plan

    def lower(self, plan: MemoryPlan) -> MemoryPlan | None:
        """The next plan to try after memory ran out."""
        if smaller := self._smaller_budget(plan):
            return smaller
        if plan.checkpointed_layers < self.layers and self.options.gradient_checkpointing is not False:
            return replace(plan, checkpointed_layers=(plan.checkpointed_layers + self.layers + 1) // 2)
        more_layers = max(FETCHED_LAYERS + 1, plan.host_layers + math.ceil(self.layers / 8))
        for layers in (plan.host_layers, more_layers) if self.can_offload else ():
            lower = self._after(plan, self._offloading(plan, layers))
            if lower != plan and self.host_needed(lower) <= self.host_limit:
                return lower
        return replace(plan, token_budget=_SMALLEST_BUDGET // 2) if plan.token_budget >= _SMALLEST_BUDGET else None

    def sharding(self, plan: MemoryPlan) -> Replicas:
        if not self.options.fsdp:
            return Replicas()
        return Shards(self.model, self.world, self.shards, plan.host_layers, self.can_hold_model())

    def can_hold_model(self) -> bool:
        """Beside its own shard, which a rank keeps."""
        return self._least_needed(self.shards) + sum(self.estimator.layer_bytes) <= self.limit

    def optimizations_for(self, plan: MemoryPlan) -> list[Optimization]:
        """Of the fast path's, those that only some plans have a use for. Evaluation uses tiles under any plan."""
        is_long = self.micro_batch_tokens(plan) > tiles.TILE_TOKENS[self.world.device.type]
        is_copied = plan.host_inputs or (plan.host_layers and not self.options.fsdp)
        return [
            part for part, is_wanted in ((Optimization.TILES, is_long), (Optimization.STREAMS, is_copied)) if is_wanted
        ]

    def estimate(self, plan: MemoryPlan, shards: int | None = None) -> dict[str, int]:
        size = self.largest_micro_batch(plan.token_budget, Optimization.PACKING in self.optimizations)
        return self.estimator.estimate(plan, size, self.optimizations, shards or self.shards)

    def needed(self, plan: MemoryPlan, shards: int | None = None) -> int:
        return sum(self.estimate(plan, shards).values())

    def host_needed(self, plan: MemoryPlan) -> int:
        """Each rank's, beside its GPU. With nothing offloaded, it matters only when choosing another machine."""
        if plan == plan.resident() and not self.world.machine:
            return 0
        return self.estimator.in_host(plan, self.micro_batch_tokens(plan), self.shards)

    def micro_batch_tokens(self, plan: MemoryPlan) -> int:
        return self.largest_micro_batch(plan.token_budget, Optimization.PACKING in self.optimizations).tokens

    def resident_plans(self) -> list[MemoryPlan]:
        """Fastest first. Half the full-speed budget costs less than recomputing layers; a smaller one costs more."""
        forced, full = self.options.gradient_checkpointing, self.full_speed_tokens
        counts = range(self.layers + 1) if forced is None else [self.layers * forced]
        prefix = min(
            packing.common_prefix(first.sequences[0].ids, rest[-1].sequences[0].ids) if rest else 0
            for first, *rest in self.sample
        )
        plans = [MemoryPlan(full + prefix, counts[0]), *(MemoryPlan(full // 2 + prefix, count) for count in counts)]
        return plans + self._shrinking(plans[-1])

    def _plans(self) -> list[MemoryPlan]:
        """Fastest first. On a GPU, a short pass costs more than the copies that a long one hides."""
        resident = self.resident_plans()
        if not self.can_offload:
            return resident
        fast = [plan for plan in resident if plan.token_budget >= self.full_speed_tokens // 4]
        short, counts = resident[len(fast) :], range(1, self.layers + 1)
        # A mixture copies all its experts for a pass, and each token uses few of them.
        long = replace(fast[-1], token_budget=resident[0].token_budget * (4 if self.model.anatomy.stacks else 1))

        with_inputs = [self._offloading(fast[-1], inputs=False), self._offloading(fast[-1])]
        with_layers = [self._offloading(long, count) for count in counts]
        with_short_passes = self._shrinking(with_layers[-1])
        for_a_small_host = short + [
            self._offloading(resident[-1], count, inputs) for count in (0, *counts) for inputs in (False, True)
        ]
        return fast + with_inputs + with_layers + with_short_passes + for_a_small_host

    def _like(self, saved: MemoryPlan | None) -> list[MemoryPlan]:
        """A saved plan's passes, with ever more in host memory."""
        if not saved:
            return []
        forced, plan = self.options.gradient_checkpointing, saved.resident()
        plan = plan if forced is None else replace(plan, checkpointed_layers=self.layers * forced)
        return [plan, *(self._offloading(plan, count) for count in range(self.layers + 1) if self.can_offload)]

    def _first_fitting(self, plans: list[MemoryPlan]) -> MemoryPlan:
        """Failing that, the one that comes nearest."""
        if not (on_device := [plan for plan in plans if self.needed(plan) <= self.limit]):
            return min(reversed(plans), key=self.needed)
        on_both = (plan for plan in on_device if self.host_needed(plan) <= self.host_limit)
        return next(on_both, None) or min(on_device, key=self.host_needed)

    def _offloading(self, plan: MemoryPlan, layers: int = 0, inputs: bool = True) -> MemoryPlan:
        embedding, inputs = self.model.can_offload_embedding, inputs and plan.checkpointed_layers > 0
        return replace(plan, host_embedding=embedding, host_inputs=inputs, host_layers=min(layers, self.layers))

    def _after(self, loaded: MemoryPlan, plan: MemoryPlan) -> MemoryPlan:
        """Weights never come back from host memory, and FSDP cannot send more there."""
        layers = loaded.host_layers if self.options.fsdp else max(loaded.host_layers, plan.host_layers)
        return replace(plan, host_layers=layers, host_embedding=loaded.host_embedding or plan.host_embedding)

    def _choose_shards(self) -> int:
        """Within a node if it can hold the model, so that no layer crosses the network."""
        if not self.options.fsdp:
            return 1
        node = self.world.local_size
        is_even = set(self.world.all_gather(node)) == {node}
        return node if is_even and node > 1 and self._least_needed(node) <= self.limit else self.world.size

    def _least_needed(self, shards: int) -> int:
        """With every layer on the devices."""
        plan = self.resident_plans()[-1]
        return self.needed(self._offloading(plan) if self.can_offload else plan, shards)

    def _shrinking(self, plan: MemoryPlan) -> list[MemoryPlan]:
        smaller = self._smaller_budget(plan)
        return [smaller, *self._shrinking(smaller)] if smaller else []

    def _smaller_budget(self, plan: MemoryPlan) -> MemoryPlan | None:
        """No budget makes a pass shorter than the longest example."""
        used = min(plan.token_budget, self.micro_batch_tokens(plan))
        smaller = max(used // 2, self.longest, _SMALLEST_BUDGET)
        return replace(plan, token_budget=smaller) if smaller < used else None

    def _simulate(self, budget: int, packed: bool) -> MicroBatchSize:
        lay_out, at_most = packing.pack if packed else packing.pad, self.options.micro_batch_size
        batches = [
            batch
            for share in (*self.sample, *([group] for group in self.largest_groups))
            for batch in lay_out(share, budget, at_most)
        ]
        tokens = max(self.longest, *(batch.input_ids.size for batch in batches))
        anatomy = self.model.anatomy
        carries = bool(anatomy.delta_nets)
        unpacked = (packing.unpack(batch, carries=carries)[0] for batch in batches if packed and anatomy.mixers)
        most_unpacked = max([tokens, *(sum(rows.grid.size for rows in own) for own in unpacked)])
        if not packed:
            return MicroBatchSize(tokens, most_unpacked)
        window = getattr(self.model.source.text_config, "sliding_window", None)
        sizes = [attention.block_sizes(batch, window) for batch in batches]
        return MicroBatchSize(tokens, most_unpacked, attention.BlockSizes(*map(max, zip(*sizes, strict=True))))


def _expected_optimizations(model: AdaptedModel, world: World) -> list[Optimization]:
    """All of the fast path, but for attention kernels where they cannot run: they need Ampere and half precision."""
    has_kernels = world.native_dtype() == torch.bfloat16 and model.precision.dtype != torch.float32
    return [part for part in Optimization if has_kernels or part not in (Optimization.VARLEN, Optimization.FLEX)]


def _largest_kept(anatomy: Anatomy) -> int:
    """Of the freed tensors that a CPU reuses. Gathered shards would leave holes as large as what sharding saves."""
    if anatomy.hidden_size >= 2048:  # It does enough work on each page to hide the fault.
        return 0
    return 8 << 20 if anatomy.stacks else 32 << 20  # Rows that are repeated for each expert leave large holes.
