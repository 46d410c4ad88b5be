"""Several ranks, as real processes on loopback."""

import contextlib
import json
import os
import re
import signal
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import processes
import psutil
import pytest
import tiny
import torch
from grids import grid
from processes import Launched, Ranks, finish, launch, torchrun
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from nibbletune.data import cache
from nibbletune.distributed import watchdog
from nibbletune.evaluate.evaluator import Evaluator
from nibbletune.kernels.fused_lora import Projections
from nibbletune.memory.planner import Planner
from nibbletune.sampling.sampler import Sampler
from nibbletune.train import loop


@pytest.fixture
def options(run):
    """Steps of 7, 7 and 1 examples, and fewer held-out rows than three ranks."""
    sizes = {"max_train_samples": 15, "batch_size": 7, "val_set_size": 2, "max_steps": 4, "learning_rate": 1e-3}
    return {"base_model": run.model, "data_path": run.data, "output_dir": "run", "bf16": False, "fp16": False} | sizes


def assert_same_as_one_rank(run, options):
    run.finetune(**options | {"output_dir": "alone", "fsdp": None})
    assert tiny.distance(tiny.adapter(), tiny.adapter("alone")) < 1e-4
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, alone = ([line[key] for line in tiny.metrics(folder, key)] for folder in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-4)


@grid("ranks", [2], rest=[1, 3])
def test_ranks_under_torchrun_train_as_one_does(run, options, ranks):
    output = launch([*torchrun(ranks), *tiny.as_flags(options)])
    assert output.count(f"world size {ranks}") == output.count("step 4/4  loss") == 1
    assert (f"the {ranks} ranks are underfed" in output) == (ranks > 1)
    assert_same_as_one_rank(run, options)


@pytest.mark.exhaustive
def test_torchrun_restarts_a_killed_rank_and_the_run_resumes(options):
    command = [*torchrun(2, "--max-restarts=1"), *tiny.as_flags(options | {"max_steps": 60, "save_steps": 2})]
    with Launched(command) as job:
        processes.wait_until(lambda: processes.logged_step() >= 3 or job.process.poll())
        psutil.Process(job.process.pid).children()[-1].kill()
        assert "Resuming from" in job.end()
    assert [line["step"] for line in tiny.metrics()] == list(range(1, 61))


@pytest.mark.exhaustive
def test_accelerate_launch_with_an_fsdp_config(run, options):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "num_processes": 2,
        "fsdp_config": {"fsdp_version": 2},
    }
    tiny.write_rows("accelerate.json", [config | {"mixed_precision": "no", "use_cpu": False}])
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=accelerate.json"]
    output = launch(
        [*launcher, f"--main_process_port={processes.free_port()}", processes.FINETUNE, *tiny.as_flags(options)]
    )
    assert "world size 2, sharded" in output
    assert_same_as_one_rank(run, options)


