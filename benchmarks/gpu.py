"""All that a GPU can tell us, with no network: the tests, our speed beside the peers', and the plan against the peak.

    make gpu          three rounds, the whole of the GPU's tests, and a plan for each memory saving
    make gpu-quick    one round, a few tests, and fewer plans

It uses the first visible card, and writes a model of 16 GB to a temporary folder (see TMPDIR).
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import compare
from compare import HERE, Job, Result
from markdown_table import print_headings, print_row

_TESTS = [
    "tests/test_gpu.py",
    "tests/kernels",
    "tests/engine/test_selfcheck.py",
    "tests/memory/test_plan.py",
    "tests/memory/test_offloading.py",
]
_QUICK_TESTS = ["tests/test_gpu.py", "-k", "nf4-bf16 or gptq-fp16 or (stock_peft and mistral)"]
_OPTIONAL_PEERS = {"trl_liger": "liger_kernel", "unsloth": "unsloth"}
_NEEDED = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "datasets", "trl", "pytest")
_GIB_FOR_8B = 20
_GIB_FOR_LARGE_MICRO_BATCHES = 60  # On a card with more, the peers take half a step at once.
_WORDS = ("set", "a", "timer", "for", "minutes", "remind", "me", "to", "call", "on", "Friday")
_DESCRIBE_CARD = """
import json, torch
from nibbletune.devices.selection import default_device
card = torch.cuda.get_device_properties(0) if default_device().type == "cuda" else None
print(json.dumps([card.name if card else None, card.total_memory / 2**30 if card else 0, torch.__version__]))
"""


class Machine(NamedTuple):
    """What the benchmarks run on."""

    card: str | None  # The first GPU's name, if there is one.
    gib: float  # Its memory.
    torch_version: str


def write_data(path: Path, rows: int, typical_words: int) -> Path:
    """Questions and answers of uneven length. What they say does not matter to a random model."""
    chance = random.Random(0)

    def text() -> str:
        length = round(typical_words * chance.lognormvariate(0, 0.5)) + 1
        return " ".join(chance.choices(_WORDS, k=length))

    path.write_text("".join(json.dumps({"question": text(), "answer": text()}) + "\n" for _ in range(rows)))
    return path


def savings(job: Job, scratch: Path, tokens: int = 16_384) -> dict[str, Result]:
    """Runs on long examples under ever lower limits: with tiles, then inputs in host memory, then layers there."""
    data = write_data(scratch / "long.jsonl", rows=8, typical_words=3 * tokens)
    job = replace(job, data=data, batch=1, timed_steps=2)
    flags = [f"--cutoff_len={tokens}", f"--source_max_len={tokens // 16}", "--gradient_checkpointing"]
    result = compare.train(job, scratch, *flags)
    runs = {f"{tokens:,} tokens": result}
    for use, share_to_save in (("activations", 0.3), ("weights", 0.5)):
        estimate = result["estimated_memory_bytes"]
        limit_bytes = sum(estimate.values()) - share_to_save * estimate[use]
        limit = f"--max_memory={limit_bytes / 2**20:.1f}MiB"
        result = compare.train(job, scratch, *flags, limit)
        runs[f"{tokens:,} tokens, {limit}"] = result
    return runs


def show_plans(runs: dict[str, Result]) -> None:
    print()
    print_headings(
        "Flags",
        "Tokens a micro-batch",
        "Layers recomputed",
        "In host memory",
        "Estimate, GiB",
        "Peak, GiB",
        "Tokens/s",
        "Mean loss",
    )
    for flags, result in runs.items():
        plan = result["plan"]
        in_host = [
            f"{name.removeprefix('host_')} {value}"
            for name, value in plan.items()
            if name.startswith("host_") and value
        ]
        print_row(
            flags,
            f"{plan['token_budget']:,}",
            plan["checkpointed_layers"],
            ", ".join(in_host) or "nothing",
            f"{sum(result['estimated_memory_bytes'].values()) / 2**30:.2f}",
            f"{result['peak_memory_bytes'] / 2**30:.2f}",
            f"{result['tokens_per_second']:,.0f}",
            f"{result['loss']:.4f}",
        )


def prepare_environment() -> None:
    """Keep the processes that we start offline, and let them import the package though it is not installed."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    paths = [str(HERE.resolve().parent)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    lacking = [package for package in _NEEDED if not importlib.util.find_spec(package)]
    if lacking:
        sys.exit(f"{sys.executable} lacks {', '.join(lacking)}. Run `make setup`, or put them on PYTHONPATH.")


