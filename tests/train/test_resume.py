"""Nothing loses a run: kills, damaged checkpoints, a full disk, a second job."""

import hashlib
import os
import random
import resource
import shutil
import signal
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import processes
import pytest
import tiny
from grids import grid
from processes import Ranks, finish

from nibbletune.distributed import watchdog
from nibbletune.runs import checkpoints
from nibbletune.train import loop, schedule

KILLS = int(os.environ.get("KILLS", "2"))  # For each optimizer: half at a random moment, and half in a save.


def steps_saved(folder="run"):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def without_speed(lines):
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def die_in_the_save_of(step, rank):
    """With the adapter written, and the optimizer's state half written."""
    save_file = checkpoints.save_file

    def dying(tensors, path):
        save_file(tensors, path)
        if path.parent.name == f".checkpoint-{step}.partial":
            os.truncate(path, path.stat().st_size // 2)
            signal.raise_signal(signal.SIGKILL)

    checkpoints.save_file = dying


@grid("optim", ["adamw", "adamw_8bit", "paged_adamw_32bit"], rest=["paged_adamw_8bit"])
def test_after_kills_the_adapter_is_bit_identical(run, optim):
    options = {"base_model": run.model, "data_path": run.data, "output_dir": "run", "optim": optim, "lora_r": 32}
    options |= {
        "lora_dropout": 0.1,
        "batch_size": 6,
        "max_steps": 5 * KILLS + 4,
        "save_steps": 1,
        "save_total_limit": 2,
    }
    options |= {"val_set_size": 2, "eval_steps": 5, "fp16": optim == "paged_adamw_32bit"}
    finish(1, options | {"output_dir": "whole"})
    chance = random.Random(optim)
    for _ in range(KILLS // 2):
        with Ranks(1, options) as job:
            job.reach(processes.logged_step() + 2)
            time.sleep(chance.uniform(0, 0.05))
            job.signal(0, signal.SIGKILL)
            job.end(-signal.SIGKILL)
        step = processes.logged_step() + 2
        with Ranks(1, options, partial(die_in_the_save_of, step)) as job:
            job.end(-signal.SIGKILL)
        assert Path(f"run/.checkpoint-{step}.partial").is_dir() and steps_saved()[-1] == step - 1
    finish(1, options)
    assert Path("run/adapter_model.safetensors").read_bytes() == Path("whole/adapter_model.safetensors").read_bytes()
    assert without_speed(tiny.metrics("run", "step")) == without_speed(tiny.metrics("whole", "step"))
    assert not list(Path("run").glob(".*"))


def spoil_the_end(path):
    path.write_bytes(path.read_bytes()[:-3] + b"\1\1\1")


@grid(
    ("name", "damage"),
    [("optimizer.safetensors", spoil_the_end), ("checksums.json", spoil_the_end), ("state.json", Path.unlink)],
    rest=product(
        ["optimizer.safetensors", "state.json", "checksums.json", "adapter_model.safetensors"],
        [Path.unlink, spoil_the_end],
    ),
)
def test_a_damaged_checkpoint_is_skipped_with_a_notice(run, interrupted, name, damage):
    interrupted(save_steps=2)
    shutil.copytree("run", "copy")
    damage(Path("run/checkpoint-4", name))
    assert "no whole checkpoint" in run.finetune(max_steps=6, resume_from_checkpoint="run/checkpoint-4", status=2).err
    outcome = run.finetune(max_steps=6)
    assert "skipping the damaged run/checkpoint-4" in outcome.err and "Resuming from run/checkpoint-2" in outcome.err
    run.finetune(max_steps=6, output_dir="copy")
    assert tiny.distance(tiny.adapter(), tiny.adapter("copy")) == 0
    assert [line["step"] for line in tiny.metrics()] == [1, 2, 3, 4, 5, 6]


def test_changes_are_refused_by_name_unless_harmless(run, interrupted):
    interrupted(max_memory="1GiB", gradient_checkpointing=True)
    changes = {
        "--learning_rate (0.01 against 0.5)": {"learning_rate": 0.5},
        "the tokenized data": {"data_path": tiny.write_rows("other.jsonl", tiny.sums(39))},
        "the base model's weights": {"base_model": tiny.save_model("other", seed=1)},
        "the compute type": {"fp16": True},
        "past --max_steps": {"max_steps": 2},
    }
    for named, change in changes.items():
        assert named in run.finetune(status=2, **{"max_steps": 6} | change).err
    moved = {"data_path": shutil.copy(run.data, "moved.jsonl"), "base_model": shutil.copytree(run.model, "moved")}
    run.finetune(max_steps=8, logging_steps=4, **moved)
    assert [line["step"] for line in tiny.metrics()] == [1, 2, 3, 4, 8]
    assert tiny.read_json("run/run.json")["plan"]["checkpointed_layers"] == 2


@pytest.mark.selfcheck
def test_a_named_checkpoint_resumes_into_another_folder_or_extends_a_finished_run(run):
    run.finetune(save_steps=1, lora_dropout=0.2)
    run.finetune(lora_dropout=0.2, resume_from_checkpoint="run/checkpoint-1", output_dir="other")
    assert tiny.distance(tiny.adapter("other"), tiny.adapter()) == 0
    run.finetune(resume_from_checkpoint="run", lora_dropout=0.2, max_steps=5)
    assert [line["step"] for line in tiny.metrics()] == [1, 2, 3, 4, 5]


@pytest.mark.report
def test_a_run_that_has_logged_nothing_resumes_at_its_last_step(run, interrupted):
    interrupted(logging_steps=100)
    assert tiny.read_json("run/checkpoint-4/state.json")["history"] == []
    assert "4 steps" in run.finetune(max_steps=4, logging_steps=100).out
    assert tiny.distance(tiny.adapter(), tiny.adapter("run/checkpoint-4")) == 0


def test_by_default_saves_come_by_the_clock_and_two_are_kept(run, monkeypatch):
    monkeypatch.setattr(schedule, "SECONDS_BETWEEN_SAVES", 0)
    run.finetune(max_steps=5)
    assert steps_saved() == [4, 5]


def test_the_best_checkpoint_is_kept_and_becomes_the_result_and_patience_ends_the_run(run):
    held_out = tiny.write_rows("held.jsonl", [{"question": "What is it?", "answer": "It is the quick brown fox."}])
    options = {"valid_path": held_out, "val_set_size": None, "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
    outcome = run.finetune("--load_best_model_at_end", max_steps=40, early_stopping_patience=3, **options)
    best, results = (
        min(tiny.metrics("run", "eval_loss")[1:], key=lambda line: line["eval_loss"]),
        tiny.read_json("run/run.json")["results"],
    )
    assert steps_saved() == [best["step"], best["step"] + 3] == [results["best_step"], results["steps"]]
    assert results["eval_loss"] == best["eval_loss"] and "stopping early" in outcome.err
    assert tiny.distance(tiny.adapter(), tiny.adapter(f"run/checkpoint-{best['step']}")) == 0
    run.export()


def test_two_jobs_cannot_write_one_folder(run):
    with Ranks(1, {"base_model": run.model, "data_path": run.data, "output_dir": "run", "max_steps": 10**6}) as job:
        job.reach(1)
        assert "another job is writing" in run.finetune("--overwrite_output_dir", status=2).err
        job.reach(processes.logged_step() + 1)


def fill_the_disk_at_step_three(rank):
    """A file-size limit makes the kernel refuse real writes, half-way through a checkpoint."""
    step = loop.Trainer._step

    def limited(self, number):
        if number == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        return step(self, number)

    loop.Trainer._step = limited


def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays_good(run):
    options = {
        "base_model": run.model,
        "data_path": run.data,
        "output_dir": "run",
        "max_steps": 4,
        "save_steps": 1,
        "save_total_limit": 1,
    }
    with Ranks(1, options, fill_the_disk_at_step_three) as job:
        output = job.end(1)
    assert "the disk is full" in output and "Traceback" not in output
    assert steps_saved() == [2] and not list(Path("run").glob(".*"))
    assert "Resuming from run/checkpoint-2" in finish(1, options)


def test_a_launchers_restart_resumes_even_with_overwrite(run, interrupted, monkeypatch):
    interrupted(overwrite_output_dir=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming from run/checkpoint-4" in run.finetune(max_steps=6, overwrite_output_dir=True).err


def test_another_runs_checkpoint_does_not_overwrite_a_finished_run(run):
    run.finetune(save_steps=0)
    assert steps_saved() == []
    run.finetune(output_dir="other", save_steps=1)
    assert "holds a finished run" in run.finetune(resume_from_checkpoint="other/checkpoint-1", status=2).err


def get_stuck_in_native_code(rank):
    watchdog.GRACE_SECONDS, gradient = 0, loop.Trainer._gradient

    def stuck(self, step, groups):
        while step == 3:
            Path("stuck").touch()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
        return gradient(self, step, groups)

    loop.Trainer._gradient = stuck


@pytest.mark.skipif(sys.gettrace() is not None, reason="under a tracer, a pending signal can stall the other threads")
def test_a_second_ctrl_c_ends_a_step_that_python_cannot_interrupt(run):
    with Ranks(
        1, {"base_model": run.model, "data_path": run.data, "output_dir": "run"}, get_stuck_in_native_code
    ) as job:
        processes.wait_until(Path("stuck").exists)
        time.sleep(0.5)
        job.signal(0, signal.SIGINT)
        processes.wait_until(Path("run/checkpoint-2").exists)
        time.sleep(1)
        assert job.running()
        job.signal(0, signal.SIGINT)
        assert "Step 2 is saved" in job.end(130)
