"""Files and command lines as Axolotl, LLaMA-Factory and TRL have them, with our model and data."""

import json
import os
from pathlib import Path

import pytest
import tiny
import yaml

from nibbletune.cli import preflight
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.config.other_tools.translator import OtherTools
from nibbletune.train.sweep import Sweep

AXOLOTL = yaml.safe_load("""{
  model_type: LlamaForCausalLM, tokenizer_type: AutoTokenizer, load_in_8bit: false, load_in_4bit: true, strict: false,
  dataset_prepared_path: prepared, val_set_size: 0.1, adapter: qlora, lora_model_dir: null, sequence_len: 512,
  sample_packing: true, eval_sample_packing: true, pad_to_sequence_len: true, lora_r: 4, lora_alpha: 16,
  lora_dropout: 0.05, lora_target_linear: true, lora_target_modules: [q_proj], wandb_project: null, wandb_watch: null,
  gradient_accumulation_steps: 4, micro_batch_size: 2, num_epochs: 1, optimizer: adamw_bnb_8bit, lr_scheduler: cosine,
  learning_rate: 0.0002, train_on_inputs: false, group_by_length: false, bf16: auto, fp16: null, tf32: false,
  gradient_checkpointing: true, gradient_checkpointing_kwargs: {use_reentrant: false}, early_stopping_patience: null,
  resume_from_checkpoint: null, logging_steps: 1, flash_attention: true, loss_watchdog_threshold: 5.0,
  warmup_ratio: 0.1, evals_per_epoch: 4, saves_per_epoch: 1, weight_decay: 0.0, deepspeed: null, fsdp: null,
  special_tokens: {pad_token: "<|end_of_text|>"}, fsdp_config: null, chat_template: llama3, output_dir: out}""")
LLAMA_FACTORY = yaml.safe_load("""{
  trust_remote_code: true, stage: sft, do_train: true, finetuning_type: lora, lora_target: all, template: llama3,
  cutoff_len: 2048, max_samples: 6, overwrite_cache: true, preprocessing_num_workers: 16, dataloader_num_workers: 4,
  output_dir: out, logging_steps: 10, save_steps: 500, plot_loss: true, overwrite_output_dir: true,
  save_only_model: false, report_to: none, per_device_train_batch_size: 1, gradient_accumulation_steps: 8,
  learning_rate: 1.0e-4, num_train_epochs: 1.0, lr_scheduler_type: cosine, warmup_ratio: 0.1, ddp_timeout: 180000000,
  resume_from_checkpoint: null}""")


def as_file(settings):
    Path("job.yaml").write_text(yaml.safe_dump(settings))
    return "--config=job.yaml"


def parsed(*words):
    return preflight.check_training(flags.parse(TrainConfig, words, "", OtherTools())).as_dict()


def trained(run, *words):
    outcome = run.finetune_as_typed(*words, "--dump_examples=dump.jsonl")
    texts = [
        tiny.chat_tokenizer().decode(json.loads(line)["input_ids"])
        for line in Path("dump.jsonl").read_text().splitlines()
    ]
    return tiny.read_json("out/run.json")["options"], texts, outcome.err


