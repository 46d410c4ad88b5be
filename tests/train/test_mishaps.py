"""A run survives what happens to its folder, its cache and its terminal, and no slip replaces a finished one."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny
from grids import grid
from processes import Ranks

from nibbletune.train import loop
from nibbletune.train.schedule import LearningRateSchedule


def truncate(path):
    Path(path).write_bytes(Path(path).read_bytes()[:40])


def drop_status(path):
    tiny.write_rows(path, [{key: value for key, value in tiny.read_json(path).items() if key != "status"}])


def test_a_finished_adapter_is_not_replaced_by_a_resume_that_cannot_go_on_from_it(run):
    run.finetune(max_steps=4, save_steps=2)
    finished = Path("run/adapter_model.safetensors").read_bytes()
    assert "this shorter run" in run.finetune(resume_from_checkpoint="run/checkpoint-2", max_steps=3, status=2).err
    for step in (2, 4):
        truncate(f"run/checkpoint-{step}/optimizer.safetensors")
    assert "no whole checkpoint" in run.finetune(resume_from_checkpoint="run", max_steps=10, lora_r=4, status=2).err
    tiny.edit_json("run/run.json", status="unfinished")  # As after a kill while it was being trained further.
    assert "holds a finished adapter" in run.finetune(status=2).err
    assert Path("run/adapter_model.safetensors").read_bytes() == finished


@pytest.mark.parametrize("inside", ["", "/checkpoint-3"])
def test_a_resumed_run_goes_on_in_its_own_folder(run, inside):
    for run_id in (0, 1):
        run.finetune(output_dir=None, run_id=run_id, seed=run_id)
    run.finetune(output_dir=None, seed=1, resume_from_checkpoint=f"runs/llama.sums.1{inside}", max_steps=5)
    assert [tiny.read_json(f"runs/llama.sums.{run_id}/run.json")["results"]["steps"] for run_id in (0, 1)] == [3, 5]


def hang_up_in_step_two(is_ignored, rank):
    gradient, (terminal, own_end) = loop.Trainer._gradient, os.openpty()
    os.dup2(own_end, 1), os.dup2(own_end, 2)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
    signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)

    def hung_up(self, step, groups):
        if step == 2:
            os.close(terminal)
            signal.raise_signal(signal.SIGHUP)
        return gradient(self, step, groups)

    loop.Trainer._gradient = hung_up


@pytest.mark.parametrize(("nohup", "status", "saved"), [(False, 129, 2), (True, 0, 4)])
def test_a_dropped_connection_saves_the_run_or_under_nohup_lets_it_finish(run, nohup, status, saved):
    options = {"base_model": run.model, "data_path": run.data, "output_dir": "run", "max_steps": 4}
    with Ranks(1, options, partial(hang_up_in_step_two, nohup)) as job:
        job.end(status)
    assert Path(f"run/checkpoint-{saved}").is_dir()


def break_stream(descriptor, how, rank):
    if how == "full":
        os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)
    else:  # As Python starts with it closed.
        os.close(descriptor)
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], None)


@grid(
    ("how", "descriptor", "dry_run", "status"),
    [("full", 1, False, 0), ("closed", 2, False, 0), ("closed", 1, True, 1)],
    rest=[("closed", 1, False, 0), ("full", 2, False, 0), ("full", 1, True, 1)],
)
def test_a_full_or_closed_stream_costs_no_run(run, how, descriptor, dry_run, status):
    options = {"base_model": run.model, "data_path": run.data, "output_dir": "run", "max_steps": 2, "dry_run": dry_run}
    with Ranks(1, options, partial(break_stream, descriptor, how)) as job:
        output = job.end(status)
    assert "Traceback" not in output and ("cannot write to standard output" in output) == (descriptor == 1)
    assert dry_run or tiny.read_json("run/run.json")["status"] == "finished"


@pytest.mark.parametrize(
    ("mishap", "home"), [(partial(os.rename, "run", "moved"), "moved"), (partial(shutil.rmtree, "run"), "run")]
)
def test_a_run_whose_folder_is_renamed_or_deleted_finishes_whole(run, in_step, mishap, home):
    options = {"max_steps": 4, "save_steps": 1, "val_set_size": 2}
    run.finetune(output_dir="whole", **options)
    in_step(3, mishap)
    assert (
        f"adapter        {Path(home).resolve() if home == 'moved' else home}"
        in run.finetune(report_to="tensorboard", **options).out
    )
    assert tiny.distance(tiny.adapter(home), tiny.adapter("whole")) == 0 and not list(Path(home).glob(".*"))
    assert [line["step"] for line in tiny.metrics(home)] == [1, 2, 3, 4] and Path("run").exists() == (home == "run")
    run.export(lora_weights=home)


@grid("damage", [truncate, drop_status], rest=[os.unlink, lambda path: Path(path).write_text("{}")])
def test_a_damaged_record_is_taken_from_a_checkpoint(run, interrupted, damage):
    interrupted()
    damage("run/run.json")
    outcome = run.finetune(max_steps=6)
    assert "Resuming from run/checkpoint-4" in outcome.err and "written anew" in outcome.err
    damage("run/run.json")
    assert "holds a finished run" in run.finetune(status=2).err
    assert "A checkpoint's copy is used" in run.export().err
    run.finetune("--overwrite_output_dir")


@pytest.mark.parametrize("damage", [truncate, drop_status])
def test_a_damaged_record_with_no_copy_is_named_and_can_be_overwritten(run, damage):
    run.finetune(save_steps=0)
    damage("run/run.json")
    assert "run/run.json is damaged" in run.export(status=2).err
    assert "holds a finished run" in run.finetune(status=2).err
    run.finetune("--overwrite_output_dir")


@grid("name", ["ids", "stats.json"], rest=["marks", "index"])
def test_a_damaged_token_cache_is_made_again(run, interrupted, name):
    run.finetune(output_dir="whole", max_steps=6)
    interrupted(cache_dir="cache")
    (path,) = Path("cache").glob(f"*/*/{name}")
    path.write_bytes(b"{}" if name == "stats.json" else bytes(40) + path.read_bytes()[40:])
    assert "tokenized again" in run.finetune(max_steps=6, cache_dir="cache").err
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) == 0


def test_a_bases_truncated_file_is_named(run):
    truncate(Path(shutil.copytree(run.model, "base"), "generation_config.json"))
    assert "generation_config.json" in run.finetune(base_model="base", status=2).err


def test_a_dump_never_overwrites_the_data(run):
    Path("link").symlink_to(data := shutil.copy(run.data, "data.jsonl"))
    assert "would overwrite" in run.finetune("--dry_run", data_path=data, dump_examples="link", status=2).err
    assert Path(data).read_bytes() == run.data.read_bytes()
    like_a_dump = tiny.write_rows("both.jsonl", [{"input_ids": [1], "question": "q", "answer": "a"}])
    assert "would overwrite" in run.finetune(data_path=like_a_dump, dump_examples=like_a_dump, status=2).err


def test_a_ruinous_learning_rate_is_refused_and_a_collapse_ends_the_run(run, monkeypatch):
    assert "minus sign" in run.finetune("--dry_run", learning_rate="2e4", status=2).err
    assert "likely to ruin" in run.finetune("--dry_run", learning_rate=0.1).err
    monkeypatch.setattr(LearningRateSchedule, "__call__", lambda self, step: 2e4)
    error = run.finetune(max_steps=9, status=1).err
    assert "a loss but no gradient" in error and "diverged" in error and not Path("run/adapter_config.json").exists()


def test_a_checkpoint_does_not_grow_with_the_run_and_a_resume_keeps_the_curves(run):
    run.finetune(max_steps=30, save_steps=2, val_set_size=2, eval_steps=0)
    early, late = (Path(f"run/checkpoint-{step}/state.json").stat().st_size for step in (2, 28))
    assert late < early + 50
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    Path("run/metrics.jsonl").write_text("\n".join(lines)[:-9])
    options = {"max_steps": 30, "val_set_size": 2, "eval_steps": 0}
    run.finetune(resume_from_checkpoint="run/checkpoint-28", output_dir="other", **options)
    assert tiny.metrics("other", "step")[:29] == list(map(json.loads, lines[:29]))
    alone = shutil.copytree("run/checkpoint-28", "alone")
    assert "curves begin" in run.finetune(resume_from_checkpoint=alone, output_dir="third", **options).err


def test_a_command_that_names_a_checkpoint_goes_on_from_where_it_got(run, in_step):
    run.finetune(save_steps=1)
    options = {"resume_from_checkpoint": "run/checkpoint-3", "output_dir": None, "max_steps": 9, "save_total_limit": 1}
    in_step(7, lambda: signal.raise_signal(signal.SIGTERM))
    run.finetune(status=143, **options)
    assert "this shorter run" in run.finetune(status=2, max_steps=2).err
    assert "Resuming from run/checkpoint-7" in run.finetune(**options).err


def test_a_profilers_flood_of_signals_does_not_disturb_a_run(run, in_step, monkeypatch):
    def flood():
        for _ in range(5000):
            signal.raise_signal(signal.SIGPROF)

    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    earlier_handler = signal.signal(signal.SIGPROF, lambda number, frame: None)
    in_step(2, flood)
    try:
        run.finetune()
    finally:
        signal.signal(signal.SIGPROF, earlier_handler)
    assert not complaints


def test_going_back_to_an_earlier_checkpoint_loses_no_metrics(run, in_step):
    run.finetune(max_steps=6, save_steps=2)
    in_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    run.finetune(max_steps=6, resume_from_checkpoint="run/checkpoint-2", status=143)
    run.finetune(max_steps=6)
    assert [line["step"] for line in tiny.metrics()] == [1, 2, 3, 4, 5, 6]


def test_a_run_finishes_without_its_best_checkpoint(run, in_step):
    held_out = tiny.write_rows("held.jsonl", [{"question": "What is it?", "answer": "It is the quick brown fox."}])
    in_step(20, lambda: shutil.rmtree("run"))
    outcome = run.finetune(
        "--load_best_model_at_end", max_steps=20, valid_path=held_out, val_set_size=None, eval_steps=2
    )
    assert "is lost" in outcome.err and tiny.distance(tiny.adapter(), tiny.adapter("run/checkpoint-20")) == 0