def test_sharding_and_precision_follow_what_accelerate_launch_sets(options, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    output = finish(2, options | {"bf16": None, "fp16": None, "max_steps": 1, "val_set_size": 0})
    assert "world size 2, sharded" in output and "compute in bfloat16" in output


@pytest.mark.parametrize(
    ("name", "value", "advice"), [("USE_DEEPSPEED", "true", "--fsdp"), ("MIXED_PRECISION", "fp8", "bf16 or fp16")]
)
def test_an_accelerate_config_that_we_cannot_follow_is_told_what_to_use(run, monkeypatch, name, value, advice):
    monkeypatch.setenv(f"ACCELERATE_{name}", value)
    assert advice in run.finetune(status=2).err


def note_shards(rank):
    step = loop.Trainer._step

    def is_matrix(parameter):
        return not parameter.requires_grad and parameter.numel() > 256  # Norms and biases are not sharded.

    def noting(self, *arguments):
        frozen = [p for layer in self.engine.policy.model.layers for p in layer.parameters() if is_matrix(p)]
        held = sum((p.to_local() if hasattr(p, "to_local") else p).nbytes for p in frozen)
        Path(f"share{rank}").write_text(str(held / sum(p.numel() * p.element_size() for p in frozen)))
        return step(self, *arguments)

    loop.Trainer._step = noting


@pytest.mark.selfcheck
@grid(
    ("family", "extra"),
    [
        ("llama", {"micro_batch_size": 2}),
        ("bloom", {}),  # Packing fails its self-check.
        ("qwen2", {"bits": 8, "lora_bias": "all", "special_tokens": "sum"}),
        ("mixtral", {"bits": 16, "gradient_checkpointing": True}),
    ],
    rest=[
        ("llama_tied", {"bits": 16, "gradient_checkpointing": True, "use_dora": True}),
        ("llama", {"qalora": True}),
        ("mixtral", {"bf16": True, "micro_batch_size": 1}),
        ("lfm2", {"gradient_checkpointing": True}),
    ],
)
def test_two_fsdp_ranks_each_hold_half_and_train_the_same(run, models, options, family, extra):
    options |= {"base_model": models(family), "fsdp": True} | extra
    finish(2, options, note_shards)
    assert all(0.5 <= float(Path(f"share{rank}").read_text()) < 0.52 for rank in range(2))
    assert_same_as_one_rank(run, options)
    assert tiny.read_json("run/run.json")["fast_path"] == tiny.read_json("alone/run.json")["fast_path"]
    run.export()


def note_gathers(rank):
    """The size of the group that each gather of weights runs in, and the rank's share of the weights."""
    note_shards(rank)
    gather = torch.distributed.all_gather_into_tensor

    def noting(output, shard, group, async_op):
        with open(f"gathers{rank}", "a") as file:
            file.write(str(group.size()))
        return gather(output, shard, group=group, async_op=async_op)

    torch.distributed.all_gather_into_tensor = noting


def leave_room_for(shards, rank):
    """As if the model only just fitted when it is divided among this many."""
    note_gathers(rank)
    Planner._least_needed = lambda self, count: self.limit * shards // count


@grid("shards", [2], rest=[4])
def test_fsdp_shards_within_a_node_that_can_hold_the_model(run, options, monkeypatch, shards):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    output = finish(4, options | {"fsdp": True}, note_gathers if shards == 2 else partial(leave_room_for, 4))
    assert ("within each node of 2" in output) == (shards == 2)
    for rank in range(4):
        assert set(Path(f"gathers{rank}").read_text()) == {str(shards)}
        assert float(Path(f"share{rank}").read_text()) == pytest.approx(1 / shards, abs=0.02)
    assert_same_as_one_rank(run, options)


@pytest.mark.report
def test_the_reports_samples_gather_the_weights_once_or_are_left_out(run, options):
    def gathers(prepare):
        Path("gathers0").write_text("")
        output = finish(2, options | {"fsdp": True, "overwrite_output_dir": True, "val_metrics": "none"}, prepare)
        return len(Path("gathers0").read_text()), output, Path("run/report.html").read_text()

    without, output, report = gathers(partial(leave_room_for, 2))
    assert "no sample answers" in output and "Held-out prompts" not in report
    with_samples, _, report = gathers(note_gathers)
    layers, passes = 2, 5  # Samples and general answers, before training and after, and the measure of drift.
    assert without < with_samples <= without + passes * layers
    run.finetune(**options | {"output_dir": "alone"})
    tables = (
        re.search("Held-out prompts.*?</table>", page, re.DOTALL)[0]
        for page in (report, Path("alone/report.html").read_text())
    )
    assert len(set(tables)) == 1


def stop_at_once_on_rank_one(rank):
    leave_room_for(2, rank)
    generate = Sampler.generate

    def stopping(self, requests, settings, *rest):
        return generate(self, requests, replace(settings, stop_ids=[*settings.stop_ids, *range(1000 * rank)]), *rest)

    Sampler.generate = stopping


@pytest.mark.report
def test_fsdp_ranks_that_would_stop_at_different_tokens_finish(options):
    options["data_path"] = tiny.write_rows("short.jsonl", tiny.short_sums(40))
    output = finish(
        2, options | {"fsdp": True, "val_metrics": "exact_match", "ddp_timeout": 30}, stop_at_once_on_rank_one
    )
    assert "exact match" in output


def run_out_of_memory_in_evaluation(failing_rank, failing_passes, rank):
    """In the middle of a held-out pass, or of an answer."""
    forward, start, passes_left = LlamaDecoderLayer.forward, Evaluator.__init__, {}

    def arming(*arguments):
        start(*arguments)
        passes_left.update(failing_passes if rank == failing_rank else {})

    def failing(self, hidden, **kwargs):
        kind = "answer" if any(frame.name == "sample" for frame in traceback.extract_stack()) else "loss"
        if self.self_attn.layer_idx == 1 and kind in passes_left:
            passes_left[kind] -= 1
            if passes_left[kind] == 0:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return forward(self, hidden, **kwargs)

    LlamaDecoderLayer.forward, Evaluator.__init__ = failing, arming


@grid(
    ("fsdp", "rank", "passes"),
    [(True, 1, {"loss": 2}), (True, 0, {"answer": 1})],
    rest=[(False, 1, {"loss": 1}), (True, 1, {"loss": 1})],
)
def test_out_of_memory_on_one_rank_in_evaluation_gives_the_same_scores(run, models, options, fsdp, rank, passes):
    if fsdp and not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP after a failed pass")
    options |= {"base_model": models("llama_tied"), "val_set_size": 10, "val_metrics": "bleu", "micro_batch_size": 2}
    options |= {"data_path": tiny.write_rows("short.jsonl", tiny.short_sums(40)), "max_steps": 1}
    output = finish(
        2, options | {"fsdp": fsdp, "ddp_timeout": 60}, partial(run_out_of_memory_in_evaluation, rank, passes)
    )
    assert ("in evaluation; repeating" if "loss" in passes else "answering fewer at a time") in output
    assert_same_as_one_rank(run, options)


def count_reductions(rank):
    reduce = torch.distributed.all_reduce

    def counting(tensor):
        with open(f"reductions{rank}", "a") as file:
            file.write("x" * (tensor.numel() > 100))
        reduce(tensor)

    torch.distributed.all_reduce = counting


def test_one_gradient_reduction_a_step(options):
    finish(2, options | {"micro_batch_size": 1}, count_reductions)
    assert Path("reductions0").read_text() == "xxxx"


@pytest.mark.exhaustive
def test_four_nodes_with_no_shared_disk_lose_one_restart_and_finish(run):
    """The flags are those of h2ogpt's report of an empty adapter."""
    base = tiny.save_model(Path("pythia").absolute(), "gpt_neox")
    flags = [
        f"--base_model={base}",
        "--data_path=data.json",
        "--prompt_type=plain",
        "--run_id=7",
        "--micro_batch_size=8",
    ]
    flags += ["--batch_size=512", "--cutoff_len=512", "--max_steps=24", "--save_steps=3"]
    folder = Path("node0/runs/pythia.data.7")
    for rank in range(4):
        tiny.write_rows(f"node{rank}/data.json", tiny.sums(60))

    for attempt in ("loses a node", "finishes"):
        with contextlib.ExitStack() as stack:
            port = processes.free_port()
            nodes = [
                stack.enter_context(Launched([*processes.node(rank, port), *flags], f"node{rank}")) for rank in range(4)
            ]
            if attempt == "loses a node":
                processes.wait_until(lambda first=nodes[0]: processes.logged_step(folder) >= 4 or first.process.poll())
                nodes.pop(2).kill()
            outputs = [node.end(success=attempt == "finishes") for node in nodes]
    assert "Resuming from" in outputs[0] and not any("loss" in output for output in outputs[1:])
    assert [line["step"] for line in tiny.metrics(folder)] == list(range(1, 25))
    assert [str(path) for path in Path().glob("node*/runs")] == ["node0/runs"]
    run.export(lora_weights=folder)


def move_to_own_node(rank):
    os.chdir(f"node{rank}")


def test_ranks_with_no_shared_disk_resume_from_the_first_ones_checkpoint(run, options):
    for rank in range(2):
        tiny.write_rows(f"node{rank}/data.json", tiny.sums(40))
    options |= {"data_path": "data.json", "save_steps": 2}
    finish(2, options, move_to_own_node)
    finish(2, options | {"output_dir": "resumed", "resume_from_checkpoint": "run/checkpoint-2"}, move_to_own_node)
    assert tiny.distance(tiny.adapter("node0/resumed"), tiny.adapter("node0/run")) == 0
    assert os.listdir("node1") == ["data.json"]


def test_idle_ranks_are_told_the_batch_size_that_fills_them(options):
    options |= {"data_path": tiny.write_rows("many.jsonl", tiny.sums(300)), "max_train_samples": None, "dry_run": True}
    output = finish(3, options | {"batch_size": 2})
    assert "1 of 3 ranks are idle" in output
    assert "ranks are" not in finish(3, options | {"batch_size": re.search(r"--batch_size (\d+)", output)[1]})


def test_ranks_that_differ_say_which_and_how(options):
    other = tiny.write_rows("other.jsonl", tiny.sums(41)[1:])
    for difference, named in (
        ({"learning_rate": 0.5}, "--learning_rate"),
        ({"data_path": other}, "the tokenized data"),
    ):
        with Ranks(2, options, by_rank={1: difference}) as ranks:
            assert f"rank 1 differs from rank 0 in {named}" in ranks.end(2, 2)


def test_bad_input_on_one_rank_ends_the_job_with_that_message(options):
    with Ranks(2, options, by_rank={1: {"data_path": "missing.jsonl"}}) as ranks:
        assert "on rank 1: there is no data file at missing.jsonl" in ranks.end(2, 2)


def prepare_slowly(rank):
    write = cache._write

    def slow(*arguments):
        with open("prepared", "a") as file:
            file.write("x")
        time.sleep(12)
        write(*arguments)

    cache._write = slow


def test_data_is_prepared_once_a_node_and_may_take_longer_than_the_timeout(options):
    finish(2, options | {"cache_dir": "cache", "ddp_timeout": 8}, prepare_slowly)
    assert Path("prepared").read_text() == "x"


def fail_in_step_three(rank):
    gradient = loop.Trainer._gradient
    loop.Trainer._gradient = lambda self, step, groups: (
        {}["broken"] if (rank, step) == (1, 3) else gradient(self, step, groups)
    )


def test_an_error_on_one_rank_ends_all_with_that_error_and_saves_the_last_step(options):
    with Ranks(2, options, fail_in_step_three) as ranks:
        assert "on rank 1: KeyError: 'broken'" in ranks.end(1, 1)
    assert Path("run/checkpoint-2").is_dir()


@grid(("frozen", "named"), [(1, "rank 1")], rest=[(0, "the first node")])
def test_a_frozen_peer_ends_the_job_within_the_timeout(options, frozen, named):
    with Ranks(2, options | {"max_steps": 10**6, "ddp_timeout": 8}) as ranks:
        ranks.reach(2)
        ranks.signal(frozen, signal.SIGSTOP)
        (other := ranks.processes[1 - frozen]).join(60)
        assert other.exitcode == 1 and f"{named} has been silent" in ranks.output()


@grid(("number", "fsdp"), [(signal.SIGINT, True)], rest=[(signal.SIGTERM, False)])
def test_a_signal_to_one_rank_saves_and_stops_all_and_one_rank_resumes(run, options, number, fsdp):
    options |= {"max_steps": 40, "learning_rate": 1e-4}
    with Ranks(2, options | {"fsdp": fsdp}) as ranks:
        ranks.reach(2)
        ranks.signal(1, number)
        assert "before the run finished" in ranks.end(128 + number, 128 + number)
    assert [path.name for path in Path("run").glob("checkpoint-*")] == [f"checkpoint-{processes.logged_step()}"]
    assert "has not finished" in run.export(status=2).err
    assert "Resuming" in run.finetune(**options).err
    assert_same_as_one_rank(run, options)


def never_finish_step_three(rank):
    watchdog.GRACE_SECONDS, gradient = 1, loop.Trainer._gradient

    def endless(self, step, groups):
        if (rank, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)
        return gradient(self, step, groups)

    loop.Trainer._gradient = endless


def test_a_step_that_outlasts_the_grace_period_is_abandoned(options):
    with Ranks(2, options, never_finish_step_three) as ranks:
        assert "Step 2 is saved" in ranks.end(143, 143)
    assert json.loads(Path("run/checkpoint-2/state.json").read_text())["step"] == 2


def run_out_of_memory_once(rank):
    """On rank 1, in the middle of a backward pass of step 2."""
    step, backward, calls = loop.Trainer._step, Projections.input_gradient, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise torch.OutOfMemoryError
        return backward(*arguments)

    def stepping(self, number):
        Projections.input_gradient = failing if (rank, number) == (1, 2) else backward
        return step(self, number)

    loop.Trainer._step = stepping


@pytest.mark.parametrize("fsdp", [False, True])
def test_out_of_memory_on_one_rank_repeats_the_step_with_the_same_result(run, options, fsdp):
    if fsdp and not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP after a failed pass")
    assert "out of memory in step 2" in finish(
        2, options | {"fsdp": fsdp, "micro_batch_size": 2}, run_out_of_memory_once
    )
    assert_same_as_one_rank(run, options)
