"""Print the tokens a second that a model's frozen matrix products alone would allow on this device.

Every token passes each layer forward and backward, and every label the head. A shared prompt can beat this limit.
"""

import json
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nibbletune.devices.selection import default_device
from nibbletune.formats.layers import dense_weight, is_plain_linear
from nibbletune.formats.precision import default_dtype


def operations_per_second(shape: torch.Size) -> float:
    """The best of several tries, since noise only ever slows a product down."""
    device = default_device()
    weight = torch.randn(shape, device=device, dtype=default_dtype(device))
    x, times = torch.randn(4096 if weight.is_cuda else 1024, shape[1]).to(weight), []
    for _ in range(20):
        started = time.perf_counter()
        (x @ weight.T @ weight)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 4 * len(x) * weight.numel() / min(times)


def main() -> None:
    name, examples = sys.argv[1:]
    with open(examples) as file:
        labels = [label for line in file for label in json.loads(line)["labels"]]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    head = model.get_output_embeddings()
    shapes = [
        dense_weight(module).shape for module in model.modules() if is_plain_linear(module) and module is not head
    ]
    weights = sum(shape.numel() for shape in shapes) + head.weight.numel() * (1 - labels.count(-100) / len(labels))
    stacks = [stack for name, stack in model.named_parameters() if ".experts." in name and stack.ndim == 3]
    weights += sum(stack[0].numel() * model.config.num_experts_per_tok for stack in stacks)
    print(operations_per_second(max(shapes, key=torch.Size.numel)) / (4 * weights))


if __name__ == "__main__":
    main()
