"""What the GPU's compiled kernels become, and how often they are compiled. None of it needs a GPU."""

import contextvars
import functools
import shutil

import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention as flex_module
from gguf import GGMLQuantizationType as Type
from grids import grid
from policies import policy_for, random_groups
from pretend_cuda import SHARED_MEMORY, properties
from transformers.masking_utils import sliding_window_causal_mask_function

from nibbletune.data import packing
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.devices import fusion
from nibbletune.formats import ggml, grouped, int8
from nibbletune.formats.ggml import Blocks
from nibbletune.kernels import attention, attention_kernels, fused_mlp, fused_norm, fused_rotary
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.plan import MemoryPlan

pytest.importorskip("triton", reason="Triton is for Linux")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, test_gpu.py runs the real kernels")

import gpu_compiler  # noqa: E402


@pytest.fixture
def compile_with(monkeypatch):
    """compile_with(backend) puts it in Inductor's place."""
    real = torch.compile

    def forget():
        torch._dynamo.reset()
        fusion.compiled.cache_clear()
        attention_kernels._compiled_flex.cache_clear()

    forget()
    yield lambda backend: monkeypatch.setattr(
        torch, "compile", lambda f, options=None, **rest: real(f, backend=backend, **rest)
    )
    forget()


class Counting:
    graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph


def calls(dtype):
    """Each compiled function, with arguments of Llama 3 8B's widths."""

    def numbers(*shape):
        return torch.randn(5, *shape).to(dtype)

    def codes(columns):
        return torch.randint(256, (5, columns), dtype=torch.uint8)

    def decoding(codec):
        fields = codec.encode(torch.randn(5, 4096))
        return ggml.decode_blocks, *map(fields.get, ("low", "high", "d", "m", "multipliers")), codec, dtype

    gain, scales, order = torch.randn(4096), torch.rand(5, 32).half(), torch.randint(32, (4096,), dtype=torch.int32)
    return [
        (fused_mlp.gating, numbers(14336), numbers(14336), fused_mlp._SILU),
        (fused_mlp.gating_backward, numbers(14336), numbers(14336), numbers(14336), fused_mlp._SILU),
        (fused_mlp.gating_backward, numbers(14336), numbers(14336), numbers(14336), fused_mlp._GELU_TANH),
        (fused_norm.normalize, numbers(4096), gain, 1e-5),
        (fused_norm.normalize_backward, numbers(4096), numbers(4096), gain, torch.rand(5, 1)),
        (fused_rotary.rotate, numbers(32, 1, 128), numbers(1, 1, 128), numbers(1, 1, 128), 1),
        (fused_rotary.rotate, numbers(32, 1, 128), numbers(1, 1, 32), numbers(1, 1, 32), -1),
        *(decoding(Blocks(kind)) for kind in (Type.Q4_K, Type.Q5_0, Type.Q6_K)),
        (int8.decode_int8, codes(4096).view(torch.int8), torch.rand(5, 1), dtype),
        (grouped.decode_groups, codes(2048), scales, codes(32) // 16, None, 4, dtype),
        (grouped.decode_groups, codes(2048), scales, codes(32) // 16, order, 4, dtype),
        (grouped.decode_groups, codes(4096), scales, codes(32), None, 8, dtype),
    ]


@grid(("capability", "dtype"), [(75, torch.float16)], rest=[(90, torch.bfloat16)], ids=["T4", "H100"])
def test_each_compiled_function_is_one_kernel_that_the_card_can_launch(compile_with, capability, dtype):
    compile_with(compiler := gpu_compiler.Compiler(capability))
    for function, *arguments in calls(dtype):
        torch.testing.assert_close(fusion.compiled(function)(*arguments), function(*arguments), atol=0.05, rtol=0.02)
        program = compiler.programs.pop()
        assert len(compiler.launches(program)) == 1, function
        (kernel,) = compiler.machine_code(program)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY[capability]


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler on a CPU")
def test_inductor_itself_dequantizes_exactly_and_calls_leave_nothing_behind(compile_with):
    _, *arguments = calls(torch.bfloat16)[-3]
    decode = fusion.compiled(grouped.decode_groups)
    assert torch.equal(decode(*arguments), grouped.decode_groups(*arguments))
    variables = len(contextvars.copy_context())
    decode(*arguments)
    assert len(contextvars.copy_context()) == variables


@grid("family", ["llama"], rest=["gemma3"])
def test_after_the_first_pass_nothing_is_compiled_again(models, compile_with, family):
    compile_with(backend := Counting())
    policy, counts = policy_for(models(family), 8, torch.bfloat16), []
    policy.fast_path.use({*policy.fast_path.enabled, Optimization.COMPILED})
    as_long_as_wide = [Group(TokenSequence(np.arange(64, dtype=np.int32), np.ones(64, bool)))]
    for groups in (as_long_as_wide, random_groups(9, prefix=20), random_groups(2)):
        for batch in (*policy.batches(groups, 4096), policy.filler()):
            policy.logprobs(batch).values.sum().backward()
            counts.append(backend.graphs)
            with torch.no_grad():
                policy.logprobs(batch)
        policy.apply_plan(MemoryPlan(0, 2))
        policy.fast_path.use(policy.fast_path.enabled)
    assert 0 < counts[0] == backend.graphs


@grid(("capability", "head"), [(89, 128)], rest=[(80, 256), (90, 256)])
def test_flex_attention_fits_the_cards_that_get_it_and_uses_tensor_cores(compile_with, monkeypatch, capability, head):
    compile_with(compiler := gpu_compiler.Compiler(capability, computes=False))
    monkeypatch.setattr(flex_module, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties(capability))
    for count in (12, 30):
        (batch,) = packing.pack(random_groups(count), 4096)
        layout = attention.Layout(batch.reach, batch.positions, batch.starts)
        inputs = [
            torch.randn(1, n, len(batch.reach), head, dtype=torch.bfloat16, requires_grad=True) for n in (4, 2, 2)
        ]
        attention_kernels.flex(layout, *inputs, attention.Scoring(None, 50.0, None)).sum().backward()
    assert len(compiler.programs) == 2  # Forward and backward, for all lengths.
    for program in compiler.programs:
        kernels = list(compiler.machine_code(program))
        assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
        assert any("mma" in kernel.asm["ptx"] for kernel in kernels)


def test_flex_attention_matches_the_blocks_and_compiles_once(compile_with, monkeypatch):
    """torch's own flex attention, traced as on a GPU and run eagerly."""
    compile_with(backend := Counting())
    monkeypatch.setattr(flex_module, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(attention_kernels, "_suits_flex", lambda query: True)
    for count, window in ((12, 24), (20, None), (2, 24), (40, 30)):
        (batch,) = packing.pack(random_groups(count, prefix=40), 4096)
        rule = window and sliding_window_causal_mask_function(window)
        layout = attention.Layout(batch.reach, batch.positions, batch.starts, rule, window)
        inputs = [torch.randn(1, heads, len(batch.reach), 16, requires_grad=True) for heads in (4, 2, 2)]
        flex = attention_kernels.flex(layout, *inputs, attention.Scoring(0.25, 2.0, window))
        blocks = attention._by_blocks(layout, *inputs, attention.Scoring(0.25, 2.0, None), 0.0, None)
        torch.testing.assert_close(flex, blocks)
        gradients = functools.partial(torch.autograd.grad, inputs=inputs, grad_outputs=torch.randn_like(flex))
        torch.testing.assert_close(gradients(flex), gradients(blocks), atol=1e-4, rtol=1e-4)
    assert backend.graphs == 1
