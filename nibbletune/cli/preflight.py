"""Checks of the options that need no library, and so answer at once."""

import codecs
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nibbletune import runs
from nibbletune.cli import recorded
from nibbletune.config.flags import BOOLEANS, ScriptConfig
from nibbletune.config.gpus import Machine
from nibbletune.config.options import EXCLUSIVE, Config, ExportConfig, GenerateConfig, TrainConfig
from nibbletune.io import console, files
from nibbletune.io.errors import Problems, UsageError
from nibbletune.runs import folders
from nibbletune.runs.stored import list_checkpoints

_EXTRAS = {
    "bleu": ("sacrebleu", "sacrebleu"),
    "rouge": ("rouge_score", "rouge-score"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
}
_NEEDS = {
    "data_mix_in_path": ("data_mix_in_factor", "data_mix_in_columns", "data_mix_in_prompt_type"),
    "do_mmlu_eval": ("mmlu_dataset", "mmlu_shots", "mmlu_split", "max_mmlu_samples"),
    "push_to_hub": ("hub_private_repo",),
    "do_eval": ("eval_steps", "eval_epochs", "val_set_size", "valid_path", "max_eval_samples"),
}
_OUTPUT_BEGINNINGS = {"dump_examples": b'{"input_ids": ', "score_rows": b'{"row": '}
_NOT_IN_A_SWEEP = ("resume_from_checkpoint", "dump_examples", "score_rows", "push_to_hub")


def check_training(config: TrainConfig) -> TrainConfig:
    """Returns the config with what an earlier run, the launcher and the run folder decide."""
    return _check_folder(check_options(recorded.with_recorded_options(_with_adapter_to_evaluate(config))))


def check_options(config: TrainConfig) -> TrainConfig:
    config = _follow_accelerate(config)
    with Problems() as problems:
        problems.messages += find_conflicts(config)
    _refuse_overwriting(config)
    _check_learning_rate(config.training.learning_rate)
    config = _check_reading(config)
    for choice in (*config.evaluation.val_metrics, *config.output.report_to):
        if choice in _EXTRAS and not importlib.util.find_spec(_EXTRAS[choice][0]):
            raise UsageError(f"{choice} needs a package that is not installed: pip install {_EXTRAS[choice][1]}")
    _warn_of_idle_flags(config)
    if not config.evaluation.do_eval:
        config = config.updated(valid_path=None)
    if config.training.max_steps and "num_epochs" in config.given:
        console.notice("--max_steps wins over --num_epochs.")
    if not config.data.data_path and (config.training.do_train or not config.evaluation.valid_path):
        console.notice("with no --data_path, this uses the bundled synthetic example: requests turned into JSON.")

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if cards := config.speed.plan_for:
        if not config.output.dry_run or ranks > 1:
            raise UsageError("--plan_for plans for another machine. Add --dry_run, and start it without a launcher.")
        ranks = Machine.named(cards).ranks(config.speed.split_layers)
    if config.speed.split_layers and ranks > 1:
        raise UsageError("--split_layers is for one process. Start it without a launcher, or shard with --fsdp.")
    if config.speed.fsdp and ranks == 1:
        console.notice("--fsdp has no effect on one rank. Start several with torchrun.")
        config = config.updated(fsdp=False)
    return config


def check_sweep(config: TrainConfig) -> None:
    for name in _NOT_IN_A_SWEEP:
        if config.as_dict()[name]:
            raise UsageError(f"--{name} is for one run, so it conflicts with --sweep. Leave it out.")
    if not config.training.do_train or not config.evaluation.do_eval or config.evaluation.val_set_size == 0:
        raise UsageError("--sweep trains, and ranks its trials on held-out data. Set --val_set_size or --valid_path.")


def check_export(config: ExportConfig) -> ExportConfig:
    if (switch := BOOLEANS.get(str(config.upload.push_to_hub).lower())) is not None:
        if switch:
            raise UsageError("--push_to_hub takes a repository, as in --push_to_hub USER/NAME.")
        config = config.updated(push_to_hub=None)
    _warn_of_idle_flags(config)
    if config.export.push_only:
        if not config.upload.push_to_hub:
            raise UsageError("--push_only needs a repository. Add --push_to_hub USER/NAME.")
        if others := sorted(config.given & vars(config.export).keys() - {"push_only"}):
            raise UsageError(f"--push_only uploads a folder as it is, so --{others[0]} conflicts with it. Keep one.")
    elif not config.export.merges:
        for name in sorted(config.given & {"merge_into", "dtype"}):
            console.notice(f"--{name} has no effect: --gguf_adapter without --gguf merges nothing.")
    return config


def check_generation(config: GenerateConfig, reads_stdin: bool) -> GenerateConfig:
    """Returns the config with any prompt that is piped in."""
    config = _check_reading(config)
    if config.input.encoding and not config.input.prompts_file:
        console.notice("--encoding has no effect without --prompts_file.")
    prompt, prompts_file, output_file = config.input.prompt, config.input.prompts_file, config.input.output_file
    if prompt is not None and prompts_file:
        raise UsageError("--prompt and --prompts_file conflict. Keep one.")
    if output_file and Path(output_file).expanduser().is_dir():
        raise UsageError(f"--output_file {output_file} is a folder. Name a file.")
    if prompt is None and not prompts_file and reads_stdin and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    if prompt == "" or ((output_file or not reads_stdin) and not (prompt or prompts_file)):
        raise UsageError("there is no prompt. Give --prompt or --prompts_file, or pipe one in.")
    if not config.decoding.temperature:
        for name in sorted(config.given & {"top_p", "top_k"}):
            console.notice(f"--{name} has no effect at --temperature 0.")
    return config.updated(prompt=prompt)


def _warn_of_idle_flags(config: Config) -> None:
    for switch, dependents in _NEEDS.items():
        for name in dependents:
            if name in config.given and not config.as_dict()[switch]:
                console.notice(f"--{name} has no effect without --{switch}.")


def _check_reading(config: ScriptConfig) -> ScriptConfig:
    """Returns the config with Python's name for the encoding."""
    encoding, variables = (config.as_dict()[name] for name in ("encoding", "chat_template_kwargs"))
    try:
        parsed = json.loads(variables or "{}")
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or not all(name.isidentifier() for name in parsed):
        raise UsageError("""--chat_template_kwargs takes a JSON object, as in '{"enable_thinking": false}'.""")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown. Give a name such as utf-8, cp1250 or gb18030.") from None
    return config.updated(encoding=encoding and codecs.lookup(encoding).name)


def _follow_accelerate(config: TrainConfig) -> TrainConfig:
    """Take over what `accelerate launch` was configured with, so that accelerate does not also act on it."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise UsageError(
            "the accelerate config asks for DeepSpeed. Use its MULTI_GPU type with --fsdp, or its FSDP type."
        )
    if os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true" and "fsdp" not in config.given:
        config = config.updated(fsdp=True)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "no" or config.given & {"bf16", "fp16"}:
        return config
    if precision not in ("bf16", "fp16"):
        raise UsageError(f"the accelerate config asks for {precision}. Choose bf16 or fp16 there.")
    return config.updated(**{precision: True})


def find_conflicts(config: TrainConfig) -> Iterator[str]:
    for first, second in EXCLUSIVE:
        if all(name in config.given and config.as_dict()[name] for name in (first, second)):
            yield f"--{first} and --{second} conflict. Keep one."
    held_out, prompts = config.evaluation.val_set_size, config.prompts
    if config.evaluation.valid_path and held_out == 0:
        yield "--valid_path conflicts with --val_set_size 0, which turns evaluation off. Keep one."
    if held_out and held_out > 1 and not held_out.is_integer():
        yield f"--val_set_size is a count of rows or a fraction below 1, not {held_out}."
    if config.upload.push_to_hub and not config.training.do_train:
        yield "--do_train False leaves nothing to push. Upload a run with the export's --push_only."
    if prompts.chat_template and prompts.prompt_type not in ("auto", "chat"):
        yield f"--chat_template and --prompt_type {prompts.prompt_type} conflict. Keep one."


def _refuse_overwriting(config: TrainConfig) -> None:
    for flag, beginning in _OUTPUT_BEGINNINGS.items():
        if (
            (name := config.as_dict()[flag])
            and (path := Path(name).expanduser()).is_file()
            and not files.is_stream(path)
        ):
            with path.open("rb") as file:
                if file.read(len(beginning)) not in (b"", beginning):
                    raise UsageError(f"--{flag} would overwrite {path}, which is no earlier dump. Choose another.")
    if (name := config.evaluation.score_rows) and Path(name).expanduser().is_dir():
        raise UsageError(f"--score_rows {name} is a folder. Name a file.")


def _check_learning_rate(rate: float) -> None:
    usual = "LoRA's usual rates lie between 1e-5 and 1e-3"
    if rate > 1:  # AdamW moves every weight by about the rate in each step.
        raise UsageError(f"--learning_rate {rate:g} would ruin the model at once. {usual}: is a minus sign missing?")
    if rate > 0.01:
        console.notice(f"--learning_rate {rate:g} is likely to ruin the model. {usual}.")


def _with_adapter_to_evaluate(config: TrainConfig) -> TrainConfig:
    folder = config.output.output_dir
    if config.training.do_train or config.adapter.lora_weights or not folder:
        return config
    if not (Path(folder).expanduser() / runs.ADAPTER_CONFIG).is_file():
        return config
    console.notice(f"evaluating the adapter in {folder}.")
    return config.updated(lora_weights=folder, output_dir=None, given=config.given - {"output_dir"})


def _check_folder(config: TrainConfig) -> TrainConfig:
    resumed, is_named = config.output.resume_from_checkpoint, config.given & {"output_dir", "run_id"}
    if resumed and not is_named and config.training.do_train:
        config = config.updated(output_dir=folders.home_of(resumed))
        is_missing = console.is_first_rank() and not Path(resumed).expanduser().exists()
        if (
            is_missing
            and not config.output.output_dir
            and not folders.was_resumed_from(folders.default_folder(config), resumed)
        ):
            raise UsageError(f"there is nothing to resume at {resumed}. Check the path.")
    output_dir, start, trains = config.output.output_dir, config.adapter.lora_weights, config.training.do_train
    folder = Path(output_dir or folders.default_folder(config)).expanduser()
    if output_dir and not trains and list_checkpoints(folder):
        raise UsageError(f"{folder} holds a run. Name an adapter with --lora_weights, and another --output_dir.")
    is_known = output_dir or (trains and not start)  # Otherwise the folder's name waits for the adapter's base.
    if is_known and console.is_first_rank() and not config.output.dry_run:
        folders.check_usable(folder, config.output, start)
    return config
