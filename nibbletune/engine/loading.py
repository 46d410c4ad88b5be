"""From an empty model and a memory plan to an engine: the weights are read, and the fast path is checked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.devices import allocator
from nibbletune.distributed.sharding import FullSharding, Sharding
from nibbletune.engine import sampler_check, selfcheck, sight_check
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.formats.layers import PIECE_BYTES, Quantized
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory import advice
from nibbletune.memory.offload import Offloader
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.pictures.gallery import Picture
from nibbletune.vision.sight import Sight


def load_engine(
    config: TrainConfig,
    planner: Planner,
    plan: MemoryPlan,
    saved_plan: MemoryPlan | None,
    initial_adapter: SavedAdapter | None,
    chat: ChatFormat,
    cached_weights: dict[str, Tensor | Quantized],
    pictures: Sequence[Picture],
) -> Engine:
    """Load the planner's model. `plan` expects the whole fast path, so the engine gets another if a part of that fails.

    `saved_plan` is that of the checkpoint which the job resumes. `pictures` are those that the job will meet.
    """
    world = planner.world
    tokenizer = chat.tokenizer
    torch.set_float32_matmul_precision("high" if config.model.tf32 and world.device.type == "cuda" else "highest")
    sharding = planner.sharding(plan)
    offloader = Offloader(planner.model, world.device)

    def shard_and_offload(unit: str) -> None:
        sharding.shard(unit)
        offloader.offload(unit, plan)

    sight = None
    if chat.gallery and planner.workload.pictures:
        sight = Sight(planner.model, chat.gallery, world.device)
        sight.prepare([*pictures, chat.gallery.built_in()], world.rank)

    with allocator.reusing_at_least(PIECE_BYTES):  # Quantizing works in pieces.
        planner.model.load(world.devices, config.training.seed, shard_and_offload, cached_weights)
    if initial_adapter:
        initial_adapter.load_into(planner.model)
    allocator.return_freed_memory()
    world.barrier()
    policy = Policy(planner.model, world.device, offloader, sight)

    if config.speed.fast:
        _check_fast_path(policy, sharding, planner, plan, tokenizer)
        policy.own_loop = sampler_check.fastest_loop(policy, tokenizer, world.any, sharding.recover)
    if sight:
        sight_check.require_sight(policy, sight, world.any, sharding.recover)
    allocator.return_freed_memory()  # The checks' tensors have other sizes than a step's, and would leave holes.
    console.say(console.table({"fast path": str(policy.fast_path)}))
    planner = planner.assuming(policy.fast_path.enabled)
    final_plan = planner.revise(plan, saved_plan)
    if final_plan != plan:
        console.say(console.table(advice.describe(planner, final_plan)))

    if planner.workload.has_reference and config.training.do_train:  # An evaluation compares its adapter with the base.
        policy.freeze_reference()
    policy.keep_dequantized(planner.dequantized_copies(final_plan).layers)
    teacher = planner.workload.teacher
    teachers_engine = _load_teacher(teacher, planner, final_plan, tokenizer) if teacher else None
    return Engine(policy, sharding, planner, final_plan, teachers_engine)


def _load_teacher(model: AdaptedModel, planner: Planner, plan: MemoryPlan, tokenizer: Any) -> Engine:
    """It is sharded as the student is, and has micro-batches of the same size."""
    world = planner.world
    sharding = Sharding()
    if planner.options.fsdp:
        sharding = FullSharding(model, world, planner.shards, host_layers=0, can_hold_model=False)
    model.load(world.devices, after_unit=sharding.shard)
    allocator.return_freed_memory()
    world.barrier()
    policy = Policy(model, world.device)
    policy.module.eval()

    fault = selfcheck.unknown_transform(policy)
    if fault:
        raise UsageError(f"{model.source.name} cannot teach: {fault}. Choose another --teacher.")
    if planner.options.fast:
        selfcheck.enable_for_teacher(policy, tokenizer, world.any, sharding.recover)
    return Engine(policy, sharding, planner, MemoryPlan(plan.token_budget))


def _check_fast_path(policy: Policy, sharding: Sharding, planner: Planner, plan: MemoryPlan, tokenizer: Any) -> None:
    for_this_plan = planner.optimizations_for(plan)
    has_room = planner.micro_batch_tokens(plan) >= selfcheck.PACK_TOKENS and Optimization.TILES not in for_this_plan
    if not has_room:
        plan = replace(plan, checkpointed_layers=planner.layers)
    selfcheck.enable_what_passes(policy, plan, tokenizer, planner.world.any, sharding.recover, for_this_plan)
