"""Run nibbletune and its peers on the same tokens, in turns, and print a table of the medians.

    python benchmarks/compare.py gsm8k banking77 chats --data_dir DIR
    python benchmarks/compare.py --data my.jsonl --batch 16 --random_model meta-llama/Llama-3.1-8B

Throughput counts the examples' own tokens, never padding, and leaves out the first step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from markdown_table import print_headings, print_row

HERE = Path(__file__).parent
OURS = "nibbletune"
PEERS = {
    "trl": "TRL as it comes",
    "trl_tuned": "TRL, tuned",
    "trl_liger": "TRL, tuned, with Liger",
    "unsloth": "Unsloth",
}
DTYPE_FLAGS = {"auto": [], "float32": ["--bf16=False", "--fp16=False"], "bfloat16": ["--bf16"]}

Result = dict[str, Any]  # One run's figures, by name.


@dataclass(frozen=True)
class Job:
    """What every contender trains."""

    data: Path
    batch: int
    peer_micro_batches: int = 1  # To a step. The peers need small ones to fit into 24 GiB.
    system: Path | None = None
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    bits: int = 4
    timed_steps: int = 5
    dtype: str = "auto"


JOBS = {
    "gsm8k": Job(Path("gsm8k_train.jsonl"), batch=8),
    "banking77": Job(Path("banking77_qa.jsonl"), batch=16, peer_micro_batches=4, system=Path("banking77_system.txt")),
    "chats": Job(Path("oasst1_messages.jsonl"), batch=4, peer_micro_batches=2),
}


def run(script: Path, *arguments: object) -> str:
    """Run a script, and return the last line that it printed.

    Each contender has a process of its own, and this one imports no torch, so that their peaks are their own.
    """
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2][:200]
        raise ChildProcessError(f"{script.name} ended with status {done.returncode}: {last_line}")
    return done.stdout.rstrip().rpartition("\n")[2]


def train(job: Job, scratch: Path, *more_flags: str, checkout: Path = HERE.parent) -> Result:
    """Train with nibbletune. It leaves the tokens that it trained on in `scratch`, for the peers."""
    scratch.mkdir(exist_ok=True)
    folder = scratch / "run"
    rows = job.batch * (job.timed_steps + 1)
    flags = [f"--base_model={job.model}", f"--data_path={job.data}", f"--bits={job.bits}", f"--batch_size={job.batch}"]
    flags += [f"--dataset_split=train[:{rows}]", "--num_epochs=1", "--val_set_size=0"]
    # The peers' rate and schedule, so that the losses compare.
    flags += ["--learning_rate=2e-4", "--lr_scheduler_type=linear", "--warmup_steps=0"]
    if job.system:
        flags.append(f"--system_prompt=@{job.system}")
    flags += [f"--dump_examples={scratch / 'examples.jsonl'}", f"--output_dir={folder}", "--overwrite_output_dir"]
    run(checkout / "finetune.py", *flags, *DTYPE_FLAGS[job.dtype], *more_flags)
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    record = json.loads((folder / "run.json").read_text())
    return record | record["results"] | {"loss": statistics.mean(losses)}


def train_peer(job: Job, scratch: Path, recipe: str) -> Result:
    sizes = [f"--batch={job.batch}", f"--accumulate={job.peer_micro_batches}", f"--bits={job.bits}"]
    return json.loads(run(HERE / "peer.py", recipe, job.model, scratch / "examples.jsonl", scratch / "run", *sizes))


def product_limit(scratch: Path) -> float:
    """In tokens a second, for the run that `train` has left there."""
    return float(run(HERE / "product_limit.py", scratch / "run", scratch / "examples.jsonl"))


def compare(
    job: Job,
    peers: Sequence[str],
    rounds: int,
    scratch: Path,
    baseline: Path | None = None,
    variants: Sequence[str] = (),
) -> list[Result]:
    """Print the table, and return our own runs."""
    aside = scratch / "aside"  # The peers take their settings from the run in `scratch` itself.
    contenders: dict[str, Callable[[], Result]] = {OURS: partial(train, job, scratch)}
    contenders |= {f"{OURS} --{flag}": partial(train, job, aside, f"--{flag}") for flag in variants}
    if baseline:
        contenders[f"{OURS} in {baseline.name}"] = partial(train, job, aside, checkout=baseline)
    contenders |= {PEERS[recipe]: partial(train_peer, job, scratch, recipe) for recipe in peers}
    results, failures = _take_turns(contenders, rounds)

    limit = product_limit(scratch)
    print(
        f"\n{job.data.name}, {job.bits} bits, {results[OURS][0]['compute_dtype']}, "
        f"{job.timed_steps} timed steps of {job.batch}, median of {rounds}; products alone: {limit:,.0f} tokens/s\n"
    )
    print_headings("", "Tokens/s (range)", "Peak GiB", "Mean loss", "Of the limit", "Our speed", "Our memory")
    for name, runs in results.items():
        if name in failures:
            print_row(name, f"failed: {failures[name]}")
        else:
            print_row(name, *_cells(runs, results[OURS], limit))
    return results[OURS]


def median(runs: list[Result], figure: str) -> float:
    return statistics.median(result[figure] for result in runs)


def _take_turns(
    contenders: dict[str, Callable[[], Result]], rounds: int
) -> tuple[dict[str, list[Result]], dict[str, str]]:
    """Each contender's runs, and the error of each that failed. Taking turns spreads a machine's drift over all."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    failures: dict[str, str] = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            if name in failures:
                continue
            try:
                result = contender()
            except ChildProcessError as error:
                if name == OURS:
                    raise
                failures[name] = str(error)
            else:
                results[name].append(result)
                print(f"{name}: {result['tokens_per_second']:,.0f} tokens/s", file=sys.stderr)
    return results, failures


