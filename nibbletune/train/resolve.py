"""From the options as typed to the run's config: what the base, the first adapter and an earlier run decide.

A config never changes: `updated` and `implying` return a new one. An option is `given` if the user set it, `implied` if
an earlier run or another tool's defaults did, and `settled` in either case. No default here replaces a settled option.
"""

import math
from typing import Any

import torch

from nibbletune.base.source import ModelSource
from nibbletune.config.options import TrainConfig
from nibbletune.data.readers.text import text_or_file
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.objectives.objective import Objective
from nibbletune.runs import folders
from nibbletune.train.earlier import EarlierRun

# Their defaults depend on the model, the data or the memory. A resumed run keeps what was chosen for it.
_CHOSEN_OPTIONS = ("learning_rate", "embedding_lr_scale", "batch_size", "cutoff_len")
_BROUGHT_BY_A_RUN = ("bits", "quant_type", "double_quant", "system_prompt", "max_pixels")
_NEW_TOKENS_LR_SCALE = 10.0  # Their rows all start at the mean, and have far to go.
_FIELDS_IN_LORA_CONFIG = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_bias": "bias",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "qalora": "use_qalora",
}


def with_base_and_folder(config: TrainConfig, initial_adapter: SavedAdapter | None) -> TrainConfig:
    """With the base's name, which the adapter in --lora_weights may know, and the run folder's."""
    if initial_adapter:
        named = config.model.base_model if "base_model" in config.settled else None
        config = config.updated(base_model=initial_adapter.base_name(named))
    return config.updated(output_dir=config.output.output_dir or str(folders.default_folder(config)))


def with_defaults(
    config: TrainConfig,
    source: ModelSource,
    objective: type[Objective],
    initial_adapter: SavedAdapter | None,
    earlier: EarlierRun,
    devices: list[torch.device],
) -> TrainConfig:
    """With all defaults but those that wait for the data."""
    config = config.updated(base_model=source.name)
    if initial_adapter:
        config = config.updated(**_fixed_by(initial_adapter, config), **_brought_by(initial_adapter, config, objective))
    if earlier.record:
        recorded = earlier.record.config.as_dict()
        config = config.implying(**{name: recorded[name] for name in _CHOSEN_OPTIONS if name not in config.settled})
    if config.prompts.special_tokens and not initial_adapter and "embedding_lr_scale" not in config.settled:
        config = config.updated(embedding_lr_scale=_NEW_TOKENS_LR_SCALE)
    if "learning_rate" not in config.settled:
        config = config.updated(learning_rate=objective.default_learning_rate(config, source.anatomy.hidden_size).value)
    if "system_prompt" in config.given:
        config = config.updated(system_prompt=text_or_file(config.prompts.system_prompt))
    asked_bits = config.model.bits if "bits" in config.given else None
    config = config.updated(
        cutoff_len=_within_context(config.prompts.cutoff_len, source.context_length),
        bits=source.held_bits(asked_bits) or config.model.bits,
    )
    _check_quantization(config, source)
    _warn_of_idle_flags(config, devices)
    return config


def warmup_steps(config: TrainConfig, total_steps: int) -> int:
    options = config.training
    most = total_steps - 1
    if options.warmup_steps is not None:
        if options.warmup_steps > most:
            console.notice(f"--warmup_steps would last the whole run, and is lowered to {most}.")
        return min(options.warmup_steps, most)
    if options.lr_scheduler_type == "constant" and "warmup_ratio" not in config.given:
        return 0
    return min(math.ceil(options.warmup_ratio * total_steps), most)


def _within_context(cutoff_len: int | None, context: int | None) -> int | None:
    if cutoff_len and context and cutoff_len > context:
        console.notice(f"--cutoff_len is lowered to the model's context, {context:,} tokens.")
        return context
    return cutoff_len or context


def _fixed_by(adapter: SavedAdapter, config: TrainConfig) -> dict[str, Any]:
    """The options that give an adapter its shape. No flag may ask for another."""
    fixed = {name: getattr(adapter.config, field) for name, field in _FIELDS_IN_LORA_CONFIG.items()}
    targets = adapter.config.target_modules or ()
    fixed["lora_target_modules"] = (targets,) if isinstance(targets, str) else tuple(sorted(targets))
    fixed["train_vision"] = bool(adapter.record and adapter.record.config.adapter.train_vision)
    asked = config.as_dict() | {"lora_target_modules": tuple(sorted(config.adapter.lora_target_modules))}
    for name, value in fixed.items():
        if name in config.given and asked[name] not in (value, ()):
            raise UsageError(
                f"--{name} conflicts with the adapter in {adapter.folder}, which has {value}. Leave it out."
            )
    return fixed


def _brought_by(adapter: SavedAdapter, config: TrainConfig, objective: type[Objective]) -> dict[str, Any]:
    """The settings that an adapter was trained with, wherever the user has set no other."""
    record = adapter.record
    brought: dict[str, Any] = {}
    if objective.allows_dropout:
        brought["lora_dropout"] = record.config.adapter.lora_dropout if record else adapter.config.lora_dropout
    if record:
        trained = record.config.as_dict()
        brought |= {name: trained[name] for name in _BROUGHT_BY_A_RUN}
        if not config.prompts.chat_template:
            was_detected = trained["prompt_type"] == "auto" and record.prompt_type != "raw"
            brought["prompt_type"] = record.prompt_type if was_detected else trained["prompt_type"]
            brought["chat_template_kwargs"] = trained["chat_template_kwargs"]
    return {name: value for name, value in brought.items() if name not in config.settled}


def _check_quantization(config: TrainConfig, source: ModelSource) -> None:
    adapter = config.adapter
    is_stored_in_groups = source.quantization and source.quantization.has_groups
    quantizes_to_four_bits = not source.quantization and config.model.bits == 4
    if adapter.qalora and (adapter.use_dora or not (is_stored_in_groups or quantizes_to_four_bits)):
        raise UsageError(
            "--qalora needs a base in GPTQ, AWQ or compressed-tensors, or an unquantized one with --bits 4, "
            "and no --use_dora."
        )
    if adapter.qalora and not source.quantization:
        console.notice("--qalora rounds this base to 4-bit groups of 32 as it loads. That is not calibrated GPTQ.")
    if is_stored_in_groups and config.model.bits == 4 and not adapter.qalora and not adapter.lora_weights:
        console.notice("on this base, --qalora would train an adapter that merges and stays in 4 bits.")
    four_bit_flags = config.given & {"quant_type", "double_quant"}
    if four_bit_flags and (adapter.qalora or not quantizes_to_four_bits):
        console.notice(
            f"--{min(four_bit_flags)} has no effect: it is for a base that is quantized as it loads, with --bits 4."
        )


def _warn_of_idle_flags(config: TrainConfig, devices: list[torch.device]) -> None:
    is_cpu = devices[0].type == "cpu"
    if is_cpu and config.model.tf32:
        console.notice("--tf32 has no effect on a CPU.")
    if is_cpu and config.training.optim.startswith("paged"):
        console.notice("--optim's paging has no effect on a CPU.")
    if config.speed.split_layers and len(devices) == 1:
        console.notice("--split_layers has no effect with fewer than two GPUs.")
