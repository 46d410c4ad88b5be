"""A card that torch cannot use stops the run, and says what to install."""

import os
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from nibbletune.distributed import world


@pytest.fixture
def nvidia_smi(monkeypatch):
    """nvidia_smi(line) is a driver that lists this card, beside a torch that sees none."""

    def install(line):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0+cpu"))

    return install


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        ("NVIDIA A100-SXM4-80GB, 8.0, 535.183.01", "pip install torch==2.13.0+cu126"),
        ("NVIDIA GeForce RTX 4090, 8.9, 580.65.06", "pip install torch==2.13.0+cu130"),
        ("Tesla V100-SXM2-16GB, 7.0, 580.65.06", "pip install torch==2.13.0+cu126"),
        ("NVIDIA GeForce RTX 5090, 12.0, 570.86.10", "driver, of version 580"),
        ("Tesla T4, 7.5, 515.65.01", "driver, of version 525"),
    ],
)
def test_a_card_that_torch_cannot_reach_stops_the_run(run, nvidia_smi, monkeypatch, card, advice):
    nvidia_smi(card)
    for error in (run.finetune(status=2).err, run.generate(base_model=run.model, prompt="Hi", status=2).err):
        assert card.partition(",")[0] in error and advice in error
    assert not Path("run").exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "on cpu" in run.finetune("--dry_run").out


def test_torchs_own_word_on_an_old_driver_is_shown(run, nvidia_smi, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    nvidia_smi("")
    monkeypatch.setattr(torch.cuda, "init", init)
    assert "too old (found version 12020)" in run.finetune(status=2).err


def test_an_old_card_beside_the_one_in_use_is_no_obstacle(run, pretend):
    pretend(count=2)
    with mock.patch.object(torch.cuda, "get_device_capability", lambda index: (6, 1) if index else (8, 9)):
        assert "on cuda:0" in run.finetune("--dry_run").out
        assert "no kernels for GPU 1" in run.finetune("--dry_run", split_layers=True, status=2).err


def test_a_v100_is_told_the_wheel_that_has_its_kernels(run, pretend):
    pretend(capability=70)
    error = run.finetune(status=2).err
    assert "compute capability 7.0" in error and "+cu126" in error


@pytest.mark.parametrize(
    ("card", "driver", "preset", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "535.104.05", {}, ["1", "1"]),
        ("NVIDIA GeForce RTX 4090", "535.104.05", {"NCCL_IB_DISABLE": "0"}, ["1", "0"]),
        ("NVIDIA GeForce RTX 4090", "580.65.06", {}, [None, None]),  # It tells NCCL the truth.
        ("NVIDIA H100", "535.104.05", {}, [None, None]),
    ],
)
def test_nccl_is_told_of_cards_with_no_peer_to_peer(
    run, nvidia_smi, pretend, monkeypatch, card, driver, preset, expected
):
    def note_variables(*arguments, **named):
        seen.extend(os.environ.get(name) for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"))
        raise RuntimeError("no other rank")

    seen = []
    nvidia_smi("")
    Path("nvidia-smi").write_text(
        f'#!/bin/sh\ncase $1 in *driver*) echo {driver};; *) echo "2, {card}\n2, {card}";; esac'
    )
    for name, value in ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"} | preset).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(world.dist, "rendezvous", note_variables)
    pretend(count=2)
    assert ("no peer-to-peer" in run.finetune(status=1).err) == ("1" in expected)
    assert seen == expected


def test_gemma_3_trains_and_answers_on_a_card_without_bfloat16(run, pretend):
    base = tiny.save_model("base", "gemma3", dtype=torch.bfloat16)
    weights = load_file(base / "model.safetensors")
    weights["model.layers.0.post_feedforward_layernorm.weight"][:4] = 2e5  # The real ones reach 800,000 this way.
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    run.finetune(base_model=base, output_dir="on_cpu", max_steps=1)
    expected = run.generate(base_model=base, prompt="Hi", max_new_tokens=3).out

    pretend(capability=75)
    assert "compute in float32" in run.finetune(base_model=base, max_steps=1).err
    assert tiny.metrics()[0]["loss"] == pytest.approx(tiny.metrics("on_cpu")[0]["loss"], rel=1e-4)
    assert run.generate(base_model=base, prompt="Hi", max_new_tokens=3).out == expected
    assert "known to overflow" in run.finetune(base_model=base, output_dir="half", fp16=True, status=1).err