def test_axolotls_qlora_file_with_two_data_sets(run):
    tiny.write_rows(
        "alpaca.jsonl", [{"instruction": row["question"], "output": row["answer"]} for row in tiny.sums(20)]
    )
    tiny.write_rows(
        "chats.jsonl",
        [{"talk": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": f"{n}"}]} for n in range(20)],
    )
    chats = {"path": "chats.jsonl", "type": "chat_template", "field_messages": "talk", "split": "train[:50%]"}
    datasets = [
        {"path": "alpaca.jsonl", "ds_type": "json", "type": "alpaca"},
        chats | {"message_property_mappings": {"role": "from"}},
    ]
    options, texts, said = trained(run, as_file(AXOLOTL | {"base_model": str(run.model), "datasets": datasets}))
    expected = {
        "bits": 4,
        "batch_size": 8,
        "cutoff_len": 512,
        "eval_epochs": 0.25,
        "save_epochs": 1,
        "optim": "adamw_8bit",
    }
    expected |= {"special_tokens": [], "lora_target_modules": [], "micro_batch_size": None, "drop_truncations": True}
    assert expected.items() <= options.items() and "pad_token has no effect" in said
    layouts = [sum(text.startswith(start) for text in texts) for start in ("Below is an", "<|im_start|>user\nHi")]
    assert sum(layouts) == len(texts) == 27 and layouts[0] >= 17 and layouts[1] >= 7
    run.export(lora_weights="out")
    assert "alpaca.jsonl + chats.jsonl" in Path("export/README.md").read_text()


def test_axolotls_lora_file_for_dpo_on_two_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2"})
    pairs = {"path": "pairs.jsonl", "type": "chat_template.default", "field_messages": "talk", "field_chosen": "good"}
    settings = AXOLOTL | {"rl": "dpo", "adapter": "lora", "load_in_4bit": None, "datasets": [pairs], "val_set_size": 0}
    settings |= {
        "test_datasets": [pairs],
        "fsdp": ["full_shard", "auto_wrap"],
        "fsdp_config": {"fsdp_offload_params": True},
    }
    settings |= {
        "tokens": ["<a>"],
        "hub_model_id": "me/it",
        "wandb_project": "ours",
        "gradient_checkpointing": "offload",
    }
    expected = {
        "objective": "dpo",
        "bits": 16,
        "batch_size": 16,
        "learning_rate": 2e-4,
        "fsdp": True,
        "push_to_hub": "me/it",
    }
    expected |= {
        "data_path": '[{"path": "pairs.jsonl", "columns": ["messages=talk", "response=good"]}]',
        "lora_dropout": 0,
        "special_tokens": ("<a>",),
    }
    assert expected.items() <= parsed(as_file(settings)).items() and os.environ["WANDB_PROJECT"] == "ours"
    assert {"batch_size": 8, "data_path": "other"}.items() <= parsed(
        "--config=job.yaml", "--micro-batch-size=1", "--data_path=other"
    ).items()


@pytest.mark.parametrize("stage", ["sft", "dpo", "kto"])
def test_llama_factorys_files_with_dataset_info(run, stage):
    pairs = tiny.pairs(9)
    judged = [{"ok": True} if stage == "kto" else {"no": row["rejected"]} for row in pairs]
    rows = [{"q": row["prompt"], "yes": row["chosen"]} | own for row, own in zip(pairs, judged, strict=True)]
    tiny.write_rows("data/a.jsonl", rows)
    turn = lambda role, text: {"from": role, "value": text}  # noqa: E731
    tiny.write_rows(
        "data/b.jsonl", [{"c": [turn("human", "Hi")], "yes": turn("gpt", "Yes"), "no": turn("gpt", "No")}] * 3
    )
    answers = {"response": "yes", "kto_tag": "ok"} if stage == "kto" else {"chosen": "yes", "rejected": "no"}
    info = {"a": {"file_name": "a.jsonl", "columns": {"prompt": "q"} | answers}, "unused": {"script_url": "x"}}
    info["b"] = {
        "file_name": "b.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "c", "chosen": "yes", "rejected": "no"},
    }
    Path("data/dataset_info.json").write_text(json.dumps(info))
    settings = LLAMA_FACTORY | {"model_name_or_path": str(run.model), "dataset": "a,b", "stage": stage}
    quantized = {"quantization_bit": 4, "quantization_method": "bnb"} if stage == "sft" else {}
    options, texts, _ = trained(run, as_file(settings | quantized))
    expected = {
        "objective": stage,
        "bits": 4 if quantized else 16,
        "lora_r": 8,
        "lora_alpha": 16,
        "batch_size": 8,
        "val_set_size": 0,
    }
    assert expected.items() <= options.items() and len(texts) == {"sft": 9, "dpo": 18, "kto": 12}[stage]
    assert pairs[5]["chosen"] in "".join(texts) and pairs[6]["prompt"] not in "".join(texts)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "sft --packing --per_device_train_batch_size 2 --gradient_accumulation_steps 8 --gradient_checkpointing"
            " --eos_token <|im_end|> --eval_strategy steps --eval_steps 100 --lora_r 32 --lora_alpha 16",
            {
                "objective": "sft",
                "batch_size": 16,
                "bits": 16,
                "learning_rate": 2e-5,
                "lr_scheduler_type": "linear",
                "lora_r": 32,
            },
        ),
        (
            "dpo --no_remove_unused_columns --load_in_4bit --bnb_4bit_quant_type fp4 --dtype auto --warmup_steps 0.1",
            {
                "objective": "dpo",
                "batch_size": 8,
                "bits": 4,
                "learning_rate": 1e-6,
                "warmup_ratio": 0.1,
                "val_set_size": 0,
            },
        ),
    ],
    ids=["sft", "dpo"],
)
def test_trls_command_lines(run, line, expected):
    data = tiny.write_rows("pairs.jsonl", tiny.pairs(12))
    common = f"--model_name_or_path {run.model} --dataset_name {data} --num_train_epochs 1 --output_dir out"
    assert "Add --use_peft" in run.finetune_as_typed(*line.split(), *common.split(), status=2).err
    assert expected.items() <= trained(run, *line.split(), *common.split(), "--use_peft")[0].items()


