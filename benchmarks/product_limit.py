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

_OPERATIONS_A_WEIGHT = 4  # For each token: a multiplication and an addition, forward and backward.
_NO_LABEL = -100
_TRIES = 20


def operations_per_second(shape: torch.Size) -> float:
    """The device's rate on a weight of this shape: the best of several tries, since noise only ever slows it down."""
    device = default_device()
    weight = torch.randn(shape, device=device, dtype=default_dtype(device))
    tokens = 4096 if weight.is_cuda else 1024
    x = torch.randn(tokens, shape[1]).to(weight)
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        (x @ weight.T @ weight)[0, 0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - started)
    return _OPERATIONS_A_WEIGHT * tokens * weight.numel() / min(times)


def labelled_share(examples: str) -> float:
    """The share of the examples' tokens that have a label."""
    with open(examples) as file:
        labels = [label for line in file for label in json.loads(line)["labels"]]
    return 1 - labels.count(_NO_LABEL) / len(labels)


def main() -> None:
    name, examples = sys.argv[1:]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    head = model.get_output_embeddings()
    layers = [module for module in model.modules() if is_plain_linear(module) and module is not head]
    shapes = [dense_weight(layer).shape for layer in layers]
    stacks = [stack for key, stack in model.named_parameters() if ".experts." in key and stack.ndim == 3]

    in_layers = sum(shape.numel() for shape in shapes)
    in_head = head.weight.numel() * labelled_share(examples)
    in_experts = sum(stack[0].numel() * model.config.num_experts_per_tok for stack in stacks)
    weights_a_token = in_layers + in_head + in_experts
    rate = operations_per_second(max(shapes, key=torch.Size.numel))
    print(rate / (_OPERATIONS_A_WEIGHT * weights_a_token))


if __name__ == "__main__":
    main()
