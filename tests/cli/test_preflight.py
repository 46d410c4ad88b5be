"""Flags that conflict are refused, and those that do nothing say so, before any library loads."""

import shlex
from functools import partial
from pathlib import Path

import pytest

from nibbletune.cli import preflight
from nibbletune.config import flags
from nibbletune.config.options import ExportConfig, GenerateConfig, TrainConfig
from nibbletune.io.errors import UsageError
from nibbletune.objectives.registry import settle_objective

SCRIPTS = {
    "finetune": (TrainConfig, lambda config: settle_objective(preflight.check_training(config))),
    "export": (ExportConfig, preflight.check_export),
    "generate": (GenerateConfig, partial(preflight.check_generation, reads_stdin=False)),
}


def checked(line):
    script, *words = shlex.split(line)
    kind, check = SCRIPTS[script]
    return check(flags.parse(kind, words, ""))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --valid_path held.jsonl --val_set_size 0", "turns evaluation off"),
        ("finetune --val_set_size 2.5", "a count of rows or a fraction below 1, not 2.5"),
        ("finetune --do_train False --push_to_hub me/model", "nothing to push"),
        ("finetune --chat_template mine.jinja --prompt_type alpaca", "--chat_template and --prompt_type alpaca"),
        ("finetune --score_rows .", "is a folder"),
        ("finetune --resume_from_checkpoint lost/checkpoint-3", "nothing to resume at lost/checkpoint-3"),
        ("export --push_to_hub True", "takes a repository"),
        ("export --push_only run", "needs a repository"),
        ("export --push_only run --push_to_hub me/model --gguf q8_0", "--gguf conflicts"),
        ("generate --prompt Hi --prompts_file asked.jsonl", "--prompt and --prompts_file conflict"),
        ("generate --prompt Hi --output_file .", "is a folder"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        checked(line)


@pytest.mark.parametrize(
    ("line", "addition", "notice"),
    [
        ("finetune --max_steps 3", "--num_epochs 2", "--max_steps wins over --num_epochs"),
        ("finetune", "--mmlu_shots 5", "--mmlu_shots has no effect without --do_mmlu_eval"),
        ("finetune", "--fsdp", "--fsdp has no effect on one rank"),
        ("finetune --objective orpo", "--sft_weight 0", "orpo loses its supervised term"),
        ("export --gguf_adapter", "--dtype float32", "--dtype has no effect"),
        ("generate --prompt Hi", "--encoding cp1250", "--encoding has no effect without --prompts_file"),
        ("generate --prompt Hi --temperature 0", "--top_k 5", "--top_k has no effect at --temperature 0"),
    ],
)
def test_notices(capsys, line, addition, notice):
    checked(line)
    assert notice not in capsys.readouterr().err
    checked(f"{line} {addition}")
    assert notice in capsys.readouterr().err


def test_layers_are_not_split_under_a_launcher(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="shard with --fsdp"):
        checked("finetune --split_layers")


def test_a_missing_extra_is_named_as_pip_knows_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install rouge-score"):
        checked("finetune --val_metrics rouge")


def test_a_file_in_place_of_the_run_folder_is_left_alone():
    Path("notes").write_text("Mine.")
    with pytest.raises(UsageError, match="notes is a file"):
        checked("finetune --output_dir notes")
    assert Path("notes").read_text() == "Mine."
