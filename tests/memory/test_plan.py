"""The memory plan."""

import re
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import tiny
import torch
import transformers
import zoo
from policies import CPU, policy_for

from nibbletune.config.gpus import Machine
from nibbletune.config.options import AdapterOptions, TrainConfig
from nibbletune.data import packing
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.devices import allocator
from nibbletune.distributed.planned import PlannedWorld
from nibbletune.engine.policy import Policy
from nibbletune.kernels import fused_mlp
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.activations import ActivationCounter, MicroBatchSize
from nibbletune.train.job import prepare_job


@pytest.fixture
def seven_billion():
    """Llama 2 7B's config, and no weights."""
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("large")
    tiny.chat_tokenizer().save_pretrained("large")
    return {
        "base_model": "large",
        "data_path": str(tiny.write_rows("long.jsonl", [{"text": f"{n} " * 600} for n in range(8)])),
        "bf16": True,
    }


def test_less_memory_means_more_recomputed_layers_and_then_a_refusal_that_helps(run, seven_billion):
    def recomputed(limit, **options):
        outcome = run.finetune("--dry_run", max_memory=limit, **seven_billion, **options)
        return int(re.search(r"(\d+) of 32 layers", outcome.out)[1]), outcome.out

    (none, roomy), (some, _), (more, _) = recomputed("80GB"), recomputed("8GiB"), recomputed("6.5GiB")
    assert 0 == none < some < more < 32
    assert "weights 3.60 GiB" in roomy  # 6.48 billion at 4.127 bits, and 262 million at 16.
    error = run.finetune("--dry_run", max_memory="5.3GiB", status=2, **seven_billion).err
    assert recomputed("5.3GiB", cutoff_len=re.search(r"--cutoff_len (\d+)", error)[1])[0] > more
    assert "--bits 4" in run.finetune("--dry_run", max_memory="8GiB", bits=16, status=2, **seven_billion).err


@pytest.mark.parametrize(
    ("limit", "in_nodes", "whole"), [("40GiB", True, True), ("18GiB", True, False), ("6.5GiB", False, False)]
)
def test_fsdp_stays_within_a_node_and_gathers_the_model_only_where_there_is_room(seven_billion, limit, in_nodes, whole):
    """The weights take 12.6 GiB. A rank that gathers them keeps its own shard too."""
    config = TrainConfig.of(**seven_billion, bits=16, fsdp=True, max_memory=limit, cutoff_len=2048)
    world = PlannedWorld(Machine.named("8xH100"), False)
    world.local_size = 2
    planner = prepare_job(config, world).planner
    assert (planner.shards, planner.can_hold_model()) == (2 if in_nodes else 8, whole)


@pytest.mark.parametrize("seed", range(4))
def test_the_plan_holds_the_largest_step_however_late_it_comes(models, seed):
    lengths = np.random.default_rng(0).lognormal(3, 0.6, 400).astype(int)
    rows = [{"text": chr(48 + n % 70) * (length + 2)} for n, length in enumerate(lengths)]
    options = {"data_path": str(tiny.write_rows("uneven.jsonl", rows)), "batch_size": 12, "num_epochs": 8}
    config = TrainConfig.of(base_model=str(models()), seed=seed, val_set_size=0, **options)
    planner = prepare_job(config, PlannedWorld(Machine.named("H100"), False)).planner
    plan = planner.choose()
    steps = [planner.steps[step] for step in range(1, planner.steps.total + 1)]
    sizes = [batch.input_ids.size for groups in steps for batch in packing.pack(groups, plan.token_budget)]
    assert max(sizes[:16]) < max(sizes) == planner.micro_batch_tokens(plan)


