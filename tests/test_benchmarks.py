"""The benchmarks' own code, and the counts that they give. Nothing here is timed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from policies import policy_for, random_groups
from torch.utils._python_dispatch import TorchDispatchMode


def benchmark(script, *flags):
    done = subprocess.run([sys.executable, tiny.ROOT / "benchmarks" / script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_model_of_an_8b_pass_stays_within_its_budget():
    figures = json.loads(benchmark("roofline.py", "--json"))
    layers, head = 32 * 218_103_808, 128_256 * 4096
    products_alone = 4 * (4096 * layers + 2048 * head) / 650e12 * 1e3
    assert products_alone < figures["kept_ms"] <= 240 and figures["nf4_ms"] <= 252
    assert max(figures["int8_ms"], figures["gptq_ms"]) <= 1.1 * figures["nf4_ms"]
    assert figures["kernels_per_layer"] <= 130


def test_the_model_of_a_decoding_step_stays_within_its_budget():
    in_4_bits, dequantized = json.loads(benchmark("roofline_decoding.py", "--json")).values()
    weights_alone = 2 * (32 * 218_103_808 + 128_256 * 4096) / 2.7e12 * 1e3
    assert in_4_bits["graph_ms"] < dequantized["graph_ms"] and weights_alone < dequantized["graph_ms"] < 13
    assert max(in_4_bits["kernels_per_layer"], dequantized["kernels_per_layer"]) <= 64


@pytest.mark.exhaustive
def test_the_sampling_benchmark_gets_the_same_answers_from_both(models):
    for name in ("gsm8k_test.jsonl", "banking77_qa.jsonl"):
        tiny.write_rows(name, tiny.sums(3))
    Path("banking77_system.txt").write_text("Add them up. " * 20)
    table = benchmark("sampling.py", f"--model={models()}", "--prompts=3", "--rounds=1")
    assert table.count("| 3 of 3 |") == 2


@pytest.mark.exhaustive
def test_the_grpo_benchmark_runs_both(models):
    tiny.write_rows("gsm8k_train.jsonl", tiny.sums(4))
    table = benchmark("grpo.py", "gsm8k", f"--model={models()}", "--steps=1", "--group=2", "--tokens=4")
    assert len([row for row in table.splitlines() if "| 4 |" in row]) == 2


def test_a_bfloat16_layer_dispatches_few_operations_on_a_cpu():
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += 1
            return function(*args, **kwargs or {})

    def operations(layers):
        policy = policy_for(tiny.save_model(f"base{layers}", num_hidden_layers=layers), 4, torch.bfloat16)
        (batch,) = policy.batches(random_groups(4), 4096)
        for _ in range(2):  # The first pass makes the gradients' tensors.
            with Count() as count:
                policy.logprobs(batch).values.sum().backward()
        return count.operations

    assert operations(3) - operations(2) <= 410  # Views and allocations too.


def test_make_gpu_installs_nothing_in_a_new_checkout():
    shutil.copy(tiny.ROOT / "Makefile", ".")
    commands = subprocess.run(["make", "-ns", "gpu", "gpu-quick"], capture_output=True, text=True, check=True).stdout
    assert commands.split() == ["python3", "benchmarks/gpu.py", "python3", "benchmarks/gpu.py", "--quick"]


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run `make gpu` itself")
def test_make_gpu_at_toy_size():
    output = benchmark("gpu.py", "--quick", "--toy")
    rows = {cells[0]: cells[1:] for line in output.splitlines() if (cells := re.findall(r"\| (.*?) (?=\|)", line))}
    assert "The tests passed" in output and "Unsloth" in output
    for peer in ("TRL as it comes", "TRL, tuned"):  # The same model, trained on the same tokens.
        assert float(rows[peer][2]) == pytest.approx(float(rows["nibbletune"][2]), rel=0.01)
    assert (rows["none"][1], rows["--gradient_checkpointing"][1]) == ("0", "2")


@pytest.mark.exhaustive
def test_the_soak_test_at_its_smallest():
    assert re.search(r"\| 2 \| adamw \| 1 \| \d", benchmark("soak.py", "--kills=2", "--optim=adamw"))


@pytest.mark.exhaustive
def test_the_plans_estimate_is_near_the_peak_counted_at_real_widths():
    rows = [line.split(" | ") for line in benchmark("long_context.py", "peaks", "--layers=4").splitlines()[2:]]
    assert len(rows) == 9
    for job, tokens, *_, estimate, counted in rows:
        # On a T4, the estimate for one long example is the more cautious: its kernel's buffers are less well known.
        most = 1.25 if "T4" in job and tokens == "65,000" else 1.15
        assert 1 <= float(estimate) / float(counted.strip(" |")) <= most
