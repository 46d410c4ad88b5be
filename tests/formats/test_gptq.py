"""GPTQ bases and QA-LoRA."""

from itertools import product

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny
import torch
from gguf_bases import load
from gptq_checkpoints import write_gptq
from grids import grid
from llama_cpp import assert_same_probabilities
from policies import EVERYTHING
from processes import finish
from safetensors.torch import load_file

from nibbletune.formats.grouped import Grouped


@pytest.mark.parametrize("name", ["group32", "group64_act_order"])
def test_the_logits_are_gptqmodels(shared, name):
    expected = load_file(shared / f"gptq/{name}_logits.safetensors")
    logits = load(shared / "gptq" / name).module(input_ids=expected["input_ids"]).logits
    assert tiny.distance({"": logits}, {"": expected["logits"].float()}) < 5e-3


@pytest.mark.parametrize(
    "settings", [{}, {"bits": 8}, {"layout": "gptq_v2", "group": -1}, {"group": 48}, {"act_order": True, "bits": 8}]
)
def test_every_layout_is_read_exactly_and_stays_packed(models, settings):
    write_gptq(models(), **settings)
    model = load("gptq").module
    assert tiny.kl(tiny.stock_model("dense"), model) < 1e-10
    assert model.model.layers[0].mlp.up_proj.qweight.nbytes < 128 * 64 * (settings.get("bits", 4) / 8 + 0.2)


@pytest.mark.parametrize(
    ("change", "name"),
    [({"quant_method": "hqq"}, "hqq"), ({"bits": 3}, "3-bit"), ({"checkpoint_format": "marlin"}, "marlin")],
)
def test_other_formats_are_refused_by_name(run, change, name):
    write_gptq(run.model)
    config = tiny.read_json("gptq/config.json")
    tiny.write_rows("gptq/config.json", [config | {"quantization_config": config["quantization_config"] | change}])
    assert name in run.finetune(base_model="gptq", status=2).err


@pytest.mark.selfcheck
@grid(("qalora", "dtype"), [(False, "bf16"), (True, "fp16")], rest=product([False, True], ["float32", "bf16", "fp16"]))
def test_gptq_trains_on_the_fast_path_in_every_type(run, qalora, dtype):
    write_gptq(run.model)
    outcome = run.finetune(
        base_model="gptq", qalora=qalora, bf16=dtype == "bf16", fp16=dtype == "fp16", lora_dropout=0.1, max_steps=6
    )
    assert set(tiny.read_json("run/run.json")["fast_path"]) >= EVERYTHING
    assert tiny.metrics()[-1]["loss"] < tiny.metrics()[0]["loss"] - 0.3
    assert ("--qalora would" in outcome.err) != qalora
    run.export()


def by_pefts_formula(folder):
    """The dense model with the update that PEFT's QALoraLinearVariant documents, written out."""
    model, tensors, config = (
        tiny.stock_model("dense"),
        tiny.adapter(folder),
        tiny.read_json(f"{folder}/adapter_config.json"),
    )
    for name, layer in model.named_modules():
        if (down := tensors.get(f"base_model.model.{name}.lora_A.weight")) is not None:
            up = tensors[f"base_model.model.{name}.lora_B.weight"] * config["lora_alpha"] / config["r"]

            def update(_, inputs, output, down=down, up=up):
                pooled = inputs[0].unflatten(-1, (-1, config["qalora_group_size"])).mean(-1)
                return output + pooled * pooled.shape[-1] @ down.T @ up.T

            layer.register_forward_hook(update)
    return model


