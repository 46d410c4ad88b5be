"""A job on the terminal: what it is about to do, and what came of it."""

import json
import shlex

from nibbletune import runs
from nibbletune.cli import program
from nibbletune.config.options import ObjectiveOptions
from nibbletune.data import summary as data_summary
from nibbletune.formats.precision import dtype_name
from nibbletune.io import console
from nibbletune.io.console import counted
from nibbletune.memory import advice, forecast
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import adapter_servers, adapters
from nibbletune.report import answer_findings
from nibbletune.report.figures import named_scores, speed
from nibbletune.runs.state import LogLine
from nibbletune.train.job import Job
from nibbletune.train.run_dir import FinishedRun
from nibbletune.vision.towers import cached_bytes


def show_job(job: Job, plan: MemoryPlan) -> None:
    console.say(console.table(describe(job) | advice.describe(job.planner, plan)))


def show_dry_run(job: Job, plan: MemoryPlan) -> None:
    rows = describe(job) | advice.describe(job.planner, plan) | forecast.describe(job.planner, plan)
    console.result(console.table(rows))
    console.result(data_summary.long(job.data))


def show_scores(evaluation: LogLine) -> None:
    console.result(console.table(_right_answers({}, evaluation) | named_scores(evaluation)))
    for subject, share in evaluation.get("mmlu_by_subject", {}).items():
        console.result(f"  {subject:<40} {share:.3f}")


def show_trial(run: FinishedRun) -> None:
    console.say(console.table(_outcome(run)))


def show_run(job: Job, run: FinishedRun) -> None:
    """Its outcome, and what to do next."""
    folder = shlex.quote(str(run.folder))
    next_steps = {
        "adapter": str(run.folder),
        "report": str(run.folder / runs.REPORT),
        "try it": f"{program.command('generate')} --lora_weights {folder}",
        "export it": f"{program.command('export_hf_checkpoint')} --lora_weights {folder}",
    }
    if job.model.source.gguf_parts:
        flag = "--gguf q4_k_m" if adapter_servers.common_obstacle(job.model.lora_config) else "--gguf_adapter"
        next_steps["for llama.cpp"] = f"{next_steps['export it']} {flag}"
    else:
        next_steps |= adapter_servers.describe(job.model, run.folder)
    console.summary(console.table(_outcome(run) | next_steps))


def _outcome(run: FinishedRun) -> dict[str, str]:
    results = run.results
    at_speed = "" if results["tokens_per_second"] is None else f" at {speed(results)}"
    rows = _right_answers(run.scores_before, run.scores_after)
    rows["done"] = (
        f"{counted(results['steps'], 'step')}{at_speed}, peak memory {console.size(results['peak_memory_bytes'])}"
    )
    before = named_scores(run.scores_before)
    for name, value in named_scores(run.scores_after).items():
        rows[name] = f"{before[name]} -> {value}" if name in before else value
    return rows


def _right_answers(before: LogLine, after: LogLine) -> dict[str, str]:
    text = answer_findings.right_answers(before, after)
    return {"answers": text} if text else {}


def describe(job: Job) -> dict[str, str]:
    """The table with which a job begins, but for its memory plan."""
    config = job.config
    rows = {
        "model": _model(job),
        "weights": _weights(job),
        "adapter": _adapter(job),
        "devices": _devices(job),
        **data_summary.short(job.data),
        "prompt": _prompt(job),
    }
    if config.objective.objective != ObjectiveOptions.objective:
        rows["objective"] = _objective(job)
    if job.data.pictures:
        rows["vision tower"] = _vision_tower(job)
    teacher = job.teacher
    if teacher:
        size = f"{teacher.anatomy.weight_count / 1e6:,.1f}M weights"
        rows["teacher"] = f"{teacher.source.name}, {size}, {teacher.weights.description}"
    if config.training.do_train:
        rows["defaults"] = _chosen_defaults(job)
        rows["schedule"] = _schedule(job)
        rows["output"] = str(config.output.output_dir)
    return {name: text for name, text in rows.items() if text}


