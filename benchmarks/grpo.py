"""Run GRPO with nibbletune and with TRL on the same prompts, in turns, and print a table of the medians.

    python benchmarks/grpo.py gsm8k banking77 --data_dir DIR

Both train rank 16 on every linear layer of an NF4 base, with TRL's default loss. TRL samples through transformers, and
recomputes no layer, which is its faster setting. The reward is brevity, so that no group is tied. Throughput counts the
sampled tokens of whole steps, sampling and training, and leaves out the first step.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import compare
import peer
from markdown_table import print_headings, print_row

_JOBS = ("gsm8k", "banking77")
_LEARNING_RATE = 1e-5


def brevity(completions: list[list[dict[str, str]]], **unused: object) -> list[float]:
    return [-len(completion[0]["content"]) / 1000 for completion in completions]


def write_prompts(job: compare.Job, args: argparse.Namespace, path: Path) -> None:
    system = [{"role": "system", "content": (args.data_dir / job.system).read_text()}] if job.system else []
    with (args.data_dir / job.data).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, args.batch * (args.steps + 1))]
    prompts = [[*system, {"role": "user", "content": row["question"]}] for row in rows]
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def train_ours(prompts: Path, args: argparse.Namespace) -> compare.Result:
    folder = prompts.with_name("run")
    flags = [f"--base_model={args.model}", f"--data_path={prompts}", f"--output_dir={folder}", "--overwrite_output_dir"]
    flags += ["--objective=grpo", f"--reward_funcs={__file__}:brevity", "--num_epochs=1", "--val_set_size=0"]
    flags += [f"--batch_size={args.batch}", f"--max_completion_length={args.tokens}"]
    flags += [f"--num_generations={args.group}", f"--learning_rate={_LEARNING_RATE}", "--lr_scheduler_type=constant"]
    compare.run(compare.HERE.parent / "finetune.py", *flags)
    results = json.loads((folder / "run.json").read_text())["results"]
    _, *timed = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return results | {"length": sum(line["completion_length"] for line in timed) / len(timed)}


def train_trl(prompts: Path, args: argparse.Namespace) -> compare.Result:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    dtype = peer.dtype_of(prompts.with_name("run"))
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            per_device_train_batch_size=args.group,
            gradient_accumulation_steps=args.batch,
            num_generations=args.group,
            max_completion_length=args.tokens,
            learning_rate=_LEARNING_RATE,
            lr_scheduler_type="constant",
            activation_checkpointing=False,
            logging_steps=1,
            **peer.common_settings(scratch, dtype),
        )
        trainer = GRPOTrainer(
            peer.load_base(args.model, bits=4, dtype=dtype),
            reward_funcs=brevity,
            args=config,
            train_dataset=Dataset.from_list(list(map(json.loads, prompts.read_text().splitlines()))),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        peer.undo_unasked_bfloat16(trainer)
        result: dict[str, Any] = peer.timed(trainer)
    _, *lengths = (line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line)
    tokens = sum(lengths) * args.batch * args.group
    return result | {"sampled_tokens_per_second": tokens / result["seconds"], "length": sum(lengths) / len(lengths)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=" or ".join(_JOBS))
    parser.add_argument("--data_dir", type=Path, default=Path(), help="where the jobs' files are")
    parser.add_argument("--model", default=compare.Job.model)
    parser.add_argument("--batch", type=int, default=2, help="prompts a step")
    parser.add_argument("--group", type=int, default=8, help="completions a prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the longest completion")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--trl", type=Path, help="run TRL alone on these prompts, and print its figures as JSON")
    args = parser.parse_args(argv)
    if args.trl:
        print(json.dumps(train_trl(args.trl, args)))
        return

    trl_flags = [f"--{name}={getattr(args, name)}" for name in ("model", "batch", "group", "tokens")]
    print_headings("Job", "Program", "Sampled tokens/s", "Mean length", "Peak GiB", "Our speed", "Our memory")
    for name in args.jobs or _JOBS:
        ours = []
        theirs = []
        with tempfile.TemporaryDirectory() as scratch:
            prompts = Path(scratch, "prompts.jsonl")
            write_prompts(compare.JOBS[name], args, prompts)
            for _ in range(args.rounds):
                ours.append(train_ours(prompts, args))
                theirs.append(json.loads(compare.run(Path(__file__), f"--trl={prompts}", *trl_flags)))
        print_row(name, compare.OURS, *_cells(ours, ours))
        print_row("", "TRL", *_cells(theirs, ours))


def _cells(runs: list[compare.Result], ours: list[compare.Result]) -> list[str]:
    speed = compare.median(runs, "sampled_tokens_per_second")
    memory = compare.median(runs, "peak_memory_bytes")
    cells = [f"{speed:.1f}", f"{compare.median(runs, 'length'):.0f}", f"{memory / 2**30:.2f}"]
    if runs is ours:
        return [*cells, "", ""]
    our_speed = compare.median(ours, "sampled_tokens_per_second") / speed
    return [*cells, f"{our_speed:.1f}x", f"{compare.median(ours, 'peak_memory_bytes') / memory:.0%}"]


if __name__ == "__main__":
    main()