@pytest.mark.parametrize("seed", range(4))
def test_without_packing_the_plan_holds_the_step_with_the_most_padding(models, seed):
    lengths = np.random.default_rng(0).lognormal(3, 0.6, 400).astype(int)
    rows = [{"text": chr(48 + n % 70) * (length + 2)} for n, length in enumerate(lengths)]
    options = {"data_path": str(tiny.write_rows("uneven.jsonl", rows)), "batch_size": 12, "num_epochs": 1}
    config = TrainConfig.of(base_model=str(models()), seed=seed, val_set_size=0, fast=False, **options)
    planner = prepare_job(config, PlannedWorld(Machine.named("H100"), False)).planner
    plan = planner.choose()
    steps = [planner.steps[step] for step in range(1, planner.steps.total + 1)]
    sizes = [batch.input_ids.size for groups in steps for batch in packing.pad(groups, plan.token_budget)]
    assert max(sizes) == planner.micro_batch_tokens(plan)


def test_a_containers_limit_counts():
    Path("memory.max").write_text(f"{3 << 30}\n")
    Path("memory.stat").write_text(f"file 7\nanon {(3 << 30) - 1000}\n")
    own = allocator.psutil.Process().memory_info().rss
    assert allocator.available(torch.device("cpu"), 1, Path()) == pytest.approx(own, rel=0.05)


def limit_tokens(monkeypatch, most, unless_checkpointed=False):
    logprobs = Policy.logprobs

    def limited(self, batch):
        spared = unless_checkpointed and "forward" in vars(self.model.layers[-1])
        if self.module.training and batch.input_ids.size > most and not spared:
            torch.empty(2**50, dtype=torch.uint8, device=self.device)
        return logprobs(self, batch)

    monkeypatch.setattr(Policy, "logprobs", limited)


@pytest.mark.parametrize(("most", "layers"), [(200, 0), (10, 2)])
def test_out_of_memory_lowers_the_plan_and_gives_the_same_result(run, monkeypatch, most, layers):
    options = {"batch_size": 16, "learning_rate": 1e-3, "bf16": False, "fp16": False}
    run.finetune(output_dir="roomy", **options)
    limit_tokens(monkeypatch, most, unless_checkpointed=True)
    assert "out of memory in step 1" in run.finetune(**options).err
    assert tiny.distance(tiny.adapter(), tiny.adapter("roomy")) < 1e-4
    plan = tiny.read_json("run/checkpoint-3/state.json")["plan"]
    assert plan["token_budget"] < 256 and plan["checkpointed_layers"] == layers


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_other_libraries_words_for_out_of_memory_count(message):
    assert not allocator.fits(Mock(side_effect=RuntimeError(message)))
    with pytest.raises(RuntimeError):
        allocator.fits(Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered")))


def test_evaluation_that_runs_out_of_memory_takes_less_at_once(run, monkeypatch):
    options = {"val_set_size": 4, "val_metrics": "bleu", "max_steps": 1, "bf16": False, "fp16": False}
    options["data_path"] = tiny.write_rows("short.jsonl", tiny.short_sums(40))
    run.finetune(output_dir="roomy", **options)
    logprobs, sample, most = Policy.logprobs, Policy.sample, {"tokens": 100, "prompts": 1}

    def short_of(what, count):
        if count > most[what] and (what == "prompts" or not torch.is_grad_enabled()):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(
        Policy, "logprobs", lambda self, batch: short_of("tokens", batch.input_ids.size) or logprobs(self, batch)
    )
    monkeypatch.setattr(
        Policy, "sample", lambda *a, **k: short_of("prompts", min(len(a[1]), a[3].rows)) or sample(*a, **k)
    )
    notices = run.finetune(**options).err
    assert "out of memory in evaluation" in notices and "answering fewer at a time" in notices
    ours, roomy = (tiny.read_json(f"{folder}/run.json")["results"] for folder in ("run", "roomy"))
    assert all(ours[name] == pytest.approx(roomy[name], rel=1e-4) for name in ("eval_loss", "eval_bleu"))
    most["prompts"] = 0
    notices = run.finetune(output_dir="mute", **options | {"val_metrics": None}).err
    assert all(what in notices for what in ("the report's prompts", "answers are not scored", "general_kl is not"))
    assert "no memory to answer" in run.finetune(output_dir="unscored", status=1, **options).err
    most["tokens"] = 1
    options |= {"val_metrics": None, "fast": False}
    assert "even on one example" in run.finetune(output_dir="full", status=1, **options).err


def test_out_of_memory_at_the_smallest_plan_says_what_would_help(run, monkeypatch):
    limit_tokens(monkeypatch, 10)
    assert "What would help" in run.finetune(status=1).err


@pytest.mark.selfcheck
def test_a_resume_plans_for_the_parts_that_passed_the_self_check(run, monkeypatch):
    def estimate(folder):
        return tiny.read_json(f"{folder}/run.json")["estimated_memory_bytes"]["activations"]

    options = {"save_steps": 1, "batch_size": 40}
    run.finetune(output_dir="whole", **options)
    monkeypatch.setattr(fused_mlp, "gating_backward", None)
    assert "runs without fused MLP" in run.finetune(**options).err
    run.finetune(resume_from_checkpoint="run/checkpoint-1", output_dir="resumed", **options)
    assert estimate("resumed") == estimate("run") > estimate("whole")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3", {}),
        ("qwen3_moe", {"moe_intermediate_size": 192}),
        ("gpt_oss", {"intermediate_size": 512}),
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron_h", {"ssm_state_size": 128, "mamba_num_heads": 16, "mamba_head_dim": 64, "chunk_size": 128}),
        ("lfm2", {}),
    ],
)
def test_the_estimate_is_near_what_autograd_saves(family, sizes):
    sizes = {"hidden_size": 512, "intermediate_size": 1024} | sizes
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer(), **sizes)
    policy = policy_for(base, 16, target_modules=r".*\.([qkvo]_proj|in_proj\w*|(gate|up|down)_proj|w\d)")
    policy.fast_path.use(policy.fast_path.enabled - {Optimization.LAST_LAYER})  # The estimate takes no credit for it.
    rows = np.random.default_rng(0).integers(3, 250, (2, 256), dtype=np.int32)
    (batch,) = policy.batches([Group(TokenSequence(ids, np.arange(256) > 250)) for ids in rows], 512)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.logprobs(batch)
    for weight in policy.module.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    counter = ActivationCounter(policy.model, AdapterOptions(), CPU.type)
    estimate = (
        counter.saved_per_token(MicroBatchSize(512, 512), policy.fast_path.enabled) * 512 * len(policy.model.layers) * 4
    )
    assert estimate == pytest.approx(sum(storage.nbytes() for storage in saved.values()), rel=0.2)