def _model(job: Job) -> str:
    anatomy = job.model.anatomy
    default = "" if job.config.settled & {"base_model", "lora_weights"} else " (the default)"
    towers = f", without its {' and '.join(anatomy.towers)}" if anatomy.towers and not job.data.pictures else ""
    return f"{job.model.source.name}{default}, {anatomy.weight_count / 1e6:,.1f}M weights{towers}"


def _vision_tower(job: Job) -> str:
    model = job.model
    if model.anatomy.vision_towers:
        return "adapted, so it sees each picture in every step that has it"
    size = console.size(cached_bytes(model.source, job.data.pictures, model.precision.dtype))
    return f"frozen: it sees each picture once, and the cache keeps {size} of features"


def _weights(job: Job) -> str:
    model = job.model
    quantized = sum(model.anatomy.shapes[name].numel() for name in model.weights.quantized)
    share = f", {quantized / model.anatomy.weight_count:.0%} of them quantized" if quantized else ""
    return f"{model.weights.description}{share}; compute in {dtype_name(model.precision.dtype)}"


def _adapter(job: Job) -> str:
    options = job.config.adapter
    model = job.model
    if not job.config.training.do_train:
        return options.lora_weights or "none: the base alone is evaluated"
    kind = "QA-LoRA" if options.qalora else "DoRA" if options.use_dora else "LoRA"
    if options.use_rslora:
        kind += " (rs)"
    rank = str(options.lora_r)
    expert_ranks = [lora.r[adapters.NAME] for lora in map(model.lora_of_stack, model.anatomy.stacks) if lora]
    if expert_ranks:
        rank += f" ({max(expert_ranks)} for each expert)"
    layers = counted(len(adapters.lora_layers(model.module)), "layer")
    trained = sum(parameter.numel() for parameter in adapters.parameters(model.module).values())
    settings = f"rank {rank}, alpha {options.lora_alpha:g}, dropout {options.lora_dropout:g}"
    return f"{kind}, {settings}, on {layers}: {trained:,} trained"


def _devices(job: Job) -> str:
    world = job.world
    layout = "sharded (FSDP)" if job.config.speed.fsdp else "data-parallel" if world.size > 1 else "one process"
    devices = f"{world.machine.cards} x {world.machine.name}" if world.machine else ", ".join(map(str, world.devices))
    return f"world size {world.size}, {layout}, on {devices}"


def _prompt(job: Job) -> str:
    settings = job.data.chat.settings
    text = settings.prompt_type
    if settings.system_prompt:
        text += ", with a system prompt"
    if settings.variables:
        text += f", with {json.dumps(settings.variables, ensure_ascii=False)}"
    if job.config.prompts.cutoff_len:
        text += f"; at most {job.config.prompts.cutoff_len:,} tokens"
    return text


def _objective(job: Job) -> str:
    text = job.objective.describe()
    if not job.planner.workload.has_reference:
        return text
    if job.initial_adapter and job.config.training.do_train:
        return f"{text}; the reference is the adapter in {job.config.adapter.lora_weights}"
    return f"{text}; the reference is the base"


def _chosen_defaults(job: Job) -> str:
    options = job.config.training
    rate = job.objective.default_learning_rate(job.config, job.model.anatomy.hidden_size)
    chosen = {
        "learning_rate": f"--learning_rate {options.learning_rate:g} for {rate.suits}",
        "batch_size": f"--batch_size {options.batch_size} for {counted(len(job.data.train_set), 'example')}",
    }
    if options.embedding_lr_scale != 1:
        chosen["embedding_lr_scale"] = f"--embedding_lr_scale {options.embedding_lr_scale:g} for the added tokens"
    return ", ".join(text for name, text in chosen.items() if name not in job.config.settled)


def _schedule(job: Job) -> str:
    options = job.config.training
    steps = job.steps
    return (
        f"{counted(steps.total, 'step')} of {steps.batch_size}, epochs: {steps.total / steps.per_epoch:.3g}; "
        f"{options.optim} at {options.learning_rate:g}, {options.lr_scheduler_type}, {job.warmup_steps} of warm-up"
    )
