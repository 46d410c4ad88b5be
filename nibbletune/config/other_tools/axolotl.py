"""Axolotl's YAML files."""

import re
from pathlib import Path
from typing import Any

from nibbletune.config import data_list
from nibbletune.config.other_tools import rules
from nibbletune.config.other_tools.rules import Alias, Tool, Words, only
from nibbletune.io import console
from nibbletune.io.errors import Problems, UsageError

_COLUMNS = {
    "field_messages": "messages",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "response",
    "field_completion": "response",
    "field_chosen": "response",
    "field_rejected": "rejected",
    "field_label": "label",
    "field_system": "system",
    "field_tools": "tools",
    "field": "text",
}
# Types that say only which columns to expect, under a chat template.
_CHAT_TYPES = re.compile(r"chat_template(\..*)?|sharegpt|completion|(chatml|llama3|zephyr|user_defined)\..*")
_READ_ANYWAY = {
    "ds_type": None,
    "chat_template": None,
    "roles_to_train": ["assistant"],
    "train_on_eos": "turn",
}


def _entries(flag: str, words: list[str]) -> list[data_list.Entry]:
    """TRL's lists have the same keys."""
    entries = []
    with Problems() as problems:
        for item in rules.nested(flag, words, list):
            with problems.collecting():
                entries += _entries_of(flag, item)
    return entries


def _entries_of(flag: str, item: dict[str, Any]) -> list[data_list.Entry]:
    kind, path, files = item.pop("type", "chat_template"), item.pop("path", None), item.pop("data_files", [])
    if isinstance(kind, dict):  # Its own fields, and perhaps a format of its own.
        item, kind = item | kind, "chat_template"
    if not isinstance(path, str):
        raise UsageError(f"each entry of {flag} needs a path.")
    if kind != "alpaca" and not _CHAT_TYPES.fullmatch(str(kind)):
        raise UsageError(f"in {flag}, the type {kind} is unknown here. Use alpaca, chat_template or completion.")
    columns = tuple(f"{part}={item.pop(key)}" for key, part in _COLUMNS.items() if key in item)
    columns += _role_columns(flag, item)
    entry = data_list.Entry(
        path, item.pop("name", None), item.pop("split", None), columns, "alpaca" if kind == "alpaca" else None
    )
    if unknown := [key for key in item if key not in _READ_ANYWAY or _READ_ANYWAY[key] not in (None, item[key])]:
        raise UsageError(f"in {flag}, {' and '.join(unknown)} cannot be honoured. Leave that out, or change the rows.")
    if item:
        console.notice(f"in {flag}, {', '.join(item)} has no effect here: formats and layouts are detected.")
    files, home = [files] if isinstance(files, str) else files, Path(path)
    if not isinstance(files, list) or not all(isinstance(name, str) for name in files):
        raise UsageError(f"in {flag}, data_files takes a file or a list of them. Put test files into test_datasets.")
    if files and not (home.is_dir() or path in ("json", "csv", "parquet", "text")):
        raise UsageError(f"in {flag}, data_files of the hub's {path} cannot be chosen. Download them, and name them.")
    return [entry._replace(path=str(home / name if home.is_dir() else name)) for name in files] or [entry]


def _role_columns(flag: str, item: dict[str, Any]) -> tuple[str, ...]:
    """Takes the keys that name the speakers, and a turn's fields, out of the entry."""
    roles, keys = item.pop("roles", None) or {}, item.pop("message_property_mappings", None) or {}
    if not isinstance(roles, dict) or not roles.keys() <= {"system", "user", "assistant", "tool"}:
        raise UsageError(f"in {flag}, roles takes a list of names for each of system, user, assistant and tool.")
    if not isinstance(keys, dict) or any(own != key for key, own in keys.items() if key not in ("role", "content")):
        raise UsageError(f"in {flag}, message_property_mappings can rename only role and content. Change the rows.")
    names = [(f"{key}_key", item.pop(f"message_field_{key}", keys.get(key))) for key in ("role", "content")]
    for role, own in roles.items():
        names += [(f"{role}_role", name) for name in (own if isinstance(own, list) else [own])]
    return rules.role_columns(names)


def _per_epoch(option: str) -> Alias:
    def rule(flag: str, words: list[str]) -> Words:
        if not (count := " ".join(words)).isdecimal():
            raise UsageError(f"--{flag} takes a whole number, not {count!r}.")
        return {f"{option}_epochs": [str(1 / int(count))]} if int(count) else {f"{option}_steps": ["0"]}

    return Alias(f"`--{option}_epochs`, as its reciprocal", rule)


def _excess(flag: str, words: list[str]) -> Words:
    if words not in (["drop"], ["truncate"]):
        raise UsageError(f"--{flag} takes drop or truncate here, not {' '.join(words)!r}.")
    return {"drop_truncations": [str(words == ["drop"])]}


def _template_file(flag: str, words: list[str]) -> Words:
    if re.search("{[{%]", " ".join(words)):
        raise UsageError(f"{flag} holds the template itself. Save that as a file, and give its name.")
    return {"chat_template": words}


