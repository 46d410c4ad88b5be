"""The self-check catches planted faults in every precision, and passes the real fast path."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from grids import grid
from policies import base_policy
from pretend_cuda import unless_real

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import AdapterOptions, HubOptions
from nibbletune.devices import fusion
from nibbletune.devices.selection import default_device
from nibbletune.engine import selfcheck
from nibbletune.engine.policy import Policy
from nibbletune.formats.precision import Precision
from nibbletune.kernels import attention, attention_kernels, cpu_attention, fused_mlp, fused_rotary, last_layer
from nibbletune.kernels.fast_path import Optimization
from nibbletune.kernels.fused_lora import Projections
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import adapters, targets
from nibbletune.model.adapted import AdaptedModel

pytestmark = pytest.mark.selfcheck
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_gradients(change):
    def planted(real, self, gradients):
        downs = len(self.downs)
        real(self, [*map(change, gradients[:downs]), *gradients[downs:]])

    return planted


def without_adapter(real, self, x):
    outputs, saved = real(self, x)
    return [torch.zeros_like(y) for y in outputs], saved


def later_blocks_see_nothing(real, layout, like):
    blocks = real(layout, like)
    masks = [torch.zeros(q, k).to(like) for q, k in zip(blocks.query_sizes, blocks.key_sizes, strict=True)]
    return blocks._replace(masks=[blocks.masks[0], *masks[1:]])


def without_rule(real, layout, like):
    return real(attention.Layout(layout.reach, layout.positions, layout.starts), like)


def without_masks(real, start, end, *more):
    return [tile._replace(mask=torch.zeros_like(tile.mask)) for tile in real(start, end, *more)]


def later_tiles_see_only_themselves(real, *arguments):
    first, *later = real(*arguments)
    alone = [tile._replace(keys=slice(tile.keys.stop - len(tile.mask), tile.keys.stop), mask=None) for tile in later]
    return [first, *alone]


def without_some_labels(real, forward, x, batch):
    return real(forward, x, batch=replace(batch, label_at=batch.label_at[::2]))


# What is replaced, by what, and the part that must be turned off. A fault gets the real function first.
FAULTS = {
    "dA is zero": (Projections, "accumulate", with_gradients(torch.zeros_like), Optimization.LORA),
    "dA is negated": (Projections, "accumulate", with_gradients(torch.neg), Optimization.LORA),
    "dx lacks LoRA": (
        Projections,
        "input_gradient",
        lambda real, p, dys, dlow, saved: real(p, dys, 0 * dlow, saved),
        Optimization.LORA,
    ),
    "the forward pass lacks LoRA": (Projections, "adapter_outputs", without_adapter, Optimization.LORA),
    "attention's scale is doubled": (
        attention,
        "_by_blocks",
        lambda real, *a: real(*a[:4], a[4]._replace(scale=2 * a[4].scale), *a[5:]),
        Optimization.PACKING,
    ),
    "later blocks have no mask": (attention, "_blocks", later_blocks_see_nothing, Optimization.PACKING),
    "the window is ignored": (attention, "_blocks", without_rule, Optimization.PACKING),
    "a tile sees its later keys": (cpu_attention, "_tiles", without_masks, Optimization.CPU_ATTENTION),
    "later tiles miss keys": (cpu_attention, "_tiles", later_tiles_see_only_themselves, Optimization.CPU_ATTENTION),
    "the last layer skips labels": (last_layer, "at_labels", without_some_labels, Optimization.LAST_LAYER),
    "rotary's gradient turns forward": (fused_rotary, "rotate", lambda real, *a: real(*a[:3], 1), Optimization.ROTARY),
    "the gate's gradient is swapped": (
        fused_mlp,
        "gating_backward",
        lambda real, g, u, *a: real(u, g, *a),
        Optimization.MLP,
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With a real model's small weights and long window, which hide faults best."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02, "sliding_window": 4096}
    return tiny.save_model(tmp_path_factory.mktemp("selfcheck"), "mistral", **sizes)


def checked(base, dtype, device):
    source = ModelSource(Repository(str(base), HubOptions()))
    model = AdaptedModel(FrozenWeights(source, Precision(dtype, 4)), targets.new_config(AdapterOptions(), source, []))
    model.load([device])
    policy = Policy(model, device)
    selfcheck.enable_what_passes(policy, MemoryPlan(4096), tiny.chat_tokenizer(), bool, lambda: None)
    return policy


def plant(monkeypatch, owner, name, fault):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: fault(real, *arguments, **named))


@grid(
    ("fault", "dtype"),
    [
        ("dx lacks LoRA", torch.bfloat16),
        ("the window is ignored", torch.float32),
        ("later blocks have no mask", torch.bfloat16),
        ("later tiles miss keys", torch.bfloat16),
    ],
    rest=product(FAULTS, DTYPES),
    ids=str,
)
def test_a_planted_fault_turns_its_part_off(base, monkeypatch, capsys, fault, dtype):
    *planted, part = FAULTS[fault]
    plant(monkeypatch, *planted)
    if part == Optimization.PACKING:  # These faults are in attention by blocks, which serves where no kernel does.
        monkeypatch.setattr(cpu_attention, "tiled", lambda *arguments: None)
    parts = checked(base, dtype, torch.device("cpu")).fast_path.enabled
    assert part not in parts and Optimization.NORMS in parts
    assert f"runs without {part}" in capsys.readouterr().err


@grid(
    ("family", "part", "change", "dtype"),
    [
        (
            "mistral",
            Optimization.VARLEN,
            lambda scoring: {"window": scoring.window and scoring.window + 1},
            torch.float16,
        )
    ],
    rest=[
        ("mistral", Optimization.VARLEN, lambda scoring: {"scale": 2 * scoring.scale}, torch.bfloat16),
        ("gemma2", Optimization.FLEX, lambda scoring: {"window": None}, torch.bfloat16),
    ],
)
def test_a_fault_in_a_gpus_attention_turns_that_kernel_off(models, monkeypatch, capsys, family, part, change, dtype):
    def changed(real, layout, query, key, value, scoring):
        return real(layout, query, key, value, scoring._replace(**change(scoring)))

    base = models(family)
    plant(monkeypatch, attention_kernels, part.split()[0], changed)
    with unless_real():
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("this card has no such kernel")
        assert Optimization.PACKING in checked(base, dtype, default_device()).fast_path.enabled
    assert re.search(f"runs without {part} .* from transformers' own", capsys.readouterr().err)


def test_a_teachers_ignored_window_is_caught(base, monkeypatch):
    plant(monkeypatch, *FAULTS["the window is ignored"][:3])
    monkeypatch.setattr(cpu_attention, "tiled", lambda *arguments: None)
    teacher = base_policy(base)
    selfcheck.enable_for_teacher(teacher, tiny.chat_tokenizer(), bool, lambda: None)
    assert Optimization.PACKING not in teacher.fast_path.enabled and Optimization.NORMS in teacher.fast_path.enabled


def test_a_compiled_kernel_with_wrong_values_is_turned_off(base, gpu, capsys):
    # Not by monkeypatch, which would put the pretend card's own patch back after that has gone.
    with mock.patch.object(fusion, "compiled", lambda f: (lambda *a: 2 * f(*a)) if f is fused_mlp.gating else f):
        assert Optimization.MLP in checked(base, torch.bfloat16, default_device()).fast_path.enabled
    assert re.search("runs without compiled kernels .* from transformers' own", capsys.readouterr().err)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_with_no_fault_all_passes_and_the_model_is_left_as_it_was(base, capsys, dtype):
    policy = checked(base, dtype, torch.device("cpu"))
    assert policy.fast_path.enabled == set(policy.fast_path.candidates()) and not capsys.readouterr().err
    assert policy.module.config.sliding_window == 4096
    for key, parameter in adapters.parameters(policy.module).items():
        assert parameter.grad is None and bool(parameter.any()) == ("lora_A" in key)


@pytest.mark.parametrize(("kind", "is_trimmed"), [("hrm_text", False), ("llama4_text", True)])
def test_the_last_layer_is_trimmed_only_if_no_other_runs_after_it(capsys, kind, is_trimmed):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16, "vocab_size": 400}
    if kind == "hrm_text":
        sizes |= {"num_hidden_layers": 2, "H_cycles": 1, "L_cycles": 1}
    else:
        sizes |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_local_experts": 2, "pad_token_id": None}
    config = tiny.transformers.AutoConfig.for_model(kind, **sizes)
    tiny.transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    parts = checked("base", torch.bfloat16, torch.device("cpu")).fast_path.enabled
    assert (Optimization.LAST_LAYER in parts) == is_trimmed
    assert ("other layers run after it" in capsys.readouterr().err) != is_trimmed


@pytest.mark.kept_verdicts
def test_a_clean_verdict_is_kept_until_the_model_changes_and_a_fault_is_not(monkeypatch):
    def references_measured(dtype=torch.float32):
        with mock.patch.object(selfcheck, "LayerByLayer", wraps=selfcheck.LayerByLayer) as comparison:
            parts = checked("base", dtype, torch.device("cpu")).fast_path.enabled
        return comparison.call_count, parts

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    tiny.save_model("base")
    measured, everything = references_measured()
    assert measured == 1 and Optimization.CPU_ATTENTION in everything
    assert references_measured() == (0, everything)
    assert references_measured(torch.bfloat16) == (1, everything)

    tiny.save_model("base", seed=1)
    plant(monkeypatch, *FAULTS["the gate's gradient is swapped"][:3])
    assert references_measured() == references_measured() == (1, everything - {Optimization.MLP})
