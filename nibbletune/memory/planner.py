"""Choosing the memory plan: the cheapest that fits the device and the host, and the next one when memory runs out."""

import copy
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache

import torch

from nibbletune.base.anatomy import Anatomy
from nibbletune.config.options import TrainConfig
from nibbletune.data import packing
from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.data.steps import DatasetSteps, split_over_ranks
from nibbletune.devices import allocator
from nibbletune.distributed.sharding import FullSharding, Sharding
from nibbletune.distributed.world import World
from nibbletune.io import console
from nibbletune.kernels import attention, tiles
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.activations import MicroBatchSize
from nibbletune.memory.estimate import MemoryEstimator
from nibbletune.memory.offload import FETCHED_LAYERS
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.weights import SHARE_FOR_COPIES, DequantizedCopies
from nibbletune.memory.workload import KeysAndValues, Workload
from nibbletune.model.adapted import AdaptedModel

# Beyond these, a larger micro-batch is no faster: dequantizing and launching kernels have become a small share of it.
# On a CPU, a step takes 8% less time with 2,048 tokens than with 1,024, and about a quarter less than with 650.
_FULL_SPEED_TOKENS = {"cpu": 2048, "cuda": 4096}
_SMALLEST_BUDGET = 64
_SAMPLED_STEPS = 16
_MATRICES_WHILE_COPYING = 4  # The sampler merges two that share an input, and then stacks them.


