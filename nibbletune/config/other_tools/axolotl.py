"""Axolotl's YAML files."""

import re
from pathlib import Path
from typing import Any

import msgspec

from nibbletune.config import config_file, data_list
from nibbletune.config.flags import Flag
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
# An entry's keys that change nothing here: at this value, or for None at any.
_IDLE_KEYS = {
    "ds_type": None,
    "chat_template": None,
    "roles_to_train": ["assistant"],
    "train_on_eos": "turn",
}
_FILE_LOADERS = ("json", "csv", "parquet", "text")  # As a path, these only name the format of data_files.


def _entries(flag: str, words: list[str]) -> list[data_list.Entry]:
    """The data sets in `datasets` or `test_datasets`. TRL's lists have the same keys."""
    entries = []
    with Problems() as problems:
        for item in rules.mappings(flag, words):
            with problems.collecting():
                entries += _entries_of(flag, item)
    return entries


def _entries_of(flag: str, item: dict[str, Any]) -> list[data_list.Entry]:
    """The entries for one item of the list. Each key is taken out of the item as it is understood."""
    kind = item.pop("type", "chat_template")
    path = item.pop("path", None)
    data_files = item.pop("data_files", [])
    if isinstance(kind, dict):  # Its own fields, and perhaps a format of its own.
        item = item | kind
        kind = "chat_template"
    if not isinstance(path, str):
        raise UsageError(f"each entry of {flag} needs a path.")
    if kind != "alpaca" and not _CHAT_TYPES.fullmatch(str(kind)):
        raise UsageError(f"in {flag}, the type {kind} is unknown here. Use alpaca, chat_template or completion.")

    columns = tuple(f"{part}={item.pop(key)}" for key, part in _COLUMNS.items() if key in item)
    columns += _role_columns(flag, item)
    entry = data_list.Entry(
        path,
        config=item.pop("name", None),
        split=item.pop("split", None),
        columns=columns,
        prompt_type="alpaca" if kind == "alpaca" else None,
    )
    _check_other_keys(flag, item)
    files = _file_paths(flag, path, data_files)
    return [msgspec.structs.replace(entry, path=file) for file in files] or [entry]


def _check_other_keys(flag: str, item: dict[str, Any]) -> None:
    unknown = [key for key, value in item.items() if key not in _IDLE_KEYS or _IDLE_KEYS[key] not in (None, value)]
    if unknown:
        raise UsageError(f"in {flag}, {' and '.join(unknown)} cannot be honoured. Leave that out, or change the rows.")
    if item:
        console.notice(f"in {flag}, {', '.join(item)} has no effect here: formats and layouts are detected.")


def _file_paths(flag: str, path: str, data_files: Any) -> list[str]:
    """The paths of an entry's data_files."""
    names = [data_files] if isinstance(data_files, str) else data_files
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"in {flag}, data_files takes a file or a list of them. Put test files into test_datasets.")
    if names and Path(path).is_dir():
        return [str(Path(path, name)) for name in names]
    if names and path not in _FILE_LOADERS:
        raise UsageError(f"in {flag}, data_files of the hub's {path} cannot be chosen. Download them, and name them.")
    return names


def _role_columns(flag: str, item: dict[str, Any]) -> tuple[str, ...]:
    """Pairs for --columns, from the keys that name the speakers and a turn's fields. They are taken out of `item`."""
    roles = item.pop("roles", None) or {}
    fields = item.pop("message_property_mappings", None) or {}
    if not isinstance(roles, dict) or not roles.keys() <= {"system", "user", "assistant", "tool"}:
        raise UsageError(f"in {flag}, roles takes a list of names for each of system, user, assistant and tool.")
    if not isinstance(fields, dict) or any(key not in (name, "role", "content") for key, name in fields.items()):
        raise UsageError(f"in {flag}, message_property_mappings can rename only role and content. Change the rows.")

    settings = []
    for key in ("role", "content"):
        name = item.pop(f"message_field_{key}", fields.get(key))
        settings.append((f"{key}_key", name))
    for role, names in roles.items():
        if not isinstance(names, list):
            names = [names]
        settings += [(f"{role}_role", name) for name in names]
    return rules.role_columns(settings)


def _datasets(flag: str, words: list[str]) -> Words:
    return rules.data_options(_entries(flag, words))


def _test_datasets(flag: str, words: list[str]) -> Words:
    return {"valid_path": [data_list.spell(_entries(flag, words))]}


