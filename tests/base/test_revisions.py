"""A hub base stays at the commit that a run began with."""

from pathlib import Path

import hub as stand_in
import pytest
import tiny

BASE = {"base_model": "some/model", "cache_dir": "cache"}


@pytest.fixture
def hub():
    with stand_in.serving() as served:
        yield served


@pytest.mark.parametrize("offline", [False, True])
def test_resume_export_and_generation_keep_the_commit_after_main_moves(run, hub, offline):
    first = hub.push(run.model)
    run.finetune(**BASE)
    answer = run.generate(lora_weights="run", prompt="Hi", max_new_tokens=5, cache_dir="cache").out
    hub.push(tiny.save_model("newer", seed=1))
    run.finetune("--dry_run", output_dir="other", **BASE)  # The cache learns where main is now, and gets no weights.

    hub.requests.clear()
    options = {"cache_dir": "cache", "local_files_only": offline}
    assert run.generate(lora_weights="run", prompt="Hi", max_new_tokens=5, **options).out == answer
    run.finetune(base_model="some/model", resume_from_checkpoint="run", max_steps=4, **options)
    run.export(**options)
    assert tiny.kl(tiny.stock_model(run.model, 4, "run"), tiny.stock_model("export")) < 1e-8
    assert tiny.read_json("run/adapter_config.json")["revision"] == first
    if offline:
        assert not hub.requests
        assert f"--revision {first}" in run.finetune("--local_files_only", output_dir="other", status=2, **BASE).err


def test_a_revision_can_be_named(run, hub):
    first = hub.push(run.model)
    hub.push(tiny.save_model("newer", seed=1))
    run.finetune(revision=first, **BASE)
    assert "has no effect" in run.finetune(revision=first, output_dir="local").err
    assert tiny.distance(tiny.adapter(), tiny.adapter("local")) == 0
    assert "not have the weights" in run.export(revision="main", cache_dir="cache", status=2).err
    assert "has no revision nothing" in run.export(revision="nothing", cache_dir="cache", status=2).err
    assert not Path("export").exists()

    options = {"revision": "main", "output_dir": "branch"} | BASE
    run.finetune(**options)
    hub.push(run.model)
    run.finetune(resume_from_checkpoint="branch", max_steps=4, **options)


def test_local_files_only_does_not_ask_the_hub_for_a_data_set(run, hub):
    run.finetune("--local_files_only", data_path="some/rows", cache_dir="cache", status=2)
    assert not hub.requests
    run.finetune(data_path="some/rows", cache_dir="cache", status=2)
    assert hub.requests
