"""The flags of Trainer scripts and their like, and every tool's table in one."""

import os
import re

from nibbletune.config.flags import items
from nibbletune.config.other_tools import axolotl, llama_factory, rules, trl
from nibbletune.config.other_tools.rules import Alias, Words, no_effect, only, sets
from nibbletune.io import console
from nibbletune.io.errors import UsageError

_KEY_VALUE_SEPARATOR = re.compile(r"['\"]?\s*[:=]\s*['\"]?")


def _strategy(prefix: str, off_option: str, off_value: str) -> Alias:
    """Trainer's --eval_strategy or --save_strategy. Its `no` gives `off_option` the value that turns it off."""
    choices = {"no": {off_option: [off_value]}, "epoch": {f"{prefix}_epochs": ["1"]}, "steps": {}}

    def rule(flag: str, words: list[str]) -> Words:
        choice = " ".join(words)
        if choice not in choices:
            raise UsageError(f"--{flag} takes no, steps or epoch, not {choice!r}.")
        return choices[choice]

    return Alias(f"no: `--{off_option} {off_value}`; epoch: `--{prefix}_epochs 1`; steps: the default", rule)


def _column_dict(option: str) -> Alias:
    """h2ogpt's mapping from columns to parts, as in {'Q': 'instruction'}."""

    def rule(flag: str, words: list[str]) -> Words:
        inside_braces = " ".join(words).strip("{} ")
        pairs = [_KEY_VALUE_SEPARATOR.split(pair) for pair in items([inside_braces])]
        return {option: ["=".join(reversed(pair)) for pair in pairs]}

    return Alias(f"`--{option}`, with each pair the other way round", rule)


def _hub_token(flag: str, words: list[str]) -> Words:
    if rules.is_switch(words):
        rules.notice_no_effect(flag, "the token from `hf auth login` or HF_TOKEN is used when there is one")
    else:
        os.environ["HF_TOKEN"] = words[0]
        console.notice(f"--{flag} is used and not stored. Prefer HF_TOKEN: other users can read a command line.")
    return {}


def _whole_modules(flag: str, words: list[str]) -> Words:
    if not set(items(words)) <= {"embed_tokens", "lm_head"}:
        raise UsageError(f"--{flag} is not supported like this: {rules.LORA_ONLY}. Leave the flag out.")
    rules.notice_no_effect(flag, "of the embedding and the head, the rows of added tokens are trained")
    return {}


_RENAMED = {
    "base_model": "model_name_or_path model_path model_name",
    "tokenizer": "tokenizer_base_model tokenizer_name",
    "revision": "model_revision",
    "data_path": "dataset dataset_name train_file",
    "dataset_config": "dataset_config_name",
    "valid_path": "eval_data_path validation_file",
    "output_dir": "model_output_dir",
    "lora_r": "r lora_rank",
    "lora_target_modules": "target_modules",
    "lora_weights": "lora_weight_path",
    "qalora": "use_qalora",
    "bf16": "pure_bf16",
    "num_epochs": "num_train_epochs",
    "learning_rate": "lr",
    "cutoff_len": "model_max_length block_size max_seq_length max_length context_length",
    "train_on_inputs": "train_on_source",
    "val_set_size": "eval_dataset_size",
    "gradient_checkpointing": "activation_checkpointing",
    "fsdp": "enable_fsdp",
    "split_layers": "tensor_parallel",
    "special_tokens": "additional_special_tokens",
    "source_max_len": "max_prompt_length max_prompt_len",
    "teacher": "teacher_model_name_or_path",
    "beta": "pref_beta rl_beta dpo_beta orpo_alpha",
    "label_smoothing": "dpo_label_smoothing",
    "sft_weight": "rpo_alpha",
    "desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
}
PER_DEVICE = ("per_device_train_batch_size", "batch_size_training")
ACCUMULATION = "gradient_accumulation_steps"
BATCH_FLAGS = (*PER_DEVICE, ACCUMULATION)
_IN_BATCH_SIZE = Alias("`--batch_size` = per device x accumulation steps x ranks; for grpo, over `--num_generations`")
METHOD_FLAGS = ("rl", "stage")
LOSS_FLAGS = ("loss_type", "pref_loss")
FOUR_BIT_FLAGS = ("train_4bit", "load_in_4bit", "q_lora")
_IN_OBJECTIVE = Alias(
    "`--objective`, as is DPO's `--loss_type`; `sigmoid` is dpo, and a second loss `sft` is `--sft_weight`"
)
_LAUNCHER = "the launcher (torchrun or accelerate) decides the ranks"

