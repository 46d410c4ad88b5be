"""Today's families, against stock transformers and PEFT on the base's own class."""

import re
import shutil
import warnings
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import tiny
import torch
import transformers
import zoo
from gptq_checkpoints import write_gptq
from grids import grid
from peft import PeftModel
from policies import first_gradient, policy_for, random_groups
from safetensors.torch import load_file, save_file
from tiny import FLOAT32

from nibbletune.export import streaming
from nibbletune.kernels.fast_path import Optimization
from nibbletune.model import adapters, experts


def with_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected|did not match)")
        model = PeftModel.from_pretrained(model, folder, is_trainable=True).eval()
    assert adapters.parameters(model.base_model.model).keys() == tiny.adapter(folder).keys()
    return model


@pytest.mark.selfcheck
@grid("family", ["qwen3_5_moe", "gemma4", "nemotron_h"], rest=zoo.FAMILIES)
def test_a_family_trains_packed_exports_whole_and_answers(run, family, monkeypatch):
    monkeypatch.setattr(streaming, "_FEWEST_STREAMED_WEIGHTS", 0)  # Every table is streamed, as at real sizes.
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    options = {"base_model": base, "max_steps": 1, "max_train_samples": 6, "batch_size": 6} | FLOAT32
    run.finetune(output_dir="ours", fast=False, **options)
    reference = with_adapter(zoo.stock(base, 4), "ours")
    reference.save_pretrained("start")
    assert ("experts" in " ".join(tiny.adapter("start"))) == (
        "experts" in " ".join(load_file(base / "model.safetensors"))
    )

    options |= {
        "lora_weights": "start",
        "bits": 4,
        "system_prompt": "Please add these numbers, and think it over. " * 3,
    }
    examples, _ = run.examples(run.data, **options)
    outcome = run.finetune(max_grad_norm=0, **options)
    assert {"packing", "shared prefixes", "tiled loss", "fused LoRA"} <= set(
        tiny.read_json("run/run.json")["fast_path"]
    ), outcome.err
    assert "no gradient" not in outcome.err and "runs without" not in outcome.err
    (loss := tiny.stock_loss(reference, examples)).backward()
    expected = {key: parameter.grad for key, parameter in adapters.parameters(reference.base_model.model).items()}
    assert tiny.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert tiny.distance(first_gradient(), expected) < 1e-3

    run.export(dtype="float32")
    trained = with_adapter(zoo.stock(base, 4), "run")
    assert tiny.kl(trained, zoo.stock("export")) < 1e-7 and tiny.read_json("export/export.json")["kl"] < 1e-7
    before, after = load_file(base / "model.safetensors"), load_file("export/model.safetensors")
    assert before.keys() == after.keys()
    for name in (name for name in before if "vision" in name or "visual" in name):
        assert after[name].dtype == torch.bfloat16 and torch.equal(after[name], before[name])
    if not torch.cuda.is_available():  # There, answers come in half precision.
        answer = run.generate(lora_weights="run", prompt="Hi", system_prompt="", max_new_tokens=4).out
        assert answer == tiny.stock_answer(trained, "Hi", tokens=4) + "\n"


def fp8(weight, block=48):
    """Its parts, and their exact value. The blocks do not divide its sides."""
    scales = torch.rand(-(-weight.shape[0] // block), -(-weight.shape[1] // block)) * 0.01 + 0.001
    each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight.float() / each).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * each


def fp8_by_tensor(weight):
    scale = weight.float().abs().max() / 448
    codes = (weight.float() / scale).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scale, "_activation_scale": torch.ones(())}, codes.float() * scale


def fp8_by_row(weight):
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    codes = (weight.float() / scales).to(torch.float8_e4m3fn)
    return {"": codes, "_scale": scales, "_input_scale": torch.ones(1)}, codes.float() * scales


FP8_ROWS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
COMPRESSED_FP8 = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": FP8_ROWS}}}


