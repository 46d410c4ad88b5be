"""Print the tokens a second that the frozen matrix products alone would allow a run on this device.

    python benchmarks/product_limit.py RUN EXAMPLES

EXAMPLES is the run's --dump_examples. What a step's examples begin with in common passes each layer once, and so does
every other token, forward and backward. Every label passes the head. A reference model adds one forward pass.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nibbletune.data.packing import common_prefix
from nibbletune.devices.selection import default_device
from nibbletune.formats.layers import dense_weight, is_plain_linear

_OPERATIONS_A_WEIGHT = 2  # For each token, in one direction: a multiplication and an addition.
_HAVE_A_REFERENCE = ("dpo", "kto")
_NO_LABEL = -100
_TRIES = 20


def operations_per_second(shape: torch.Size, dtype: torch.dtype) -> float:
    """The device's rate on a weight of this shape: the best of several tries, since noise only ever slows it down."""
    weight = torch.randn(shape, device=default_device(), dtype=dtype)
    tokens = 4096 if weight.is_cuda else 1024
    x = torch.randn(tokens, shape[1]).to(weight)
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        (x @ weight.T @ weight)[0, 0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - started)
    return 2 * _OPERATIONS_A_WEIGHT * tokens * weight.numel() / min(times)


def distinct_tokens(examples: list[dict[str, Any]], rows_a_step: int) -> int:
    """The tokens that are left when each step has every beginning once."""
    rows = list(dict.fromkeys(example["row"] for example in examples))
    count = 0
    for start in range(0, len(rows), rows_a_step):
        step = sorted(example["input_ids"] for example in examples if example["row"] in rows[start:][:rows_a_step])
        shared = (common_prefix(np.array(first), np.array(second)) for first, second in itertools.pairwise(step))
        count += sum(map(len, step)) - sum(shared)
    return count


def main() -> None:
    run, dump = map(Path, sys.argv[1:])
    record = json.loads((run / "run.json").read_text())
    options = record["options"]
    examples = [json.loads(line) for line in dump.read_text().splitlines()]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options["base_model"]))
    head = model.get_output_embeddings()
    layers = [module for module in model.modules() if is_plain_linear(module) and module is not head]
    shapes = [dense_weight(layer).shape for layer in layers]
    stacks = [stack for key, stack in model.named_parameters() if ".experts." in key and stack.ndim == 3]

    in_layers = sum(shape.numel() for shape in shapes)
    in_experts = sum(stack[0].numel() * model.config.num_experts_per_tok for stack in stacks)
    labels = sum(label != _NO_LABEL for example in examples for label in example["labels"])
    products = (in_layers + in_experts) * distinct_tokens(
        examples, options["batch_size"]
    ) + head.weight.numel() * labels
    passes = 3 if options["objective"] in _HAVE_A_REFERENCE else 2
    rate = operations_per_second(max(shapes, key=torch.Size.numel), getattr(torch, record["compute_dtype"]))
    seconds = passes * _OPERATIONS_A_WEIGHT * products / rate
    print(sum(len(example["input_ids"]) for example in examples) / seconds)


if __name__ == "__main__":
    main()
