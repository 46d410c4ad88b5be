"""Loaded policies, random groups for them, and a real first step beside stock PEFT's."""

from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import FLOAT32

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.engine.policy import Policy
from nibbletune.formats.precision import Precision
from nibbletune.kernels.fast_path import MAY_BE_IDLE
from nibbletune.model import adapter_files, adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter

CPU = torch.device("cpu")
PACKED = {"packing", "shared prefixes", "tiled loss", "fused LoRA", "trimmed last layer"}
EVERYTHING = PACKED | {"fused MLP", "fused norms", "fused rotary"}


def random_sequences(count, prefix=0, seed=0):
    chance = np.random.default_rng(seed)
    start = chance.integers(3, 300, prefix)
    rows = [np.concatenate([start, chance.integers(3, 300, chance.integers(5, 40))]) for _ in range(count)]
    return [TokenSequence(ids.astype(np.int32), np.arange(len(ids)) >= prefix) for ids in rows]


def random_groups(count, prefix=0):
    return [Group(sequence) for sequence in random_sequences(count, prefix)]


def policy_for(base, bits=4, dtype=torch.float32, **settings):
    """With an adapter that PEFT made, in `start`, and the whole fast path on."""
    tiny.stock_adapter(base, "start", **settings)
    saved = SavedAdapter("start", HubOptions())
    model = saved.attach_to(
        saved.open_base(None), Precision(dtype, bits, quantizes_experts=True), settings.get("lora_dropout", 0.0)
    )
    model.load([CPU])
    adapter_files.assign(model.module, saved.tensors)
    policy = Policy(model, CPU)
    policy.fast_path.use(policy.fast_path.candidates())
    return policy


def base_policy(base, device="cpu", dtype=torch.float32):

    source = ModelSource(Repository(str(base), HubOptions()))
    model = AdaptedModel(FrozenWeights(source, Precision(dtype, 4, quantizes_experts=True)))
    model.load([torch.device(device)])
    return Policy(model, torch.device(device))


def first_gradient(step=1):
    """After one step, Adam's first moment is a tenth of the gradient: that shows what the real loop computed."""
    moments = load_file(f"run/checkpoint-{step}/optimizer.safetensors")
    return {key.split("/")[0]: 10 * value for key, value in moments.items() if key.endswith("/exp_avg")}


def compare_first_step(
    run, base, bits, data=None, adapter_settings=None, tolerance=1e-4, device=nullcontext, **options
):
    tiny.stock_adapter(base, "start", **adapter_settings or {})
    options = FLOAT32 | options | {"base_model": base, "bits": bits, "lora_weights": "start", "max_train_samples": 12}
    examples, _ = run.examples(data or run.data, **options)
    with device():
        outcome = run.finetune(data_path=data or run.data, max_steps=1, batch_size=12, max_grad_norm=0, **options)

    reference = tiny.stock_model(base, bits, "start")
    expected = tiny.stock_loss(reference, examples)
    expected.backward()
    theirs = {key: p.grad for key, p in adapters.parameters(reference.base_model.model).items()}
    assert tiny.metrics()[0]["loss"] == pytest.approx(expected.item(), rel=tolerance / 10)
    assert tiny.distance(first_gradient(), theirs) < tolerance
    return set(tiny.read_json("run/run.json")["fast_path"]) - set(MAY_BE_IDLE), outcome
