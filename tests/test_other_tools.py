"""Command lines of other tools, flags in every spelling, and utils.py."""

import json
import shlex
import types
from pathlib import Path

import pytest
import tiny
import torch
from processes import launch, torchrun

import utils
from nibbletune import aliases, flags
from nibbletune.errors import UsageError
from nibbletune.options import TrainOptions


def parse(line):
    return flags.parse(TrainOptions, shlex.split(line), "", aliases.ALIASES, aliases.translate, aliases.BATCH_FLAGS)


def options_of(folder):
    return tiny.read_json(Path(folder, "run.json"))["options"]


def test_h2ogpts_falcon_commands(run, models):
    """h2ogpt's command for four nodes is in test_ranks.py."""
    tiny.write_rows(
        "set/data/train.jsonl",
        [{"input": f"<human>: {r['question']}\n<bot>: {r['answer']}", "source": "x"} for r in tiny.sums(30)],
    )
    Path("set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: data/train.jsonl\n---\n")
    line = f"--data_path=set --drop_truncations=True --train_4bit=True --base_model={models('falcon')}"
    line += " --micro_batch_size=1 --batch_size=3 --num_epochs=0.3"
    launch([*torchrun(3), *line.split()])
    assert len(tiny.metrics("runs/falcon.set.0")) == 3
    run.export(lora_weights=None, output_dir=None)
    assert run.generate(
        base_model="exports/falcon.set.0", prompt_type="human_bot", prompt="Hi", max_new_tokens=4
    ).out.strip()


def test_fastchats_command(run):
    rows = [
        {"id": 1, "conversations": [{"from": "human", "value": r["question"]}, {"from": "gpt", "value": r["answer"]}]}
        for r in tiny.sums(8)
    ]
    Path("sharegpt.json").write_text(json.dumps(rows))
    line = f"""--model_name_or_path {run.model} --data_path sharegpt.json
      --bf16 True --output_dir output --num_train_epochs 3 --per_device_train_batch_size 1
      --per_device_eval_batch_size 1 --gradient_accumulation_steps 4 --evaluation_strategy no
      --save_strategy steps --save_steps 1200
      --save_total_limit 10 --learning_rate 2e-5 --weight_decay 0.
      --warmup_ratio 0.03 --lr_scheduler_type cosine --logging_steps 1
      --fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer --tf32 True --model_max_length 256
      --gradient_checkpointing True --lazy_preprocess True"""
    output = launch([*torchrun(1), *line.split()])
    assert all(
        f"--{flag} has no effect" in output for flag in ("lazy_preprocess", "per_device_eval_batch_size", "tf32")
    )
    assert (options_of("output")["batch_size"], options_of("output")["cutoff_len"]) == (4, 256)
    assert len(tiny.metrics("output")) == 6 and not tiny.metrics("output", "eval_loss")


def test_a_trainer_script_on_preference_data(run):
    rows = [
        {"prompt": f"\n\nHuman: {r['question']}\n\nAssistant:", "chosen": f" {r['answer']}", "rejected": " No."}
        for r in tiny.sums(9)
    ]
    tiny.write_rows("set/train.jsonl", rows[:6]), tiny.write_rows("set/test.jsonl", rows[6:])
    line = f"""--model_name_or_path {run.model} --cache_dir cache --r 8 --lora_alpha 16 --lora_dropout 0.05 --bits 8
      --double_quant True --quant_type nf4 --trust_remote_code False --use_auth_token True --dataset_name set
      --block_size 128 --model_output_dir out --multi_gpu False --tensor_parallel True --max_steps 2 --report_to none"""
    outcome = run.finetune_as_typed(*line.split(), "--dump_examples=dump.jsonl")
    first = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    assert tiny.chat_tokenizer().decode(first["input_ids"]) == rows[0]["prompt"] + rows[0]["chosen"] + "<|im_end|>"
    assert "3 held out" in outcome.err and tiny.read_json("out/adapter_config.json")["r"] == 8


def test_llama_recipes_command(run):
    line = f"""--enable_fsdp --use_peft --peft_method lora --pure_bf16 --model_name {run.model} --batch_size_training 4
      --lr 1e-4 --num_epochs 1 --output_dir output --data_path {run.data}"""
    assert "sharded" in launch([*torchrun(2), *line.split()])
    assert options_of("output")["batch_size"] == 8
    run.export(lora_weights="output")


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
        (
            "--system_prompt '- be brief' --lr 1e-4 --learning_rate 0.0001",
            {"system_prompt": "- be brief", "learning_rate": 1e-4},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(line).as_dict() == TrainOptions().as_dict() | expected


@pytest.mark.parametrize("flag", ["group_by_length", "add_eos_token=True", "dataset_format alpaca", "local-rank=0"])
def test_a_flag_with_no_effect_says_so(capsys, flag):
    assert parse(f"--{flag}") == TrainOptions()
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
        ("data.json", "needs its flag"),
        ("--overwrite_output_dir ''", "True or False"),
        ("--use_dora maybe", "True or False"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)


def test_a_config_file_holds_the_same_options_and_flags_win():
    Path("c.yaml").write_text(
        "lr: 1e-3\nlora-r: 4\nrun_id: 007\nuse_dora: yes\ntarget_modules: [a, b]\ncolumns: {prompt: q}\n"
    )
    options = parse("--config c.yaml --r 8")
    assert (options.learning_rate, options.lora_r, options.run_id, options.use_dora) == (1e-3, 8, "007", True)
    assert (options.lora_target_modules, options.columns) == (("a", "b"), ("prompt=q",))
    Path("c.yaml").write_text(
        "per_device_train_batch_size: 2\ngradient_accumulation_steps: 8\nreport_to: wandb\nmax_steps: 5"
    )
    options = parse("--config c.yaml --per_device_train_batch_size 1 --report_to none --max_steps -1")
    assert (options.batch_size, options.report_to, options.max_steps) == (8, (), None)
    Path("c.yaml").write_text("lora_rr: 4")
    with pytest.raises(UsageError, match="Did you mean --lora_r"):
        parse("--config c.yaml")


def test_resizing_starts_new_rows_at_the_mean(models):
    model, tokenizer = tiny.stock_model(models()), tiny.byte_level()
    means = [table.weight.mean(0) for table in (model.model.embed_tokens, model.lm_head)]
    utils.smart_tokenizer_and_embedding_resize({"pad_token": "[PAD]"}, tokenizer, model)
    for table, mean in zip((model.model.embed_tokens, model.lm_head), means, strict=True):
        assert len(table.weight) == len(tokenizer)
        torch.testing.assert_close(table.weight[tokenizer.pad_token_id], mean)


def test_packed_weights_are_counted_at_their_true_size(models, capsys):
    trainable, total = tiny.stock_adapter(models(), "adapter").get_nb_trainable_parameters()
    utils.print_trainable_parameters(types.SimpleNamespace(bits=4), tiny.stock_model(models(), 4, "adapter"))
    assert f"trainable params: {trainable} || all params: {total} " in capsys.readouterr().out


def test_the_small_helpers():
    assert [utils.str_or_bool(word) for word in ("True", "no", "hf_abc", False)] == [True, False, "hf_abc", False]
    head, x = torch.nn.Linear(2, 2).bfloat16(), torch.ones(2).bfloat16()
    assert utils.CastOutputToFloat(head)(x).dtype == torch.float32 and torch.equal(
        utils.CastOutputToFloat(head)(x), head(x)
    )
