"""Every option of the three scripts, declared once. The parser, `--help` and docs/options.md are made from these.

Options come in frozen sections, whose docstrings are their headings. A script's config is a few sections.
"""

from collections.abc import Collection, Iterable
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, Self

from nibbletune.config.metrics import METRICS, NO_METRIC

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8  # grpo's default --num_generations.
NUMBERED_PROMPT_TYPES = {"0": "plain", "1": "instruct", "3": "human_bot"}

PromptType = Literal["auto", "chat", "alpaca", "instruct", "plain", "human_bot", "vicuna", "raw"]
ObjectiveName = Literal["sft", "dpo", "orpo", "simpo", "kto", "grpo", "distill"]  # Each is a file in objectives/.
GRPOLoss = Literal["dapo", "grpo", "dr_grpo"]
QuantType = Literal["nf4", "fp4"]  # Each is a file in formats/.
Optimizer = Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"]
Schedule = Literal[
    "cosine", "linear", "constant", "constant_with_warmup", "cosine_with_restarts", "polynomial", "inverse_sqrt"
]
GGUFType = Literal[
    "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip

_METRICS_HELP = f"{', '.join(METRICS)}, a function as FILE.py:NAME, or {NO_METRIC}"
_FUNCTIONS_HELP = "a function, as FILE.py:NAME or a dotted path, or a built-in metric of --val_metrics"
_FETCH_HELP = "Download the pictures that are given as URLs."

# Either of a pair rules the other out.
EXCLUSIVE = (
    ("bf16", "fp16"),
    ("fsdp", "split_layers"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_steps", "eval_epochs"),
    ("save_steps", "save_epochs"),
    ("valid_path", "val_set_size"),
)
LENGTHS = ("num_epochs", "max_steps")  # If both are given, the second wins.


def alternatives_to(names: Collection[str], pairs: Iterable[tuple[str, str]] = (*EXCLUSIVE, LENGTHS)) -> set[str]:
    """The options that are paired with any of these."""
    alternatives = set()
    for first, second in pairs:
        if first in names:
            alternatives.add(second)
        if second in names:
            alternatives.add(first)
    return alternatives


def option(default: Any, help: str, **limits: float) -> Any:
    """A field that is a flag. Its limits are any of `minimum`, `maximum`, `above` and `below`."""
    return field(default=default, metadata={"help": help, **limits})


def defining(default: Any, help: str, **limits: float) -> Any:
    """An option that may not change when a run resumes. Paths need not be such: fingerprints cover their content."""
    return field(default=default, metadata={"help": help, "defining": True, **limits})


@dataclass(frozen=True)
class HubOptions:
    """General"""

    config: str | None = option(None, "A YAML file of options. Flags win over it.")
    cache_dir: str | None = option(None, "Where downloads and tokenized data are kept (default: under ~/.cache).")
    local_files_only: bool = option(False, "Use only what is already downloaded.")
    revision: str | None = option(None, "A hub base's branch, tag or commit (default: the run's own, else main).")
    trust_remote_code: bool = option(False, "Allow a model's repository to run its own Python code.")
    verbose: bool = option(False, "Show the libraries' own warnings.")

    def arguments(self) -> dict[str, Any]:
        """The keywords for a download from the hub."""
        return {"cache_dir": self.cache_dir, "local_files_only": self.local_files_only}


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    base_model: str = option(
        DEFAULT_MODEL, "A hub name, a folder, or a GGUF file: a path, or USER/REPOSITORY/FILE.gguf."
    )
    tokenizer: str | None = option(None, "Take the tokenizer from here instead of from the base.")
    bits: Literal[4, 8, 16] = defining(4, "How the frozen weights are held; 16 is unquantized.")
    quant_type: QuantType = defining("nf4", "The 4-bit code.")
    double_quant: bool = defining(True, "Quantize the 4-bit scales too.")
    bf16: bool | None = option(
        None, "Compute in bfloat16 (default where the device has it; on a CPU, for a base stored in it)."
    )
    fp16: bool | None = option(None, "Compute in float16 (default on other GPUs, for most models).")
    tf32: bool = option(False, "Allow TensorFloat-32 in float32 products on a GPU.")


@dataclass(frozen=True)
class AdapterOptions:
    """Adapter"""

    lora_r: int = defining(16, "The adapter's rank.", minimum=1)
    lora_alpha: float = defining(32.0, "The update is scaled by alpha / rank.", above=0)
    lora_dropout: float = defining(0.0, "Dropout on the adapter's input.", minimum=0, below=1)
    lora_target_modules: tuple[str, ...] = defining((), "The layers to adapt (default: every linear layer and expert).")
    lora_expert_r: int | None = defining(
        None, "Each expert's rank; 0 leaves them frozen (default: --lora_r over the active experts).", minimum=0
    )
    lora_bias: Literal["none", "all", "lora_only"] = defining("none", "Which of the base's biases to train too.")
    lora_weights: str | None = option(None, "Start from this adapter, with its rank, layers and prompt format.")
    use_dora: bool = defining(False, "DoRA: learn each row's length apart from its direction.")
    use_rslora: bool = defining(False, "rsLoRA: scale by alpha / sqrt(rank).")
    qalora: bool = defining(False, "QA-LoRA: an adapter that merges into 4-bit groups with no second quantization.")
    train_vision: bool = defining(False, "Also adapt the vision tower and its projector, which is much slower.")


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    data_path: str | None = option(
        None, "A file, folder, glob, hub data set, or JSON list of those (default: the bundled example)."
    )
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_split: str | None = option(
        None, "The split to train on, a part as in train[:20%], or `all` files (default: train)."
    )
    columns: tuple[str, ...] = defining((), "Which column is which, as in prompt=text,response=category,unused=notes.")
    encoding: str | None = option(None, "The data files' encoding, such as cp1250, if the guess is wrong.")
    skip_bad_rows: bool = option(False, "Skip and count broken rows instead of stopping at the first.")
    fetch_images: bool = option(False, _FETCH_HELP)
    max_train_samples: int | None = defining(None, "Train on a seeded sample of this many rows.", minimum=1)
    data_mix_in_path: str | None = option(None, "A second data set to mix in.")
    data_mix_in_factor: float = defining(1.0, "Mixed-in examples for each example of the first data set.", minimum=0)
    data_mix_in_columns: tuple[str, ...] = defining((), "--columns for the second data set.")
    data_mix_in_prompt_type: PromptType | None = defining(None, "--prompt_type for the second data set.")


@dataclass(frozen=True)
class PromptOptions:
    """Prompts"""

    prompt_type: PromptType = defining("auto", "The prompt layout; auto is the tokenizer's chat template, else alpaca.")
    chat_template: str | None = option(None, "A Jinja file to use as the chat template.")
    chat_template_kwargs: str | None = defining(None, 'JSON for the template, as in {"enable_thinking": false}.')
    system_prompt: str | None = defining(None, "Text, or @file, for every row that has no system turn.")
    special_tokens: tuple[str, ...] = defining((), "Tokens to add; their embedding rows are trained and exported.")
    train_on_inputs: bool = defining(False, "Put the loss on the prompts too.")
    cutoff_len: int | None = defining(
        None, "Tokens per example (default: all that the model and the memory hold).", minimum=2
    )
    source_max_len: int | None = defining(None, "Tokens per prompt; a longer one loses its beginning.", minimum=2)
    target_max_len: int | None = defining(None, "Tokens per answer; a longer one loses its end.", minimum=1)
    drop_truncations: bool = defining(False, "Drop the rows that are too long instead of cutting them.")
    max_pixels: int | None = defining(
        None, "The most pixels that the model sees of a picture (default: as its processor has it).", minimum=1
    )


@dataclass(frozen=True)
class ObjectiveOptions:
    """Objective"""

    objective: ObjectiveName = defining(
        "sft", "Learn from answers (sft), preferences (dpo, orpo, simpo, kto), rewards (grpo) or a teacher (distill)."
    )
    beta: float | None = defining(
        None,
        "The scale of a preference's reward (default: 0.1; simpo 2), or of grpo's KL term (default: 0).",
        minimum=0,
    )
    label_smoothing: float = defining(
        0.0, "dpo, simpo: the share of pairs taken to be mislabelled.", minimum=0, below=0.5
    )
    simpo_gamma: float = defining(0.5, "simpo: the margin that the chosen answer's reward should lead by.", minimum=0)
    sft_weight: float | None = defining(
        None, "Add this much supervised loss on the chosen answer (default: 0; for orpo, 1).", minimum=0
    )
    desirable_weight: float = defining(1.0, "kto: the weight of a good answer.", minimum=0)
    undesirable_weight: float = defining(1.0, "kto: the weight of a bad answer.", minimum=0)

    reward_funcs: tuple[str, ...] = defining((), f"grpo: the rewards. Each is {_FUNCTIONS_HELP}.")
    reward_weights: tuple[float, ...] = defining((), "grpo: a weight for each reward (default: 1).")
    num_generations: int | None = defining(None, "Completions a prompt (default: 8; for distill, 1).", minimum=1)
    max_completion_length: int | None = defining(
        None, "Tokens a sampled completion (default: 512). Where nothing is sampled, it is --target_max_len.", minimum=1
    )
    temperature: float = defining(1.0, "grpo, distill: divides the logits, in sampling and in the loss.", above=0)
    top_p: float = defining(1.0, "Sample from the likeliest tokens that hold this much.", above=0, maximum=1)
    top_k: int = defining(0, "Sample from this many tokens; 0 is all.", minimum=0)
    loss_type: GRPOLoss = defining(
        "dapo", "grpo: divide by the step's tokens, by each completion's (grpo), or by the most possible (dr_grpo)."
    )
    scale_rewards: Literal["group", "batch", "none"] = defining(
        "group", "grpo: whose standard deviation divides the advantages."
    )
    importance_sampling_level: Literal["token", "sequence"] = defining(
        "token", "grpo: clip each token's ratio, or each completion's, as GSPO does."
    )
    num_iterations: int = defining(1, "grpo: the steps that train on one batch of completions.", minimum=1)
    epsilon: float = defining(0.2, "grpo: how far a ratio may move from 1 before it is clipped.", above=0)
    epsilon_high: float | None = defining(None, "grpo: the same, upwards (default: --epsilon).", above=0)
    mask_truncated_completions: bool = defining(False, "grpo: leave completions that were cut out of the loss.")

    teacher: str | None = option(None, "distill: a hub name or a local folder, with the base's vocabulary.")
    teacher_bits: Literal[4, 8, 16] = defining(4, "distill: how the teacher's weights are held.")
    distill_on: Literal["answers", "samples"] = defining(
        "answers", "distill: compare the two on the data's answers, or on the student's own samples."
    )
    distill_kl: Literal["forward", "reverse"] | None = defining(
        None, "distill: forward is KL(teacher, student), the default on answers; reverse is the default on samples."
    )


@dataclass(frozen=True)
class TrainingOptions:
    """Training"""

    batch_size: int = defining(
        16,
        "Examples per step, over all ranks; a pair or a prompt is one. Few rows lower the default to 8 or 4.",
        minimum=1,
    )
    num_epochs: float = option(3.0, "Passes over the data; may be fractional.", above=0)
    max_steps: int | None = option(None, "The number of steps. Wins over --num_epochs.", minimum=1)
    learning_rate: float = defining(
        3e-4,
        "The peak rate. The default is for a width of 4,096; it is 1e-3 at 576, and lower for preferences and grpo.",
        above=0,
    )
    embedding_lr_scale: float = defining(
        1.0, "Trained rows of tokens learn this many times as fast. With --special_tokens it is 10.", above=0
    )
    lr_scheduler_type: Schedule = defining("cosine", "One of transformers' schedules.")
    warmup_steps: int | None = defining(None, "Steps of warm-up; always fewer than the run has.", minimum=0)
    warmup_ratio: float = defining(0.03, "The warm-up as a share of the run.", minimum=0, below=1)
    optim: Optimizer = defining("adamw", "torch's AdamW, or one of bitsandbytes'.")
    weight_decay: float = defining(0.0, "AdamW's weight decay.", minimum=0)
    adam_beta1: float = defining(0.9, "AdamW's first decay rate.", minimum=0, below=1)
    adam_beta2: float = defining(0.999, "AdamW's second decay rate.", minimum=0, below=1)
    adam_epsilon: float = defining(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = defining(1.0, "Clip the gradient to this norm; 0 turns clipping off.", minimum=0)
    general_kl_weight: float = defining(
        0.0, "Against forgetting: add this much KL from the starting model, on built-in general prompts.", minimum=0
    )
    seed: int = defining(42, "Fixes the adapter's initial weights, the data's split and order, and dropout.", minimum=0)
    data_seed: int | None = defining(None, "Another seed for the data's split and order.", minimum=0)
    sweep: tuple[str, ...] = option((), "Train every combination, as in learning_rate=1e-4,3e-4 lora_r=8,32.")
    do_train: bool = option(True, "False only evaluates the base, or the adapter in --lora_weights.")

    @property
    def order_seed(self) -> int:
        """The seed of the data's split and order."""
        return self.seed if self.data_seed is None else self.data_seed


@dataclass(frozen=True)
class EvaluationOptions:
    """Evaluation"""

    val_set_size: float | None = defining(
        None,
        "Rows to hold out: a count, a fraction below 1, or 0 (default: a tenth, at most 128).",
        minimum=0,
    )
    valid_path: str | None = option(None, "Evaluate on this data instead of a held-out split.")
    max_eval_samples: int | None = defining(None, "Evaluate on a seeded sample of this many rows.", minimum=1)
    do_eval: bool = defining(True, "False holds nothing out and evaluates nothing.")
    eval_steps: int | None = option(
        None, "Steps between evaluations (default: a quarter of the run, or up to 10 in a short one).", minimum=0
    )
    eval_epochs: float | None = option(None, "Epochs between evaluations.", above=0)
    val_metrics: tuple[str, ...] = option(
        (), f"Score generated answers by {_METRICS_HELP} (default: short answers and tool calls are scored)."
    )
    score_rows: str | None = option(None, "Write each evaluated row's place and loss to this file, the worst first.")
    do_mmlu_eval: bool = option(False, "Score MMLU before and after training.")
    mmlu_dataset: str = option("mmlu-zs", "mmlu-zs or mmlu-fs (zero- or five-shot, from the hub), or a local path.")
    mmlu_shots: Literal[0, 5] | None = option(None, "Solved examples before each question, from the dev split.")
    mmlu_split: Literal["eval", "validation", "test"] = option("eval", "eval is the validation split.")
    max_mmlu_samples: int | None = option(None, "Score this many questions, spread over the subjects.", minimum=1)
    early_stopping_patience: int | None = option(None, "Stop after N evaluations without a new best.", minimum=1)
    load_best_model_at_end: bool = defining(False, "Finish with the adapter of the best evaluation.")
    metric_for_best_model: str = option(
        "loss", "The held-out score that early stopping, the best adapter and sweeps go by; for grpo, reward."
    )
    greater_is_better: bool | None = option(None, "Whether that score should rise (default: unless it is a loss).")
    compare: tuple[str, ...] = option((), "Train nothing: score these finished runs on the same rows, side by side.")


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    output_dir: str | None = option(
        None, "The run folder (default: runs/MODEL.DATA.RUN_ID; any objective but sft adds its name)."
    )
    run_id: str = option("0", "Tells runs on the same model and data apart.")
    overwrite_output_dir: bool = option(False, "Delete what an earlier run wrote to the folder, and start again.")
    resume_from_checkpoint: str | None = option(
        None, "Go on with this run or checkpoint. Other options default to its own."
    )
    save_steps: int | None = option(None, "Steps between checkpoints (default: every five minutes).", minimum=0)
    save_epochs: float | None = option(None, "Epochs between checkpoints.", above=0)
    save_total_limit: int | None = option(None, "Checkpoints to keep (default: all, or 2 when timed).", minimum=1)
    logging_steps: int = option(1, "Steps between lines of metrics.jsonl.", minimum=1)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = option((), "Trackers to log to.")
    dry_run: bool = option(False, "Report on the data and the memory plan; load no weights and create no run.")
    dump_examples: str | None = option(None, "Write the training examples' input_ids and labels to this file.")
    dump_rollouts: str | None = option(None, "Write every sampled completion, with its reward, to this file.")


@dataclass(frozen=True)
class SpeedOptions:
    """Speed and memory"""

    fast: bool = option(True, "False runs transformers' and PEFT's own code, without the fast path.")
    gradient_checkpointing: bool | None = option(None, "Recompute all layers or none (default: as few as fit).")
    micro_batch_size: int | None = option(None, "At most this many examples in a micro-batch.", minimum=1)
    max_memory: str | None = option(
        None, "Plan for this much memory per device, such as 24GiB (default: what is free)."
    )
    plan_for: str | None = option(None, "With --dry_run: plan for these GPUs, such as 4090 or 8xH100, on any machine.")
    fsdp: bool = option(False, "Shard the frozen weights over the ranks.")
    split_layers: bool = option(False, "In one process, spread the layers over all visible GPUs.")
    ddp_timeout: float = option(600.0, "Seconds after which a silent rank ends the job.", above=0)


@dataclass(frozen=True)
class ExportOptions:
    """Export"""

    lora_weights: str | None = option(
        None, "A run, a checkpoint or any LoRA adapter (default: the newest finished run in runs/)."
    )
    output_dir: str | None = option(None, "Where to write (default: exports/RUN_NAME).")
    overwrite_output_dir: bool = option(False, "Replace an earlier export in that folder.")
    base_model: str | None = option(None, "Where the base is (default: where the adapter says).")
    merge_into: Literal["trained", "original"] = option(
        "trained", "The weights that the adapter was trained against, or the base's own."
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(None, "The export's type (default: the base's).")
    gguf: tuple[GGUFType, ...] = option((), "Also write GGUF files. q4_1 is for QA-LoRA runs.")
    gguf_adapter: bool = option(False, "Write the adapter as a GGUF file. Without --gguf, nothing is merged.")
    compressed_tensors: Literal["w4a16"] | None = option(
        None, "Write the export's own weights in 4 bits, for vLLM and SGLang."
    )
    calibration_data: str | None = option(None, "The rows to quantize with (default: the run's training rows).")
    imatrix: str | None = option(None, "The same, also for the types that llama-quantize writes: q2_k, q3_k and iq4.")
    val_metrics: tuple[str, ...] = option(
        (), f"Score each file's held-out answers by {_METRICS_HELP} (default: as the run did, but by no function)."
    )
    push_only: str | None = option(None, "With --push_to_hub: upload this finished run or export, and do nothing else.")
    verify: bool = option(True, "Measure the export against the trained model, and fail if it differs.")
    bits: Literal[4, 8, 16] | None = option(None, "For another tool's adapter: what it was trained on (default: 16).")
    quant_type: QuantType | None = option(None, "The same, for the 4-bit code (default: nf4).")
    double_quant: bool | None = option(None, "The same, for double quantization (default: on).")

    @property
    def merges(self) -> bool:
        """Whether the adapter is merged into the base, which it is unless only --gguf_adapter is asked for."""
        return bool(self.gguf or self.compressed_tensors) or not self.gguf_adapter


@dataclass(frozen=True)
class UploadOptions:
    """Upload"""

    push_to_hub: str | None = option(None, "Upload the result to this repository, as in USER/NAME.")
    hub_private_repo: bool = option(True, "False makes a new repository public, and allows one that is.")


@dataclass(frozen=True)
class GenerateModelOptions:
    """Model"""

    base_model: str | None = option(None, "An export, a hub model, a folder or a GGUF file.")
    lora_weights: str | None = option(None, "An adapter (default with no model: the newest finished run in runs/).")
    bits: Literal[4, 8, 16] | None = option(None, "How to hold the weights (default: as trained, else 16).")


@dataclass(frozen=True)
class InputOptions:
    """Prompts"""

    prompt: str | None = option(None, "One prompt (default: standard input, or a chat on a terminal).")
    image: tuple[str, ...] = option((), "Pictures for --prompt, or for a chat's first message.")
    max_pixels: int | None = option(None, "The most pixels that it sees of a picture (default: as trained).", minimum=1)
    fetch_images: bool = option(False, _FETCH_HELP)
    prompts_file: str | None = option(None, "Answer every row of this data set, as JSON Lines.")
    columns: tuple[str, ...] = option((), "Which column of --prompts_file is which, as in prompt=text.")
    encoding: str | None = option(None, "The encoding of --prompts_file, if the guess is wrong.")
    output_file: str | None = option(None, "Write the answers here, as JSON Lines, instead of to stdout.")
    prompt_type: PromptType = option("auto", "The prompt layout (default: the trained one).")
    system_prompt: str | None = option(None, "Text, or @file (default: the trained one).")
    chat_template_kwargs: str | None = option(None, "JSON for the template, over the trained variables.")
    tools: str | None = option(None, "A JSON file of tools' schemas, for every prompt that has none.")
    compare: bool = option(False, "Answer with the base and with the adapter, side by side.")
    val_metrics: tuple[str, ...] = option(
        (), f"Score --prompts_file's answers by {_METRICS_HELP} (default: what suits its references)."
    )


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding"""

    max_new_tokens: int = option(512, "The longest answer.", minimum=1)
    temperature: float = option(0.0, "0 always takes the likeliest token.", minimum=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, maximum=1)
    top_k: int = option(0, "Sample from this many tokens; 0 is all.", minimum=0)
    repetition_penalty: float = option(1.0, "Above 1, discourages repeated tokens.", above=0)
    seed: int | None = option(None, "Makes sampling repeatable.", minimum=0)
    stop: tuple[str, ...] = option((), "Strings that end an answer.")
    batch_size: int = option(16, "Rows of --prompts_file answered at once.", minimum=1)
    max_memory: str | None = option(None, "Use about this much memory at most, such as 8GiB (default: what is free).")


@dataclass(frozen=True)
class Config:
    """A script's options, in sections, and which of them were set. This base has those of every script."""

    given: frozenset[str]  # The options that the user set, under whichever spelling.
    implied: frozenset[str]  # Those that another tool's defaults or an earlier run's record set.
    hub: HubOptions

    @classmethod
    def sections(cls) -> dict[str, Any]:
        """Each section's class, by its name here."""
        return {item.name: item.type for item in fields(cls) if item.name not in ("given", "implied")}

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        """Every option's field, by its name."""
        return {item.name: item for section in cls.sections().values() for item in fields(section)}

    @classmethod
    def defining_options(cls) -> list[str]:
        """The options that may not change when a run resumes."""
        return [name for name, item in cls.declared().items() if "defining" in item.metadata]

    @classmethod
    def of(cls, **values: Any) -> Self:
        """A config with these values, by their flags' names, and with defaults for the rest."""
        implied = values.pop("implied", frozenset())
        given = values.pop("given", frozenset(values))
        sections = {}
        for name, section in cls.sections().items():
            section_values = {item.name: values.pop(item.name) for item in fields(section) if item.name in values}
            sections[name] = section(**section_values)
        return cls(given, implied, **sections, **values)  # Any value that is left over is an error.

    def as_dict(self) -> dict[str, Any]:
        """Every option's value, by its name."""
        return {name: value for section in self.sections() for name, value in vars(getattr(self, section)).items()}

    def updated(self, **values: Any) -> Self:
        """A copy with these values. They do not count as given."""
        current = self.as_dict() | {"given": self.given, "implied": self.implied}
        return self.of(**(current | values))

    def implying(self, **values: Any) -> Self:
        """A copy with these values wherever the user has set none."""
        values = {name: value for name, value in values.items() if name not in self.given}
        return self.updated(implied=self.implied.union(values), **values)

    @property
    def settled(self) -> frozenset[str]:
        """The options that are not just at their defaults."""
        return self.given | self.implied


@dataclass(frozen=True)
class TrainConfig(Config):
    """The options of finetune.py."""

    model: ModelOptions
    adapter: AdapterOptions
    data: DataOptions
    prompts: PromptOptions
    objective: ObjectiveOptions
    training: TrainingOptions
    evaluation: EvaluationOptions
    output: OutputOptions
    speed: SpeedOptions
    upload: UploadOptions


@dataclass(frozen=True)
class ExportConfig(Config):
    """The options of export_hf_checkpoint.py."""

    export: ExportOptions
    upload: UploadOptions


@dataclass(frozen=True)
class GenerateConfig(Config):
    """The options of generate.py."""

    model: GenerateModelOptions
    input: InputOptions
    decoding: DecodingOptions
