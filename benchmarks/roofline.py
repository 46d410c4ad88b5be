"""A model of one micro-batch's training on a GPU, for machines that have none. Its times are not measurements.

The real fast path runs on fake tensors of Llama 3 8B's shape in bfloat16, with half of the tokens trained. Each kernel
is charged the longest of three times: for its arithmetic, for its bytes, and for a launch.
"""

import argparse
import json
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import fake_gpu
import numpy as np
import torch
from markdown_table import print_headings, print_row
from random_model import SHAPES
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import AdapterOptions, HubOptions
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.formats.precision import Precision
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model import targets
from nibbletune.model.adapted import AdaptedModel


class Kernel(NamedTuple):
    """The work of one launch."""

    kind: str
    operations: float
    bytes: float


class Card(NamedTuple):
    """The rates of a GPU."""

    operations_per_second: float  # As a large product reaches them.
    bytes_per_second: float  # As a large copy does.

    def seconds(self, kernel: Kernel) -> float:
        computing = kernel.operations / self.operations_per_second
        moving = kernel.bytes / self.bytes_per_second
        return max(computing, moving, LAUNCH_SECONDS)


CARDS = {"H100": Card(650e12, 2.7e12), "4090": Card(155e12, 0.88e12)}
LAUNCH_SECONDS = 2.5e-6
EXAMPLE_TOKENS = 512
KINDS = ("frozen products", "LoRA", "element-wise", "dequantizing", "attention")
FORMATS = ("nf4", "int8", "gptq")
MODEL = SHAPES["llama-3-8b"]
_PRODUCTS = ("mm", "addmm", "addmm_")
_NARROW = 3 * AdapterOptions.lora_r  # A product with a side this short is LoRA's.


def kind_of(name: str, inputs: list[Tensor]) -> str:
    """One of KINDS."""
    if name in _PRODUCTS:
        return "LoRA" if min(*inputs[-2].shape, *inputs[-1].shape) <= _NARROW else "frozen products"
    if "attn" in name or "attention" in name:
        return "attention"
    return "dequantizing" if "dequantize" in name or "decode" in name else "element-wise"


def kernel_of(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> Kernel:
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs + outputs)
    kind = kind_of(name, inputs)
    if name in _PRODUCTS:
        rows, inner = inputs[-2].shape
        columns = inputs[-1].shape[1]
        return Kernel(kind, 2 * rows * inner * columns, moved)
    if "attn" in name:  # Causal attention skips half of its scores, and runs at half the rate of a plain product.
        operations = 4 * inputs[0].numel() * EXAMPLE_TOKENS
        return Kernel("attention", 2.5 * operations if "backward" in name else operations, moved)
    if name in ("embedding", "index", "index_select"):  # These touch only the rows that they pick.
        moved = 2 * outputs[0].nbytes
    if name == "scatter_add_":
        moved = 0
    return Kernel(kind, 0, moved)


def empty_model(layers: int) -> AdaptedModel:
    with tempfile.TemporaryDirectory() as folder:
        type(MODEL).from_dict(MODEL.to_dict() | {"num_hidden_layers": layers}).save_pretrained(folder)
        source = ModelSource(Repository(folder, HubOptions()))
    weights = FrozenWeights(source, Precision(torch.bfloat16, 4))
    return AdaptedModel(weights, targets.new_config(AdapterOptions(), source, []))


def _examples(tokens: int) -> list[Group]:
    """Examples with this many tokens in all. The second half of each is trained, and no two begin alike."""
    groups = []
    for number, offset in enumerate(range(0, tokens, EXAMPLE_TOKENS)):
        length = min(EXAMPLE_TOKENS, tokens - offset)
        ids = np.full(length, number, np.int32)
        is_trained = np.arange(length) >= length // 2
        groups.append(Group(TokenSequence(ids, is_trained)))
    return groups


def count(layers: int, tokens: int, weight_format: str, recompute: bool, keeps_weights: bool) -> Counter[Any]:
    """A micro-batch's "kernels", its "peak" beside the weights, and its milliseconds by card and kind of kernel."""
    plan = MemoryPlan(tokens, checkpointed_layers=layers if recompute else 0)
    examples = _examples(tokens)
    kernels: list[Kernel] = []
    with fake_gpu.loaded(empty_model(layers), plan, weight_format) as (policy, tally):
        (batch,) = policy.batches(examples, 2 * tokens)
        loaded_bytes = tally.held
        if keeps_weights:  # The run's first micro-batch has dequantized them.
            policy.keep_dequantized(layers)
            policy.logprobs(batch).values.sum().backward()
        tally.peak = 0
        tally.watch = lambda name, inputs, outputs: kernels.append(kernel_of(name, inputs, outputs))
        policy.logprobs(batch).values.neg().sum().backward()
    totals: Counter[Any] = Counter(kernels=len(kernels), peak=tally.peak - loaded_bytes)
    for name, card in CARDS.items():
        for kernel in kernels:
            totals[name, kernel.kind] += 1e3 * card.seconds(kernel)  # type: ignore[assignment]
    return totals


def micro_batch(
    tokens: int, weight_format: str, recompute: bool = False, keeps_weights: bool = False
) -> dict[str, Any]:
    """The figures of a micro-batch at the model's whole depth."""
    # The first layer and the last do less, and all between them are alike, so two layers and three tell the rest.
    two = count(2, tokens, weight_format, recompute, keeps_weights)
    three = count(3, tokens, weight_format, recompute, keeps_weights)
    whole = {key: two[key] + (MODEL.num_hidden_layers - 2) * (three[key] - two[key]) for key in three}
    return {
        "ms": {card: {kind: whole.get((card, kind), 0) for kind in KINDS} for card in CARDS},
        "kernels_per_layer": three["kernels"] - two["kernels"],
        "peak_bytes": whole["peak"],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--json", action="store_true", help="print the headline figures as one object")
    args = parser.parse_args(argv)

    results = {"kept": micro_batch(args.tokens, "nf4", keeps_weights=True)}
    results |= {name: micro_batch(args.tokens, name) for name in FORMATS}
    if args.json:
        figures = {f"{name}_ms": round(sum(result["ms"][args.card].values()), 1) for name, result in results.items()}
        print(json.dumps(figures | {key: results["nf4"][key] for key in ("kernels_per_layer", "peak_bytes")}))
        return
    results = {"any, kept dequantized": results.pop("kept")} | results
    results["nf4, all layers recomputed"] = micro_batch(args.tokens, "nf4", recompute=True)
    print(f"A model, not a measurement: milliseconds for a micro-batch of {args.tokens:,} tokens on the {args.card}\n")
    print_headings("Weights", "Micro-batch", *KINDS, "Kernels a layer", "GiB beside the weights")
    for name, result in results.items():
        times = result["ms"][args.card].values()
        cells = [f"{ms:.0f}" for ms in (sum(times), *times)]
        print_row(name, *cells, result["kernels_per_layer"], f"{result['peak_bytes'] / 2**30:.1f}")


if __name__ == "__main__":
    main()
