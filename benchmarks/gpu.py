"""All that a GPU can tell us, with no network: the tests, our speed beside the peers', and the plan against the peak.

    make gpu          three rounds, the whole of the GPU's tests, and a plan for each rung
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

import compare
from compare import HERE, Job, Result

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
_WORDS = ("set", "a", "timer", "for", "minutes", "remind", "me", "to", "call", "on", "Friday")
_DESCRIBE_CARD = """
import json, torch
from nibbletune.model.devices import default_device
card = torch.cuda.get_device_properties(0) if default_device().type == "cuda" else None
print(json.dumps([card.name if card else None, card.total_memory / 2**30 if card else 0, torch.__version__]))
"""


def write_data(path: Path, rows: int, typical_words: int) -> Path:
    """Questions and answers of uneven length. What they say does not matter to a random model."""
    chance = random.Random(0)

    def text() -> str:
        return " ".join(chance.choices(_WORDS, k=round(typical_words * chance.lognormvariate(0, 0.5)) + 1))

    path.write_text("".join(json.dumps({"question": text(), "answer": text()}) + "\n" for _ in range(rows)))
    return path


def rungs(job: Job, scratch: Path, tokens: int = 16_384) -> dict[str, Result]:
    """Long examples under ever lower limits: tiles, then inputs in host memory, then layers there."""
    job = replace(job, data=write_data(scratch / "long.jsonl", 8, 3 * tokens), batch=1, timed_steps=2)
    flags = f"--cutoff_len={tokens}", f"--source_max_len={tokens // 16}", "--gradient_checkpointing"
    runs = {f"{tokens:,} tokens": (last := compare.train(job, scratch, *flags))}
    for name, share in (("activations", 0.3), ("weights", 0.5)):
        estimate = last["estimated_memory_bytes"]
        limit = f"--max_memory={(sum(estimate.values()) - share * estimate[name]) / 2**20:.1f}MiB"
        runs[f"{tokens:,} tokens, {limit}"] = last = compare.train(job, scratch, *flags, limit)
    return runs


def show_plans(runs: dict[str, Result]) -> None:
    headings = "Flags", "Tokens a pass", "Layers recomputed", "In host memory", "Estimate, GiB", "Peak, GiB", "Tokens/s"
    print(f"\n| {' | '.join(headings)} | Mean loss |\n" + "|---" * 8 + "|")
    for flags, result in runs.items():
        plan, estimate, peak = (
            result["plan"],
            sum(result["estimated_memory_bytes"].values()),
            result["peak_memory_bytes"],
        )
        in_host = ", ".join(f"{name[5:]} {value}" for name, value in plan.items() if name.startswith("host_") and value)
        print(
            f"| {flags} | {plan['token_budget']:,} | {plan['checkpointed_layers']} | {in_host or 'nothing'} | "
            f"{estimate / 2**30:.2f} | {peak / 2**30:.2f} | {result['tokens_per_second']:,.0f} | {result['loss']:.4f} |"
        )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--toy", action="store_true", help="a tiny model, on any device, to try this script itself")
    args = parser.parse_args(argv)
    started = time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The package need not be installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.resolve().parent), os.environ.get("PYTHONPATH")]))
    if lacking := [package for package in _NEEDED if not importlib.util.find_spec(package)]:
        sys.exit(f"{sys.executable} lacks {', '.join(lacking)}. Run `make setup`, or put them on PYTHONPATH.")

    described = subprocess.run([sys.executable, "-c", _DESCRIBE_CARD], capture_output=True, text=True, cwd=HERE.parent)
    if described.returncode:
        sys.exit(described.stderr.strip().rpartition("\n")[2])
    card, gib, torch_version = json.loads(described.stdout.splitlines()[-1])
    if not (card or args.toy):
        sys.exit("There is no GPU here. `make test` runs the GPU's code on a pretend one.")

    tests = _QUICK_TESTS if args.quick else _TESTS
    status = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], cwd=HERE.parent, stdout=sys.stderr
    ).returncode

    # On several cards, Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    shape = "toy" if args.toy else "llama-3-8b" if gib > _GIB_FOR_8B else "llama-3-1b"
    missing = [peer for peer, package in _OPTIONAL_PEERS.items() if not (card and importlib.util.find_spec(package))]
    print(f"{card or 'CPU'}, torch {torch_version}, random weights in the shape of {shape}")
    print(f"The tests {'FAILED' if status else 'passed'}.")
    if missing:
        print(f"Left out, for want of the package or a GPU: {', '.join(compare.PEERS[peer] for peer in missing)}.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = compare.run(HERE / "random_model.py", shape, scratch / "model")
        data = write_data(scratch / "data.jsonl", 256, 8 if args.toy else 100)
        job = Job(data, 16, 2 if gib > 60 else 8, model=model, timed_steps=5 if args.quick else 10)
        peers = [peer for peer in compare.PEERS if peer not in missing]
        runs = {"none": compare.compare(job, peers, 1 if args.quick else 3, scratch)[0]}
        print(f"\nThe fast path: {', '.join(runs['none']['fast_path'])}.")
        for flag in ["--gradient_checkpointing", *([] if args.quick else ["--qalora"])]:
            runs[flag] = compare.train(job, scratch, flag)
        if not args.quick:
            runs["--bits 8"] = compare.train(replace(job, bits=8), scratch)
        if card and not args.toy:
            runs |= rungs(job, scratch)
        show_plans(runs)
    print(f"\nAll this took {(time.monotonic() - started) / 60:.1f} minutes.")
    return status


if __name__ == "__main__":
    sys.exit(main())
