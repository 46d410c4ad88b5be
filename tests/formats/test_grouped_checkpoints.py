"""AWQ and compressed-tensors bases, against the compressed-tensors library's own reading."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from compressed_tensors.compressors import IntQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from peft import PeftModel
from safetensors.torch import load_file, save_file

GROUP = 32


def scheme_of(**settings):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP} | settings
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def as_awq(weight):
    """Any words are valid codes."""
    outputs, inputs = weight.shape
    words = torch.randint(-(2**31), 2**31, (inputs + inputs // GROUP, outputs // 8), dtype=torch.int32)
    scales = (0.002 + 0.002 * torch.rand(inputs // GROUP, outputs)).half()
    stored = {"qweight": words[:inputs].clone(), "qzeros": words[inputs:].clone(), "scales": scales}
    converted = AutoAWQConverter(group_size=GROUP).process({f"layer.{name}": value for name, value in stored.items()})
    converted = {name.removeprefix("layer."): value for name, value in converted.items()}
    converted["weight_scale"] = converted["weight_scale"].float()
    return stored, PackedQuantizationCompressor.decompress(converted, scheme_of(symmetric=False))["weight"]


def compressing(compressor, scheme):
    def compress(weight):
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return compress


def compressed_tensors(compressor, layout, **settings):
    scheme = scheme_of(**settings)
    groups = {"group_0": scheme.model_dump(mode="json")}
    return compressing(compressor, scheme), {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
    }


BY_ROW = {"num_bits": 8, "strategy": "channel", "group_size": None}
FORMATS = {
    "awq": (as_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}),
    "w4a16": compressed_tensors(PackedQuantizationCompressor, "pack-quantized"),
    "with zero points": compressed_tensors(PackedQuantizationCompressor, "pack-quantized", symmetric=False),
    "w8a16": compressed_tensors(PackedQuantizationCompressor, "pack-quantized", **BY_ROW),
    "w8a8": compressed_tensors(IntQuantizationCompressor, "int-quantized", **BY_ROW),
}


def write(source, quantize, settings):
    """The checkpoint in `quantized`, and the values that it stands for in `dense`."""
    torch.manual_seed(0)
    stored = load_file(source / "model.safetensors")
    dense = dict(stored)
    for key in [key for key in stored if key.endswith("proj.weight")]:
        tensors, dense[key] = quantize(stored.pop(key))
        stored |= {key.replace("weight", suffix): tensor for suffix, tensor in tensors.items()}
    for folder, tensors in {"quantized": stored, "dense": dense}.items():
        save_file(tensors, Path(shutil.copytree(source, folder), "model.safetensors"), {"format": "pt"})
    tiny.edit_json("quantized/config.json", quantization_config=settings)


@pytest.mark.parametrize("name", FORMATS)
def test_a_base_trains_as_it_is_stored_and_merges_exactly(run, name):
    write(run.model, *FORMATS[name])
    assert "-bit " + FORMATS[name][1]["quant_method"] in run.finetune(base_model="quantized", **tiny.FLOAT32).err
    run.export()
    assert tiny.kl(PeftModel.from_pretrained(tiny.stock_model("dense"), "run"), tiny.stock_model("export")) < 1e-9
    assert "quantization_config" not in tiny.read_json("export/config.json")


def test_awqs_scales_of_activations_are_refused(run):
    write(run.model, *FORMATS["awq"])
    tensors = load_file("quantized/model.safetensors") | {"model.layers.0.mlp.act.scales": torch.ones(128)}
    save_file(tensors, "quantized/model.safetensors")
    assert "scales the output of model.layers.0.mlp.act" in run.finetune(base_model="quantized", status=2).err
