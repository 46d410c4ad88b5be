"""Command lines that people run with other tools."""

import json
from pathlib import Path

import pytest
import tiny
from processes import finish_as_typed

from nibbletune.cli import preflight
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.config.other_tools.translator import OtherTools
from nibbletune.objectives.registry import settle_objective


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
    finish_as_typed(3, line)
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
    output = finish_as_typed(1, line)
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
    assert "sharded" in finish_as_typed(2, line)
    assert options_of("output")["batch_size"] == 8
    run.export(lora_weights="output")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--loss_type sigmoid sft --loss_weights 1.0 0.5", {"objective": "dpo", "beta": 0.1, "sft_weight": 0.5}),
        ("--loss_type simpo --cpo_alpha 0.2", {"objective": "simpo", "beta": 2, "sft_weight": 0.2}),
        ("--rl orpo --orpo_alpha 0.3", {"objective": "orpo", "beta": 0.3, "sft_weight": 1}),
        ("--rl kto --rl_beta 0.5 --kto_desirable_weight 2", {"objective": "kto", "beta": 0.5, "desirable_weight": 2}),
        (
            "--stage dpo --pref_loss orpo --pref_beta 0.2 --lr 1e-6",
            {"objective": "orpo", "beta": 0.2, "learning_rate": 1e-6},
        ),
        ("--stage kto --pref_loss sigmoid --kto_rejected_weight 3", {"objective": "kto", "undesirable_weight": 3}),
        ("--stage dpo --pref_ftx 0.1 --dpo_label_smoothing 0.2", {"sft_weight": 0.1, "label_smoothing": 0.2}),
        ("--stage dpo --pref_loss orpo --pref_ftx 0", {"objective": "orpo", "sft_weight": 1}),
        ("--stage sft", {"objective": "sft", "beta": None}),
    ],
)
def test_their_spellings_of_the_objectives(line, expected):
    config = preflight.check_training(flags.parse(TrainConfig, line.split(), "", OtherTools()))
    assert expected.items() <= settle_objective(config).as_dict().items()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--loss_type ipo", 2, "Choose from sft, dpo"),
        ("--loss_type sigmoid --cpo_alpha 1", 2, "asks for CPO"),
        ("--stage dpo --loss_type nll", 2, "conflict"),
        ("--stage ppo", 2, "Choose from sft, dpo"),
        ("--loss_type sigmoid hinge", 2, "not supported like this"),
        ("--objective dpo --rl kto", 2, "conflict"),
        ("--objective dpo --train_on_inputs", 2, "scores answers alone"),
        ("--beta 0.2", 0, "--beta has no effect with --objective sft"),
    ],
)
def test_an_objectives_flag_that_we_cannot_honour_says_so(run, line, status, message):
    assert message in run.finetune("--dry_run", *line.split(), status=status).err
