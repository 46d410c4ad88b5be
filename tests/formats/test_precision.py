"""The compute type that a run gets on a CPU."""

import pytest
import tiny
import torch
from processes import finish

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has its own types")


@pytest.fixture
def cpu_with(monkeypatch):
    """cpu_with(feature) makes this CPU claim it, and no other for bfloat16. Its products stay what they are."""
    features = dict(torch.cpu.get_capabilities()) | {"amx_bf16": False, "avx512_bf16": False}

    def claim(feature, kernels="AVX512"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features | {feature: True})
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: kernels)

    return claim


@pytest.mark.parametrize(
    ("feature", "kernels", "stored", "flags", "expected", "is_slow"),
    [
        ("amx_bf16", "AVX512", torch.bfloat16, {}, "bfloat16", False),
        ("avx512_bf16", "AVX512", torch.bfloat16, {}, "bfloat16", False),
        ("avx512_f", "AVX512", torch.bfloat16, {}, "float32", False),
        ("amx_bf16", "AVX2", torch.bfloat16, {}, "float32", False),
        ("amx_bf16", "AVX512", torch.float16, {}, "float32", False),
        ("amx_bf16", "AVX512", torch.float16, {"bf16": True}, "bfloat16", False),
        ("amx_bf16", "AVX512", torch.bfloat16, {"bf16": False}, "float32", False),
        ("amx_bf16", "AVX512", torch.bfloat16, {"fp16": True}, "float16", True),
        ("avx512_f", "AVX512", torch.bfloat16, {"bf16": True}, "bfloat16", True),
    ],
    ids=str,
)
def test_bfloat16_is_the_default_where_the_cpu_and_the_base_have_it(
    run, cpu_with, feature, kernels, stored, flags, expected, is_slow
):
    cpu_with(feature, kernels)
    outcome = run.finetune("--dry_run", base_model=tiny.save_model("base", dtype=stored), **flags)
    assert f"compute in {expected}" in outcome.out
    assert ("very slow" in outcome.err) == is_slow


@pytest.mark.parametrize(
    ("first", "then", "dtype"), [("avx512_f", "amx_bf16", "float32"), ("amx_bf16", "avx512_f", "bfloat16")]
)
def test_a_resumed_run_keeps_its_type_on_another_cpu(run, cpu_with, first, then, dtype):
    options = {"base_model": tiny.save_model("base", dtype=torch.bfloat16), "save_steps": 1}
    cpu_with(first)
    run.finetune(**options)
    cpu_with(then)
    options["resume_from_checkpoint"] = "run/checkpoint-1"
    assert f"goes on in {dtype}" in run.finetune(output_dir="resumed", **options).err
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter()) == 0
    other = run.finetune(output_dir="other", bf16=dtype != "bfloat16", status=2, **options)
    assert "the compute type" in other.err


def with_amx_on_the_first(rank):
    torch.cpu.get_capabilities = lambda: {"amx_bf16": rank == 0}
    torch.backends.cpu.get_cpu_capability = lambda: "AVX512"


def test_ranks_whose_cpus_differ_take_the_type_that_all_have(data):
    options = {"base_model": tiny.save_model("base", dtype=torch.bfloat16), "data_path": data, "dry_run": True}
    assert "compute in float32" in finish(2, options, with_amx_on_the_first)
