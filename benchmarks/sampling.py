"""Time generate.py beside transformers' own `generate`, on the same 4-bit base, prompts and compute type.

    python benchmarks/sampling.py --data_dir DIR

Each runs in a process of its own. Its seconds cover loading, quantizing and answering. The whole process also starts
Python and imports the libraries, which takes both equally long.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from compare import HERE, run
from markdown_table import print_headings, print_row


class Job(NamedTuple):
    """Prompts, and how long their answers may get."""

    data: str
    max_new_tokens: int
    system: str | None = None


class Timed(NamedTuple):
    """One process."""

    seconds: float
    process_seconds: float
    answers: list[str]


JOBS = {
    "GSM8K": Job("gsm8k_test.jsonl", 64),
    "Banking77 with its system prompt": Job("banking77_qa.jsonl", 16, system="banking77_system.txt"),
}
OURS = "nibbletune"


def timed(script: Path, flags: list[str], scratch: Path) -> Timed:
    answers = scratch / "answers.jsonl"
    answers.unlink(missing_ok=True)
    started = time.perf_counter()
    seconds = float(run(HERE / "after_imports.py", script, *flags, f"--output_file={answers}"))
    process_seconds = time.perf_counter() - started
    return Timed(seconds, process_seconds, [json.loads(line)["answer"] for line in answers.read_text().splitlines()])


def compare(name: str, job: Job, args: argparse.Namespace, scratch: Path) -> None:
    rows = (args.data_dir / job.data).read_text().splitlines()[: args.prompts]
    prompts = scratch / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"question": json.loads(row)["question"]}) + "\n" for row in rows))
    flags = [f"--base_model={args.model}", f"--prompts_file={prompts}", f"--batch_size={args.batch}"]
    flags.append(f"--max_new_tokens={job.max_new_tokens}")
    if job.system:
        flags.append(f"--system_prompt={(args.data_dir / job.system).read_text()}")

    peer = HERE / "peer_generate.py"
    contenders = {OURS: (HERE.parent / "generate.py", [*flags, "--bits=4"]), "transformers": (peer, flags)}
    if args.bfloat16_kernel:
        contenders["transformers, with the bfloat16 kernel"] = (peer, [*flags, "--bfloat16_kernel"])
    runs: dict[str, list[Timed]] = {contender: [] for contender in contenders}
    for _ in range(args.rounds):  # Taking turns spreads a machine's drift over all.
        for contender, (script, its_flags) in contenders.items():
            runs[contender].append(timed(script, its_flags, scratch))

    for contender, results in runs.items():
        print_row(name, contender, *_cells(results, runs[OURS]))


def _cells(results: list[Timed], ours: list[Timed]) -> list[str]:
    seconds = [result.seconds for result in results]
    process_seconds = statistics.median(result.process_seconds for result in results)
    cells = [f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})", f"{process_seconds:.1f}"]
    if results is ours:
        return [*cells, "", "", ""]
    speed = statistics.median(seconds) / statistics.median(result.seconds for result in ours)
    process_speed = process_seconds / statistics.median(result.process_seconds for result in ours)
    same = sum(first == second for first, second in zip(ours[0].answers, results[0].answers, strict=True))
    return [*cells, f"{speed:.1f}x", f"{process_speed:.1f}x", f"{same} of {len(ours[0].answers)}"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=Path(), help="where the jobs' files are")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfloat16_kernel", action="store_true", help="also time the peer with that flag")
    args = parser.parse_args(argv)

    print_headings(
        "Job", "Program", "Seconds (range)", "Whole process", "Our speed", "As a whole process", "Same answers"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in JOBS.items():
            compare(name, job, args, Path(scratch))


if __name__ == "__main__":
    main()
