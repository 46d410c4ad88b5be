"""Checks of the options that need no library, and so answer at once."""

import codecs
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from nibbletune import runs
from nibbletune.cli import metric_names, recorded
from nibbletune.config.flags import BOOLEANS
from nibbletune.config.gpus import Machine
from nibbletune.config.options import EXCLUSIVE, Config, ExportConfig, GenerateConfig, TrainConfig
from nibbletune.io import console, files
from nibbletune.io.errors import Problems, UsageError
from nibbletune.runs import folders
from nibbletune.runs.stored import list_checkpoints

# For a metric or a tracker, the module that it needs and that module's package.
_EXTRAS = {
    "bleu": ("sacrebleu", "sacrebleu"),
    "rouge": ("rouge_score", "rouge-score"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
}
# For an option, those that have no effect without it.
_DEPENDENTS = {
    "data_mix_in_path": ("data_mix_in_factor", "data_mix_in_columns", "data_mix_in_prompt_type"),
    "do_mmlu_eval": ("mmlu_dataset", "mmlu_shots", "mmlu_split", "max_mmlu_samples"),
    "push_to_hub": ("hub_private_repo",),
    "do_eval": ("eval_steps", "eval_epochs", "val_set_size", "valid_path", "max_eval_samples"),
}
# A file that begins so is an earlier dump, which may be overwritten.
_DUMP_BEGINNINGS = {"dump_examples": b'{"input_ids": ', "score_rows": b'{"row": ', "dump_rollouts": b'{"step": '}
_NOT_IN_A_SWEEP = ("resume_from_checkpoint", "dump_examples", "dump_rollouts", "score_rows", "push_to_hub", "compare")
# Without its objective, such a flag would pay for a supervised run that nobody wants.
_IMPLY_AN_OBJECTIVE = {"reward_funcs": "grpo", "teacher": "distill"}
_RISKY_LEARNING_RATE = 0.01


def check_training(config: TrainConfig) -> TrainConfig:
    """Returns the config with what an earlier run, the launcher and the run folder decide."""
    config = _with_adapter_to_evaluate(config)
    config = recorded.with_recorded_options(config)
    config = check_options(config)
    metric_names.warn_of_idle_ranking(config)
    config = _with_resumed_folder(config)
    _check_folder(config)
    return config


def check_options(config: TrainConfig) -> TrainConfig:
    """Check one run's options, but for its folder. Returns the config with what the launcher decides."""
    config = _follow_accelerate(config)
    with Problems() as problems:
        problems.messages += find_conflicts(config)
    _refuse_overwriting(config)
    _check_learning_rate(config.training.learning_rate)
    _check_template_variables(config.prompts.chat_template_kwargs)
    config = config.updated(encoding=_python_encoding(config.data.encoding))
    config = metric_names.with_metrics_settled(config)
    _check_extras([*config.evaluation.val_metrics, *config.objective.reward_funcs, *config.output.report_to])

    _warn_of_idle_flags(config)
    if not config.evaluation.do_eval:
        config = config.updated(valid_path=None)
    if config.training.max_steps and "num_epochs" in config.given:
        console.notice("--max_steps wins over --num_epochs.")
    if not config.data.data_path and (config.training.do_train or not config.evaluation.valid_path):
        console.notice("with no --data_path, this uses the bundled synthetic example: requests turned into JSON.")
    return _check_ranks(config)


def check_sweep(config: TrainConfig) -> None:
    for name in _NOT_IN_A_SWEEP:
        if config.as_dict()[name]:
            raise UsageError(f"--{name} is for one run, so it conflicts with --sweep. Leave it out.")
    if not config.training.do_train or not config.evaluation.do_eval or config.evaluation.val_set_size == 0:
        raise UsageError("--sweep trains, and ranks its trials on held-out data. Set --val_set_size or --valid_path.")


def check_export(config: ExportConfig) -> ExportConfig:
    """Returns the config with `--push_to_hub False` as no upload."""
    as_switch = BOOLEANS.get(str(config.upload.push_to_hub).lower())
    if as_switch is True:
        raise UsageError("--push_to_hub takes a repository, as in --push_to_hub USER/NAME.")
    if as_switch is False:
        config = config.updated(push_to_hub=None)
    _warn_of_idle_flags(config)
    if config.export.push_only:
        if not config.upload.push_to_hub:
            raise UsageError("--push_only needs a repository. Add --push_to_hub USER/NAME.")
        export_options = vars(config.export).keys() - {"push_only"}
        others = sorted(config.given & export_options)
        if others:
            raise UsageError(f"--push_only uploads a folder as it is, so --{others[0]} conflicts with it. Keep one.")
    elif not config.export.merges:
        for name in sorted(config.given & {"merge_into", "dtype"}):
            console.notice(f"--{name} has no effect: --gguf_adapter without --gguf merges nothing.")
    metrics = metric_names.checked(config.export.val_metrics)
    _check_extras(metrics)
    return config.updated(val_metrics=metrics)


def check_generation(config: GenerateConfig, reads_stdin: bool) -> GenerateConfig:
    """Returns the config with any prompt that is piped in."""
    prompt = config.input.prompt
    prompts_file = config.input.prompts_file
    output_file = config.input.output_file

    _check_template_variables(config.input.chat_template_kwargs)
    encoding = _python_encoding(config.input.encoding)
    metrics = metric_names.checked(config.input.val_metrics)
    _check_extras(metrics)
    for name in () if prompts_file else sorted(config.given & {"encoding", "val_metrics"}):
        console.notice(f"--{name} has no effect without --prompts_file.")
    if prompt is not None and prompts_file:
        raise UsageError("--prompt and --prompts_file conflict. Keep one.")
    if config.input.image and prompts_file:
        raise UsageError("--image is for one prompt. Give --prompts_file a column called image.")
    if output_file and Path(output_file).expanduser().is_dir():
        raise UsageError(f"--output_file {output_file} is a folder. Name a file.")

    if prompt is None and not prompts_file and reads_stdin and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    can_chat = reads_stdin and not output_file
    if prompt == "" or not (prompt or prompts_file or can_chat):
        raise UsageError("there is no prompt. Give --prompt or --prompts_file, or pipe one in.")
    if not config.decoding.temperature:
        for name in sorted(config.given & {"top_p", "top_k"}):
            console.notice(f"--{name} has no effect at --temperature 0.")
    return config.updated(prompt=prompt, encoding=encoding, val_metrics=metrics)


def _warn_of_idle_flags(config: Config) -> None:
    for switch, dependents in _DEPENDENTS.items():
        for name in dependents:
            if name in config.given and not config.as_dict()[switch]:
                console.notice(f"--{name} has no effect without --{switch}.")


def _check_template_variables(text: str | None) -> None:
    try:
        variables = json.loads(text or "{}")
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict) or not all(name.isidentifier() for name in variables):
        raise UsageError("""--chat_template_kwargs takes a JSON object, as in '{"enable_thinking": false}'.""")


