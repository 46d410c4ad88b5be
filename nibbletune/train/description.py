"""What a job resolved, in words, for the terminal and the report."""

from nibbletune.console import counted
from nibbletune.data import summary
from nibbletune.model import adapters
from nibbletune.model.precision import dtype_name
from nibbletune.train.job import Job


def describe(job: Job) -> dict[str, str]:
    options, lazy, world, steps = job.options, job.lazy, job.world, job.steps
    counts = {name: shape.numel() for name, shape in lazy.shapes.items() if name not in lazy.twin_of}
    total, quantized = sum(counts.values()), sum(count for name, count in counts.items() if lazy.is_quantized(name))
    trained = sum(parameter.numel() for parameter in adapters.parameters(lazy.model).values())
    default = "" if options.given & {"base_model", "lora_weights"} else " (the default)"
    share = f", {quantized / total:.0%} of them quantized" if quantized else ""
    kind = ("QA-LoRA" if options.qalora else "DoRA" if options.use_dora else "LoRA") + " (rs)" * options.use_rslora
    layout = "sharded (FSDP)" if options.fsdp else "data-parallel" if world.size > 1 else "one process"
    system = ", with a system prompt" if options.system_prompt else ""
    rows = {
        "model": f"{job.base.name}{default}, {total / 1e6:,.1f}M weights",
        "weights": f"{_storage(job)}{share}; compute in {dtype_name(job.precision.dtype)}",
        "adapter": f"{kind}, rank {options.lora_r}, alpha {options.lora_alpha:g}, dropout {options.lora_dropout:g}, "
        f"on {counted(len(adapters.lora_layers(lazy.model)), 'layer')}: {trained:,} trained",
        "devices": f"world size {world.size}, {layout}, on {', '.join(map(str, world.devices))}",
        **summary.short(job.data),
        "prompt": f"{job.encoder.prompt_type}{system}; at most {options.cutoff_len:,} tokens",
        "schedule": f"{counted(steps.total, 'step')} of {options.batch_size}, epochs: "
        f"{steps.total / steps.per_epoch:.3g}; {options.optim} at {options.learning_rate:g}, "
        f"{options.lr_scheduler_type}, {job.warmup_steps} of warm-up",
        "output": str(options.output_dir),
    }
    if not options.do_train:
        del rows["schedule"], rows["output"]
        rows["adapter"] = options.lora_weights or "none: the base alone is evaluated"
    return rows


def _storage(job: Job) -> str:
    options = job.options
    if stored := job.base.quantization:
        return f"stored in {stored['bits']}-bit {stored['quant_method']}"
    if options.qalora:
        return "4-bit groups of 32"
    if options.bits == 4:
        return options.quant_type + " with double quantization" * options.double_quant
    return "8-bit" if options.bits == 8 else "unquantized"
