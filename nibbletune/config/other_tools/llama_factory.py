"""LLaMA-Factory's YAML files and command lines, with the data sets that its dataset_info.json names."""

from pathlib import Path
from typing import Any

from nibbletune.config import data_list
from nibbletune.config.flags import boolean, items
from nibbletune.config.other_tools import rules
from nibbletune.config.other_tools.rules import Alias, Tool, Words, only
from nibbletune.io import files
from nibbletune.io.errors import Problems, UsageError

_INFO = "dataset_info.json"
_PARTS = {
    "query": "input",
    "chosen": "response",
    "kto_tag": "label",
    "images": "media",
    "videos": "media",
    "audios": "media",
}
_TAGS = {
    "role_tag": "role_key",
    "content_tag": "content_key",
    "system_tag": "system_role",
    "user_tag": "user_role",
    "assistant_tag": "assistant_role",
    "function_tag": "call_role",
    "observation_tag": "tool_role",
}
_TEMPLATES = {"alpaca": "alpaca", "vicuna": "vicuna", "empty": "raw"}
_ON_OTHER_HUBS = ("script_url", "cloud_file_name", "folder")


def _template(flag: str, words: list[str]) -> Words:
    if (name := " ".join(words)) in _TEMPLATES:
        return {"prompt_type": [_TEMPLATES[name]]}
    rules.own_template(flag, name)
    return {}


def _thinking(flag: str, words: list[str]) -> Words:
    return {} if boolean(words, flag) else {"chat_template_kwargs": ['{"enable_thinking": false}']}


ALIASES = {
    **rules.renamed(
        {
            "bits": "quantization_bit",
            "quant_type": "quantization_type",
            "double_quant": "double_quantization",
            "lora_target_modules": "lora_target",
            "lora_weights": "adapter_name_or_path",
            "val_set_size": "val_size",
            "valid_path": "eval_dataset",
            "train_on_inputs": "train_on_prompt",
            "system_prompt": "default_system",
            "special_tokens": "new_special_tokens add_special_tokens",
            "max_train_samples": "max_samples",
        }
    ),
    "dataset_dir": Alias(f"Where `{_INFO}` is, which says what the names in `dataset` are"),
    "template": Alias(
        "`--prompt_type` for alpaca, vicuna and empty; otherwise the tokenizer's own template", _template
    ),
    "enable_thinking": Alias("False: the same in `--chat_template_kwargs`", _thinking),
    "disable_gradient_checkpointing": rules.sets("gradient_checkpointing", "False"),
    "finetuning_type": only("lora", rules.LORA_ONLY),
    "quantization_method": only("bnb or bitsandbytes", "we quantize as bitsandbytes does"),
    **rules.noted(
        {
            "overwrite_cache preprocessing_num_workers preprocessing_batch_size tokenized_path": (rules.CACHED),
            "flash_attn enable_liger_kernel use_unsloth use_unsloth_gc": rules.OWN_KERNELS,
            "neat_packing": rules.ALWAYS_PACKED,
            "upcast_layernorm": "norms always compute in float32",
            "resize_vocab": "the vocabulary grows when --special_tokens needs that",
            "plot_loss": "every run has a report with its curves",
            "freeze_vision_tower freeze_multi_modal_projector image_max_pixels video_max_pixels": "we train on text",
        }
    ),
    **rules.lacking(
        {
            "mask_history": "every answer is trained, unless its turn has a weight of 0",
            "create_new_adapter": "export the first adapter, and train on that",
            "pissa_init": "we start LoRA in the usual way",
        }
    ),
}


def _respell(flags: Words, everything: Words) -> Words:
    """Names of data sets become paths. `max_samples` is for each of them."""
    flags, folder = dict(flags), Path(" ".join(everything.get("dataset_dir", ["data"]))).expanduser()
    limit = " ".join(everything.get("max_samples", []))
    is_text = everything.get("stage") == ["pt"]
    if (names := flags.pop("dataset", None)) and "data_path" not in everything:
        flags |= rules.data_options(_entries(names, folder, limit, is_text), "eval_dataset" in everything)
    if "eval_dataset" in flags:
        flags["eval_dataset"] = [data_list.spell(_entries(flags["eval_dataset"], folder, limit, is_text))]
    if "dataset" in everything and "data_path" not in everything:
        flags.pop("max_samples", None)
    return flags | ({"stage": ["sft"]} if flags.get("stage") == ["pt"] else {})


def _entries(words: list[str], folder: Path, limit: str, is_text: bool) -> list[data_list.Entry]:
    known, entries = files.read_json(folder / _INFO) if (folder / _INFO).exists() else {}, []
    with Problems() as problems:
        for name in items(words):
            with problems.collecting():
                if name not in known and not Path(name).expanduser().exists():
                    raise UsageError(f"the data set {name} is neither a file nor in {folder / _INFO}. Set dataset_dir.")
                entries.append(
                    _described(name, known[name], folder, is_text) if name in known else data_list.Entry(name)
                )
    return [
        entry._replace(split=f"{entry.split or 'train'}[:{limit}]") if limit and "[" not in str(entry.split) else entry
        for entry in entries
    ]


def _described(name: str, info: Any, folder: Path, is_text: bool) -> data_list.Entry:
    if not isinstance(info, dict) or not info.keys() & {"file_name", "hf_hub_url"} or info.keys() & {*_ON_OTHER_HUBS}:
        raise UsageError(f"in {folder / _INFO}, {name} must be a file_name or a whole hf_hub_url.")
    if "num_samples" in info:
        raise UsageError(f"in {folder / _INFO}, {name} has num_samples, which we lack. Try --data_mix_in_factor.")
    columns = {_PARTS.get(part, part): column for part, column in (info.get("columns") or {}).items() if column}
    if is_text:
        columns = {"text": columns.get("prompt", "instruction")}
    named = tuple(f"{part}={column}" for part, column in columns.items())
    named += rules.role_columns((setting, (info.get("tags") or {}).get(tag)) for tag, setting in _TAGS.items())
    return data_list.Entry(
        info.get("hf_hub_url") or str(folder / info["file_name"]), info.get("subset"), info.get("split"), named
    )


def _defaults(flags: Words) -> dict[str, str]:
    rank = " ".join(flags.get("lora_r", ["8"]))
    adapter = {"bits": "16", "lora_r": "8", "lora_alpha": str(2 * int(rank) if rank.isdecimal() else 16)}
    return adapter | {"learning_rate": "5e-5", "lr_scheduler_type": "linear", "warmup_ratio": "0", "val_set_size": "0"}


TOOL = Tool("LLaMA-Factory", ({"finetuning_type"}, {"dataset_dir"}, {"template", "dataset"}), _respell, _defaults)