def _python_encoding(encoding: str | None) -> str | None:
    """Python's name for the encoding."""
    if not encoding:
        return encoding
    try:
        "".encode(encoding)  # codecs.lookup would also accept codecs that are not for text, such as hex.
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown. Give a name such as utf-8, cp1250 or gb18030.") from None
    return codecs.lookup(encoding).name


def _check_extras(choices: Iterable[str]) -> None:
    for choice in choices:
        if choice not in _EXTRAS:
            continue
        module, package = _EXTRAS[choice]
        if not importlib.util.find_spec(module):
            raise UsageError(f"{choice} needs a package that is not installed: pip install {package}")


def _check_ranks(config: TrainConfig) -> TrainConfig:
    """Returns the config without --fsdp if there is one rank."""
    speed = config.speed
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if speed.plan_for:
        if not config.output.dry_run or ranks > 1:
            raise UsageError("--plan_for plans for another machine. Add --dry_run, and start it without a launcher.")
        ranks = Machine.named(speed.plan_for).ranks(speed.split_layers)
    if speed.split_layers and ranks > 1:
        raise UsageError("--split_layers is for one process. Start it without a launcher, or shard with --fsdp.")
    if speed.fsdp and ranks == 1:
        console.notice("--fsdp has no effect on one rank. Start several with torchrun.")
        return config.updated(fsdp=False)
    return config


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
    """A message for each set of options that cannot go together."""
    for first, second in EXCLUSIVE:
        if all(name in config.given and config.as_dict()[name] for name in (first, second)):
            yield f"--{first} and --{second} conflict. Keep one."
    held_out = config.evaluation.val_set_size
    if config.evaluation.valid_path and held_out == 0:
        yield "--valid_path conflicts with --val_set_size 0, which turns evaluation off. Keep one."
    if held_out and held_out > 1 and not held_out.is_integer():
        yield f"--val_set_size is a count of rows or a fraction below 1, not {held_out}."
    if config.upload.push_to_hub and not config.training.do_train:
        yield "--do_train False leaves nothing to push. Upload a run with the export's --push_only."
    for name, objective in _IMPLY_AN_OBJECTIVE.items():
        if config.as_dict()[name] and "objective" not in config.settled and not _is_settled_later(config):
            yield f"--{name} needs --objective {objective}. Add that, or leave it out."
    prompts = config.prompts
    if prompts.chat_template and prompts.prompt_type not in ("auto", "chat"):
        yield f"--chat_template and --prompt_type {prompts.prompt_type} conflict. Keep one."


