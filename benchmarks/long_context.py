"""The memory plan for long contexts and large models, from any machine. Nothing here is measured on a GPU.

python benchmarks/long_context.py peaks       the plan's estimate against the peak that is counted on fake tensors
python benchmarks/long_context.py contexts    the longest context that the plan accepts on each card
"""

import argparse
import bisect
import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import fake_gpu
import random_model
import torch
from markdown_table import print_headings, print_row

import finetune
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory import advice, forecast
from nibbletune.memory.activations import MicroBatchSize
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.model import adapters

JOBS = [  # A model's shape, the tokens of an example, and more flags.
    ("llama-3-8b", 2048, ""),
    ("llama-3-8b", 32768, ""),
    ("llama-3-8b", 100_000, ""),
    ("llama-3-8b", 4096, "--max_memory=7.5GiB"),
    ("llama-3-8b", 2048, "--plan_for=T4"),
    ("llama-3-8b", 65_000, "--plan_for=T4"),
    ("llama-3-70b", 2048, ""),
    ("llama-3-70b", 2048, "--plan_for=2x4090 --fsdp"),
    ("qwen3-30b-a3b", 4096, ""),
]
MACHINES = ("3060", "T4", "4090", "2x4090 --fsdp", "L40S", "H100")


def dry_run(shape: str, tokens: int, *flags: str, layers: int | None = None) -> tuple[Planner, MemoryPlan]:
    """The planner and the plan of a dry run on four examples of this length, trained nearly whole.

    A job that does not fit gives the nearest plan.
    """
    config = random_model.SHAPES[shape]
    tokenizer = random_model.small_tokenizer()
    changes = {"eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": layers or config.num_hidden_layers}
    with tempfile.TemporaryDirectory() as folder, patch.object(forecast, "describe", return_value={}) as describe:
        type(config).from_dict(config.to_dict() | changes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        rows = [json.dumps({"question": f"{number}", "answer": "~" * tokens}) for number in range(4)]
        Path(folder, "rows.jsonl").write_text("\n".join(rows))
        job = [f"--base_model={folder}", f"--data_path={folder}/rows.jsonl", f"--cutoff_len={tokens}"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            finetune.main([*job, f"--cache_dir={folder}", "--dry_run", "--val_set_size=0", *flags])
    assert describe.called, errors.getvalue()
    planner, plan = describe.call_args.args
    return planner, plan


def counted_peak(planner: Planner, plan: MemoryPlan) -> int:
    """The peak memory of loading and of the first step's largest micro-batch, with AdamW's two moments."""
    has_flash = Optimization.VARLEN in planner.optimizations
    with fake_gpu.loaded(planner.model, plan, shards=planner.shards, has_flash=has_flash) as (policy, tally):
        moments = [torch.empty(2, *parameter.shape) for parameter in adapters.parameters(policy.module).values()]
        batch = max(policy.batches(planner.steps[1], plan.token_budget), key=lambda batch: batch.input_ids.size)
        policy.logprobs(batch).values.neg().sum().backward()
        del moments
    return tally.peak


def show_peaks(layers: int | None) -> None:
    def gib(size: float) -> str:
        return f"{size / 2**30:.2f}"

    print_headings("Model", "Tokens", "Limit", "Plan", "Host memory", "Estimate", "Counted")
    for shape, tokens, flags in JOBS:
        planner, plan = dry_run(shape, tokens, "--plan_for=4090", *flags.split(), layers=layers)
        estimate = planner.needed(plan) - planner.estimate(plan)["runtime"]  # Fake tensors have no CUDA runtime.
        print_row(
            f"{shape} {flags}",
            f"{tokens:,}",
            gib(planner.limit),
            advice.describe(planner, plan)["plan"],
            gib(planner.host_needed(plan)),
            gib(estimate),
            gib(counted_peak(planner, plan)),
        )


def longest_context(shape: str, machine: str) -> str:
    """The longest context that fits, in whole thousands up to the model's own, and the host memory that it takes."""
    planner, _ = dry_run(shape, 64, *f"--plan_for={machine}".split())

    def plan_for(tokens: int) -> MemoryPlan:
        def whole_examples(budget: int, packed: bool) -> MicroBatchSize:
            size = max(budget // tokens, 1) * tokens
            return MicroBatchSize(size, size)

        planner.longest = tokens
        planner.largest_micro_batch = whole_examples
        return planner.choose()

    def is_too_long(tokens: int) -> bool:
        return planner.needed(plan_for(tokens)) > planner.limit

    context = planner.model.source.context_length or 0
    lengths = [*range(1000, context, 1000), context]
    first_too_long = bisect.bisect_left(lengths, True, key=is_too_long)
    if first_too_long == 0:
        return "none"
    longest = lengths[first_too_long - 1]
    host_bytes = planner.host_needed(plan_for(longest)) * planner.world.local_size
    return f"{longest:,} ({host_bytes / 2**30:.0f} GiB)"


def show_contexts() -> None:
    shapes = list(dict.fromkeys(shape for shape, _, _ in JOBS))
    print_headings("Cards", *shapes)
    for machine in MACHINES:
        print_row(machine, *(longest_context(shape, machine) for shape in shapes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["peaks", "contexts"])
    parser.add_argument("--layers", type=int, help="count the peaks at this depth, which is quicker")
    args = parser.parse_args()
    if args.table == "peaks":
        show_peaks(args.layers)
    else:
        show_contexts()


if __name__ == "__main__":
    main()
