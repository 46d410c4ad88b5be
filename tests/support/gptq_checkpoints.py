"""GPTQ checkpoints, packed by code that shares nothing with the reader."""

import shutil
from pathlib import Path

import numpy as np
import tiny
import torch
from safetensors.torch import load_file, save_file


def pack(values, bits):
    """Into 32-bit words along the first axis, low bits first."""
    words = (values.reshape(-1, 32 // bits, values.shape[1]).long() << torch.arange(0, 32, bits)[:, None]).sum(1)
    return torch.from_numpy(words.numpy().astype(np.uint32).view(np.int32))


def write_gptq(source, bits=4, group=32, layout="gptq", act_order=False):
    """A GPTQ checkpoint in `gptq` with random codes, its exact values in `dense`, and the codes."""
    torch.manual_seed(0)
    packed, dense, all_codes = {}, load_file(source / "model.safetensors"), {}
    for name, weight in dict(dense).items():
        if not name.endswith("proj.weight"):
            packed[name] = weight
            continue
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // (group if group > 0 else inputs)
        shape = (int(groups.max()) + 1, outputs)
        codes, zeros = torch.randint(2**bits, (inputs, outputs)), 2 ** (bits - 1) + torch.randint(-2, 2, shape)
        scales = ((torch.rand(shape) + 0.5) * 0.3 / 2**bits).half()
        dense[name], all_codes[name] = (scales.float()[groups] * (codes - zeros[groups])).T.contiguous(), codes.T
        parts = {
            "qweight": pack(codes, bits),
            "qzeros": pack(zeros.T - int(layout == "gptq"), bits).T,
            "scales": scales,
            "g_idx": groups.int(),
        }
        packed |= {name.replace("weight", part): tensor.contiguous() for part, tensor in parts.items()}
    for folder, tensors in (("gptq", packed), ("dense", dense)):
        save_file(tensors, shutil.copytree(source, Path(folder)) / "model.safetensors", {"format": "pt"})
    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "desc_act": act_order,
        "checkpoint_format": layout,
    }
    tiny.write_rows("gptq/config.json", [tiny.read_json("gptq/config.json") | {"quantization_config": settings}])
    return all_codes
