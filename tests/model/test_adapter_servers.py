"""What the end of a run says of serving its adapter in vLLM and SGLang. docs/export.md has what their loaders did."""

import re
from pathlib import Path

import pytest
import tiny
import torch
import zoo
from safetensors.torch import load_file

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import AdapterOptions, HubOptions
from nibbletune.formats.precision import Precision
from nibbletune.model import adapter_servers, targets
from nibbletune.model.adapted import AdaptedModel

VLLM, SGLANG = "^vllm serve .* --lora-modules tuned=run --chat-template", "--lora-paths tuned=run --chat-template"
FOR_SGLANG = ("q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("family", "options", "in_vllm", "in_sglang"),
    [
        ("llama", {}, VLLM, SGLANG),
        ("llama", {"lora_r": 48}, "--max-lora-rank 64", SGLANG),
        ("llama", {"lora_r": 600}, "no rank above 512", SGLANG),
        ("llama", {"use_rslora": True}, VLLM, "rsLoRA"),
        ("llama", {"use_dora": True}, "DoRA", "DoRA"),
        ("gpt2", {}, "no LoRA for gpt2", "c_attn"),
        ("phi3", {}, "qkv_proj", SGLANG),
        ("mixtral", {}, "--enable-mixed-moe-lora-format", "experts"),
        ("mixtral", {"lora_expert_r": 0}, VLLM, SGLANG),
        ("qwen3_moe", {}, '"is_3d_lora_weight": true}\' --enable-mixed-moe-lora-format', "experts"),
        ("gpt_oss", {}, VLLM, "experts"),
        ("nemotron_h", {}, "experts", "in_proj"),
        ("mistral3", {}, VLLM, "mistral3"),
        ("qwen3_5", {}, VLLM, "in_proj_a"),
        ("qwen3_5", {"lora_target_modules": FOR_SGLANG}, VLLM, SGLANG),
    ],
)
def test_each_server_gets_a_command_or_a_reason(models, family, options, in_vllm, in_sglang):
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer()) if family in zoo.FAMILIES else models(family)
    source = ModelSource(Repository(str(base), HubOptions()))
    config = targets.new_config(AdapterOptions(**{"lora_r": 16, "lora_alpha": 32.0} | options), source, [])
    said = adapter_servers.describe(AdaptedModel(FrozenWeights(source, Precision()), config), Path("run"))
    assert re.search(in_vllm, said["vLLM"]) and re.search(in_sglang, said["SGLang"])


def test_a_run_ends_by_saying_so(run):
    assert "vllm serve" in run.finetune(max_steps=1).out and Path("run/chat_template.jinja").is_file()
    said = run.finetune(output_dir="grown", special_tokens="<new>", max_steps=1).out
    assert said.count("needs the export: it cannot load an adapter with trained rows of tokens") == 2


def test_mixtrals_experts_are_saved_under_the_checkpoints_name_and_read_by_peft_and_by_us(run, models):
    base = models("mixtral")
    options = {"base_model": base, "bits": 16, "save_steps": 1}
    run.finetune(max_steps=2, **options)
    assert "Resuming" in run.finetune(max_steps=3, resume_from_checkpoint="run", **options).err
    saved = {key: value for key, value in load_file("run/adapter_model.safetensors").items() if ".experts." in key}
    assert saved and all(".block_sparse_moe.experts." in key for key in saved)

    in_peft = dict(tiny.stock_model(base, 16, "run").named_parameters())
    for key, value in saved.items():
        assert torch.equal(in_peft[key.replace("block_sparse_moe", "mlp").replace(".weight", ".default.weight")], value)
    assert "KL" in run.export().out