def _cells(runs: list[Result], ours: list[Result], limit: float) -> list[str]:
    speeds = [result["tokens_per_second"] for result in runs]
    speed = statistics.median(speeds)
    memory = median(runs, "peak_memory_bytes")
    return [
        f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
        f"{memory / 2**30:.2f}",
        f"{median(runs, 'loss'):.3f}",
        f"{speed / limit:.0%}",
        f"{median(ours, 'tokens_per_second') / speed:.2f}x",
        f"{median(ours, 'peak_memory_bytes') / memory:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data_dir", type=Path, default=Path(), help="where the jobs' files are")
    parser.add_argument("--data", type=Path, help="your own data, in place of the jobs")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--steps", type=int, default=Job.timed_steps, help="timed steps, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bits", type=int, default=4, choices=[4, 8, 16])
    parser.add_argument("--dtype", choices=DTYPE_FLAGS, default="auto", help="the compute type of all contenders")
    parser.add_argument("--model", default=Job.model)
    parser.add_argument(
        "--random_model", metavar="CONFIG", help="random weights in this shape, with --model's tokenizer"
    )
    parser.add_argument("--peers", nargs="*", default=["trl", "trl_tuned"], choices=PEERS)
    parser.add_argument("--baseline", type=Path, help="another checkout of nibbletune, to run beside this one")
    parser.add_argument("--variants", nargs="*", default=[], help="our own flags to run beside, as in fast=False")
    args = parser.parse_args()
    for name in args.jobs:
        if name not in JOBS:
            parser.error(f"no such job: {name}")
    jobs = [Job(args.data, batch=8)] if args.data else [JOBS[name] for name in args.jobs or JOBS]

    with tempfile.TemporaryDirectory() as scratch:
        model = args.model
        if args.random_model:
            model = run(HERE / "random_model.py", args.random_model, Path(scratch, "model"), f"--tokenizer={model}")
        for job in jobs:
            job = replace(
                job,
                data=args.data_dir / job.data,
                system=args.data_dir / job.system if job.system else None,
                batch=args.batch or job.batch,
                model=model,
                bits=args.bits,
                timed_steps=args.steps,
                dtype=args.dtype,
            )
            compare(job, args.peers, args.rounds, Path(scratch), args.baseline, args.variants)


if __name__ == "__main__":
    main()