def describe_machine() -> Machine:
    """The machine as another process finds it, so that this one needs no torch."""
    done = subprocess.run([sys.executable, "-c", _DESCRIBE_CARD], capture_output=True, text=True, cwd=HERE.parent)
    if done.returncode:
        sys.exit(done.stderr.strip().rpartition("\n")[2])
    return Machine(*json.loads(done.stdout.splitlines()[-1]))


def model_shape(machine: Machine, is_toy: bool) -> str:
    if is_toy:
        return "toy"
    return "llama-3-8b" if machine.gib > _GIB_FOR_8B else "llama-3-1b"


def usable_peers(machine: Machine) -> list[str]:
    """The peers that can run here. It says which cannot."""
    missing = [
        peer for peer, package in _OPTIONAL_PEERS.items() if not (machine.card and importlib.util.find_spec(package))
    ]
    if missing:
        print(f"Left out, for want of the package or a GPU: {', '.join(compare.PEERS[peer] for peer in missing)}.")
    return [peer for peer in compare.PEERS if peer not in missing]


def measure(machine: Machine, args: argparse.Namespace, scratch: Path) -> None:
    """Print our speed beside the peers', and then the plan against the peak under several flags."""
    peers = usable_peers(machine)
    model = compare.run(HERE / "random_model.py", model_shape(machine, args.toy), scratch / "model")
    job = Job(
        data=write_data(scratch / "data.jsonl", rows=256, typical_words=8 if args.toy else 100),
        batch=16,
        peer_micro_batches=2 if machine.gib > _GIB_FOR_LARGE_MICRO_BATCHES else 8,
        model=model,
        timed_steps=5 if args.quick else 10,
    )
    our_runs = compare.compare(job, peers, rounds=1 if args.quick else 3, scratch=scratch)
    print(f"\nThe fast path: {', '.join(our_runs[0]['fast_path'])}.")

    runs = {"none": our_runs[0]}
    runs["--gradient_checkpointing"] = compare.train(job, scratch, "--gradient_checkpointing")
    if not args.quick:
        runs["--qalora"] = compare.train(job, scratch, "--qalora")
        runs["--bits 8"] = compare.train(replace(job, bits=8), scratch)
    if machine.card and not args.toy:
        runs |= savings(job, scratch)
    show_plans(runs)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--toy", action="store_true", help="a tiny model, on any device, to try this script itself")
    args = parser.parse_args(argv)
    started = time.monotonic()
    prepare_environment()
    machine = describe_machine()
    if not (machine.card or args.toy):
        sys.exit("There is no GPU here. `make test` runs the GPU's code on a pretend one.")

    pytest = [sys.executable, "-m", "pytest", "-q", *(_QUICK_TESTS if args.quick else _TESTS)]
    status = subprocess.run(pytest, cwd=HERE.parent, stdout=sys.stderr).returncode

    # On several cards, Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    shape = model_shape(machine, args.toy)
    print(f"{machine.card or 'CPU'}, torch {machine.torch_version}, random weights in the shape of {shape}")
    print(f"The tests {'FAILED' if status else 'passed'}.")
    with tempfile.TemporaryDirectory() as scratch:
        measure(machine, args, Path(scratch))
    print(f"\nAll this took {(time.monotonic() - started) / 60:.1f} minutes.")
    return status


if __name__ == "__main__":
    sys.exit(main())
