"""A model of one decoding step on a GPU, made as roofline.py makes that of training. Its times are not measurements.

The sampler's real step runs on fake tensors of Llama 3 8B's shape. Replayed as a CUDA graph, it takes its kernels'
time. Otherwise Python has to launch each kernel, and the GPU waits if that takes longer.
"""

import argparse
import json
import math
from unittest.mock import patch

import fake_gpu
import roofline
import torch
from markdown_table import print_headings, print_row

from nibbletune.kernels.patching import forwards_replaced
from nibbletune.memory.plan import MemoryPlan
from nibbletune.sampling import decode, linears, passes, spans
from nibbletune.sampling.batching import ContinuousBatch
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.drafts import Draft
from nibbletune.sampling.requests import Request

PYTHON_LAUNCH_SECONDS = 10e-6  # An assumption, for one of torch's operations.
SHARED_TOKENS = 512
OWN_TOKENS = 128
ROOM_FOR_COPIES = {"In 4 bits, with bitsandbytes' fused product": 0, "Kept dequantized": math.inf}
_CPU = torch.device("cpu")


def count(layers: int, rows: int, room: float, card: roofline.Card) -> dict[str, float]:
    """A step's "kernels", and their "ms"."""
    prompts = [[0] * SHARED_TOKENS + [row + 1] * OWN_TOKENS for row in range(rows)]
    kernels: list[roofline.Kernel] = []
    model = roofline.empty_model(layers)
    with (
        fake_gpu.loaded(model, MemoryPlan(SHARED_TOKENS)) as (policy, tally),
        policy.inference_mode(),
        passes.plugged_into(model.module, []),
        forwards_replaced(linears.forwards(model, torch.device("cuda"), rows, room)),
        patch.object(decode, "_scores", lambda queries, keys: torch.bmm(queries, keys.mT)),  # One kernel, as on a GPU.
    ):
        cache = Cache(rows, OWN_TOKENS + 1, _CPU)
        cache.add(spans.leaves(prompts), model.module, SHARED_TOKENS, sight=None)
        batch = ContinuousBatch(model.module, cache, _CPU, SHARED_TOKENS, replays=False)
        batch.drafts = [Draft(row, Request(prompt, 1)) for row, prompt in enumerate(prompts)]
        batch.next_logits()  # The first step makes the copies.
        tally.watch = lambda *kernel: kernels.append(roofline.kernel_of(*kernel))
        batch.next_logits()
        return {"kernels": len(kernels), "ms": 1e3 * sum(map(card.seconds, kernels))}


def step(rows: int, room: float, card: roofline.Card) -> dict[str, float]:
    """The figures of a step at the model's whole depth."""
    one = count(1, rows, room, card)
    two = count(2, rows, room, card)
    whole = {key: one[key] + (roofline.MODEL.num_hidden_layers - 1) * (two[key] - one[key]) for key in two}
    return {
        "kernels_per_layer": two["kernels"] - one["kernels"],
        "kernels": whole["kernels"],
        "graph_ms": whole["ms"],
        "python_ms": max(whole["ms"], 1e3 * PYTHON_LAUNCH_SECONDS * whole["kernels"]),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--card", choices=roofline.CARDS, default="H100")
    parser.add_argument("--json", action="store_true", help="print the figures as one object")
    args = parser.parse_args(argv)

    results = {name: step(args.rows, room, roofline.CARDS[args.card]) for name, room in ROOM_FOR_COPIES.items()}
    if args.json:
        print(json.dumps(results))
        return
    print(f"A model, not a measurement: a decoding step of {args.rows} rows on the {args.card}\n")
    print_headings("NF4 weights", "Kernels a layer", "Kernels a step", "As a graph, ms", "From Python, ms")
    for name, result in results.items():
        print_row(name, *(f"{figure:,.0f}" for figure in result.values()))


if __name__ == "__main__":
    main()