def test_all_problems_come_in_one_message_and_no_hint_leads_astray(run):
    datasets = [{"path": "a", "type": "input_output"}, {"path": "b", "shards": 4}]
    settings = {
        "datasets": datasets,
        "adapter": "llama-adapter",
        "lora_r": 0,
        "neftune_noise_alpha": 5,
        "relora_steps": 9,
    }
    error = run.finetune_as_typed(
        as_file(AXOLOTL | settings), "--lerning_rate=1", "--quantize_bits=2", "--bf16", "--fp16", status=2
    ).err
    for problem in (
        "9 problems",
        "Set it to lora or qlora",
        "input_output",
        "shards",
        "--adapter",
        "at least 1",
        "NEFTune",
        "relora_steps",
        "quantize_bits",
    ):
        assert problem in error
    assert error.count("Did you mean") == 1 and "Did you mean --learning_rate" in error
    assert (
        "Add `adapter: lora`"
        in run.finetune_as_typed(as_file({"datasets": datasets[:1], "sequence_len": 9}), status=2).err
    )
    assert "dataset_dir" in run.finetune_as_typed(as_file(LLAMA_FACTORY | {"dataset": "identity"}), status=2).err


def test_their_keys_alone_bring_none_of_their_defaults():
    ours = parsed("--sequence_len=64", "--quantization_bit=8", "--evals_per_epoch=2")
    assert ours == parsed() | {"cutoff_len": 64, "bits": 8, "eval_epochs": 0.5}


def test_a_list_of_data_sets_in_a_file_of_ours(run):
    Path("a.csv").write_text("said,replied\nHi,Ho\n")
    listed = [str(run.data), {"path": "a.csv", "columns": ["prompt=said", "response=replied"]}]
    assert len(run.examples(None, as_file({"data_path": listed}))[0]) == 41
    assert "An entry's keys are" in run.finetune(data_path='[{"file": "a.csv"}]', status=2).err


@pytest.mark.parametrize(
    ("settings", "line", "expected"),
    [
        (
            LLAMA_FACTORY | {"dataset": "gone", "lora_rank": 8},
            "--data_path=x --lora_r=32",
            {"lora_alpha": 64, "max_train_samples": 6},
        ),
        (LLAMA_FACTORY | {"dataset": "asked"}, "", {"columns": ("prompt=q",)}),
        (LLAMA_FACTORY | {"dataset": "asked", "stage": "pt"}, "", {"columns": ("text=q",), "objective": "sft"}),
        (LLAMA_FACTORY | {"dataset": "asked", "eval_dataset": "data/a.jsonl"}, "", {"columns": ()}),
        (AXOLOTL, "--save_steps=5 --valid_path=x", {"save_epochs": None, "val_set_size": None}),
        (AXOLOTL | {"use_tensorboard": True, "use_wandb": True}, "", {"report_to": ("tensorboard", "wandb")}),
        ({}, "--special_tokens pad_token=<pad> <a>", {"special_tokens": ("<a>",)}),
        ({}, "sft --use_peft --push_to_hub --output_dir=out/it", {"push_to_hub": "it"}),
        ({}, "sft --use_peft --assistant_only_loss=False --completion_only_loss=True", {"train_on_inputs": False}),
        ({}, "sft --use_peft --assistant_only_loss=True --completion_only_loss=False", {"train_on_inputs": False}),
        ({}, "sft --use_peft --completion_only_loss=False", {"train_on_inputs": True}),
    ],
)
def test_keys_mean_what_they_do_there(settings, line, expected):
    tiny.write_rows("data/dataset_info.json", [{"asked": {"file_name": "a.jsonl", "columns": {"prompt": "q"}}}])
    Path("data/a.jsonl").touch()
    assert expected.items() <= parsed(*line.split(), as_file(settings)).items()


def test_a_swept_rank_brings_llama_factorys_alpha_with_it():
    words = as_file(LLAMA_FACTORY | {"val_size": 0.1}), "--sweep=lora_rank=4,32"
    trials = Sweep(flags.parse(TrainConfig, words, "", OtherTools())).trials
    assert [trial.config.adapter.lora_alpha for trial in trials] == [8, 64]
