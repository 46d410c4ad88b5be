"""The scripts through their CUDA branches: on the machine's GPU, or else on a pretend one."""

from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import zoo
from gptq_checkpoints import write_gptq
from grids import grid
from policies import EVERYTHING, compare_first_step
from pretend_cuda import unless_real

from nibbletune.devices import fusion
from nibbletune.engine import sampler_check
from nibbletune.engine.policy import Policy
from nibbletune.formats.nf4 import NF4
from nibbletune.memory import planner
from nibbletune.train import loop

FORMATS = {"nf4": {}, "fp4": {"quant_type": "fp4"}, "int8": {"bits": 8}, "16": {"bits": 16}, "qalora": {"qalora": True}}


def whole_journey(run, **options):
    """Train, resume, export and generate. Returns the fast path, in which nothing may have failed its check."""
    data = tiny.write_rows("data.jsonl", [row | {"answer": "So."} for row in tiny.sums(12)])  # Samples are slow here.
    options |= {"data_path": data, "val_set_size": 2, "lr_scheduler_type": "constant"}
    first = run.finetune(max_steps=2, **options)
    assert "on cuda:0" in first.err and "runs without" not in first.err
    assert "Resuming" in run.finetune(max_steps=4, resume_from_checkpoint="run", **options).err
    losses = [line["eval_loss"] for line in tiny.metrics(key="eval_loss")]
    assert losses[-1] < losses[0]
    run.export()
    assert tiny.read_json("export/export.json")["top1_agreement"] > 0.8
    answer = run.generate(lora_weights="run", prompt="What is it?", max_new_tokens=3)
    assert "tokens/s" in answer.err and "without" not in answer.err
    return set(tiny.read_json("run/run.json")["fast_path"])


def attention_kernels():
    return {part for part in tiny.read_json("run/run.json")["fast_path"] if "attention" in part}


def tuned_path():
    is_recent = torch.cuda.get_device_capability() >= (8, 0)
    return EVERYTHING | {"compiled kernels"} | ({"varlen attention"} if is_recent else set())


@pytest.mark.selfcheck
@grid(("weights", "precision"), [("nf4", "bf16"), ("gptq", "fp16")], rest=product([*FORMATS, "gptq"], ["bf16", "fp16"]))
def test_each_weight_format_in_each_precision(run, gpu, weights, precision):
    if weights == "gptq":
        write_gptq(run.model, act_order=precision == "fp16")
    assert whole_journey(run, **FORMATS.get(weights, {"base_model": "gptq"}), **{precision: True}) == tuned_path()


@pytest.mark.selfcheck
@grid(
    ("family", "options"),
    [("llama", {"lora_dropout": 0.1, "gradient_checkpointing": True, "optim": "adamw_8bit"})],
    rest=[
        ("qwen2", {"use_dora": True, "lora_bias": "all"}),
        ("llama_tied", {"special_tokens": "<new>", "val_metrics": "exact_match", "general_kl_weight": 1}),
    ],
)
def test_adapter_variants(run, models, gpu, family, options):
    assert whole_journey(run, base_model=models(family), **options) >= tuned_path() - {"fused MLP"}


@pytest.mark.selfcheck
@grid(
    ("family", "options"),
    [("llama_tied", {"special_tokens": "<new>", "optim": "adamw_8bit"})],
    rest=[
        ("llama", {"fp16": True, "special_tokens": "<new>", "gradient_checkpointing": True}),
        ("gemma3", {"bits": 8}),
    ],
)
def test_layers_split_over_two_cards(run, models, request, family, options):
    if torch.cuda.device_count() < 2:
        request.getfixturevalue("pretend")(count=2)
    assert "on cuda:0, cuda:1" in run.finetune("--dry_run", split_layers=True).out
    assert whole_journey(run, base_model=models(family), split_layers=True, **options) == tuned_path()


