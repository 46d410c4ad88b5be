"""A run in words: what it is about to do, and what came of it."""

import json
import shlex
from pathlib import Path
from typing import Any

from nibbletune import console, runs
from nibbletune.cli import program
from nibbletune.console import counted
from nibbletune.data import summary
from nibbletune.data.dataset import Data
from nibbletune.data.steps import Steps
from nibbletune.distributed.world import World
from nibbletune.model import adapter_servers, adapters, memory
from nibbletune.model.loader import AdaptedModel
from nibbletune.model.precision import Precision, dtype_name
from nibbletune.options import TrainConfig
from nibbletune.train.checkpoints import TrainState
from nibbletune.train.progress import scores


def describe(
    config: TrainConfig, model: AdaptedModel, data: Data, steps: Steps, warmup: int, has_reference: bool, world: World
) -> dict[str, str]:
    adapter, training, total = config.adapter, config.training, model.anatomy.weight_count
    quantized = sum(model.anatomy.shapes[name].numel() for name in model.weights.quantized)
    trained = sum(parameter.numel() for parameter in adapters.parameters(model.module).values())
    default = "" if config.settled & {"base_model", "lora_weights"} else " (the default)"
    share = f", {quantized / total:.0%} of them quantized" if quantized else ""
    kind = ("QA-LoRA" if adapter.qalora else "DoRA" if adapter.use_dora else "LoRA") + " (rs)" * adapter.use_rslora
    layout = "sharded (FSDP)" if config.speed.fsdp else "data-parallel" if world.size > 1 else "one process"
    devices = f"{world.machine.cards} x {world.machine.name}" if world.machine else ", ".join(map(str, world.devices))
    prompt = data.chat.settings
    expert_ranks = {lora.r[adapters.NAME] for name in model.anatomy.stacks if (lora := model.lora_of_stack(name))}
    ranks = f"{adapter.lora_r}" + (f" ({max(expert_ranks)} for each expert)" if expert_ranks else "")
    towers = f", without its {' and '.join(model.anatomy.towers)}" if model.anatomy.towers else ""
    system = ", with a system prompt" if prompt.system_prompt else ""
    variables = f", with {json.dumps(prompt.variables, ensure_ascii=False)}" if prompt.variables else ""
    limit = f"; at most {config.prompts.cutoff_len:,} tokens" if config.prompts.cutoff_len else ""
    rows = {
        "model": f"{model.source.name}{default}, {total / 1e6:,.1f}M weights{towers}",
        "weights": f"{_storage(model)}{share}; compute in {dtype_name(model.precision.dtype)}",
        "adapter": f"{kind}, rank {ranks}, alpha {adapter.lora_alpha:g}, dropout {adapter.lora_dropout:g}, "
        f"on {counted(len(adapters.lora_layers(model.module)), 'layer')}: {trained:,} trained",
        "devices": f"world size {world.size}, {layout}, on {devices}",
        **summary.short(data),
        "prompt": f"{prompt.prompt_type}{system}{variables}{limit}",
    }
    if config.objective.objective != "sft":
        rows["objective"] = _objective(config, has_reference)
    if not training.do_train:
        return rows | {"adapter": adapter.lora_weights or "none: the base alone is evaluated"}
    if chosen := _chosen_defaults(config, model, len(data.train_set)):
        rows["defaults"] = chosen
    return rows | {
        "schedule": f"{counted(steps.total, 'step')} of {steps.batch_size}, epochs: "
        f"{steps.total / steps.per_epoch:.3g}; {training.optim} at {training.learning_rate:g}, "
        f"{training.lr_scheduler_type}, {warmup} of warm-up",
        "output": str(config.output.output_dir),
    }


def results(state: TrainState, final: dict[str, Any], world: World) -> dict[str, Any]:
    """For run.json."""
    return {
        "steps": state.step,
        "tokens_per_second": state.timed_tokens / state.timed_seconds if state.timed_seconds else None,
        "examples_per_second": state.timed_examples / state.timed_seconds if state.timed_seconds else None,
        "peak_memory_bytes": max(world.all_gather(memory.peak(world.devices))),
        "eval_loss_before": None,
        "eval_loss": None,
        **{f"{name}_before": value for name, value in state.before.items() if name != "step"},
        **{name: value for name, value in final.items() if name != "step"},
    }


def show_results(
    folder: Path,
    model: AdaptedModel,
    outcome: dict[str, Any],
    before: dict[str, Any],
    final: dict[str, Any],
    is_trial: bool,
) -> None:
    speed = f" at {outcome['tokens_per_second']:,.0f} tokens/s" if outcome["tokens_per_second"] else ""
    peak, earlier = console.size(outcome["peak_memory_bytes"]), scores(before)
    rows = {
        "done": f"{counted(outcome['steps'], 'step')}{speed}, peak memory {peak}",
        **{name: f"{earlier[name]} -> {value}" if name in earlier else value for name, value in scores(final).items()},
    }
    if is_trial:  # The sweep's own results follow.
        console.say(console.table(rows))
        return
    rows |= {
        "adapter": str(folder),
        "report": str(folder / runs.REPORT),
        "try it": f"{program.command('generate')} --lora_weights {shlex.quote(str(folder))}",
        "export it": f"{program.command('export_hf_checkpoint')} --lora_weights {shlex.quote(str(folder))}",
        **adapter_servers.describe(model, folder),
    }
    console.summary(console.table(rows))


def show_scores(evaluation: dict[str, Any]) -> None:
    console.result(console.table(scores(evaluation)))
    for subject, share in evaluation.get("mmlu_by_subject", {}).items():
        console.result(f"  {subject:<40} {share:.3f}")


def _chosen_defaults(config: TrainConfig, model: AdaptedModel, examples: int) -> str:
    training, objective = config.training, config.objective.objective
    suited = f"a width of {model.anatomy.hidden_size:,}" if objective == "sft" else objective
    chosen = {
        "learning_rate": f"--learning_rate {training.learning_rate:g} for {suited}",
        "batch_size": f"--batch_size {training.batch_size} for {counted(examples, 'example')}",
    }
    if training.embedding_lr_scale != 1:
        chosen["embedding_lr_scale"] = f"--embedding_lr_scale {training.embedding_lr_scale:g} for the added tokens"
    return ", ".join(text for name, text in chosen.items() if name not in config.settled)


def _objective(config: TrainConfig, has_reference: bool) -> str:
    options, start = config.objective, config.adapter.lora_weights
    reference = f"the adapter in {start}" if start and config.training.do_train else "the base"
    supervised = f", with {options.sft_weight:g} of supervised loss" if options.sft_weight else ""
    return f"{options.objective}, beta {options.beta:g}{supervised}" + f"; the reference is {reference}" * has_reference


def _storage(model: AdaptedModel) -> str:
    if stored := model.source.quantization:
        return f"stored in {stored['bits']}-bit {stored['quant_method']}"
    method = model.source.float_format.get("quant_method")
    return _held_as(model.precision) + (f", read from {method}" if method else "")


def _held_as(precision: Precision) -> str:
    if precision.qalora:
        return "4-bit groups of 32"
    if precision.bits == 4:
        return precision.quant_type + " with double quantization" * precision.double_quant
    return "8-bit" if precision.bits == 8 else "unquantized"
