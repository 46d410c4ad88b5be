"""Checks of finetune.py's options that need no library, and so answer at once."""

import importlib.util
import os
from pathlib import Path

from nibbletune import console, runs
from nibbletune.errors import UsageError
from nibbletune.options import TrainOptions

_EXTRAS = {
    "bleu": ("sacrebleu", "sacrebleu"),
    "rouge": ("rouge_score", "rouge-score"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
}
_EXCLUSIVE = (
    ("bf16", "fp16"),
    ("fsdp", "split_layers"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_steps", "eval_epochs"),
    ("save_steps", "save_epochs"),
    ("valid_path", "val_set_size"),
)
_NEEDS = {
    "data_mix_in_path": ("data_mix_in_factor", "data_mix_in_columns", "data_mix_in_prompt_type"),
    "do_mmlu_eval": ("mmlu_dataset", "mmlu_shots", "mmlu_split", "max_mmlu_samples"),
    "do_eval": ("eval_steps", "eval_epochs", "val_set_size", "valid_path", "max_eval_samples"),
}


def check(options: TrainOptions) -> None:
    _follow_accelerate(options)
    for first, second in _EXCLUSIVE:
        if all(name in options.given and getattr(options, name) for name in (first, second)):
            raise UsageError(f"--{first} and --{second} conflict. Keep one.")
    if options.valid_path and options.val_set_size == 0:
        raise UsageError("--valid_path conflicts with --val_set_size 0, which turns evaluation off. Keep one.")
    if options.dump_examples and (dump := Path(options.dump_examples).expanduser()).is_file() and dump.stat().st_size:
        with dump.open("rb") as file:
            if file.read(14) != b'{"input_ids": ' and not dump.is_symlink():
                raise UsageError(f"--dump_examples would overwrite {dump}, which is no earlier dump. Choose another.")
    if options.chat_template and options.prompt_type not in ("auto", "chat"):
        raise UsageError(f"--chat_template and --prompt_type {options.prompt_type} conflict. Keep one.")
    if options.val_set_size and options.val_set_size > 1 and not options.val_set_size.is_integer():
        raise UsageError(f"--val_set_size is a count of rows or a fraction below 1, not {options.val_set_size}.")
    for choice in (*options.val_metrics, *options.report_to):
        if choice in _EXTRAS and not importlib.util.find_spec(_EXTRAS[choice][0]):
            raise UsageError(f"{choice} needs a package that is not installed: pip install {_EXTRAS[choice][1]}")
    for switch, dependents in _NEEDS.items():
        for name in dependents:
            if name in options.given and not getattr(options, switch):
                console.notice(f"--{name} has no effect without --{switch}.")
    if not options.do_eval:
        options.valid_path = None
    if options.max_steps and "num_epochs" in options.given:
        console.notice("--max_steps wins over --num_epochs.")
    if not options.data_path:
        console.notice("with no --data_path, this uses the bundled synthetic example: requests turned into JSON.")

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if options.split_layers and ranks > 1:
        raise UsageError("--split_layers is for one process. Start it without a launcher, or shard with --fsdp.")
    if options.fsdp and ranks == 1:
        console.notice("--fsdp has no effect on one rank. Start several with torchrun.")
        options.fsdp = False
    _check_folder(options)


def _follow_accelerate(options: TrainOptions) -> None:
    """Take over what `accelerate launch` was configured with, so that accelerate does not also act on it."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise UsageError(
            "the accelerate config asks for DeepSpeed. Use its MULTI_GPU type with --fsdp, or its FSDP type."
        )
    if os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true" and "fsdp" not in options.given:
        options.fsdp = True
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision != "no" and not options.given & {"bf16", "fp16"}:
        if precision not in ("bf16", "fp16"):
            raise UsageError(f"the accelerate config asks for {precision}. Choose bf16 or fp16 there.")
        setattr(options, precision, True)


def _check_folder(options: TrainOptions) -> None:
    folder = Path(options.output_dir or runs.default_folder(options)).expanduser()
    if not options.do_train:
        if options.output_dir and not options.lora_weights and (folder / runs.ADAPTER_CONFIG).is_file():
            console.notice(f"evaluating the adapter in {folder}.")
            options.lora_weights, options.output_dir = options.output_dir, None
            options.given -= {"output_dir"}
        elif runs.checkpoints(folder) and options.output_dir:
            raise UsageError(f"{folder} holds a run. Name an adapter with --lora_weights, and another --output_dir.")
    named = options.output_dir or (options.do_train and not options.lora_weights)
    if named and console.is_first_rank() and not options.dry_run:
        runs.check_usable(folder, options)