@pytest.mark.selfcheck
@grid("family", ["mistral", "gemma2"], rest=["llama", "qwen3", "gemma3", "gpt_neox"])
def test_the_gradient_is_that_of_stock_peft_on_a_cpu(run, models, family):
    systems = ["Add the numbers. " * 9, "No"]
    data = tiny.write_rows("data.jsonl", [row | {"system": systems[n % 2]} for n, row in enumerate(tiny.sums(12))])
    compare_first_step(run, models(family), 16, data, tolerance=2e-2, device=unless_real, fp16=True, bf16=None)
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0):
        assert attention_kernels() == {"flex attention" if family == "gemma2" else "varlen attention"}


@pytest.mark.selfcheck
@grid(
    ("capability", "family", "head_dim", "options", "kernels"),
    [
        (75, "llama", 16, {}, set()),
        (89, "gpt2", 16, {}, set()),  # It has dropout in its attention.
        (89, "gemma2", 256, {}, set()),
    ],
    rest=[
        (75, "gemma2", 16, {}, set()),
        (89, "llama", 16, {"bf16": False, "fp16": False}, set()),
        (89, "gemma3", 256, {}, {"varlen attention"}),
        (90, "gemma2", 256, {}, {"flex attention"}),
    ],
)
def test_only_the_attention_kernel_that_ran_is_listed(run, pretend, capability, family, head_dim, options, kernels):
    base = tiny.save_model("base", family, **{"attn_pdrop": 0.1} if family == "gpt2" else {"head_dim": head_dim})
    pretend(capability=capability)
    assert "runs without" not in run.finetune(base_model=base, max_steps=1, **options).err
    assert attention_kernels() == kernels


def test_cudnn_attention_is_off_while_a_script_runs(run, gpu):
    seen, is_on = set(), torch.backends.cuda.cudnn_sdp_enabled
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(is_on())):
        run.finetune(max_steps=1)
    assert seen == {False} and is_on()


@grid(
    ("family", "options", "waits"),
    [
        ("llama", {"micro_batch_size": 1, "special_tokens": "<new>"}, 1),
        ("llama", {"fp16": True}, 3),  # The loss scale and its age are read too.
    ],
    rest=[
        ("gemma2", {"gradient_checkpointing": True, "bits": 8}, 1),
        ("gemma2", {"special_tokens": "<new>", "bf16": False, "fp16": False}, 1),
    ],
)
def test_a_step_waits_for_the_gpu_only_at_its_end(run, models, pretend, monkeypatch, family, options, waits):
    base, cuda, step, seen = models(family), pretend(), loop.Trainer._step, []

    def watched(self, *arguments):
        cuda.waits.clear()
        result = step(self, *arguments)
        seen[:] = cuda.waits
        return result

    monkeypatch.setattr(loop.Trainer, "_step", watched)
    run.finetune(base_model=base, **options)
    assert len(seen) == waits, seen


def test_the_pretend_cuda_refuses_what_cuda_refuses(pretend):
    cuda = pretend(count=2)
    first, second = (torch.ones(2, device=f"cuda:{index}") for index in range(2))
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    assert (first * torch.tensor(2.0)).device == torch.device("cuda:0") and not cuda.waits
    assert first.sum().item() == 2 and len(cuda.waits) == 1


@pytest.mark.selfcheck
def test_without_a_compiler_the_kernels_run_eagerly_and_say_so(run, gpu):
    with mock.patch.object(fusion, "compiled", side_effect=RuntimeError("Failed to find C compiler.")):
        assert "runs without compiled kernels: Failed to find C" in run.finetune(bits=8).err
        assert set(tiny.read_json("run/run.json")["fast_path"]) == tuned_path() - {"compiled kernels"}
        assert "without compiled kernels" in run.generate(lora_weights="run", prompt="Hi", max_new_tokens=2).err


def test_a_bfloat16_run_answers_in_float16_on_a_t4(run, pretend):
    run.finetune(bf16=True)
    pretend(capability=75)
    types = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: types.add(getattr(y, "dtype", None))):
        assert "answers in float16" in run.generate(lora_weights="run", prompt="Hi", max_new_tokens=2).err
    assert torch.float16 in types and torch.bfloat16 not in types
    assert "emulates bfloat16" in run.finetune("--dry_run", bf16=True).err