def _fsdp(flag: str, words: list[str]) -> Words:
    console.notice(f"--{flag} turns --fsdp on. Its settings have no effect here: the memory plan decides them.")
    return {"fsdp": ["True"]}


ALIASES = {
    **rules.renamed(
        {
            "tokenizer": "tokenizer_config",
            "revision": "revision_of_model",
            "lora_weights": "lora_model_dir",
            "use_dora": "peft_use_dora",
            "use_rslora": "peft_use_rslora",
            "cutoff_len": "sequence_len",
            "optim": "optimizer",
            "lr_scheduler_type": "lr_scheduler",
            "special_tokens": "tokens",
            "system_prompt": "default_system_message",
            "bf16": "bfloat16",
            "fp16": "float16",
        }
    ),
    "datasets": Alias(
        "`--data_path`, with each entry's columns and layout",
        lambda flag, words: rules.data_options(_entries(flag, words)),
    ),
    "test_datasets": Alias(
        "`--valid_path`", lambda flag, words: {"valid_path": [data_list.spell(_entries(flag, words))]}
    ),
    "chat_template_jinja": Alias("`--chat_template`, if it is a file", _template_file),
    "evals_per_epoch": _per_epoch("eval"),
    "saves_per_epoch": _per_epoch("save"),
    "excess_length_strategy": Alias("`--drop_truncations`", _excess),
    "fsdp_config": Alias("`--fsdp`", _fsdp),
    "lora_target_linear": Alias("True: every linear layer, whatever `lora_target_modules` says"),
    "adapter": only("lora or qlora", "nibbletune trains LoRA adapters only, and load_in_4bit decides their base"),
    "use_tensorboard": rules.sets("report_to", "tensorboard"),
    "use_wandb": rules.sets("report_to", "wandb"),
    "wandb_project": rules.in_environment("WANDB_PROJECT", report_to=["wandb"]),
    **{f"wandb_{name}": rules.in_environment(f"WANDB_{name.upper()}") for name in ("entity", "name", "mode", "run_id")},
    **rules.noted(
        {
            "sample_packing eval_sample_packing": rules.ALWAYS_PACKED,
            "pad_to_sequence_len": "examples are packed without padding",
            "dataset_prepared_path dataset_processes": rules.CACHED,
            "model_type tokenizer_type base_model_config tokenizer_use_fast tokenizer_legacy is_llama_derived_model "
            "is_mistral_derived_model lora_fan_in_fan_out": "the model's own files say what it is",
            "flash_attention xformers_attention sdp_attention flex_attention eager_attention s2_attention plugins "
            "cut_cross_entropy liger_rope liger_rms_norm liger_glu_activation liger_layer_norm "
            "flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp "
            "liger_fused_linear_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel": (rules.OWN_KERNELS),
            "loss_watchdog_threshold loss_watchdog_patience": "a run ends when its loss stops being finite",
            "dataset_exact_deduplication": "duplicates are counted, and kept",
            "save_first_step": "the first step is not saved by itself",
            "gptq": "a base's own files say how it is stored",
            "eot_tokens": "the template says where a turn ends",
            "eval_batch_size": "the memory plan sizes evaluation batches",
            "eval_table_size eval_max_new_tokens eval_table_max_new_tokens": "the report has three sample answers",
            "auto_resume_from_checkpoints": "the same command always resumes",
            "wandb_watch wandb_log_model": "only figures are logged",
            "strict debug fsdp_version": "it is about Axolotl itself",
            "unfrozen_parameters": "only the adapter is trained",
        }
    ),
}


def _respell(flags: Words, everything: Words) -> Words:
    flags = {"per_device_train_batch_size" if flag == "micro_batch_size" else flag: flags[flag] for flag in flags}
    if "chat_template" in flags and not Path(name := " ".join(flags["chat_template"])).expanduser().is_file():
        del flags["chat_template"]
        if name not in ("jinja", "tokenizer_default"):
            rules.own_template("chat_template", name)
    if "gradient_accumulation_steps" in flags and "batch_size" not in everything:
        flags.setdefault("per_device_train_batch_size", ["1"])
    if rules.is_on(flags, "lora_target_linear"):
        flags.pop("lora_target_modules", None)
    if "test_datasets" in everything and "datasets" in flags:
        flags |= rules.data_options(_entries("datasets", flags.pop("datasets")), has_test_set=True)
    if "test_datasets" in flags and not rules.is_on(flags, "val_set_size"):
        flags.pop("val_set_size", None)
    if "hub_model_id" in flags and "push_to_hub" not in everything:
        flags["push_to_hub"] = ["True"]
    return flags


def _defaults(flags: Words) -> dict[str, str]:
    if "adapter" not in flags:
        raise UsageError("with no adapter, Axolotl trains every weight, and we train LoRA alone. Add `adapter: lora`.")
    splits_texts = '"completion"' in " ".join(flags.get("datasets", []))
    return {"bits": "16", "num_epochs": "1", "val_set_size": "0", "drop_truncations": str(not splits_texts)}


TOOL = Tool("Axolotl", ({"adapter"}, {"datasets", "sequence_len"}), _respell, _defaults)