def _per_epoch(prefix: str) -> Alias:
    """How often in an epoch to evaluate or to save."""

    def rule(flag: str, words: list[str]) -> Words:
        text = " ".join(words)
        if not text.isdecimal():
            raise UsageError(f"--{flag} takes a whole number, not {text!r}.")
        count = int(text)
        if count == 0:
            return {f"{prefix}_steps": ["0"]}
        return {f"{prefix}_epochs": [str(1 / count)]}

    return Alias(f"`--{prefix}_epochs`, as its reciprocal", rule)


def _excess_length(flag: str, words: list[str]) -> Words:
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
    "datasets": Alias("`--data_path`, with each entry's columns and layout", _datasets),
    "test_datasets": Alias("`--valid_path`", _test_datasets),
    "chat_template_jinja": Alias("`--chat_template`, if it is a file", _template_file),
    "evals_per_epoch": _per_epoch("eval"),
    "saves_per_epoch": _per_epoch("save"),
    "excess_length_strategy": Alias("`--drop_truncations`", _excess_length),
    "trl": Alias("Each of its keys is read as a flag"),
    "fsdp_config": Alias("`--fsdp`", _fsdp),
    "lora_target_linear": Alias("True: every linear layer, whatever `lora_target_modules` says"),
    "adapter": only(
        "lora or qlora", "nibbletune trains LoRA adapters only, and load_in_4bit decides their base", is_required=True
    ),
    "use_tensorboard": rules.sets("report_to", "tensorboard"),
    "use_wandb": rules.sets("report_to", "wandb"),
    "wandb_project": rules.in_environment("WANDB_PROJECT", report_to=["wandb"]),
    **{f"wandb_{name}": rules.in_environment(f"WANDB_{name.upper()}") for name in ("entity", "name", "mode", "run_id")},
    **rules.without_effect(
        {
            "sample_packing eval_sample_packing": rules.ALWAYS_PACKED,
            "pad_to_sequence_len": "examples are packed without padding",
            "dataset_prepared_path dataset_processes": rules.CACHED,
            "model_type tokenizer_type base_model_config tokenizer_use_fast tokenizer_legacy is_llama_derived_model "
            "is_mistral_derived_model lora_fan_in_fan_out": "the model's own files say what it is",
            "flash_attention xformers_attention sdp_attention flex_attention eager_attention s2_attention plugins "
            "cut_cross_entropy liger_rope liger_rms_norm liger_glu_activation liger_layer_norm "
            "flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp "
            "liger_fused_linear_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel": rules.OWN_KERNELS,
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


def with_trl_keys_as_flags(flags: list[Flag]) -> list[Flag]:
    """The settings for GRPO stand in a mapping of their own."""
    nested = [rules.mapping(flag, words) for flag, words in flags if flag == "trl"]
    others = [(flag, words) for flag, words in flags if flag != "trl"]
    return others + [flag for mapping in nested for flag in config_file.from_keywords(mapping)]


def _respell(flags: Words, all_flags: Words) -> Words:
    other_meanings = {"micro_batch_size": "per_device_train_batch_size"}
    flags = {other_meanings.get(flag, flag): words for flag, words in flags.items()}
    template = rules.text_of(flags, "chat_template")
    if "chat_template" in flags and not Path(template).expanduser().is_file():
        del flags["chat_template"]
        if template not in ("jinja", "tokenizer_default"):
            rules.notice_template_unused("chat_template", template)
    if "gradient_accumulation_steps" in flags and "batch_size" not in all_flags:
        flags.setdefault("per_device_train_batch_size", ["1"])
    if rules.is_on(flags, "lora_target_linear"):
        flags.pop("lora_target_modules", None)
    if "test_datasets" in all_flags and "datasets" in flags:
        entries = _entries("datasets", flags.pop("datasets"))
        flags |= rules.data_options(entries, has_test_set=True)
    if "test_datasets" in flags and not rules.is_on(flags, "val_set_size"):
        flags.pop("val_set_size", None)
    if "hub_model_id" in flags and "push_to_hub" not in all_flags:
        flags["push_to_hub"] = ["True"]
    return flags


def _defaults(flags: Words) -> dict[str, str]:
    if "adapter" not in flags:
        raise UsageError("with no adapter, Axolotl trains every weight, and we train LoRA alone. Add `adapter: lora`.")
    splits_texts = '"completion"' in rules.text_of(flags, "datasets")
    return {"bits": "16", "num_epochs": "1", "val_set_size": "0", "drop_truncations": str(not splits_texts)}


TOOL = Tool("Axolotl", telltales=({"adapter"}, {"datasets", "sequence_len"}), respell=_respell, defaults=_defaults)
