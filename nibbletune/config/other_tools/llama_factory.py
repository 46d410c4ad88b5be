"""LLaMA-Factory's YAML files and command lines, with the data sets that its dataset_info.json names."""

from pathlib import Path
from typing import Any

import msgspec

from nibbletune.config import data_list
from nibbletune.config.flags import boolean, items
from nibbletune.config.other_tools import rules
from nibbletune.config.other_tools.rules import Alias, Tool, Words, only
from nibbletune.io import files
from nibbletune.io.errors import Problems, UsageError

_INFO = "dataset_info.json"
# Its names for the parts of a row, where ours differ.
_PARTS = {
    "query": "input",
    "chosen": "response",
    "kto_tag": "label",
    "images": "image",
    "videos": "media",
    "audios": "media",
}
# Its tags for a conversation's fields and speakers, as settings of --columns.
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
_UNSUPPORTED_LOCATIONS = {"script_url", "cloud_file_name", "folder"}
_DEFAULT_RANK = 8


def _template(flag: str, words: list[str]) -> Words:
    name = " ".join(words)
    if name in _TEMPLATES:
        return {"prompt_type": [_TEMPLATES[name]]}
    rules.notice_template_unused(flag, name)
    return {}


def _thinking(flag: str, words: list[str]) -> Words:
    return {} if boolean(words, flag) else {"chat_template_kwargs": ['{"enable_thinking": false}']}


def _frozen_tower(flag: str, words: list[str]) -> Words:
    return {} if boolean(words, flag) else {"train_vision": ["True"]}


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
            "max_pixels": "image_max_pixels",
        }
    ),
    "dataset_dir": Alias(f"Where `{_INFO}` is, which says what the names in `dataset` are"),
    "template": Alias(
        "`--prompt_type` for alpaca, vicuna and empty; otherwise the tokenizer's own template", _template
    ),
    "enable_thinking": Alias("False: the same in `--chat_template_kwargs`", _thinking),
    "freeze_vision_tower": Alias("False: `--train_vision`", _frozen_tower),
    "disable_gradient_checkpointing": rules.sets("gradient_checkpointing", "False"),
    "finetuning_type": only("lora", rules.LORA_ONLY),
    "quantization_method": only("bnb or bitsandbytes", "we quantize as bitsandbytes does"),
    **rules.without_effect(
        {
            "overwrite_cache preprocessing_num_workers preprocessing_batch_size tokenized_path": rules.CACHED,
            "flash_attn enable_liger_kernel use_unsloth use_unsloth_gc": rules.OWN_KERNELS,
            "neat_packing": rules.ALWAYS_PACKED,
            "upcast_layernorm": "norms always compute in float32",
            "resize_vocab": "the vocabulary grows when --special_tokens needs that",
            "plot_loss": "every run has a report with its curves",
            "freeze_multi_modal_projector": "the projector is adapted with the tower, by --train_vision",
            "video_max_pixels": "we do not train on video",
        }
    ),
    **rules.only_off(
        {
            "mask_history": "every answer is trained, unless its turn has a weight of 0",
            "create_new_adapter": "export the first adapter, and train on that",
            "pissa_init": "we start LoRA in the usual way",
        }
    ),
}


def _respell(flags: Words, all_flags: Words) -> Words:
    """The flags, with paths for the names of data sets. `max_samples` is for each of them."""
    flags = dict(flags)
    names = flags.pop("dataset", None)
    if names and "data_path" not in all_flags:
        flags |= rules.data_options(_entries(names, all_flags), has_test_set="eval_dataset" in all_flags)
    if "eval_dataset" in flags:
        flags["eval_dataset"] = [data_list.spell(_entries(flags["eval_dataset"], all_flags))]
    if "dataset" in all_flags and "data_path" not in all_flags:
        flags.pop("max_samples", None)
    if flags.get("stage") == ["pt"]:
        flags["stage"] = ["sft"]
    return flags


def _entries(words: list[str], all_flags: Words) -> list[data_list.Entry]:
    """The data sets that these words name: entries of dataset_info.json, or else paths."""
    folder = Path(rules.text_of(all_flags, "dataset_dir", "data")).expanduser()
    descriptions = files.read_json(folder / _INFO) if (folder / _INFO).exists() else {}
    is_pretraining = all_flags.get("stage") == ["pt"]

    entries = []
    with Problems() as problems:
        for name in items(words):
            with problems.collecting():
                if name in descriptions:
                    entries.append(_described_entry(name, descriptions[name], folder, is_pretraining))
                elif Path(name).expanduser().exists():
                    entries.append(data_list.Entry(name))
                else:
                    raise UsageError(f"the data set {name} is neither a file nor in {folder / _INFO}. Set dataset_dir.")
    max_samples = rules.text_of(all_flags, "max_samples")
    return [_limited(entry, max_samples) for entry in entries]


def _limited(entry: data_list.Entry, max_samples: str) -> data_list.Entry:
    """The entry's first rows, unless it names a part of its split already."""
    if not max_samples or "[" in str(entry.split):
        return entry
    return msgspec.structs.replace(entry, split=f"{entry.split or 'train'}[:{max_samples}]")


def _described_entry(name: str, info: Any, folder: Path, is_pretraining: bool) -> data_list.Entry:
    has_location = isinstance(info, dict) and info.keys() & {"file_name", "hf_hub_url"}
    if not has_location or info.keys() & _UNSUPPORTED_LOCATIONS:
        raise UsageError(f"in {folder / _INFO}, {name} must be a file_name or a whole hf_hub_url.")
    if "num_samples" in info:
        raise UsageError(f"in {folder / _INFO}, {name} has num_samples, which we lack. Try --data_mix_in_factor.")

    their_columns = info.get("columns") or {}
    columns = {_PARTS.get(part, part): column for part, column in their_columns.items() if column}
    if is_pretraining:
        columns = {"text": columns.get("prompt", "instruction")}
    tags = info.get("tags") or {}
    pairs = tuple(f"{part}={column}" for part, column in columns.items())
    pairs += rules.role_columns((setting, tags.get(tag)) for tag, setting in _TAGS.items())

    path = info.get("hf_hub_url") or str(folder / info["file_name"])
    return data_list.Entry(path, config=info.get("subset"), split=info.get("split"), columns=pairs)


def _defaults(flags: Words) -> dict[str, str]:
    given_rank = rules.text_of(flags, "lora_r")
    rank = int(given_rank) if given_rank.isdecimal() else _DEFAULT_RANK
    return {
        "bits": "16",
        "lora_r": str(_DEFAULT_RANK),
        "lora_alpha": str(2 * rank),
        "learning_rate": "5e-5",
        "lr_scheduler_type": "linear",
        "warmup_ratio": "0",
        "val_set_size": "0",
    }


TOOL = Tool(
    "LLaMA-Factory",
    telltales=({"finetuning_type"}, {"dataset_dir"}, {"template", "dataset"}),
    respell=_respell,
    defaults=_defaults,
)
