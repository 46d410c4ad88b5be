"""Flags in every spelling, and the config that they make."""

import dataclasses
import shlex
from pathlib import Path

import pytest

from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.config.other_tools.translator import OtherTools
from nibbletune.io.errors import UsageError


def parse(line):
    return flags.parse(TrainConfig, shlex.split(line), "", OtherTools())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--lora-r=8 --use-dora --double_quant False --fast=no",
            {"lora_r": 8, "use_dora": True, "double_quant": False, "fast": False},
        ),
        *[
            (f"--lora_target_modules {words}", {"lora_target_modules": ("a", "b")})
            for words in ("a b", "a,b", "[a,b]", "[a, b]", "\"['a','b']\"")
        ],
        ("--max_steps -1 --report_to none --valid_path None", {"max_steps": None, "report_to": (), "valid_path": None}),
        ("--train_8bit --train_4bit False --train_on_source", {"bits": 8, "train_on_inputs": True}),
        (
            "--q_lora False --ddp=False --activation_checkpointing",
            {"bits": 16, "split_layers": True, "gradient_checkpointing": True},
        ),
        ("--system_prompt '-help the user'", {"system_prompt": "-help the user"}),
        ("--fsdp 'full_shard auto_wrap' --optim adamw_torch", {"fsdp": True, "optim": "adamw"}),
        (
            "--eval_strategy epoch --save_strategy no --eval_data_path v",
            {"eval_epochs": 1, "save_steps": 0, "valid_path": "v"},
        ),
        ("--data_col_dict \"{'Q': 'instruction', 'A': 'output'}\"", {"columns": ("instruction=Q", "output=A")}),
        (
            "--val_metrics \"['sacrebleu','rouge']\" --tokenizer_base_model t",
            {"val_metrics": ("bleu", "rouge"), "tokenizer": "t"},
        ),
        ("--excess_length_strategy drop", {"drop_truncations": True}),
        ("--chat_template_jinja mine.jinja", {"chat_template": "mine.jinja"}),
        ("--gradient_accumulation_steps 4 --micro_batch_size 2", {"batch_size": 8, "micro_batch_size": 2}),
        ("--enable_thinking False", {"chat_template_kwargs": '{"enable_thinking": false}'}),
        (
            "--system_prompt '- be brief' --lr 1e-4 --learning_rate 0.0001",
            {"system_prompt": "- be brief", "learning_rate": 1e-4},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(line).as_dict() == TrainConfig.of().as_dict() | expected


@pytest.mark.parametrize("flag", ["group_by_length", "add_eos_token=True", "dataset_format alpaca", "local-rank=0"])
def test_a_flag_with_no_effect_says_so(capsys, flag):
    assert parse(f"--{flag}").as_dict() == TrainConfig.of().as_dict()
    assert "has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--train_4bit --train_8bit", "conflict"),
        ("--r 8 --lora_r 16", "conflict"),
        ("--batch_size 8 --per_device_train_batch_size 2", "conflict"),
        ("--deepspeed ds.json", "--fsdp"),
        ("--peft_method prefix", "LoRA adapters only"),
        ("--hf_tokn=secret", "unknown flag --hf_tokn\\. "),
        ("-hf_token=secret", "unknown flag --hf_token\\. "),
        ("data.json", "needs its flag"),
        ("--overwrite_output_dir ''", "True or False"),
        ("--use_dora maybe", "True or False"),
        ("--system_prompt be brief", "takes one value and got 2"),
        ("--output_dir", "--output_dir has no value"),
        ("--output_dir ''", "--output_dir is empty"),
        ("--lora_r many", "--lora_r takes .*many"),
        ("--eval_strategy often", "takes no, steps or epoch"),
        ("--lora_modules_to_save norm", "LoRA adapters only"),
        ("--evals_per_epoch 0.5", "takes a whole number"),
        ("--per_device_train_batch_size 0", "from 1 up"),
        ("--batch_size 8 --gradient_accumulation_steps 2", "already the whole step"),
        ("--excess_length_strategy raise", "takes drop or truncate"),
        ("--chat_template_jinja '{{ messages }}'", "Save that as a file"),
        ("--config lost.yaml", "cannot read --config lost.yaml"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)


def test_a_config_file_holds_the_same_options_and_flags_win():
    Path("c.yaml").write_text(
        "lr: 1e-3\nlora-r: 4\nrun_id: 007\nuse_dora: yes\ntarget_modules: [a, b]\ncolumns: {prompt: q}\n"
    )
    config = parse("--config c.yaml --r 8")
    assert (config.training.learning_rate, config.adapter.lora_r, config.adapter.use_dora) == (1e-3, 8, True)
    assert config.output.run_id == "007"
    assert (config.adapter.lora_target_modules, config.data.columns) == (("a", "b"), ("prompt=q",))
    Path("c.yaml").write_text(
        "per_device_train_batch_size: 2\ngradient_accumulation_steps: 8\nreport_to: wandb\nmax_steps: 5"
    )
    config = parse("--config c.yaml --per_device_train_batch_size 1 --report_to none --max_steps -1")
    assert (config.training.batch_size, config.output.report_to, config.training.max_steps) == (8, (), None)
    Path("c.yaml").write_text("lora_rr: 4")
    with pytest.raises(UsageError, match="Did you mean --lora_r"):
        parse("--config c.yaml")


@pytest.mark.parametrize("text", ["", "# lora_r: 4\n", "lora_r:\n"])
def test_an_empty_config_file_is_not_passed_over_in_silence(capsys, text):
    Path("c.yaml").write_text(text)
    parse("--config c.yaml")
    assert "c.yaml is empty" in capsys.readouterr().err


def test_a_key_that_a_config_file_repeats_is_named(capsys):
    Path("c.yaml").write_text("lora_r: 4\nlora_r: 8\n")
    assert parse("--config c.yaml").adapter.lora_r == 8
    assert "has lora_r more than once" in capsys.readouterr().err


def test_a_config_cannot_be_changed():
    config = parse("--lora_r 4")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.adapter.lora_r = 8
    changed = config.updated(lora_r=8, bits=8)
    assert (config.adapter.lora_r, changed.adapter.lora_r, changed.given) == (4, 8, {"lora_r"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("system_prompt:\n  You are a bot. Rule: be brief", "Put quotes around"),
        ("system_prompt: {name}", "Put quotes around"),
        ("system_prompt: [INST]", "Put quotes around"),
        ("system_prompt: @sys.txt", "line 1: .* Put quotes around"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(30)),
            "more than the limit",
        ),
        ("system_prompt: " + "x" * 1_000_000, "more than the limit"),
        ("- lora_r: 4", "must hold `name: value` lines"),
        ("datasets: [{type: alpaca}]", "needs a path"),
        ("datasets: [{path: json, data_files: {train: a.json}}]", "data_files takes a file or a list"),
        ("datasets: [{path: me/rows, data_files: a.json}]", "Download them"),
        ("datasets: [{path: a.json, type: chat_template, roles: {critic: [judge]}}]", "roles takes a list of names"),
    ],
    ids=["colon", "brace", "bracket", "at", "aliases", "long", "list", "no path", "splits", "hub files", "roles"],
)
def test_yaml_that_does_not_say_what_was_meant_is_refused(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        parse("--config c.yaml")