def test_the_plan_holds_the_largest_pair_whole_and_the_references_adapter(run, seven_billion):
    def planned(objective):
        outcome = run.finetune("--dry_run", objective=objective, batch_size=1, max_steps=1, **seven_billion)
        return [float(re.search(rf"{part} ([\d.]+) .iB", outcome.out)[1]) for part in ("adapter", "activations")]

    rows = [*tiny.pairs(40), {"prompt": "q", "chosen": "a" * 1500, "rejected": "z" * 1500}]
    seven_billion |= {"data_path": tiny.write_rows("pairs.jsonl", rows), "max_memory": "80GiB"}
    (adapter, one_side), (with_reference, both_sides) = planned("sft"), planned("dpo")
    assert with_reference == pytest.approx(adapter * 22 / 18, rel=0.01)
    assert both_sides == pytest.approx(2 * one_side, rel=0.02)


def test_the_fast_path_is_whole_again_after_sampling_left_no_memory_to_restore_it(run, monkeypatch):
    def run_out(policy, *arguments):
        enabled = policy.fast_path.enabled
        policy.fast_path.use(())
        with patch.object(policy.fast_path, "_forwards", side_effect=torch.OutOfMemoryError):
            policy.fast_path.use(enabled)

    run.finetune(output_dir="roomy", **tiny.FLOAT32)
    monkeypatch.setattr(Policy, "sample", run_out)
    assert "general_kl is not measured" in run.finetune(**tiny.FLOAT32).err
    assert tiny.distance(tiny.adapter(), tiny.adapter("roomy")) == 0
