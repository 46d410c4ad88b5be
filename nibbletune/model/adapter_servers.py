"""Whether vLLM and SGLang serve an adapter without a merge, and with what command.

This follows the loaders of vLLM 0.36 and SGLang 1.0. Both skip some tensors without an error, and serve another model.
"""

import json
import shlex
from pathlib import Path
from typing import Any

from nibbletune.model.adapted import AdaptedModel

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # What --max-lora-rank takes, from its default on.
_VLLM_STACKED_EXPERTS = ("gpt_oss", "gemma4", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe")  # With no flag.
_VLLM_WITHOUT_LORA = ("gpt2", "falcon", "bloom")
_SGLANG_WITHOUT_LORA = ("mistral3", "gemma4", "gemma4_text")
_SGLANG_LAYERS = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "out_proj", "gate_proj", "up_proj", "gate_up_proj"),
    *("down_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
}


def describe(model: AdaptedModel, folder: Path) -> dict[str, str]:
    """For each server, its command, or why it needs the export."""
    servers = (("vLLM", _vllm_obstacle, _vllm_command), ("SGLang", _sglang_obstacle, _sglang_command))
    rows = {}
    for name, find_obstacle, command in servers:
        obstacle = common_obstacle(model.lora_config) or _adapted_tower(model) or find_obstacle(model)
        rows[name] = f"needs the export: it {obstacle}" if obstacle else shlex.join(command(model, folder))
    return rows


def common_obstacle(config: Any) -> str | None:
    features = {
        "trained rows of tokens": config.trainable_token_indices,
        "DoRA": config.use_dora,
        "QA-LoRA": config.use_qalora,
        "trained biases": config.bias != "none",
    }
    for name, is_used in features.items():
        if is_used:
            return f"cannot load an adapter with {name}"
    return None


def _adapted_tower(model: AdaptedModel) -> str | None:
    return "is not known to load the vision tower's adapter" if model.anatomy.vision_towers else None


def _vllm_obstacle(model: AdaptedModel) -> str | None:
    family = model.source.config.model_type
    stacks = _adapted_stacks(model)
    if family in _VLLM_WITHOUT_LORA:
        return f"has no LoRA for {family}"
    if family == "phi3" and "qkv_proj" in _adapted_layers(model):
        return "skips the adapter of qkv_proj"
    if stacks and stacks != {"gate_up_proj", "down_proj"}:
        return "skips or misreads these experts' adapters (--lora_expert_r 0 trains none)"
    if _largest_rank(model) > _VLLM_RANKS[-1]:
        return f"takes no rank above {_VLLM_RANKS[-1]}"
    return None


def _sglang_obstacle(model: AdaptedModel) -> str | None:
    family = model.source.config.model_type
    if family in _SGLANG_WITHOUT_LORA:
        return f"fails on adapters for {family}"
    unknown = sorted(_adapted_layers(model) - _SGLANG_LAYERS)
    if unknown:
        return f"has no LoRA for {', '.join(unknown)} (see --lora_target_modules)"
    if _adapted_stacks(model):
        return "skips the experts' adapters (--lora_expert_r 0 trains none)"
    if model.lora_config.use_rslora:
        return "ignores rsLoRA's scale"
    return None


def _vllm_command(model: AdaptedModel, folder: Path) -> list[str]:
    command = ["vllm", "serve", model.source.name, "--enable-lora", "--lora-modules"]
    if _adapted_stacks(model) and not model.source.config.model_type.startswith(_VLLM_STACKED_EXPERTS):
        adapter = {"name": "tuned", "path": str(folder), "is_3d_lora_weight": True}
        command += [json.dumps(adapter), "--enable-mixed-moe-lora-format"]
    else:
        command.append(f"tuned={folder}")
    limit = min(rank for rank in _VLLM_RANKS if rank >= _largest_rank(model))
    if limit > _VLLM_RANKS[0]:
        command += ["--max-lora-rank", str(limit)]
    return command + _template_flag(folder)


def _sglang_command(model: AdaptedModel, folder: Path) -> list[str]:
    command = ["python", "-m", "sglang.launch_server", "--model-path", model.source.name]
    return [*command, "--lora-paths", f"tuned={folder}", *_template_flag(folder)]


def _template_flag(folder: Path) -> list[str]:
    """The flag for the trained template. Without it, both servers prompt with the base's."""
    return ["--chat-template", str(folder / "chat_template.jinja")]


def _adapted_layers(model: AdaptedModel) -> set[str]:
    adapted = (name for name in model.anatomy.linears if hasattr(model.module.get_submodule(name), "lora_A"))
    return {name.rpartition(".")[2] for name in adapted}


def _adapted_stacks(model: AdaptedModel) -> set[str]:
    return {name.rpartition(".")[2] for name in model.anatomy.stacks if model.lora_of_stack(name)}


def _largest_rank(model: AdaptedModel) -> int:
    return max([model.lora_config.r, *model.lora_config.rank_pattern.values()])