ALIASES: dict[str, Alias] = {
    **rules.renamed(_RENAMED),
    **dict.fromkeys(BATCH_FLAGS, _IN_BATCH_SIZE),
    "pref_ftx": Alias("`--sft_weight`; for orpo, on top of its own 1"),
    "cpo_alpha": Alias("`--sft_weight`, for simpo. CPO itself is refused"),
    **dict.fromkeys((*METHOD_FLAGS, "pref_loss", "loss_weights"), _IN_OBJECTIVE),
    **dict.fromkeys(FOUR_BIT_FLAGS, sets("bits", "4")),
    **dict.fromkeys(("train_8bit", "load_in_8bit"), sets("bits", "8")),
    "ddp": sets("split_layers", "True", when=False),
    **dict.fromkeys(("evaluation_strategy", "eval_strategy"), _strategy("eval", "do_eval", "False")),
    "save_strategy": _strategy("save", "save_steps", "0"),
    "data_col_dict": _column_dict("columns"),
    "data_mix_in_col_dict": _column_dict("data_mix_in_columns"),
    **dict.fromkeys(
        ("use_auth_token", "token", "hub_token", "hf_hub_token"), Alias("Used as `HF_TOKEN`, never stored", _hub_token)
    ),
    "dataset_format": no_effect("the shape is detected from the columns, or set by --columns"),
    "group_by_length": no_effect("examples are packed without padding"),
    "lazy_preprocess": no_effect(rules.CACHED),
    "dataloader_num_workers": no_effect("data is read from a memory-mapped cache"),
    "remove_unused_columns": no_effect("unused columns are listed and left alone"),
    "per_device_eval_batch_size": no_effect("the memory plan sizes evaluation batches"),
    "fsdp_transformer_layer_cls_to_wrap": no_effect("--fsdp finds the layers itself"),
    "ddp_find_unused_parameters": no_effect("gradients are reduced in one piece"),
    "logging_strategy": no_effect("--logging_steps decides what is logged"),
    **dict.fromkeys(("local_rank", "multi_gpu"), no_effect(_LAUNCHER)),
    "add_eos_token": no_effect("every whole answer ends in a trained stop token"),
    "precompute_ref_log_probs": no_effect("the reference scores each row once, when it is first needed"),
    **dict.fromkeys(("ref_model", "ref_model_adapters"), only(False, "the reference is the model as training began")),
    "use_peft": only(True, rules.LORA_ONLY, is_required=True),
    "peft_method": only("lora", rules.LORA_ONLY),
    "full_finetune": only(False, rules.LORA_ONLY),
    "deepspeed": only(False, "use --fsdp to shard the base, in place of DeepSpeed"),
    "hub_model_id": Alias("The repository of `--push_to_hub True`, which otherwise takes the name of `--output_dir`"),
    "run_name": rules.in_environment("WANDB_NAME"),
    "no_remove_unused_columns": no_effect("unused columns are listed and left alone"),
    **dict.fromkeys(
        ("lora_modules_to_save", "additional_target"),
        Alias(
            "No effect for the embedding and the head, where added tokens are trained; otherwise refused",
            _whole_modules,
        ),
    ),
    **rules.without_effect(
        {
            "gradient_checkpointing_kwargs": "layers are recomputed in the non-reentrant way",
            "save_only_model save_safetensors": "a checkpoint holds all that a resume needs, as safetensors",
            "hub_strategy": "the result is uploaded once, at the end",
            "eval_on_start": "a run is always evaluated before its first step",
            "logging_first_step include_num_input_tokens_seen": "--logging_steps decides what is logged",
        }
    ),
    **rules.only_off({"neftune_noise_alpha": "we have no NEFTune", "loraplus_lr_ratio": "we have no LoRA+"}),
    **trl.ALIASES,
    **axolotl.ALIASES,
    **llama_factory.ALIASES,
}

# Values that other tools give to flags whose names we share. None stands for our default.
VALUES: dict[str, dict[str, str | None]] = {
    "optim": {
        "adamw_torch": "adamw",
        "adamw_torch_fused": "adamw",
        "adamw_hf": "adamw",
        "adamw_bnb_8bit": "adamw_8bit",
        "adamw_torch_8bit": "adamw_8bit",
    },
    "max_steps": {"-1": None},
    "bf16": {"auto": None},
    "fp16": {"auto": None},
    "tf32": {"auto": "False"},
    "gradient_checkpointing": dict.fromkeys(("offload", "offload_disk", "unsloth"), "True"),
    "report_to": {"none": None},
    "lora_target_modules": {"all-linear": None, "all": None},
    "resume_from_checkpoint": {"true": None, "": None},
    "val_metrics": {"sacrebleu": "bleu", "em": "exact_match"},
    "reward_funcs": {name: f"trl.rewards.{name}" for name in trl.REWARDS},
    "scale_rewards": {"true": "group", "false": "none"},
    "top_k": {"none": "0", "-1": "0"},
    "fsdp": {"full_shard": "True", "full_shard auto_wrap": "True", "auto_wrap full_shard": "True", "": "False"},
}
# Values that we lack, and the nearest that we have. It is taken with a notice.
NEAREST = {("optim", "adamw_torch_4bit"): "adamw_8bit", ("loss_type", "bnpo"): "dapo"}
# Their values are looked up item by item.
LISTS = ("report_to", "lora_target_modules", "val_metrics", "reward_funcs")
