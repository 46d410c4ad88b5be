"""From the options as typed to the run's config: what the base, the starting adapter and the devices decide."""

import math
from typing import Any

import torch

from nibbletune import console, runs
from nibbletune.data.readers.text import text_or_file
from nibbletune.errors import UsageError
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.source import ModelSource
from nibbletune.options import TrainConfig
from nibbletune.train import defaults
from nibbletune.train.earlier import EarlierRun

_FROM_ADAPTER_CONFIG = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_bias": "bias",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "qalora": "use_qalora",
}


def locate(requested: TrainConfig, start: SavedAdapter | None) -> TrainConfig:
    """With the base's name, which the adapter in --lora_weights may know, and the run folder's."""
    if start:
        named = requested.model.base_model if "base_model" in requested.settled else None
        requested = requested.updated(base_model=start.base_name(named))
    return requested.updated(output_dir=requested.output.output_dir or str(runs.default_folder(requested)))


def resolve(
    requested: TrainConfig,
    source: ModelSource,
    start: SavedAdapter | None,
    earlier: EarlierRun,
    devices: list[torch.device],
) -> TrainConfig:
    """All but the defaults that wait for the data."""
    inherited = _from_adapter(requested, start) if start else {}
    config = requested.updated(base_model=source.name, **inherited)
    if recorded := earlier.record.get("options"):  # A resumed run keeps what was chosen for it.
        unset = set(defaults.CHOSEN_OPTIONS) - config.settled
        config = config.implying(**{name: recorded.get(name, config.declared()[name].default) for name in unset})
    if config.prompts.special_tokens and not start and "embedding_lr_scale" not in config.settled:
        config = config.updated(embedding_lr_scale=defaults.NEW_TOKENS_LR_SCALE)
    if "learning_rate" not in config.settled:
        rate = defaults.learning_rate(source.anatomy.hidden_size, config.objective.objective)
        config = config.updated(learning_rate=rate)
    cutoff, context = config.prompts.cutoff_len, source.context_length
    if cutoff and context and cutoff > context:
        console.notice(f"--cutoff_len is lowered to the model's context, {context:,} tokens.")
    if "system_prompt" in config.given:
        config = config.updated(system_prompt=text_or_file(config.prompts.system_prompt))
    asked_bits = config.model.bits if "bits" in config.given else None
    config = config.updated(
        cutoff_len=min(filter(None, (cutoff, context)), default=None),
        bits=source.held_bits(asked_bits) or config.model.bits,
    )
    _check_quantization(config, source.quantization.get("quant_method"))
    if devices[0].type == "cpu":
        for flag, asked in (("tf32", config.model.tf32), ("optim's paging", config.training.optim.startswith("paged"))):
            if asked:
                console.notice(f"--{flag} has no effect on a CPU.")
    if config.speed.split_layers and len(devices) == 1:
        console.notice("--split_layers has no effect with fewer than two GPUs.")
    return config


def warmup_steps(config: TrainConfig, total: int) -> int:
    options = config.training
    if options.warmup_steps is None:
        unasked = options.lr_scheduler_type == "constant" and "warmup_ratio" not in config.given
        return 0 if unasked else min(math.ceil(options.warmup_ratio * total), total - 1)
    if options.warmup_steps >= total:
        console.notice(f"--warmup_steps would last the whole run, and is lowered to {total - 1}.")
    return min(options.warmup_steps, total - 1)


def _from_adapter(requested: TrainConfig, start: SavedAdapter) -> dict[str, Any]:
    """An adapter fixes its own shape, and brings the settings that it was trained with as defaults."""
    fixed = {name: getattr(start.config, field) for name, field in _FROM_ADAPTER_CONFIG.items()}
    targets = start.config.target_modules or ()
    fixed["lora_target_modules"] = (targets,) if isinstance(targets, str) else tuple(sorted(targets))
    asked = requested.as_dict() | {"lora_target_modules": tuple(sorted(requested.adapter.lora_target_modules))}
    for name, value in fixed.items():
        if name in requested.given and asked[name] not in (value, ()):
            raise UsageError(f"--{name} conflicts with the adapter in {start.folder}, which has {value}. Leave it out.")
    brought = {"lora_dropout": start.config.lora_dropout}
    if trained := start.record.get("options"):
        brought["lora_dropout"] = trained.get("lora_dropout", 0.0)
        brought |= {name: trained[name] for name in ("bits", "quant_type", "double_quant", "system_prompt")}
        if not requested.prompts.chat_template:
            brought["chat_template_kwargs"] = trained.get("chat_template_kwargs")
            was_detected = trained["prompt_type"] == "auto" and start.record["prompt_type"] != "raw"
            brought["prompt_type"] = start.record["prompt_type"] if was_detected else trained["prompt_type"]
    if requested.objective.objective != "sft":  # The reference has none, so it would count against every answer.
        del brought["lora_dropout"]
    return fixed | {name: value for name, value in brought.items() if name not in requested.settled}


def _check_quantization(config: TrainConfig, stored_as: str | None) -> None:
    adapter, quantizes_to_four_bits = config.adapter, not stored_as and config.model.bits == 4
    if adapter.qalora and (adapter.use_dora or not (stored_as == "gptq" or quantizes_to_four_bits)):
        raise UsageError("--qalora needs a GPTQ base, or an unquantized one with --bits 4, and no --use_dora.")
    if adapter.qalora and not stored_as:
        console.notice("--qalora rounds this base to 4-bit groups of 32 as it loads. That is not calibrated GPTQ.")
    if stored_as == "gptq" and not adapter.qalora and not adapter.lora_weights:
        console.notice("on a GPTQ base, --qalora would train an adapter that merges and stays in 4 bits.")
    if (unused := config.given & {"quant_type", "double_quant"}) and (adapter.qalora or not quantizes_to_four_bits):
        console.notice(f"--{min(unused)} has no effect: it is for a base that bitsandbytes quantizes to 4 bits here.")