def _is_settled_later(config: TrainConfig) -> bool:
    """Whether the objective may yet come from a run's record, or from a sweep."""
    training = config.training
    reads_a_record = config.output.resume_from_checkpoint or not training.do_train or config.evaluation.compare
    return bool(reads_a_record or training.sweep)


def _refuse_overwriting(config: TrainConfig) -> None:
    for flag, beginning in _DUMP_BEGINNINGS.items():
        name = config.as_dict()[flag]
        if not name:
            continue
        path = Path(name).expanduser()
        if path.is_dir():
            raise UsageError(f"--{flag} {name} is a folder. Name a file.")
        if path.is_file() and not files.is_stream(path):
            with path.open("rb") as file:
                if file.read(len(beginning)) not in (b"", beginning):
                    raise UsageError(f"--{flag} would overwrite {path}, which is no earlier dump. Choose another.")


def _check_learning_rate(rate: float) -> None:
    usual = "LoRA's usual rates lie between 1e-5 and 1e-3"
    if rate > 1:  # AdamW moves every weight by about the rate in each step.
        raise UsageError(f"--learning_rate {rate:g} would ruin the model at once. {usual}: is a minus sign missing?")
    if rate > _RISKY_LEARNING_RATE:
        console.notice(f"--learning_rate {rate:g} is likely to ruin the model. {usual}.")


def _with_adapter_to_evaluate(config: TrainConfig) -> TrainConfig:
    """With --do_train False, an --output_dir that holds an adapter stands for --lora_weights."""
    folder = config.output.output_dir
    if config.training.do_train or config.adapter.lora_weights or not folder:
        return config
    if not (Path(folder).expanduser() / runs.ADAPTER_CONFIG).is_file():
        return config
    console.notice(f"evaluating the adapter in {folder}.")
    return config.updated(lora_weights=folder, output_dir=None, given=config.given - {"output_dir"})


def _with_resumed_folder(config: TrainConfig) -> TrainConfig:
    """A run that is resumed goes on in its own folder, unless the user names another."""
    resumed = config.output.resume_from_checkpoint
    is_folder_named = config.given & {"output_dir", "run_id"}
    if not resumed or is_folder_named or not config.training.do_train:
        return config
    config = config.updated(output_dir=folders.home_of(resumed))
    is_missing = console.is_first_rank() and not Path(resumed).expanduser().exists()
    if (
        is_missing
        and not config.output.output_dir
        and not folders.was_resumed_from(folders.default_folder(config), resumed)
    ):
        raise UsageError(f"there is nothing to resume at {resumed}. Check the path.")
    return config


def _check_folder(config: TrainConfig) -> None:
    output_dir = config.output.output_dir
    initial_adapter = config.adapter.lora_weights
    trains = config.training.do_train
    folder = Path(output_dir or folders.default_folder(config)).expanduser()
    if output_dir and not trains and list_checkpoints(folder):
        raise UsageError(f"{folder} holds a run. Name an adapter with --lora_weights, and another --output_dir.")
    is_known = output_dir or (trains and not initial_adapter)  # Otherwise its name waits for the adapter's base.
    if is_known and console.is_first_rank() and not config.output.dry_run:
        folders.check_usable(folder, config.output, initial_adapter)
