"""The memory plan: how many tokens go into a pass and how many layers are recomputed. It needs no weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

import torch

from nibbletune import console
from nibbletune.data import batches
from nibbletune.data.steps import Steps, share_out
from nibbletune.errors import UsageError
from nibbletune.model import adapters, loss
from nibbletune.model.loader import LazyModel
from nibbletune.model.scorer import Part, Scorer
from nibbletune.options import TrainOptions
from nibbletune.train import memory
from nibbletune.train.world import World

# Beyond these, a larger pass is no faster: dequantizing and launching kernels have become a small share of it.
_FULL_SPEED_TOKENS = {"cpu": 2048, "cuda": 4096}
_SMALLEST_BUDGET = 64
_RUNTIME_BYTES = {"cpu": 560 << 20, "cuda": 512 << 20}  # Python and the libraries; on a GPU, kernels' workspaces.
_SLACK, _HEAP_SLACK = 1.05, 1.25
_USABLE_SHARE = 0.92  # Of the free memory, since the estimate is not exact. --max_memory is taken as given.
_SAMPLED_STEPS = 16


@dataclass(frozen=True)
class Plan:
    token_budget: int
    checkpointed_layers: int


class Planner:
    def __init__(self, lazy: LazyModel, steps: Steps, options: TrainOptions, world: World) -> None:
        self.lazy, self.steps, self.options, self.world = lazy, steps, options, world
        self.kind = "cuda" if world.device.type == "cuda" else "cpu"
        self.layers, self.longest = len(lazy.layer_names), int(steps.examples.lengths.max())
        free = min(memory.available(device, world.local_size) for device in world.devices) * _USABLE_SHARE
        self.limit = min(world.gather(memory.parse_size(options.max_memory) if options.max_memory else int(free)))
        self.parts: Collection[Part] = list(Part) if options.fast else []
        self.hidden = lazy.shapes[f"{lazy.embedding_name}.weight"][1]
        # Page faults slow a narrow model down. A wide one does enough work on each page to hide them,
        # and gathered shards would leave holes as large as the memory that sharding saves.
        self.keeps_freed_memory = self.kind == "cpu" and self.hidden < 2048 and not options.fsdp
        self._sample = [
            share
            for step in range(1, min(steps.total, _SAMPLED_STEPS) + 1)
            for share in share_out(steps[step], world.size)
            if share
        ]
        self._largest_pass = cache(self._simulate)
        self._unit_bytes = {unit: sum(map(self._bytes, names)) for unit, names in lazy.units.items()}
        self._trained = sum(parameter.numel() for parameter in adapters.parameters(lazy.model).values())
        self.shards = self._choose_shards()

    def choose(self) -> Plan:
        plans = self._plans()
        return next((plan for plan in plans if sum(self.estimate(plan).values()) <= self.limit), plans[-1])

    def has_room_for_whole_model(self) -> bool:
        """Beside its own shard, which a rank keeps."""
        return self._least_needed(self.shards) + sum(self._unit_bytes.values()) <= self.limit

    def _least_needed(self, shards: int) -> int:
        return sum(self.estimate(self._plans()[-1], shards).values())

    def warn_of_idle_ranks(self) -> None:
        ranks, rows, full = self.world.size, len(self.steps.examples), _FULL_SPEED_TOKENS[self.kind]
        batch, length = min(self.steps.batch_size, rows), float(self.steps.examples.lengths.mean())
        if batch < ranks:
            problem = f"with {console.counted(batch, 'example')} a step, {ranks - batch} of {ranks} ranks are idle"
        elif ranks > 1 and (share := batch * length / ranks) < full / 4:
            problem = f"the {ranks} ranks are underfed, with about {share:,.0f} tokens each a step"
        else:
            return
        filling = ranks * math.ceil(full / 2 / length)
        remedy = f"--batch_size {filling} would fill them" if filling <= rows else "Add data"
        console.notice(f"{problem}. {remedy}, or use fewer ranks.")

    def _choose_shards(self) -> int:
        """Within a node if it can hold the model, so that no layer crosses the network."""
        if not self.options.fsdp:
            return 1
        node = self.world.local_size
        is_even = set(self.world.gather(node)) == {node}
        return node if is_even and node > 1 and self._least_needed(node) <= self.limit else self.world.size

    def _plans(self) -> list[Plan]:
        """Fastest first. Half the full-speed budget costs less than recomputing layers; a smaller one costs more."""
        forced = self.options.gradient_checkpointing
        counts = range(self.layers + 1) if forced is None else [self.layers * forced]
        full = _FULL_SPEED_TOKENS[self.kind]
        prefix = min(
            batches.common_prefix(share[0].ids, share[-1].ids) if len(share) > 1 else 0 for share in self._sample
        )
        plans = [Plan(full + prefix, counts[0]), *(Plan(full // 2 + prefix, count) for count in counts)]
        while lower := self._smaller_budget(plans[-1]):
            plans.append(lower)
        return plans

    def resume(self, saved: Plan) -> Plan:
        """A resumed run keeps its plan, which dropout's masks depend on, unless it is told to or no longer fits."""
        forced = self.options.gradient_checkpointing
        plan = saved if forced is None else replace(saved, checkpointed_layers=self.layers * forced)
        if sum(self.estimate(plan).values()) > self.limit and (fresh := self.choose()) != plan:
            console.notice("the saved memory plan does not fit here, so the run goes on with a new one.")
            return fresh
        return plan

    def adapt_to(self, scorer: Scorer, plan: Plan) -> Plan:
        """Plan again, for the parts of the fast path that passed the self-check."""
        self.parts = scorer.parts
        if (revised := self.choose()) != plan:
            console.say(console.table(self.describe(revised)))
            scorer.checkpoint_layers(revised.checkpointed_layers)
        return revised

    def lower(self, plan: Plan) -> Plan | None:
        """The next plan to try after memory ran out."""
        if smaller := self._smaller_budget(plan):
            return smaller
        if plan.checkpointed_layers < self.layers and self.options.gradient_checkpointing is not False:
            return replace(plan, checkpointed_layers=(plan.checkpointed_layers + self.layers + 1) // 2)
        return Plan(_SMALLEST_BUDGET // 2, plan.checkpointed_layers) if plan.token_budget >= _SMALLEST_BUDGET else None

    def refuse_if_too_large(self, plan: Plan) -> None:
        if (needed := sum(self.estimate(plan).values())) > self.limit:
            raise UsageError(
                f"this run needs about {console.size(needed)} a device at the least, and the limit is "
                f"{console.size(self.limit)}. {self.advice(plan)} --max_memory sets another limit."
            )

    def advice(self, plan: Plan) -> str:
        parts, options = self.estimate(plan), self.options
        room = self.limit - sum(parts.values()) + parts["activations"]
        fitting = int(self.pass_tokens(plan) * room / parts["activations"]) // 16 * 16
        remedies = {
            f"--cutoff_len {fitting}": 32 <= fitting < self.longest,
            "a smaller --cutoff_len": fitting >= self.longest,
            "--gradient_checkpointing": plan.checkpointed_layers < self.layers,
            "--bits 4": self.lazy.precision.bits > 4 and not self.lazy.base.quantization,
            "--fast": not options.fast,
            f"a smaller --lora_r or --optim adamw_8bit (the adapter takes {console.size(parts['adapter'])})": (
                parts["adapter"] > self.limit / 20
            ),
            "a lower --max_memory, to shard over all nodes": 1 < self.shards < self.world.size,
            f"--fsdp on more devices (the weights take {console.size(parts['weights'])})": True,
        }
        return (
            f"What would help: {'; '.join(remedy for remedy, helps in remedies.items() if helps)}; or a smaller model."
        )

    def describe(self, plan: Plan) -> dict[str, str]:
        parts = self.estimate(plan)
        in_nodes = f", weights sharded within each node of {self.shards}" if 1 < self.shards < self.world.size else ""
        return {
            "plan": f"up to {plan.token_budget:,} tokens a pass, "
            f"{plan.checkpointed_layers} of {self.layers} layers recomputed{in_nodes}",
            "memory": f"about {console.size(sum(parts.values()))} of {console.size(self.limit)}: "
            + ", ".join(f"{name} {console.size(count)}" for name, count in parts.items()),
        }

    def estimate(self, plan: Plan, shards: int | None = None) -> dict[str, int]:
        """Bytes on one device at the peak of a step."""
        lazy, size, spread = self.lazy, self.lazy.precision.dtype.itemsize, len(self.world.devices)
        tokens, layer_bytes = self.pass_tokens(plan), self._unit_bytes[lazy.layer_names[0]]
        weights = sum(self._unit_bytes.values()) / spread
        if (shards := shards or self.shards) > 1:
            # Its shard, and what is gathered: the unit in use and the next, each with its buffer.
            weights = weights / shards + 2 * (max(self._unit_bytes.values()) + layer_bytes)
        saved, hidden = self._saved_per_token(), self.hidden
        kept = self.layers - plan.checkpointed_layers
        # The backward pass of one layer holds about as much again as it saved, and a recomputed one holds both.
        per_token = (kept * saved + plan.checkpointed_layers * hidden) / spread + (1.5 if kept else 2.5) * saved
        largest = max((lazy.shapes[name].numel() for name in lazy.shapes if lazy.is_quantized(name)), default=0)
        logits = 3 * 4 * (loss.TILE_ELEMENTS[self.kind] if Part.LOSS in self.parts else tokens * lazy.vocab_size)
        # A weight, its gradient and two moments; and its copy in the compute type, in the layers that save theirs.
        per_trained = (10 if "8bit" in self.options.optim else 16) + size * kept / self.layers
        return {
            "weights": int(weights),
            "adapter": int(self._trained * per_trained / spread),
            "activations": int(tokens * per_token * size * (_HEAP_SLACK if self.keeps_freed_memory else _SLACK)),
            "workspace": largest * size + logits,
            "runtime": _RUNTIME_BYTES[self.kind],
        }

    def _smaller_budget(self, plan: Plan) -> Plan | None:
        """No budget makes a pass shorter than the longest example."""
        smaller = max(min(plan.token_budget, self.pass_tokens(plan)) // 2, self.longest, _SMALLEST_BUDGET)
        return replace(plan, token_budget=smaller) if smaller < min(plan.token_budget, self.pass_tokens(plan)) else None

    def pass_tokens(self, plan: Plan) -> int:
        return self._largest_pass(plan.token_budget, Part.PACKING in self.parts)

    def _simulate(self, budget: int, packed: bool) -> int:
        lay_out, at_most = batches.pack if packed else batches.pad, self.options.micro_batch_size
        sizes = [batch.input_ids.size for share in self._sample for batch in lay_out(share, budget, at_most)]
        return max(self.longest, *sizes)

    def _bytes(self, name: str) -> float:
        lazy, precision = self.lazy, self.lazy.precision
        if name in lazy.twin_of:
            return 0
        if not lazy.is_quantized(name):
            return lazy.shapes[name].numel() * lazy.dtype_of(name).itemsize
        grouped = precision.qalora or lazy.base.quantization.get("quant_method") == "gptq"
        scales = 3 / 32 if grouped else 0 if precision.bits == 8 else 1 / 63 if precision.double_quant else 1 / 16
        return lazy.shapes[name].numel() * (precision.bits / 8 + scales)

    def _saved_per_token(self) -> float:
        """Numbers that one layer keeps for the backward pass."""
        lazy, config = self.lazy, self.lazy.base.text_config
        hidden, heads = self.hidden, getattr(config, "num_attention_heads", 1)
        queries = heads * (getattr(config, "head_dim", None) or hidden // heads)
        keys = queries * (getattr(config, "num_key_value_heads", None) or heads) // heads
        layer = lazy.layers[-1]
        linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
        wide = max([module.in_features for module in linears] or [4 * hidden])
        names = " ".join(name for name, _ in layer.named_modules())
        if experts := getattr(config, "num_experts_per_tok", None):
            mlp = experts * (
                4 * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size) + 3 * hidden
            )
        elif "gate_" in names and not ("gate_proj" in names and Part.MLP in self.parts and not self.options.use_dora):
            mlp = 4 * wide
        else:
            mlp = 2 * wide
        adapted = adapters.lora_layers(layer)
        extra = sum(module.r[adapters.NAME] for module in adapted)
        if self.options.lora_dropout:  # A mask on the fast path; a mask and a copy on the stock path.
            extra += sum(module.in_features for module in adapted) * (0.5 if Part.LORA in self.parts else 2)
        if self.options.use_dora:
            extra += sum(module.out_features for module in adapted)
        return (4 if Part.NORMS in self.parts else 6) * hidden + 3 * queries + 2 * keys + mlp + extra