@pytest.mark.selfcheck
@grid(
    ("family", "precision", "sizes"),
    [("qwen3_moe", "bf16", {"num_hidden_layers": 1})],
    rest=[("qwen3_5_moe", "bf16", {}), ("gpt_oss", "bf16", {}), ("nemotron_h", "fp16", {})],
)
def test_mixtures_and_hybrids(run, gpu, family, precision, sizes):
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer(), **sizes)
    path = whole_journey(run, base_model=base, learning_rate=1e-3, gradient_checkpointing=True, **{precision: True})
    assert "shared prefixes" in path
    assert ("grouped experts" in path) == (precision == "bf16" and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.exhaustive
def test_keys_that_layers_share_cross_to_another_card_and_are_recomputed(run, request):
    if torch.cuda.device_count() < 2:
        request.getfixturevalue("pretend")(count=2)
    options = {"base_model": zoo.save("gemma4", Path("base"), tiny.chat_tokenizer()), "max_steps": 2} | tiny.FLOAT32
    run.finetune(output_dir="one", **options)
    run.finetune(split_layers=True, gradient_checkpointing=True, **options)
    assert tiny.distance(tiny.adapter(), tiny.adapter("one")) < 1e-3


@pytest.mark.selfcheck
@grid(
    ("objective", "options"),
    [("dpo", {"bits": 8, "fp16": True, "special_tokens": "<new>"})],
    rest=[("kto", {"base_model": "gptq", "qalora": True}), ("orpo", {"optim": "adamw_8bit"})],
)
def test_preferences_in_other_formats_and_precisions(run, gpu, objective, options):
    write_gptq(run.model)
    data = tiny.write_rows("pairs.jsonl", tiny.pairs(12))
    run.finetune(data_path=data, objective=objective, batch_size=12, learning_rate=1e-3, **options)
    first, *_, last = tiny.metrics()
    assert objective == "orpo" or abs(first["reward_margin"]) < 0.01
    assert last["reward_margin"] > first["reward_margin"] + 0.01
    assert set(tiny.read_json("run/run.json")["fast_path"]) == tuned_path()
    assert any(tensor.any() for key, tensor in tiny.adapter().items() if "lora_B" in key)


def test_spare_memory_keeps_weights_dequantized_until_it_runs_out(run, gpu, monkeypatch):
    def train(folder, **options):
        with mock.patch.object(NF4, "decode", autospec=True, side_effect=NF4.decode) as decode:
            outcome = run.finetune(output_dir=folder, do_eval=False, val_set_size=None, **options)
        return decode.call_count, outcome.err

    monkeypatch.setattr(
        sampler_check, "fastest_loop", lambda *arguments: None
    )  # It decodes, unless its verdict is kept.
    kept_calls, kept = train("kept")
    with mock.patch.object(planner, "SHARE_FOR_COPIES", 0):
        calls, not_kept = train("not_kept")
    assert "keeps 2 of 2 layers dequantized" in kept and "dequantized" not in not_kept
    assert (kept_calls, calls) == (14, 3 * (14 + 11))  # The first q, k and v need no input gradient.
    assert tiny.distance(tiny.adapter("kept"), tiny.adapter("not_kept")) == 0
    assert "dequantized" not in run.finetune("--dry_run", output_dir="dry", gradient_checkpointing=True).out

    logprobs = Policy.logprobs

    def short_of_memory(policy, batch):
        if policy.dequantized_layers:
            raise torch.OutOfMemoryError
        return logprobs(policy, batch)

    monkeypatch.setattr(Policy, "logprobs", short_of_memory)
    assert "step 1; repeating it with no weights kept" in train("short")[1]
    assert tiny.read_json("short/checkpoint-3/state.json")["plan"] == tiny.read_json("kept/run.json")["plan"]
    assert "evaluation; repeating it with no weights kept" in run.finetune(val_set_size=2).err