def mxfp4(stack):
    experts, inputs, outputs = stack.shape
    codes, powers = (
        torch.randint(16, (experts, outputs, inputs // 32, 32)),
        torch.randint(119, 122, (experts, outputs, inputs // 32)),
    )
    values = (
        torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]
        * (1 - 2 * (codes >> 3))
        * 2.0 ** (powers[..., None] - 127)
    )
    return {"_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).byte(), "_scales": powers.byte()}, values.flatten(2).mT


def nf4(weight):
    codes, state = bnb.quantize_4bit(weight.float(), quant_type="nf4", compress_statistics=True)
    parts = {"": codes} | {f".{name}": part for name, part in state.as_dict(packed=True).items()}
    return parts, bnb.dequantize_4bit(codes, state)


def part_name(weight, suffix):
    is_the_layers = suffix in ("_activation_scale", "_input_scale")
    return weight.removesuffix("weight") + suffix[1:] if is_the_layers else weight + suffix


@pytest.mark.parametrize(
    ("family", "quantized", "encode", "settings"),
    [
        ("qwen3_5_moe", r"(_proj|linear_fc1)\.weight$", fp8, {"quant_method": "fp8", "weight_block_size": [48, 48]}),
        ("mistral3", r"language_model.*_proj\.weight$", fp8_by_tensor, {"quant_method": "fp8", "in_text_config": True}),
        ("qwen3_moe", r"_proj\.weight$", fp8_by_row, COMPRESSED_FP8),
        ("gpt_oss", r"experts\.\w+_proj$", mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3_5_moe", r"(_proj|linear_fc1)\.weight$", nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        ("qwen3_moe", None, None, {"act_order": False}),
        ("qwen3_moe", None, None, {"act_order": True}),
    ],
    ids=["fp8", "fp8 by tensor", "fp8 by row", "mxfp4", "bitsandbytes", "gptq", "gptq in any order"],
)
def test_a_base_as_it_is_published_trains_and_exports_as_its_exact_values(run, family, quantized, encode, settings):
    source, base = zoo.save(family, Path("source"), tiny.chat_tokenizer()), Path("gptq")
    if encode is None:
        write_gptq(source, **settings)
    else:
        packed, dense = {}, load_file(source / "model.safetensors")
        for name in dense:
            parts, dense[name] = encode(dense[name]) if re.search(quantized, name) else ({"": dense[name]}, dense[name])
            packed |= {part_name(name, suffix): part.clone() for suffix, part in parts.items()}
        for folder, tensors in ((base, packed), ("dense", dense)):
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(tensors, Path(shutil.copytree(source, folder), "model.safetensors"), {"format": "pt"})
        config = tiny.read_json(base / "config.json")
        (config["text_config"] if "in_text_config" in settings else config)["quantization_config"] = settings
        tiny.edit_json(base / "config.json", **config)
    options = {"base_model": base, "max_train_samples": 4, "bits": None if encode in (nf4, None) else 16} | FLOAT32
    examples, _ = run.examples(run.data, **options)
    run.finetune(**options)
    assert tiny.metrics()[0]["loss"] == pytest.approx(tiny.stock_loss(zoo.stock("dense"), examples).item(), rel=1e-5)
    run.export(dtype="float32")
    assert tiny.kl(with_adapter(zoo.stock("dense"), "run"), zoo.stock("export")) < 1e-7
    exact, exported = load_file("dense/model.safetensors"), load_file("export/model.safetensors")
    assert exact.keys() == exported.keys() and "quant" not in Path("export/config.json").read_text()
    assert all(torch.allclose(exported[name].float(), exact[name].float()) for name in exact if "visual" in name)


@pytest.mark.parametrize(("family", "bits"), [("qwen3_moe", 4), ("gpt_oss", 8), ("nemotron_h", 16)])
def test_grouped_products_give_what_one_expert_at_a_time_does(family, bits, monkeypatch):
    monkeypatch.setattr(experts, "GROUP_WEIGHTS", 3 * 512 * 128 if family == "gpt_oss" else 3 * 128 * 128)
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    stacks = ["experts.down_proj", "experts.up_proj" if family == "nemotron_h" else "experts.gate_up_proj"]
    policy = policy_for(base, bits, target_modules=["q_proj"], target_parameters=stacks, r=3)

    def gradient(parts):
        policy.fast_path.use(parts)
        policy.module.zero_grad()
        for batch in policy.batches(random_groups(3), 4096):
            policy.logprobs(batch).values.sum().backward()
        return {key: parameter.grad for key, parameter in adapters.parameters(policy.module).items()}

    calls, grouped_mm = [], torch.nn.functional.grouped_mm
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k))
    expected = gradient([])
    assert not calls and tiny.distance(gradient([Optimization.EXPERTS]), expected) < 1e-5 and calls
    monkeypatch.setattr(experts, "_has_grouped_kernel", lambda device: False)
    assert tiny.distance(gradient([Optimization.EXPERTS]), expected) < 1e-5


def test_the_experts_rank_and_targets_can_be_chosen_and_a_resume_is_exact(run):
    base = zoo.save("glm4_moe_lite", Path("base"), tiny.chat_tokenizer())
    options = {"base_model": base, "lora_target_modules": "down_proj", "lora_expert_r": 3, "lora_dropout": 0.1}
    assert "leaves out the experts" in run.finetune(save_steps=2, **options).err
    shapes = {tensor.shape for key, tensor in tiny.adapter().items() if ".experts.lora_A" in key}
    assert shapes == {(8 * 3, 64)} and with_adapter(zoo.stock(base), "run")
    run.finetune(resume_from_checkpoint="run/checkpoint-2", output_dir="resumed", **options)
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter()) == 0
    run.finetune(base_model=base, lora_expert_r=0, output_dir="frozen", max_steps=1)
    assert not any(".experts." in key for key in tiny.adapter("frozen"))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_on_the_causal_class_or_in_a_tower_exports_as_the_whole_base(run, family):
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    reference = tiny.stock_adapter(base, "run", target_modules=["q_proj"])
    run.export(dtype="float32")
    assert tiny.kl(reference, zoo.stock("export")) < 1e-7


def test_experts_that_are_published_transposed_are_exported_so(run):
    base = zoo.save("qwen3_vl_moe", Path("base"), tiny.chat_tokenizer(), moe_intermediate_size=32)
    stored = load_file(base / "model.safetensors")
    published = {"gate_up_proj": (8, 128, 64), "down_proj": (8, 32, 128)}
    for name, tensor in stored.items():
        if ".experts." in name and tensor.shape != published[name.rpartition(".")[2]]:
            stored[name] = tensor.mT.contiguous()
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    run.finetune(base_model=base, bits=16, **FLOAT32)
    run.export(dtype="float32")
    assert all(tensor.shape == stored[name].shape for name, tensor in load_file("export/model.safetensors").items())
    assert tiny.kl(with_adapter(zoo.stock(base), "run"), zoo.stock("export")) < 1e-7


def test_qwen3_30b_a3b_fits_a_24_gb_card(run):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(num_key_value_heads=4, moe_intermediate_size=768, num_experts=128, **sizes)
    config.save_pretrained("base")
    tiny.chat_tokenizer().save_pretrained("base")
    data = tiny.write_rows("long.jsonl", [{"question": "q", "answer": "x" * 3000}] * 16)
    outcome = run.finetune(
        "--dry_run", "--bf16", base_model="base", data_path=data, max_memory="22.5GiB", batch_size=16
    )
    assert "30,532.1M weights" in outcome.out and "(2 for each expert)" in outcome.out


def test_fp8_whose_scales_we_do_not_find_is_refused(run):
    base = Path(shutil.copytree(run.model, "base"))
    tensors, name = load_file(base / "model.safetensors"), "model.layers.0.mlp.up_proj"
    (tensors[f"{name}.weight"], tensors[f"{name}.scale"]) = fp8(tensors[f"{name}.weight"])[0].values()
    save_file(tensors, base / "model.safetensors")
    tiny.edit_json(base / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]})
    assert "scales in a layout that we cannot read" in run.finetune(base_model=base, status=2).err


def test_tokens_cannot_be_added_where_each_layer_has_an_embedding(run):
    base = zoo.save("gemma4", Path("base"), tiny.chat_tokenizer())
    assert "several embeddings" in run.finetune(base_model=base, special_tokens="<yes>", status=2).err
