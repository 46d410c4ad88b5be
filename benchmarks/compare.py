"""Run nibbletune and its peers on the same tokens, one after another, and print a table.

    python benchmarks/compare.py gsm8k banking77 chats --data_dir DIR
    python benchmarks/compare.py --data my.jsonl --rows 64 --random_model meta-llama/Llama-3.1-8B

Throughput counts the examples' own tokens, never padding, and leaves out the first step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent


class Job(NamedTuple):
    data: str
    rows: int
    batch: int
    peer_accumulates: int = 1  # The peers need smaller passes to fit into 24 GiB.
    system: str | None = None


JOBS = {
    "gsm8k": Job("gsm8k_train.jsonl", 32, 8),
    "banking77": Job("banking77_qa.jsonl", 24, 8, 2, "banking77_system.txt"),
    "chats": Job("oasst1_messages.jsonl", 24, 8, 4),
}


def run(script: Path, *arguments: object) -> str:
    """Each contender has a process of its own, and this one imports no torch, so that peaks are their own."""
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"exit status {done.returncode}: {done.stderr.strip()[-300:]}")
    return done.stdout.splitlines()[-1]


def compare(job: Job, model: str, args: argparse.Namespace, scratch: Path) -> None:
    examples, folder = scratch / "examples.jsonl", scratch / "run"
    flags = [f"--base_model={model}", f"--data_path={args.data_dir / job.data}", f"--max_train_samples={job.rows}"]
    flags += [f"--batch_size={job.batch}", f"--bits={args.bits}", "--num_epochs=1", "--val_set_size=0"]
    flags += ["--lr_scheduler_type=linear", "--warmup_steps=0"]  # Trainer's schedule, so that the losses compare.
    flags += [f"--system_prompt=@{args.data_dir / job.system}"] if job.system else []
    run(
        HERE.parent / "finetune.py",
        *flags,
        f"--dump_examples={examples}",
        f"--output_dir={folder}",
        "--overwrite_output_dir",
    )
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    ours = json.loads((folder / "run.json").read_text())["results"] | {"loss": statistics.mean(losses)}
    limit = float(run(HERE / "product_limit.py", model, examples))

    def show(name: str, result: dict[str, Any]) -> None:
        speed, memory = result["tokens_per_second"], result["peak_memory_bytes"]
        ratios = f"{ours['tokens_per_second'] / speed:.2f}x, {ours['peak_memory_bytes'] / memory:.0%}"
        print(
            f"| {name} | {speed:,.0f} | {memory / 2**30:.2f} | {result['loss']:.3f} | {speed / limit:.0%} | {ratios} |",
            flush=True,
        )

    print(
        f"\n{job.data}, {job.rows} rows, {job.batch} a step, {args.bits} bits; products alone: {limit:,.0f} tokens/s\n"
    )
    print("| | tokens/s | peak GiB | mean loss | of the limit | our speed, memory |\n|---|---|---|---|---|---|")
    show("nibbletune", ours)
    for peer in args.peers:
        sizes = f"--batch={job.batch}", f"--accumulate={job.peer_accumulates}", f"--bits={args.bits}"
        try:
            show(peer, json.loads(run(HERE / "peer.py", peer, model, examples, *sizes)))
        except ChildProcessError as error:
            print(f"{peer} failed with {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data_dir", type=Path, default=Path(), help="where the jobs' files are")
    parser.add_argument("--data", help="your own data, in place of the jobs")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--bits", type=int, default=4, choices=[4, 8, 16])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--random_model", metavar="CONFIG", help="random weights in this shape, with --model's tokenizer"
    )
    parser.add_argument("--peers", nargs="*", default=["trl_tuned"], choices=["trl", "trl_tuned", "trl_liger"])
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"no such job: {unknown.pop()}")

    with tempfile.TemporaryDirectory() as scratch:
        model = args.model
        if args.random_model:
            model = run(
                HERE / "random_model.py", args.random_model, Path(scratch, "model"), f"--tokenizer={args.model}"
            )
        for job in [Job(args.data, 32, 8)] if args.data else [JOBS[name] for name in args.jobs or JOBS]:
            compare(job._replace(rows=args.rows or job.rows, batch=args.batch or job.batch), model, args, Path(scratch))


if __name__ == "__main__":
    main()
