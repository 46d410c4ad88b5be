"""Which layers a new adapter goes on, as a config that plain PEFT reads the same way on the base's own class."""

import math
import re
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.source import ModelSource
from nibbletune.config.options import AdapterOptions
from nibbletune.formats import grouped
from nibbletune.io import console
from nibbletune.io.errors import UsageError

# What people call each stack of experts, from the days when every expert was a module.
_STACK_NAMES = {
    "gate_up_proj": {"experts", "gate_up_proj", "gate_proj", "up_proj", "w1", "w3"},
    "up_proj": {"experts", "up_proj"},
    "down_proj": {"experts", "down_proj", "w2"},
}


def new_config(options: AdapterOptions, source: ModelSource, token_ids: list[int]) -> Any:
    """PEFT's config for a new adapter. `token_ids` are the embedding rows to train."""
    anatomy = source.anatomy
    stored_group_size = source.quantization.group_size if source.quantization else 0
    tables = [anatomy.embedding]
    if f"{anatomy.head}.weight" not in anatomy.tied:
        tables.append(anatomy.head)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=int(options.lora_alpha) if options.lora_alpha.is_integer() else options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=_linear_targets(anatomy, options.lora_target_modules, source.name)
        + _in_vision_tower(anatomy, options),
        bias=options.lora_bias,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        use_qalora=options.qalora,
        qalora_group_size=stored_group_size or grouped.GROUP_SIZE,
        trainable_token_indices=dict.fromkeys(tables, token_ids) if token_ids else None,
        **_expert_settings(anatomy, options),
    )


def _linear_targets(anatomy: Anatomy, wanted: Sequence[str], base_name: str) -> list[str]:
    """The linear layers to adapt: by short names such as q_proj where PEFT reads those right, or else in full."""
    decoder = anatomy.layers[0].rpartition(".")[0].rpartition(".")[0]  # model.layers.0 -> model
    linears = [name for name in anatomy.linears if name.startswith(decoder)]
    for target in wanted:
        if not _matching(linears, [target]) and not _stacks(anatomy, [target]):
            kinds = sorted({_kind(name) for name in (*linears, *anatomy.stacks)})
            raise UsageError(
                f"--lora_target_modules {target} matches no linear layer in the body of {base_name}. "
                f"Choose from: {', '.join(kinds)}."
            )
    if wanted:
        full_names = _matching(linears, wanted)
        short_names = list(wanted)
    else:
        full_names = [name for name in linears if _is_default(anatomy, name)]
        short_names = sorted({_kind(name) for name in full_names})
    # PEFT would find short names in a tower too, and take some for the names of experts.
    if (
        anatomy.towers
        or anatomy.vision_towers
        or anatomy.stacks
        or _matching(anatomy.modules, short_names) != full_names
    ):
        return full_names
    return short_names


def _in_vision_tower(anatomy: Anatomy, options: AdapterOptions) -> list[str]:
    """With --train_vision, all its linear layers but for a head that pools its output, which no text model reads."""
    linears = filter(anatomy.is_in_vision_tower, anatomy.linears) if options.train_vision else ()
    return [name for name in linears if ".head." not in name]


def _is_default(anatomy: Anatomy, linear: str) -> bool:
    """Whether a layer is adapted without --lora_target_modules."""
    is_in_indexer = ".indexer." in linear  # It only picks tokens, and gets no gradient.
    is_in_mamba = f"{linear.rpartition('.')[0]}.D" in anatomy.shapes
    # Mamba's kernels read two weights directly, past any LoRA.
    is_bypassed = is_in_mamba and _kind(linear) in ("out_proj", "dt_proj")
    return not (linear in anatomy.routers or is_in_indexer or is_bypassed)


def _expert_settings(anatomy: Anatomy, options: AdapterOptions) -> dict[str, Any]:
    stacks = _stacks(anatomy, options.lora_target_modules or ["experts"])
    if not stacks and options.lora_expert_r:
        console.notice("--lora_expert_r has no effect: no experts are adapted.")
    if not stacks or options.lora_expert_r == 0:
        return {}
    if options.use_dora or options.qalora:
        console.notice("PEFT has only plain LoRA for experts, so with --use_dora or --qalora they get no adapter.")
        return {}
    if options.lora_dropout:
        console.notice("--lora_dropout leaves out the experts, as PEFT has none for them.")
    # A token meets the adapters of all its experts, which together have about the rank of a dense layer's.
    rank = options.lora_expert_r or max(1, options.lora_r // max(1, anatomy.active_experts))
    share = rank / options.lora_r
    alpha = options.lora_alpha * (math.sqrt(share) if options.use_rslora else share)  # The scale stays the same.
    return {
        "target_parameters": stacks,
        "rank_pattern": dict.fromkeys(map(re.escape, stacks), rank),
        "alpha_pattern": dict.fromkeys(map(re.escape, stacks), alpha),
    }


def _stacks(anatomy: Anatomy, wanted: Sequence[str]) -> list[str]:
    """The stacks of experts that `wanted` asks for, by their module's name and their own, as in experts.down_proj."""
    short = sorted({".".join(name.split(".")[-2:]) for name in anatomy.stacks})
    return [name for name in short if name in wanted or not _STACK_NAMES[_kind(name)].isdisjoint(wanted)]


def _matching(names: Sequence[str], targets: Sequence[str]) -> list[str]:
    """The names that end in one of the targets, as PEFT matches them."""
    return [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]


def _kind(name: str) -> str:
    return name.rpartition(".")[2]
