"""Planning for another machine."""

import re
from unittest.mock import patch

import tiny
import transformers
from grids import grid

from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory import forecast

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MODELS = {
    "8B": transformers.LlamaConfig(intermediate_size=14336, **LLAMA),
    "70B": transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **LLAMA
    ),
    "30B-A3B": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, num_key_value_heads=4),
}


def planned(run, model, tokens, **options):
    MODELS[model].save_pretrained("base")
    tiny.chat_tokenizer().save_pretrained("base")
    data = tiny.write_rows("long.jsonl", [{"question": f"{n}", "answer": "~" * tokens} for n in range(8)])
    options = {"base_model": "base", "data_path": data, "cutoff_len": tokens, "batch_size": 8} | options
    outcome = run.finetune("--dry_run", **options)
    return dict(re.findall(r"^(\S+(?: \S+)?)  +(.*)", outcome.out, re.MULTILINE)), outcome.err


@grid(
    ("model", "tokens", "options", "in_the_plan"),
    [
        ("8B", 100_000, {}, "up to 100,000 tokens a micro-batch, 32 of 32 layers recomputed in tiles; in host memory"),
        ("70B", 2048, {"plan_for": "2x4090", "fsdp": True}, "in host memory"),
    ],
    rest=[
        ("8B", 4096, {"max_memory": "7.5GiB"}, "in host memory"),
        ("70B", 2048, {}, "the weights of"),
        ("70B", 2048, {"plan_for": "2x4090"}, "the weights of"),
        ("30B-A3B", 4096, {}, "up to 4,096 tokens a micro-batch"),
    ],
)
def test_a_4090_takes_long_contexts_and_large_models(run, model, tokens, options, in_the_plan):
    rows, notices = planned(run, model, tokens, **{"plan_for": "4090"} | options)
    assert in_the_plan in rows["plan"] and "GiB a node" in rows["host memory"] and "an estimate" in rows["time"]
    assert "bfloat16" in rows["weights"] and "CPU" not in notices and "no effect" not in notices


def test_the_time_brackets_six_operations_a_weight_and_token_less_the_frozen_weights_gradient(run):
    rows, _ = planned(run, "8B", 2048, plan_for="H100", max_steps=10_000)
    best, worst = map(float, re.findall(r"([\d.]+) h", rows["time"]))
    at_the_published_rate = 4 * 7.5e9 * 8 * 2048 * 10_000 / 989e12 / 3600
    assert 1.4 < best / at_the_published_rate < 2 and worst > 2.5 * best
    assert "--bits 8 would fit" in rows["8 bits"] and "8 bits" not in planned(run, "70B", 2048, plan_for="4090")[0]


def test_the_cards_decide_the_compute_type_the_ranks_and_a_refusal(run):
    rows, _ = planned(run, "8B", 512, plan_for="4xT4", per_device_train_batch_size=2, batch_size=None)
    assert "in float16" in rows["weights"] and "4, data-parallel, on 4 x T4" in rows["devices"]
    assert "steps of 8," in rows["schedule"] and "of 12.88 GiB" in rows["memory"]
    assert "What would help" in planned(run, "70B", 100_000, plan_for="RTX 3060", status=2)[1]
    assert "The cards: " in run.finetune("--dry_run", plan_for="2x4095", status=2).err
    assert "Add --dry_run" in run.finetune(plan_for="4090", status=2).err


def test_a_t4_needs_more_than_a_card_with_flash_attention(run):
    def needed(card):
        rows, _ = planned(run, "8B", 2048, plan_for=card, gradient_checkpointing=False, max_memory="40GiB")
        return float(re.search(r"([\d.]+) GiB", rows["memory"])[1])

    repeated_keys = 32 * 4096 * 2 * (4096 - 1024) * 2 / 2**30  # Layers, tokens, keys and values, width, bytes.
    assert needed("T4") - needed("4080") >= repeated_keys


@grid(("model", "tokens", "options"), [("70B", 512, {})], rest=[("30B-A3B", 512, {"bits": 16}), ("8B", 50_000, {})])
def test_a_plan_outlasts_the_self_check_and_follows_the_machine(run, model, tokens, options):
    with patch.object(forecast, "describe", return_value={}) as seen:
        planned(run, model, tokens, plan_for="4090", **options)
    planner, plan = seen.call_args.args
    assert plan != plan.resident() and planner.assuming(list(Optimization)).revise(plan, None) == plan
    if plan.host_layers:
        planner.host_limit = planner.host_needed(plan) - 1
        assert planner.host_needed(smaller := planner.choose()) <= planner.host_limit
        assert planner.needed(smaller) <= planner.limit
    planner.limit *= 8
    assert planner.choose(plan) == plan.resident()


def test_another_machine_is_planned_for_with_no_cutoff_given(run):
    rows, _ = planned(run, "8B", 3000, plan_for="2x4090", cutoff_len=None)
    assert "2 x 4090" in rows["devices"] and "0 cut" in rows["data"]
