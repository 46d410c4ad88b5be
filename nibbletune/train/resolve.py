"""Options whose values depend on the base, the adapter to start from, or the length of the run."""

import math

from nibbletune import console
from nibbletune.data.decoding import text_or_file
from nibbletune.errors import UsageError
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.base import Base
from nibbletune.options import TrainOptions
from nibbletune.train.world import World

_DEFAULT_CUTOFF = 2048
_FROM_ADAPTER_CONFIG = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_bias": "bias",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "qalora": "use_qalora",
}


def follow_adapter(options: TrainOptions, start: SavedAdapter) -> None:
    """An adapter fixes its own shape, and brings the settings that it was trained with as defaults."""
    fixed = {name: getattr(start.config, field) for name, field in _FROM_ADAPTER_CONFIG.items()}
    targets = start.config.target_modules
    fixed["lora_target_modules"] = (targets,) if isinstance(targets, str) else tuple(sorted(targets))
    options.lora_target_modules = tuple(sorted(options.lora_target_modules))
    for name, value in fixed.items():
        if name in options.given and getattr(options, name) not in (value, ()):
            raise UsageError(f"--{name} conflicts with the adapter in {start.folder}, which has {value}. Leave it out.")
        setattr(options, name, value)
    inherited = {"lora_dropout": start.config.lora_dropout}
    if start.record:
        inherited |= {n: start.record["options"][n] for n in ("bits", "quant_type", "double_quant", "system_prompt")}
        inherited["prompt_type"] = start.record["options"]["prompt_type"]
        if inherited["prompt_type"] == "auto" and start.record["prompt_type"] != "raw":
            inherited["prompt_type"] = start.record["prompt_type"]
    for name, value in inherited.items():
        if name not in options.given and not (name == "prompt_type" and options.chat_template):
            setattr(options, name, value)
    start.config.lora_dropout = options.lora_dropout


def fit_to_base(options: TrainOptions, base: Base, world: World) -> None:
    stored, context = base.quantization, base.context_length
    if "system_prompt" in options.given:
        options.system_prompt = text_or_file(options.system_prompt)
    if options.cutoff_len and context and options.cutoff_len > context:
        console.notice(f"--cutoff_len is lowered to the model's context, {context:,} tokens.")
    options.cutoff_len = min(options.cutoff_len or _DEFAULT_CUTOFF, context or 2**31)
    if stored:
        if "bits" in options.given and options.bits != stored["bits"]:
            raise UsageError(
                f"--bits {options.bits} conflicts with a base stored in {stored['bits']} bits. Leave it out."
            )
        options.bits = stored["bits"]
    if options.qalora and (
        options.use_dora or stored.get("quant_method") == "bitsandbytes" or (options.bits != 4 and not stored)
    ):
        raise UsageError("--qalora needs a GPTQ base, or an unquantized one with --bits 4, and no --use_dora.")
    if options.qalora and not stored:
        console.notice("--qalora rounds this base to 4-bit groups of 32 as it loads. That is not calibrated GPTQ.")
    if stored.get("quant_method") == "gptq" and not options.qalora and not options.lora_weights:
        console.notice("on a GPTQ base, --qalora would train an adapter that merges and stays in 4 bits.")
    if (unused := options.given & {"quant_type", "double_quant"}) and (stored or options.qalora or options.bits != 4):
        console.notice(f"--{min(unused)} has no effect: it is for a base that bitsandbytes quantizes to 4 bits here.")
    if world.device.type == "cpu":
        for flag, asked in (("tf32", options.tf32), ("optim's paging", options.optim.startswith("paged"))):
            if asked:
                console.notice(f"--{flag} has no effect on a CPU.")
    if options.split_layers and len(world.devices) == 1:
        console.notice("--split_layers has no effect with fewer than two GPUs.")


def warmup_steps(options: TrainOptions, total: int) -> int:
    if options.warmup_steps is None:
        unasked = options.lr_scheduler_type == "constant" and "warmup_ratio" not in options.given
        return 0 if unasked else min(math.ceil(options.warmup_ratio * total), total - 1)
    if options.warmup_steps >= total:
        console.notice(f"--warmup_steps would last the whole run, and is lowered to {total - 1}.")
    return min(options.warmup_steps, total - 1)
