"""What "verified" must not be said of, and what a failure must be blamed on."""

import hashlib
import shutil
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
from grids import grid
from safetensors.torch import load_file, save_file


def zero_most_rows(base):
    """But for the first, which are all that a quick fingerprint reads."""
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][8:] = 0
    save_file(tensors, base / "model.safetensors", {"format": "pt"})


def as_of_the_first_release(path="run/run.json"):
    record = tiny.read_json(path)
    tiny.write_rows(
        path, [{key: value for key, value in record.items() if key not in ("base_checksum", "base_config")}]
    )


@pytest.fixture
def base():
    """Its outputs are so flat that damage stays below the ceiling on KL."""
    return tiny.save_model("base", initializer_range=0.02)


def test_a_damaged_base_is_refused_by_export_and_resume_and_named_by_generation(run, base):
    run.finetune(base_model=base)
    zero_most_rows(base)
    for adapter in ("run", "run/checkpoint-3"):
        assert "differs in the base model's weights" in run.export(lora_weights=adapter, status=2).err
    assert (
        "base model's weights" in run.finetune(base_model=base, resume_from_checkpoint="run", max_steps=5, status=2).err
    )
    assert "base model's weights" in run.generate(lora_weights="run", prompt="Hi", max_new_tokens=1).err
    assert tiny.read_json("run/run.json")["status"] == "finished" and not Path("export").exists()


@grid(("compute", "dtype"), [({"bf16": True}, "bfloat16")], rest=product([{}, {"bf16": True}], ["float32", "bfloat16"]))
def test_an_older_runs_check_passes_its_base_and_fails_a_damaged_one(run, base, compute, dtype):
    run.finetune(base_model=base, learning_rate=1e-4, **compute)
    as_of_the_first_release()
    run.export(dtype=dtype, output_dir="intact")
    zero_most_rows(base)
    assert "not the trained one" in run.export(dtype=dtype, status=1).err


def test_a_changed_config_is_refused_by_its_key_and_new_shards_are_not(run, base):
    run.finetune(base_model=base)
    sharded = Path(shutil.copytree(base, "sharded", ignore=shutil.ignore_patterns("*.safetensors")))
    tiny.stock_model(base).save_pretrained(sharded, max_shard_size="100KB")
    run.export(base_model=sharded, output_dir="from_shards")
    tiny.edit_json(base / "config.json", rms_norm_eps=0.5)
    assert "rms_norm_eps" in run.export(status=2).err
    assert "rms_norm_eps" in run.finetune(base_model=base, resume_from_checkpoint="run", max_steps=5, status=2).err


def test_an_update_that_the_bases_type_rounds_away_is_blamed_on_that(run):
    base = tiny.save_model("base", dtype=torch.bfloat16)
    run.finetune(base_model=base, bits=16, learning_rate=1e-4, max_steps=1, **tiny.FLOAT32)
    error = run.export(status=1).err
    assert "bfloat16 rounds" in error and "--dtype float32" in error and "unchanged" not in error
    run.export(dtype="float32")


def test_a_change_that_no_identity_shows_cannot_raise_its_own_limit(run, base):
    run.finetune(base_model=base)
    tiny.edit_json(base / "config.json", is_causal=False)
    assert "is_causal" in run.export(status=2).err
    tiny.edit_json("run/run.json", base_config={})
    for merge_into in ("trained", "original"):
        assert "not the trained one" in run.export(merge_into=merge_into, status=1).err


def test_a_weakened_adapter_cannot_raise_its_own_limit_by_what_rounding_does_to_a_mixture(run):
    base = tiny.save_model("base", "mixtral")
    data = tiny.write_rows("sums.jsonl", tiny.sums(40))
    run.finetune(base_model=base, data_path=data, batch_size=4, learning_rate=1e-3, bf16=True)
    run.export(dtype="bfloat16", output_dir="intact")
    weakened = {key: tensor * 0.8 if "lora_B" in key else tensor for key, tensor in tiny.adapter().items()}
    save_file(weakened, "run/adapter_model.safetensors")
    Path("run/checksums.json").unlink()
    assert "are unchanged" in run.export(dtype="bfloat16", status=1).err


@pytest.mark.parametrize("folder", ["run", "run/checkpoint-3"])
def test_a_damaged_adapter_is_refused_by_every_script(run, folder):
    run.finetune()
    tiny.zero_the_end(f"{folder}/adapter_model.safetensors")
    message = "has changed since it was saved"
    assert message in run.export(lora_weights=folder, status=2).err
    assert message in run.generate(lora_weights=folder, prompt="Hi", status=2).err
    assert message in run.finetune(lora_weights=folder, output_dir="further", status=2).err


def test_a_run_that_is_trained_further_has_the_checksum_of_its_new_adapter(run):
    run.finetune()
    run.finetune(resume_from_checkpoint="run", max_steps=5)
    sha256 = hashlib.sha256(Path("run/adapter_model.safetensors").read_bytes()).hexdigest()
    assert tiny.read_json("run/checksums.json") == {"adapter_model.safetensors": sha256}


def test_a_base_that_stores_its_tied_head_too_is_the_same_base(run, models):
    run.finetune(base_model=models("llama_tied"))
    twice = Path(shutil.copytree(models("llama_tied"), "twice"))
    tensors = load_file(twice / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, twice / "model.safetensors")
    run.export(base_model=twice)