class Planner:
    """Knows what one job needs under any memory plan, and what its devices have. It reads no weights."""

    def __init__(
        self, config: TrainConfig, model: AdaptedModel, steps: DatasetSteps, world: World, workload: Workload
    ) -> None:
        options = config.speed
        device_type = world.device.type
        self.options = options
        self.model = model
        self.steps = steps
        self.world = world
        self.workload = workload
        self.layers = len(model.layers)
        self.full_speed_tokens = _FULL_SPEED_TOKENS[device_type]
        self.can_offload = device_type == "cuda" and len(world.devices) == 1

        self.limit = _device_limit(world, options.max_memory)
        self.host_limit = world.free_host_memory()
        self.optimizations: Collection[Optimization] = _expected_optimizations(model, world) if options.fast else []
        # Under FSDP, gathered shards would leave holes as large as what sharding saves.
        self.largest_reused_bytes = (
            _largest_reused_bytes(model.anatomy) if device_type == "cpu" and not options.fsdp else 0
        )

        self.sampled_shares = self._shares_of(range(1, min(steps.total, _SAMPLED_STEPS) + 1))
        self._large_shares = self._shares_of(_large_steps(steps))
        # A pair is never split, so the largest may need a larger micro-batch than any in the sample.
        largest_rows = [steps.dataset[int(steps.dataset.column(measure).argmax())] for measure in ("tokens", "longest")]
        self.largest_groups = list(map(workload.trained_for, largest_rows))
        self.longest = max(len(sequence.ids) for group in self.largest_groups for sequence in group.sequences)
        labels_per_step = max(
            sum(group.label_count for group in share) for share in self._large_shares + self.sampled_shares
        )
        heap_has_holes = self.largest_reused_bytes > 0
        self.estimator = MemoryEstimator(model, config, workload, labels_per_step, world.devices, heap_has_holes)
        self.largest_micro_batch: Callable[[int, bool], MicroBatchSize] = cache(self._measure_micro_batches)
        self.shards = self._choose_shards()

    def choose(self, saved: MemoryPlan | None = None) -> MemoryPlan:
        """The fastest plan that fits.

        A resumed run keeps its `saved` micro-batches if it can, since dropout's masks depend on them.
        """
        return self._first_fitting(self._plans_like(saved) + self._plans())

    def assuming(self, optimizations: Collection[Optimization]) -> "Planner":
        """A copy that plans for just these optimizations. A new planner expects all that can run on its devices."""
        planner = copy.copy(self)
        planner.optimizations = optimizations
        return planner

    def revise(self, announced: MemoryPlan, saved: MemoryPlan | None) -> MemoryPlan:
        """Choose again for a model that has been loaded under the `announced` plan, which stays if it fits."""
        plans = self._plans()
        if announced.host_layers:  # They have been moved, so the long micro-batches that hide their copies come first.
            plans.sort(key=lambda plan: not plan.host_layers)
        like_saved = self._plans_like(saved)
        candidates = [self._reachable_from(announced, plan) for plan in (announced, *like_saved, *plans)]
        chosen = self._first_fitting(candidates)
        if saved and chosen.resident() != like_saved[0]:
            console.notice("the saved memory plan does not fit here, so the run goes on with a new one.")
        return chosen

    def lower(self, plan: MemoryPlan) -> MemoryPlan | None:
        """The next plan to try after memory ran out, or None if this one was the last."""
        return (
            self._smaller_budget(plan)
            or self._more_recomputed(plan)
            or self._more_offloaded(plan)
            or _below_smallest_budget(plan)
        )

    def sharding(self, plan: MemoryPlan) -> Sharding:
        if not self.options.fsdp:
            return Sharding()
        return FullSharding(self.model, self.world, self.shards, plan.host_layers, self.can_hold_model())

    def can_hold_model(self) -> bool:
        """Whether a rank has room for all the layers beside its own shard, which it keeps."""
        return self._least_needed(self.shards) + sum(self.estimator.weights.layer_bytes) <= self.limit

    def dequantized_copies(self, plan: MemoryPlan) -> DequantizedCopies:
        """What a GPU does with memory to spare. On a CPU, dequantizing is only a hundredth or two of a step."""
        saves_memory = plan != MemoryPlan(plan.token_budget) or self.options.fsdp or len(self.world.devices) > 1
        if self.world.device.type != "cuda" or saves_memory or Optimization.LORA not in self.optimizations:
            return DequantizedCopies()
        if self.workload.teacher:  # It could not free them, should it run out of memory.
            return DequantizedCopies()
        return self.estimator.weights.copies_within(SHARE_FOR_COPIES * (self.limit - self.needed(plan)))

    def room_for_sampling(self, plan: MemoryPlan) -> tuple[float, float]:
        """The bytes that are free between steps, and those of them that a step will use and its samples do not."""
        in_a_step = self._estimate_for_training(plan, self.shards)["activations"]
        free: float = self.limit - self._between_steps(plan, self.shards)
        if self.options.fsdp and self.can_hold_model():
            free -= sum(self.estimator.weights.layer_bytes)
        while_copying = _MATRICES_WHILE_COPYING * self.estimator.weights.dequantizing_bytes
        return free, max(0, in_a_step - self.keys_and_values(plan).bytes - while_copying)

    def keys_and_values(self, plan: MemoryPlan, shards: int | None = None) -> KeysAndValues:
        """Those of a step's samples. Where memory is short, fewer completions are sampled at once."""
        sampling = self.workload.sampling
        if not sampling:
            return KeysAndValues(completions=0, bytes=0)
        room = self.limit - self._between_steps(plan, shards or self.shards)
        prompts = max(map(len, self.sampled_shares))
        prompt_tokens = int(self.steps.dataset.lengths.max())
        return KeysAndValues.within(room, sampling, self.model, prompts, prompt_tokens, self.world.device)

    def optimizations_for(self, plan: MemoryPlan) -> list[Optimization]:
        """Of the optimizations that only some plans have a use for, this plan's. Evaluation uses tiles under any."""
        useful = []
        if self.micro_batch_tokens(plan) > tiles.TILE_TOKENS[self.world.device.type]:
            useful.append(Optimization.TILES)
        if plan.host_inputs or (plan.host_layers and not self.options.fsdp):
            useful.append(Optimization.STREAMS)
        return useful

    def estimate(self, plan: MemoryPlan, shards: int | None = None) -> dict[str, int]:
        """The bytes on one device at the peak of a step, by category."""
        estimate = self._estimate_for_training(plan, shards or self.shards)
        # Keys and values are gone before the activations come, so only their excess counts.
        excess = self.keys_and_values(plan, shards).bytes - estimate["activations"]
        if excess > 0:
            estimate["further keys and values"] = excess
        # So is a frozen tower, before the weights come.
        tower = self.estimator.tower
        excess = tower.alone() + estimate["runtime"] - sum(estimate.values()) if tower else 0
        if excess > 0:
            estimate["more for the vision tower"] = excess
        return estimate

    def estimate_for_run(self, plan: MemoryPlan) -> dict[str, int]:
        """`estimate`, and what evaluation takes beyond that. It makes do with less, so no plan depends on it."""
        estimate = self.estimate(plan)
        evaluating = max(self._while_scoring(plan), self._while_answering(plan))
        excess = int(evaluating) - sum(estimate.values()) - self.dequantized_copies(plan).bytes
        return estimate | {"more for evaluation": excess} if excess > 0 else estimate

    def needed(self, plan: MemoryPlan, shards: int | None = None) -> int:
        """The bytes on one device at the peak of a step."""
        return sum(self.estimate(plan, shards).values())

    def host_needed(self, plan: MemoryPlan) -> int:
        """The host memory of each rank, beside its GPU. With nothing offloaded, it matters only for --plan_for."""
        if plan == plan.resident() and not self.world.machine:
            return 0
        return self.estimator.weights.in_host(plan, self.micro_batch_tokens(plan), self.shards)

    def micro_batch_tokens(self, plan: MemoryPlan) -> int:
        """The tokens of the largest micro-batch under this plan."""
        return self._micro_batch_size(plan).tokens

    def token_budget(self, plan: MemoryPlan) -> int:
        """What to fill micro-batches to. Short samples could fill fewer and larger ones than the plan has counted."""
        return min(plan.token_budget, self.micro_batch_tokens(plan)) if self.workload.sampling else plan.token_budget

    def evaluation_budget(self, plan: MemoryPlan) -> int:
        """What to fill held-out batches to. Where steps are small, there may be no room for a whole budget."""
        room = self.limit - self._between_steps(plan, self.shards) - self.dequantized_copies(plan).bytes
        fitting = room // self.estimator.scoring_bytes_per_token(self.optimizations)
        return min(self.token_budget(plan), max(fitting, self.micro_batch_tokens(plan)))

    def resident_plans(self) -> list[MemoryPlan]:
        """The plans with nothing in host memory, fastest first.

        Half the full-speed budget costs less than recomputing layers; a smaller one costs more.
        """
        counts = self._allowed_recomputed_counts()
        prefix = self._shared_prefix_tokens()
        # Every micro-batch repeats the prefix. Samples are counted at a length that few reach, so a step that is just
        # over the budget would be split for nothing.
        full_budget = self.full_speed_tokens + (2 * prefix if self.workload.sampling else prefix)
        half_budget = self.full_speed_tokens // 2 + prefix
        plans = [MemoryPlan(full_budget, counts[0])]
        plans += [MemoryPlan(half_budget, count) for count in counts]
        return plans + self._ever_smaller_budgets(plans[-1])

    def _shares_of(self, step_numbers: Iterable[int]) -> list[list[Group]]:
        """Each rank's share of each of these steps."""
        trained = (list(map(self.workload.trained_for, self.steps[number])) for number in sorted(step_numbers))
        return [share for groups in trained for share in split_over_ranks(groups, self.world.size) if share]

    def _estimate_for_training(self, plan: MemoryPlan, shards: int) -> dict[str, int]:
        return self.estimator.estimate(plan, self._micro_batch_size(plan), self.optimizations, shards)

    def _between_steps(self, plan: MemoryPlan, shards: int) -> int:
        """The bytes that stay when a step's activations have gone."""
        estimate = self._estimate_for_training(plan, shards)
        return sum(estimate.values()) - estimate["activations"]

    def _while_scoring(self, plan: MemoryPlan) -> float:
        """The bytes on one device while it takes the held-out loss."""
        tokens = min(self.workload.evaluation.scored_tokens, self.evaluation_budget(plan))
        scoring = tokens * self.estimator.scoring_bytes_per_token(self.optimizations)
        return self._between_steps(plan, self.shards) + self.dequantized_copies(plan).bytes + scoring

    def _while_answering(self, plan: MemoryPlan) -> float:
        """The bytes on one device while it answers held-out and general prompts, or 0 if it answers none."""
        for_tokens = self.workload.evaluation.answering_bytes
        if not for_tokens or (self.options.fsdp and not self.can_hold_model()):
            return 0
        free, room_for_copies = self.room_for_sampling(plan)
        held = self.limit - free
        copies = min(room_for_copies, self.estimator.weights.sampler_copy_bytes()) if self.options.fast else 0
        return held + min(free, for_tokens + copies)

    def _plans(self) -> list[MemoryPlan]:
        """All plans, fastest first. On a GPU, a short micro-batch costs more than the copies that a long one hides."""
        resident = self.resident_plans()
        if not self.can_offload:
            return resident
        fast = [plan for plan in resident if plan.token_budget >= self.full_speed_tokens // 4]
        slow = resident[len(fast) :]

        long_budget = resident[0].token_budget
        if self.model.anatomy.stacks:
            long_budget *= 4  # A mixture copies all its experts for a micro-batch, and each token uses few of them.
        long = replace(fast[-1], token_budget=long_budget)

        with_embedding = self._offloading(fast[-1], inputs=False)
        with_inputs = self._offloading(fast[-1])
        with_layers = [self._offloading(long, count) for count in range(1, self.layers + 1)]
        with_short_micro_batches = self._ever_smaller_budgets(with_layers[-1])
        for_a_small_host = slow + [
            self._offloading(resident[-1], count, inputs)
            for count in range(self.layers + 1)
            for inputs in (False, True)
        ]
        return [*fast, with_embedding, with_inputs, *with_layers, *with_short_micro_batches, *for_a_small_host]

    def _plans_like(self, saved: MemoryPlan | None) -> list[MemoryPlan]:
        """The plans with a saved plan's micro-batches, and with ever more in host memory."""
        if not saved:
            return []
        plan = saved.resident()
        if self.options.gradient_checkpointing is not None:
            (forced_count,) = self._allowed_recomputed_counts()
            plan = replace(plan, checkpointed_layers=forced_count)
        if not self.can_offload:
            return [plan]
        return [plan, *(self._offloading(plan, count) for count in range(self.layers + 1))]

    def _first_fitting(self, plans: list[MemoryPlan]) -> MemoryPlan:
        """The first plan that fits both the device and the host. Failing that, the one that comes nearest."""
        fitting_device = [plan for plan in plans if self.needed(plan) <= self.limit]
        if not fitting_device:
            return min(reversed(plans), key=self.needed)
        for plan in fitting_device:
            if self.host_needed(plan) <= self.host_limit:
                return plan
        return min(fitting_device, key=self.host_needed)

    def _allowed_recomputed_counts(self) -> list[int]:
        """How many layers a plan may recompute: any number, unless --gradient_checkpointing says all or none."""
        if self.options.gradient_checkpointing is None:
            return list(range(self.layers + 1))
        return [self.layers if self.options.gradient_checkpointing else 0]

    def _shared_prefix_tokens(self) -> int:
        """The least that the first and the last example of a sampled share begin with in common."""
        if any(len(share) == 1 for share in self.sampled_shares):
            return 0
        return min(
            packing.common_prefix(share[0].sequences[0].ids, share[-1].sequences[0].ids)
            for share in self.sampled_shares
        )

    def _offloading(self, plan: MemoryPlan, layers: int = 0, inputs: bool = True) -> MemoryPlan:
        """The plan with the embedding, so many layers, and the recomputed layers' inputs in host memory."""
        return replace(
            plan,
            host_embedding=self.model.can_offload_embedding,
            host_inputs=inputs and plan.checkpointed_layers > 0,
            host_layers=min(layers, self.layers),
        )

    def _reachable_from(self, loaded: MemoryPlan, plan: MemoryPlan) -> MemoryPlan:
        """What becomes of `plan` for a model that is already `loaded` under another.

        Weights never come back from host memory, and FSDP cannot send more there.
        """
        layers = loaded.host_layers if self.options.fsdp else max(loaded.host_layers, plan.host_layers)
        return replace(plan, host_layers=layers, host_embedding=loaded.host_embedding or plan.host_embedding)

    def _choose_shards(self) -> int:
        """How many ranks share one copy of the weights: a node's, if they can, so that no layer crosses the network."""
        if not self.options.fsdp:
            return 1
        node_size = self.world.local_size
        are_nodes_alike = set(self.world.all_gather(node_size)) == {node_size}
        if are_nodes_alike and node_size > 1 and self._least_needed(node_size) <= self.limit:
            return node_size
        return self.world.size

    def _least_needed(self, shards: int) -> int:
        """A device's bytes under the smallest plan that keeps every layer on the devices."""
        plan = self.resident_plans()[-1]
        return self.needed(self._offloading(plan) if self.can_offload else plan, shards)

    def _ever_smaller_budgets(self, plan: MemoryPlan) -> list[MemoryPlan]:
        smaller = self._smaller_budget(plan)
        return [smaller, *self._ever_smaller_budgets(smaller)] if smaller else []

    def _smaller_budget(self, plan: MemoryPlan) -> MemoryPlan | None:
        """The plan with micro-batches of half the size. No budget makes one shorter than the longest example."""
        used = min(plan.token_budget, self.micro_batch_tokens(plan))
        smaller = max(used // 2, self.longest, _SMALLEST_BUDGET)
        return replace(plan, token_budget=smaller) if smaller < used else None

    def _more_recomputed(self, plan: MemoryPlan) -> MemoryPlan | None:
        """The plan with half of the other layers recomputed too."""
        if plan.checkpointed_layers >= self.layers or self.options.gradient_checkpointing is False:
            return None
        return replace(plan, checkpointed_layers=(plan.checkpointed_layers + self.layers + 1) // 2)

    def _more_offloaded(self, plan: MemoryPlan) -> MemoryPlan | None:
        """The plan with the embedding and the inputs in host memory, or else with another eighth of the layers."""
        if not self.can_offload:
            return None
        more_layers = max(FETCHED_LAYERS + 1, plan.host_layers + math.ceil(self.layers / 8))
        for layers in (plan.host_layers, more_layers):
            lower = self._reachable_from(plan, self._offloading(plan, layers))
            if lower != plan and self.host_needed(lower) <= self.host_limit:
                return lower
        return None

    def _micro_batch_size(self, plan: MemoryPlan) -> MicroBatchSize:
        return self.largest_micro_batch(plan.token_budget, Optimization.PACKING in self.optimizations)

    def _measure_micro_batches(self, budget: int, packed: bool) -> MicroBatchSize:
        """Lay out the sample and the largest groups under this budget, and take the largest of each measure."""
        lay_out = packing.pack if packed else packing.pad
        shares = self.sampled_shares + self._large_shares + [[group] for group in self.largest_groups]
        batches = [batch for share in shares for batch in lay_out(share, budget, self.options.micro_batch_size)]
        tokens = max(self.longest, *(batch.input_ids.size for batch in batches))
        if not packed:
            return MicroBatchSize(tokens, unpacked=tokens)

        unpacked = tokens
        if self.model.anatomy.mixers:
            unpacked = max(tokens, *map(self._unpacked_tokens, batches))
        window = getattr(self.model.source.text_config, "sliding_window", None)
        block_sizes = [attention.block_sizes(batch, window) for batch in batches]
        largest_blocks = attention.BlockSizes(*(max(measure) for measure in zip(*block_sizes, strict=True)))
        return MicroBatchSize(tokens, unpacked, largest_blocks)

    def _unpacked_tokens(self, pack: Batch) -> int:
        padded_batches, _ = packing.unpack(pack, carries=bool(self.model.anatomy.delta_nets))
        return sum(rows.grid.size for rows in padded_batches)


def _large_steps(steps: DatasetSteps) -> set[int]:
    """The 1st, 2nd, 4th, 8th... largest. The very largest may be split, and leave a smaller one the largest batch."""
    return {int(ranked[2**power - 1]) for ranked in steps.largest_first() for power in range(len(ranked).bit_length())}


def _below_smallest_budget(plan: MemoryPlan) -> MemoryPlan | None:
    """The last resort: a budget that is lower than any plan is chosen with."""
    if plan.token_budget < _SMALLEST_BUDGET:
        return None
    return replace(plan, token_budget=_SMALLEST_BUDGET // 2)


def _device_limit(world: World, max_memory: str | None) -> int:
    """The bytes that a plan may take on one device: --max_memory or most of what is free, on the rank with least."""
    usable = int(world.free_memory() * allocator.USABLE_SHARE)
    limit = allocator.parse_size(max_memory) if max_memory else usable
    return min(world.all_gather(limit))


def _expected_optimizations(model: AdaptedModel, world: World) -> list[Optimization]:
    """All of the fast path, but for attention kernels that cannot run. A GPU's need Ampere and half precision."""
    is_gpu = world.device.type == "cuda"
    has_gpu_kernels = is_gpu and world.native_dtype == torch.bfloat16 and model.precision.dtype != torch.float32
    can_run = {
        Optimization.CPU_ATTENTION: not is_gpu,
        Optimization.VARLEN: has_gpu_kernels,
        Optimization.FLEX: has_gpu_kernels,
    }
    return [optimization for optimization in Optimization if can_run.get(optimization, True)]


def _largest_reused_bytes(anatomy: Anatomy) -> int:
    """The bytes of the largest freed tensor that a CPU keeps for reuse."""
    if anatomy.hidden_size >= 2048:  # It does enough work on each page to hide the page fault.
        return 0
    return 8 << 20 if anatomy.stacks else 32 << 20  # Rows that are repeated for each expert leave large holes.
