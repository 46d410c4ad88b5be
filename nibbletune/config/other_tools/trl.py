"""TRL's `sft` and `dpo` command lines, which begin with that word."""

from nibbletune.config.other_tools import rules
from nibbletune.config.other_tools.rules import Alias, Tool, Words, only
from nibbletune.io import console
from nibbletune.io.errors import UsageError

COMMAND = "trl_command"  # The flag that a first word stands for.
_LEARNING_RATES = {"sft": "2e-5", "dpo": "1e-6"}
COMMANDS = tuple(_LEARNING_RATES)

ALIASES = {
    **rules.renamed(
        {
            "dataset_split": "dataset_train_split",
            "chat_template": "chat_template_path",
            "quant_type": "bnb_4bit_quant_type",
            "double_quant": "use_bnb_nested_quant bnb_4bit_use_double_quant",
        }
    ),
    COMMAND: Alias(
        "`--objective`, with TRL's defaults. It is what a first word `sft` or `dpo` means",
        lambda flag, words: {"objective": words},
    ),
    "dataset_text_field": Alias("`--columns text=`", lambda flag, words: {"columns": [f"text={' '.join(words)}"]}),
    "completion_only_loss": rules.sets("train_on_inputs", "True", when=False),
    "assistant_only_loss": rules.no_effect("only answers are trained, unless you pass --train_on_inputs"),
    "dataset_test_split": only("test or validation", "a data set's own held-out split is found by its name"),
    "lora_task_type": only("causal_lm", "nibbletune trains causal language models only"),
    "truncation_mode": only("keep_start", "an example loses its end; see --source_max_len"),
    **rules.without_effect(
        {
            "packing packing_strategy eval_packing padding_free": rules.ALWAYS_PACKED,
            "eos_token pad_token": rules.NO_TOKEN_ROLES,
            "dataset_num_proc dataset_streaming": rules.CACHED,
            "attn_implementation use_liger_kernel torch_compile": rules.OWN_KERNELS,
            "dtype torch_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage": "--bf16 and --fp16 decide the types",
            "activation_offloading": "the memory plan offloads what it must",
        }
    ),
    **rules.only_off(
        {
            "sync_ref_model": "the reference is the model as training began",
            "num_processes accelerate_config": "start finetune.py with `accelerate launch` or torchrun",
        }
    ),
}


def _respell(flags: Words, all_flags: Words) -> Words:
    if rules.is_on(all_flags, "assistant_only_loss"):
        flags.pop("completion_only_loss", None)
    return flags


def _defaults(flags: Words) -> dict[str, str]:
    if not rules.is_on(flags, "use_peft"):
        raise UsageError("without --use_peft, TRL trains every weight, and we train LoRA alone. Add --use_peft.")
    command = rules.text_of(flags, COMMAND)
    if command == "sft" and not flags.keys() & {"assistant_only_loss", "completion_only_loss", "train_on_inputs"}:
        console.notice(
            "only answers are trained, where TRL trains all of a `messages` row. --train_on_inputs does that."
        )
    if "lora_target_modules" not in flags:
        console.notice("every linear layer is adapted, where TRL takes q_proj and v_proj. See --lora_target_modules.")

    defaults = {
        "bits": "16",
        "double_quant": "False",
        "lora_dropout": "0.05" if command == "sft" else "0",
        "learning_rate": _LEARNING_RATES.get(command, "2e-5"),
        "lr_scheduler_type": "linear",
        "warmup_ratio": "0",
        "cutoff_len": "1024",
    }
    is_evaluated = any(rules.is_on(flags, flag) for flag in ("eval_strategy", "evaluation_strategy", "val_set_size"))
    if not is_evaluated:
        defaults["val_set_size"] = "0"
    return defaults


TOOL = Tool("TRL", telltales=({COMMAND},), respell=_respell, defaults=_defaults)
