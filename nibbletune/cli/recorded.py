"""Options that a job takes from an earlier run's record: to go on with that run, or to evaluate it."""

from pathlib import Path
from typing import Any

from nibbletune.cli import metric_names
from nibbletune.config.metrics import NO_METRIC, user_functions
from nibbletune.config.options import TrainConfig, alternatives_to
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.runs.stored import read_record

# These belong to one launch or one machine. A record that someone sends must not turn on remote code or an upload.
_NEVER_TAKEN = {
    "config", "verbose", "trust_remote_code", "output_dir", "run_id", "overwrite_output_dir", "resume_from_checkpoint",
    "dry_run", "dump_examples", "score_rows", "do_train", "sweep", "plan_for", "max_memory", "fsdp", "split_layers",
    "push_to_hub", "hub_private_repo", "compare", "dump_rollouts",
}  # fmt: skip
_INPUT_FILES = {
    "base_model", "tokenizer", "lora_weights", "data_path", "dataset_config", "dataset_split", "encoding",
    "skip_bad_rows", "valid_path", "data_mix_in_path", "chat_template", "teacher",
}  # fmt: skip
_FOR_HELD_OUT_ROWS = {
    "data_path", "dataset_config", "dataset_split", "columns", "encoding", "skip_bad_rows", "max_train_samples",
    "valid_path", "val_set_size", "max_eval_samples", "seed", "data_seed", "train_on_inputs", "cutoff_len",
    "source_max_len", "target_max_len", "drop_truncations", "do_eval",
}  # fmt: skip


def with_recorded_options(config: TrainConfig) -> TrainConfig:
    """The config, with the options of the run that it resumes or evaluates wherever it has none of its own."""
    trains = config.training.do_train
    run = config.output.resume_from_checkpoint if trains else config.adapter.lora_weights
    if not run:
        return config
    record = read_record(Path(run).expanduser())
    if not record:
        return config
    names = _taken_to_resume(config, run) if trains else _taken_to_evaluate(config, run, record.config)
    names -= alternatives_to(config.settled) | config.settled
    taken = {name: value for name, value in record.known_options().items() if name in names}
    _refuse_unnamed_code(run, taken)
    return config.implying(**taken)


def _refuse_unnamed_code(run: str, taken: dict[str, Any]) -> None:
    rewards = taken.get("reward_funcs", ())
    metrics = taken.get("val_metrics", ())
    flags = []
    if user_functions(rewards):
        flags.append(f"--reward_funcs {','.join(rewards)}")
    if user_functions(metrics):
        ranks = taken.get("metric_for_best_model") in metric_names.score_names(metrics)
        alternative = "" if ranks else f", or --val_metrics {NO_METRIC}"
        flags.append(f"--val_metrics {','.join(metrics)}{alternative}")
    if flags:
        raise UsageError(
            f"{run} was scored by the function {user_functions([*rewards, *metrics])[0]}, and code is run only if the "
            f"command names it. Add {' '.join(flags)}."
        )


def _taken_to_resume(config: TrainConfig, run: str) -> set[str]:
    if "data_path" in config.given:  # A whole command, which says how long it trains and how often it saves.
        return {*_INPUT_FILES, *config.defining_options()}
    console.notice(f"the options that are not given are those of {run}.")
    return config.declared().keys() - _NEVER_TAKEN


def _taken_to_evaluate(config: TrainConfig, run: str, trained: TrainConfig) -> set[str]:
    keeps_objective = "objective" not in config.given
    objective_options = set(vars(config.objective)) if keeps_objective else set()
    if config.given & {"data_path", "valid_path"}:
        if keeps_objective:
            return objective_options | {"columns", "train_on_inputs"}
        return {"columns"}
    is_data_gone = not Path(trained.data.data_path or ".").expanduser().exists()
    if config.evaluation.do_mmlu_eval and is_data_gone:
        return set()
    console.notice(f"evaluating on the rows that {run} held out. --valid_path names others.")
    return objective_options | _FOR_HELD_OUT_ROWS
