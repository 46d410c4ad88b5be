"""Every option of the three scripts, declared once. `--help` and docs/options.md are made from these fields."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PromptType = Literal["auto", "chat", "alpaca", "instruct", "plain", "human_bot", "vicuna", "raw"]
Optimizer = Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"]
Schedule = Literal[
    "cosine", "linear", "constant", "constant_with_warmup", "cosine_with_restarts", "polynomial", "inverse_sqrt"
]


def option(default: Any, help: str, *, group: str = "", may_change: bool = False, **limits: float) -> Any:
    """Declare an option. `group` starts a section; `may_change` allows another value when a run resumes."""
    return field(default=default, metadata={"help": help, "group": group, "may_change": may_change, **limits})


def free(default: Any, help: str, **details: Any) -> Any:
    """An option that does not define the training, or whose effect a fingerprint covers."""
    return option(default, help, may_change=True, **details)


@dataclass
class HubOptions:
    given: frozenset[str] = frozenset()  # The options that the user set, under whichever spelling.

    config: str | None = free(None, "A YAML file of options. Flags win over it.", group="General")
    cache_dir: str | None = free(None, "Where downloads and tokenized data are kept (default: under ~/.cache).")
    local_files_only: bool = free(False, "Use only what is already downloaded.")
    trust_remote_code: bool = free(False, "Allow a model's repository to run its own Python code.")
    verbose: bool = free(False, "Show the libraries' own warnings.")

    def as_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.metadata}

    def hub_arguments(self) -> dict[str, Any]:
        return {"cache_dir": self.cache_dir, "local_files_only": self.local_files_only}


@dataclass
class TrainOptions(HubOptions):
    base_model: str = free(DEFAULT_MODEL, "A hub name or a local folder.", group="Model")
    tokenizer: str | None = free(None, "Take the tokenizer from here instead of from the base.")
    bits: Literal[4, 8, 16] = option(4, "How the frozen weights are held; 16 is unquantized.")
    quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit code.")
    double_quant: bool = option(True, "Quantize the 4-bit scales too.")
    bf16: bool | None = free(None, "Compute in bfloat16 (default on GPUs that have it).")
    fp16: bool | None = free(None, "Compute in float16 (default on other GPUs). CPUs default to float32.")
    tf32: bool = free(False, "Allow TensorFloat-32 in float32 products on a GPU.")

    lora_r: int = option(16, "The adapter's rank.", group="Adapter", minimum=1)
    lora_alpha: float = option(32.0, "The update is scaled by alpha / rank.", above=0)
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", minimum=0, below=1)
    lora_target_modules: tuple[str, ...] = option((), "The layers to adapt (default: every linear layer).")
    lora_bias: Literal["none", "all", "lora_only"] = option("none", "Which of the base's biases to train too.")
    lora_weights: str | None = free(None, "Start from this adapter, with its rank, layers and prompt format.")
    use_dora: bool = option(False, "DoRA: learn each row's length apart from its direction.")
    use_rslora: bool = option(False, "rsLoRA: scale by alpha / sqrt(rank).")
    qalora: bool = option(False, "QA-LoRA: an adapter that merges into 4-bit groups with no second quantization.")

    data_path: str | None = free(
        None, "A file, folder, glob or hub data set (default: the bundled example).", group="Data"
    )
    dataset_config: str | None = free(None, "The configuration of a hub data set.")
    dataset_split: str | None = free(None, "The split to train on (default: train).")
    columns: tuple[str, ...] = option((), "Which column is which, as in prompt=text,response=category.")
    skip_bad_rows: bool = free(False, "Skip and count broken rows instead of stopping at the first.")
    max_train_samples: int | None = option(None, "Keep the first N rows left after the held-out split.", minimum=1)
    data_mix_in_path: str | None = free(None, "A second data set to mix in.")
    data_mix_in_factor: float = option(1.0, "Mixed-in examples for each example of the first data set.", minimum=0)
    data_mix_in_columns: tuple[str, ...] = option((), "--columns for the second data set.")
    data_mix_in_prompt_type: PromptType | None = option(None, "--prompt_type for the second data set.")

    prompt_type: PromptType = option(
        "auto", "The prompt layout; auto is the tokenizer's chat template, else alpaca.", group="Prompts"
    )
    chat_template: str | None = free(None, "A Jinja file to use as the chat template.")
    system_prompt: str | None = option(None, "Text, or @file, for every row that has no system turn.")
    special_tokens: tuple[str, ...] = option((), "Tokens to add; their embedding rows are trained and exported.")
    train_on_inputs: bool = option(False, "Put the loss on the prompts too.")
    cutoff_len: int | None = option(None, "Tokens per example (default: 2048, or a shorter context).", minimum=2)
    source_max_len: int | None = option(None, "Tokens per prompt; a longer one loses its beginning.", minimum=2)
    target_max_len: int | None = option(None, "Tokens per answer; a longer one loses its end.", minimum=1)
    drop_truncations: bool = option(False, "Drop the rows that are too long instead of cutting them.")

    batch_size: int = option(16, "Examples per optimizer step, over all ranks.", group="Training", minimum=1)
    num_epochs: float = free(3.0, "Passes over the data; may be fractional.", above=0)
    max_steps: int | None = free(None, "The number of steps. Wins over --num_epochs.", minimum=1)
    learning_rate: float = option(2e-4, "The peak learning rate.", above=0)
    lr_scheduler_type: Schedule = option("cosine", "One of transformers' schedules.")
    warmup_steps: int | None = option(None, "Steps of warm-up; always fewer than the run has.", minimum=0)
    warmup_ratio: float = option(0.03, "The warm-up as a share of the run.", minimum=0, below=1)
    optim: Optimizer = option("adamw", "torch's AdamW, or one of bitsandbytes'.")
    weight_decay: float = option(0.0, "AdamW's weight decay.", minimum=0)
    adam_beta1: float = option(0.9, "AdamW's first decay rate.", minimum=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second decay rate.", minimum=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 turns clipping off.", minimum=0)
    seed: int = option(42, "Fixes the adapter's start, the data's split and order, and dropout.", minimum=0)
    data_seed: int | None = option(None, "Another seed for the data's split and order.", minimum=0)
    do_train: bool = free(True, "False only evaluates the base, or the adapter in --lora_weights.")

    val_set_size: float | None = option(
        None,
        "Rows to hold out: a count, a fraction below 1, or 0 (default: a tenth, at most 128).",
        group="Evaluation",
        minimum=0,
    )
    valid_path: str | None = free(None, "Evaluate on this data instead of a held-out split.")
    max_eval_samples: int | None = option(None, "Evaluate on at most this many rows.", minimum=1)
    do_eval: bool = option(True, "False holds nothing out and evaluates nothing.")
    eval_steps: int | None = free(None, "Steps between evaluations (default: a quarter of the run).", minimum=0)
    eval_epochs: float | None = free(None, "Epochs between evaluations.", above=0)
    val_metrics: tuple[Literal["exact_match", "bleu", "rouge"], ...] = free((), "Scores of generated answers.")
    do_mmlu_eval: bool = free(False, "Score MMLU before and after training.")
    mmlu_dataset: str = free("mmlu-zs", "mmlu-zs or mmlu-fs (zero- or five-shot, from the hub), or a local path.")
    mmlu_shots: Literal[0, 5] | None = free(None, "Solved examples before each question, from the dev split.")
    mmlu_split: Literal["eval", "validation", "test"] = free("eval", "eval is the validation split.")
    max_mmlu_samples: int | None = free(None, "Score this many questions, spread over the subjects.", minimum=1)
    early_stopping_patience: int | None = free(None, "Stop after N evaluations without a new best.", minimum=1)
    load_best_model_at_end: bool = option(False, "Finish with the adapter that had the lowest held-out loss.")

    output_dir: str | None = free(None, "The run folder (default: runs/MODEL.DATA.RUN_ID).", group="Output")
    run_id: str = free("0", "Tells runs on the same model and data apart.")
    overwrite_output_dir: bool = free(False, "Delete what an earlier run wrote to the folder, and start again.")
    resume_from_checkpoint: str | None = free(None, "Resume from this checkpoint instead of the newest.")
    save_steps: int | None = free(None, "Steps between checkpoints (default: every five minutes).", minimum=0)
    save_epochs: float | None = free(None, "Epochs between checkpoints.", above=0)
    save_total_limit: int | None = free(None, "Checkpoints to keep (default: all, or 2 when timed).", minimum=1)
    logging_steps: int = free(1, "Steps between lines of metrics.jsonl.", minimum=1)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = free((), "Trackers to log to.")
    dry_run: bool = free(False, "Report on the data and the memory plan; load no weights and create no run.")
    dump_examples: str | None = free(None, "Write the training examples' input_ids and labels to this file.")

    fast: bool = free(True, "False is the stock path of transformers and PEFT.", group="Speed and memory")
    gradient_checkpointing: bool | None = free(None, "Recompute all layers or none (default: as few as fit).")
    micro_batch_size: int | None = free(None, "At most this many examples per forward pass.", minimum=1)
    max_memory: str | None = free(None, "Plan for this much memory per device, such as 24GiB (default: what is free).")
    fsdp: bool = free(False, "Shard the frozen weights over the ranks.")
    split_layers: bool = free(False, "In one process, spread the layers over all visible GPUs.")
    ddp_timeout: float = free(600.0, "Seconds after which a silent rank ends the job.", above=0)

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


@dataclass
class ExportOptions(HubOptions):
    lora_weights: str | None = option(
        None, "A run, a checkpoint or any LoRA adapter (default: the newest finished run in runs/).", group="Export"
    )
    output_dir: str | None = option(None, "Where to write (default: exports/RUN_NAME).")
    overwrite_output_dir: bool = option(False, "Replace an earlier export in that folder.")
    base_model: str | None = option(None, "Where the base is (default: where the adapter says).")
    merge_into: Literal["trained", "original"] = option(
        "trained", "The weights that the adapter was trained against, or the base's own."
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(None, "The export's type (default: the base's).")
    gguf: Literal["f16", "q8_0", "q4_1"] | None = option(None, "Also write a GGUF file; q4_1 is for QA-LoRA runs.")
    verify: bool = option(True, "Measure the export against the trained model, and fail if it differs.")
    bits: Literal[4, 8, 16] | None = option(None, "For another tool's adapter: what it was trained on (default: 16).")
    quant_type: Literal["nf4", "fp4"] | None = option(None, "The same, for the 4-bit code (default: nf4).")
    double_quant: bool | None = option(None, "The same, for double quantization (default: on).")


@dataclass
class GenerateOptions(HubOptions):
    base_model: str | None = option(None, "An export, a hub model or a folder.", group="Model")
    lora_weights: str | None = option(None, "An adapter (default with no model: the newest finished run in runs/).")
    bits: Literal[4, 8, 16] | None = option(None, "How to hold the weights (default: as trained, else 16).")

    prompt: str | None = option(None, "One prompt (default: standard input, or a chat on a terminal).", group="Prompts")
    prompts_file: str | None = option(None, "Answer every row of this data set, as JSON Lines.")
    columns: tuple[str, ...] = option((), "Which column of --prompts_file is which, as in prompt=text.")
    output_file: str | None = option(None, "Write the answers here, as JSON Lines, instead of to stdout.")
    prompt_type: PromptType = option("auto", "The prompt layout (default: the trained one).")
    system_prompt: str | None = option(None, "Text, or @file (default: the trained one).")
    compare: bool = option(False, "Answer with the base and with the adapter, side by side.")

    max_new_tokens: int = option(512, "The longest answer.", group="Decoding", minimum=1)
    temperature: float = option(0.0, "0 always takes the likeliest token.", minimum=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, maximum=1)
    top_k: int = option(0, "Sample from this many tokens; 0 is all.", minimum=0)
    repetition_penalty: float = option(1.0, "Above 1, discourages repeated tokens.", above=0)
    seed: int | None = option(None, "Makes sampling repeatable.", minimum=0)
    stop: tuple[str, ...] = option((), "Strings that end an answer.")
    batch_size: int = option(8, "Rows of --prompts_file answered at once.", minimum=1)
