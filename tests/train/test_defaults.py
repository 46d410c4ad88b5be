"""The rate, the batch and the cutoff that a run with no flags gets, and keeps."""

import re

import pytest
import tiny

from nibbletune.config.options import TrainConfig
from nibbletune.objectives.dpo import DPO
from nibbletune.objectives.objective import DefaultRate
from nibbletune.objectives.sft import Supervised

NO_FLAGS = {"learning_rate": None, "batch_size": None, "max_steps": None}


@pytest.mark.parametrize(("width", "rate"), [(64, 1e-3), (576, 1e-3), (2048, 4.6e-4), (4096, 3e-4), (8192, 2e-4)])
def test_the_rate_falls_with_the_width(width, rate):
    assert Supervised.default_learning_rate(TrainConfig.of(), width).value == rate
    assert DPO.default_learning_rate(TrainConfig.of(), width).value == 5e-5


@pytest.mark.parametrize(
    ("rows", "options", "batch"),
    [(300, {}, 4), (600, {}, 8), (1200, {}, 16), (300, {"num_epochs": 12}, 16), (300, {"max_steps": 9}, 16)],
)
def test_few_rows_get_smaller_steps_and_the_run_says_what_it_chose(run, rows, options, batch):
    _, outcome = run.examples(tiny.write_rows("a.jsonl", tiny.sums(rows)), **NO_FLAGS | options)
    assert f"--learning_rate 0.001 for a width of 64, --batch_size {batch} for {rows:,} examples" in outcome.out
    assert f"steps of {batch}," in outcome.out and "adamw at 0.001" in outcome.out


def test_a_resumed_run_keeps_what_was_chosen_for_it(run, monkeypatch):
    run.finetune(**NO_FLAGS, num_epochs=1)
    monkeypatch.setattr(Supervised, "default_learning_rate", lambda *_: DefaultRate(0.5, "this test"))
    outcome = run.finetune(**NO_FLAGS | {"max_steps": 12}, resume_from_checkpoint="run")
    assert "12 steps of 4" in outcome.err and "adamw at 0.001" in outcome.err
    assert "adamw at 0.5" in run.finetune("--overwrite_output_dir", "--dry_run", learning_rate=None).out


@pytest.fixture
def long_row():
    """Its answer alone has 5,000 tokens."""
    data = tiny.write_rows("long.jsonl", [*tiny.sums(3), {"question": "Count.", "answer": "~" * 5000}])
    return {"data_path": data, "base_model": tiny.save_model("base", max_position_embeddings=8192)}


def test_a_row_that_the_model_and_the_memory_hold_is_whole(run, long_row):
    examples, outcome = run.examples(long_row["data_path"], base_model=long_row["base_model"])
    assert tiny.trained_texts(tiny.chat_tokenizer(), examples[3]) == ["~" * 5000 + "<|im_end|>"]
    assert "0 cut, 0 dropped" in outcome.out


def test_a_row_is_cut_to_what_the_memory_holds_and_a_resume_keeps_that(run, long_row):
    def least_memory(cutoff_len):
        error = run.finetune("--dry_run", max_memory="1MiB", cutoff_len=cutoff_len, status=2, **long_row).err
        return int(re.search(r"needs about (\d+) MiB", error)[1])

    outcome = run.finetune(max_memory=f"{least_memory(3500) + 1}MiB", max_steps=1, **long_row)
    cutoff = tiny.read_json("run/run.json")["options"]["cutoff_len"]
    assert 3000 < cutoff < 4500 and f"so --cutoff_len is {cutoff:,}" in outcome.err and "1 cut" in outcome.err
    assert f"at most {cutoff:,} tokens" in run.finetune(max_steps=2, resume_from_checkpoint="run", **long_row).err
    too_little = f"{least_memory(1000)}MiB"
    assert (
        "What would help" in run.finetune("--dry_run", max_memory=too_little, output_dir="b", status=2, **long_row).err
    )


@pytest.mark.parametrize(("options", "scale"), [({}, 10), ({"embedding_lr_scale": 2}, 2)])
def test_rows_of_added_tokens_take_larger_steps(run, options, scale):
    """Adam's first step moves every number by the rate."""
    data = tiny.write_rows("data.jsonl", [{"prompt": "Hi", "completion": "<new>"}])
    run.finetune(data_path=data, special_tokens="<new>", max_steps=1, learning_rate=1e-3, **options)
    start = tiny.stock_model(run.model).lm_head.weight.mean(0)
    moves = {key: tensor - start if "lm_head" in key else tensor for key, tensor in tiny.adapter().items()}
    assert max(move.abs().max() for key, move in moves.items() if "lm_head" in key).item() == pytest.approx(
        scale * 1e-3, rel=0.01
    )
    assert max(move.abs().max() for key, move in moves.items() if "lora_B" in key).item() == pytest.approx(
        1e-3, rel=0.01
    )
