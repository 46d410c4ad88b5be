"""TRL's `sft`, `dpo` and `grpo` command lines, which begin with that word."""

from nibbletune.config.other_tools import rules
from nibbletune.config.other_tools.rules import Alias, Tool, Words, only
from nibbletune.io import console
from nibbletune.io.errors import UsageError

COMMAND = "trl_command"  # The flag that a first word stands for.
_LEARNING_RATES = {"sft": "2e-5", "dpo": "1e-6", "grpo": "1e-6"}
COMMANDS = tuple(_LEARNING_RATES)
REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")  # `trl grpo` knows them by name.
_VLLM_FLAGS = (
    "use_vllm vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length "
    "vllm_tensor_parallel_size vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout "
    "vllm_group_port vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "use_transformers_continuous_batching"
)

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
        "`--objective`, with TRL's defaults. It is what a first word `sft`, `dpo` or `grpo` means",
        lambda flag, words: {"objective": words},
    ),
    "dataset_text_field": Alias("`--columns text=`", lambda flag, words: {"columns": [f"text={' '.join(words)}"]}),
    "completion_only_loss": rules.sets("train_on_inputs", "True", when=False),
    "assistant_only_loss": rules.no_effect("only answers are trained, unless you pass --train_on_inputs"),
    "dataset_test_split": only("test or validation", "a data set's own held-out split is found by its name"),
    "lora_task_type": only("causal_lm", "nibbletune trains causal language models only"),
    "truncation_mode": only("keep_start", "an example loses its end; see --source_max_len"),
    "repetition_penalty": only("1 or 1.0", "completions are sampled from the policy that is trained"),
    "multi_objective_aggregation": only("sum_then_normalize", "the weighted rewards are summed first"),
    "shuffle_dataset": only(True, "each epoch has a seeded order"),
    "use_bias_correction_kl": only(True, "the KL term is weighted by the ratio"),
    "disable_dropout": rules.no_effect("for preferences and rewards, the only dropout is that of --lora_dropout"),
    "top_entropy_quantile": only("1 or 1.0", "every token of a completion is trained"),
    **rules.without_effect(
        {
            _VLLM_FLAGS: "the weights that are trained also sample, with no second engine",
            "log_completions num_completions_to_print log_unique_prompts": (
                "the best and worst completions are shown, and --dump_rollouts writes all"
            ),
            "num_generations_eval": "each held-out prompt is answered once, greedily",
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
            "steps_per_generation generation_batch_size": "a step samples for its own --batch_size prompts",
            "min_p generation_kwargs": "sampling has --temperature, --top_p and --top_k",
            "delta entropy_coef router_aux_loss_coef": "the loss has no such term here",
            "reward_model_name_or_path": "a reward is a function, which may call a model",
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
    if command == "grpo":  # It has no limit on a prompt.
        del defaults["cutoff_len"]
    is_evaluated = any(rules.is_on(flags, flag) for flag in ("eval_strategy", "evaluation_strategy", "val_set_size"))
    if not is_evaluated:
        defaults["val_set_size"] = "0"
    return defaults


TOOL = Tool("TRL", telltales=({COMMAND},), respell=_respell, defaults=_defaults)
