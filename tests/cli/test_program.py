"""`main(argv)` inside a caller's own program."""

import csv
import logging
import os
import platform
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

from nibbletune.cli import libraries
from nibbletune.distributed import watchdog
from nibbletune.train import loop


def settings_of_the_process():
    return {
        "environment": dict(os.environ),
        "logging": logging.root.manager.disable,
        "warnings": list(warnings.filters),
        "signals": [signal.getsignal(number) for number in watchdog.SIGNALS],
        "stdout": sys.stdout.errors,
        "random": torch.get_rng_state().tolist(),
        "products": torch.get_float32_matmul_precision(),
        "csv": csv.field_size_limit(),
        "threads": [thread for thread in threading.enumerate() if "watch" in thread.name],
    }


@pytest.mark.selfcheck
@pytest.mark.report
def test_main_leaves_its_caller_as_it_found_it(run, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    Path("data.csv").write_text("question,answer\nWhat is it?,It is so.\n")
    before = settings_of_the_process()
    for call in (
        lambda: run.finetune(data_path="data.csv", use_auth_token="hf_secret"),
        lambda: run.finetune(status=2),
        run.export,
        lambda: run.generate(lora_weights="run", prompt="Hi", max_new_tokens=2),
    ):
        call()
        assert settings_of_the_process() == before


def test_ctrl_c_in_a_long_step_saves_the_last_one_and_returns(run, monkeypatch):
    gradient = loop.Trainer._gradient

    def endless(self, step, groups):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
            time.sleep(100)
        return gradient(self, step, groups)

    with monkeypatch.context() as patch:
        patch.setattr(watchdog, "GRACE_SECONDS", 0)
        patch.setattr(os, "_exit", None)
        patch.setattr(loop.Trainer, "_gradient", endless)
        assert "Step 2 is saved" in run.finetune(status=130).err
    assert "Resuming from run/checkpoint-2" in run.finetune().err


@pytest.mark.parametrize(
    ("kernel", "own", "expected"),
    [
        ("6.8.0-generic", None, "expandable_segments:True"),
        ("5.15.167.4-microsoft-standard-WSL2", None, None),
        ("6.8.0", "x", None),
    ],
)
def test_expandable_segments_are_left_off_under_wsl_and_beside_a_users_setting(monkeypatch, kernel, own, expected):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": own} if own else {})
    with libraries.prepared(verbose=True):
        assert os.environ.get("PYTORCH_ALLOC_CONF") == expected
