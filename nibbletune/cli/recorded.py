"""Options that a job takes from an earlier run's record: to go on with that run, or to evaluate it."""

from pathlib import Path
from typing import Any

from nibbletune import console, runs
from nibbletune.options import TrainConfig, alternatives_to

# These belong to one launch or one machine. A record that someone sends must not turn on remote code or an upload.
_NEVER = """config verbose trust_remote_code output_dir run_id overwrite_output_dir resume_from_checkpoint dry_run
dump_examples score_rows do_train sweep plan_for max_memory fsdp split_layers push_to_hub hub_private_repo"""
_FILES = """base_model tokenizer lora_weights data_path dataset_config dataset_split encoding skip_bad_rows valid_path
data_mix_in_path chat_template"""
_FOR_HELD_OUT_ROWS = """data_path dataset_config dataset_split columns encoding skip_bad_rows max_train_samples
valid_path val_set_size max_eval_samples seed data_seed train_on_inputs cutoff_len source_max_len target_max_len
drop_truncations do_eval"""


def with_recorded_options(config: TrainConfig) -> TrainConfig:
    declared, trains = config.declared(), config.training.do_train
    run = config.output.resume_from_checkpoint if trains else config.adapter.lora_weights
    if not (options := _options_of(run)):
        return config
    names_its_data = "data_path" in config.given
    if not trains:
        has_other_work = config.evaluation.do_mmlu_eval and not Path(options["data_path"] or ".").expanduser().exists()
        if names_its_data or "valid_path" in config.given:
            names = {"columns", "train_on_inputs"} if "objective" not in config.given else {"columns"}
        elif has_other_work:
            return config
        else:
            console.notice(f"evaluating on the rows that {run} held out. --valid_path names others.")
            names = set(_FOR_HELD_OUT_ROWS.split())
        names.update([] if "objective" in config.given else vars(config.objective))
    elif names_its_data:  # A whole command, which says its own length and cadence.
        names = {*_FILES.split(), *(name for name in declared if "defining" in declared[name].metadata)}
    else:
        console.notice(f"the options that are not given are those of {run}.")
        names = declared.keys() - _NEVER.split()
    names -= alternatives_to(config.settled) | config.settled
    taken = {
        name: tuple(value) if isinstance(value, list) else value for name, value in options.items() if name in names
    }
    return config.implying(**taken)


def _options_of(run: str | None) -> dict[str, Any]:
    return (runs.read_record(Path(run).expanduser()) or {}).get("options", {}) if run else {}
