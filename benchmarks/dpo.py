"""Run DPO with nibbletune and with TRL on the same pairs, in turns, and print a table of the medians.

    python benchmarks/dpo.py pairs.jsonl

The file has `prompt`, `chosen` and `rejected` as text. Both train rank 16 on every linear layer of an NF4 base, with
the base as the reference. TRL takes two pairs a micro-batch and recomputes no layer, which is its faster setting.
Throughput includes the time for the reference, and leaves out the first step.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import compare
import peer
from markdown_table import print_headings, print_row

_TRL_MICRO_BATCH = 2
_LEARNING_RATE = 2e-5


def train_trl(args: argparse.Namespace) -> compare.Result:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    with args.data.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, args.batch * (args.steps + 1))]
    data = Dataset.from_list([{key: [{"role": roles[key], "content": row[key]}] for key in roles} for row in rows])
    dtype = peer.dtype_of(args.trl)
    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(
            per_device_train_batch_size=_TRL_MICRO_BATCH,
            gradient_accumulation_steps=args.batch // _TRL_MICRO_BATCH,
            learning_rate=_LEARNING_RATE,
            max_length=None,
            gradient_checkpointing=False,
            **peer.common_settings(scratch, dtype),
        )
        trainer = DPOTrainer(
            peer.load_base(args.model, bits=4, dtype=dtype),
            args=config,
            train_dataset=data,
            processing_class=AutoTokenizer.from_pretrained(args.model),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        peer.undo_unasked_bfloat16(trainer)
        result = peer.timed(trainer)
    return result | {"examples_per_second": (len(rows) - args.batch) / result["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=compare.Job.model)
    parser.add_argument("--batch", type=int, default=4, choices=range(2, 257, 2), metavar="N", help="pairs a step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=compare.DTYPE_FLAGS, default="auto", help="the compute type of both")
    parser.add_argument("--trl", metavar="RUN", help="run TRL alone, in this run's type, and print its figures as JSON")
    args = parser.parse_args()
    if args.trl:
        print(json.dumps(train_trl(args)))
        return

    job = compare.Job(args.data, args.batch, model=args.model, timed_steps=args.steps, dtype=args.dtype)
    trl_flags = [f"--model={args.model}", f"--batch={args.batch}", f"--steps={args.steps}"]
    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(args.rounds):
            ours.append(compare.train(job, Path(scratch), "--objective=dpo", f"--learning_rate={_LEARNING_RATE}"))
            theirs.append(json.loads(compare.run(Path(__file__), args.data, *trl_flags, f"--trl={scratch}/run")))
        limit = compare.product_limit(Path(scratch))
    print(f"Ours runs at {compare.median(ours, 'tokens_per_second') / limit:.0%} of the frozen products' limit.\n")
    print_headings("", "Pairs/s (range)", "Peak GiB", "Mean loss", "Our speed", "Our memory")
    print_row(compare.OURS, *_cells(ours, ours))
    print_row("TRL", *_cells(theirs, ours))


def _cells(runs: list[compare.Result], ours: list[compare.Result]) -> list[str]:
    speeds = [run["examples_per_second"] for run in runs]
    speed = compare.median(runs, "examples_per_second")
    memory = compare.median(runs, "peak_memory_bytes")
    return [
        f"{speed:.3f} ({min(speeds):.3f} to {max(speeds):.3f})",
        f"{memory / 2**30:.2f}",
        f"{compare.median(runs, 'loss'):.3f}",
        f"{compare.median(ours, 'examples_per_second') / speed:.2f}x",
        f"{compare.median(ours, 'peak_memory_bytes') / memory:.0%}",
    ]


if __name__ == "__main__":
    main()