@grid("group", [64], rest=[32])
def test_qalora_exports_exactly_and_to_q4_1_with_every_code_unchanged(run, group):
    codes = write_gptq(run.model, group=group)
    run.finetune(base_model="gptq", qalora=True, bf16=False, fp16=False)
    run.export(gguf="q4_1")
    trained = by_pefts_formula("run")
    assert tiny.kl(trained, tiny.stock_model("export")) < 1e-8 < 1e-2 < tiny.kl(trained, tiny.stock_model("dense"))
    assert tiny.read_json("export/export.json")["gguf_kl"] < 1e-4
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader("export/export.q4_1.gguf").tensors}
    assert sum(tensor.tensor_type == gguf.GGMLQuantizationType.Q4_1 for tensor in stored.values()) == len(codes)
    nibbles = stored["blk.1.ffn_down.weight"].data.reshape(64, -1, 20)[..., 4:]
    assert np.array_equal(
        np.concatenate([nibbles & 15, nibbles >> 4], -1).reshape(64, -1), codes["model.layers.1.mlp.down_proj.weight"]
    )
    with pytest.raises(RuntimeError, match="size mismatch"):  # On plain layers PEFT would ignore use_qalora.
        tiny.stock_model("dense", adapter="run")
    with llama_cpp.serve("export/export.q4_1.gguf") as post:
        assert_same_probabilities(post, trained, tiny.chat_tokenizer()(tiny.CORPUS[0]).input_ids, 0.15)


def test_qalora_on_gptq_resumes_from_two_fsdp_ranks(run):
    write_gptq(run.model)
    options = {
        "base_model": "gptq",
        "data_path": run.data,
        "qalora": True,
        "max_steps": 4,
        "batch_size": 5,
        "learning_rate": 1e-3,
        "val_set_size": 0,
    }
    finish(2, options | {"output_dir": "sharded", "fsdp": True, "save_steps": 2})
    run.finetune(resume_from_checkpoint="sharded/checkpoint-2", **options)
    assert tiny.distance(tiny.adapter(), tiny.adapter("sharded")) < 1e-4


def test_an_ordinary_base_is_rounded_at_load_and_stays_in_four_bits(run):
    assert "not calibrated GPTQ" in run.finetune(qalora=True, bf16=False, fp16=False).err
    run.export(gguf="q4_1")
    assert tiny.read_json("export/export.json")["gguf_kl"] < 1e-4


def test_the_clipping_search_beats_the_full_range():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    codec = Grouped()
    parts = codec.encode(weight)
    plain = gguf.dequantize(
        gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_1), gguf.GGMLQuantizationType.Q4_1
    )
    assert (codec.decode(parts, (64, 256), torch.float32) - weight).norm() < np.linalg.norm(plain - weight.numpy())


@pytest.mark.parametrize(
    ("settings", "qalora", "reason"),
    [
        ({}, False, "plain LoRA"),
        ({"act_order": True}, True, "act-order"),
        ({"bits": 8}, True, "8-bit"),
        ({"group": 16}, True, "would span"),
    ],
)
def test_an_inexact_q4_1_is_refused_and_the_merge_offered(run, settings, qalora, reason):
    write_gptq(run.model, **settings)
    run.finetune(base_model="gptq", qalora=qalora)
    error = run.export(gguf="q4_1", status=2).err
    assert reason in error and "16-bit merge" in error
    run.export()


@grid("extra", ["--fp16 --qalora"], rest=["", "--fp16", "--qalora"])
def test_qa_loras_command(run, shared, extra):
    line = f"""--model_path {shared}/gptq/group32 --bits 4 --output_dir ./output --dataset {run.data}
      --do_train True --do_eval True --do_mmlu_eval True --source_max_len 384
      --target_max_len 128 --per_device_train_batch_size 4
      --per_device_eval_batch_size 4 --gradient_accumulation_steps 4 --logging_steps 10
      --max_steps 2
      --save_strategy steps --data_seed 42 --save_steps 1000 --save_total_limit 40 --evaluation_strategy steps
      --eval_dataset_size 1024 --max_eval_samples 1000 --eval_steps 1000 --optim paged_adamw_32bit
      --mmlu_dataset {shared}/data/mmlu_zero_shot_val.jsonl --max_mmlu_samples 4 {extra}"""
    run.finetune_as_typed(*line.split())
    results = tiny.read_json("output/run.json")["results"]
    assert results["eval_loss"] < results["eval_loss_before"] and len(results["mmlu_by_subject"]) == 4
    run.export(lora_weights="output", gguf="q4_1" if "qalora" in extra else "f16")
