"""A run in each GGUF type: its size, its distance from the trained model, and its answers in real llama.cpp.

    python benchmarks/gguf_types.py RUN --prompts benchmarks/requests.jsonl --imatrix nibbletune/data/example.jsonl

It needs llama.cpp's programs on PATH.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from markdown_table import print_headings, print_row

import export_hf_checkpoint
import generate

TYPES = ("q8_0", "q5_k_m", "q4_k_m", "q4_0", "q2_k")
ANSWER_TOKENS = 64


class Measured(NamedTuple):
    """One GGUF file's cells in the table."""

    mebibytes: str
    figures: str  # Its KL, the share of the fine-tune that it keeps, and how many answers are the trained model's.


def trained_answers(run: str, prompts_file: str, scratch: Path) -> list[dict[str, str]]:
    """Each `prompt`, with the `answer` that generate.py gives."""
    path = scratch / "answers.jsonl"
    flags = [f"--lora_weights={run}", f"--prompts_file={prompts_file}", f"--output_file={path}"]
    status = generate.main([*flags, f"--max_new_tokens={ANSWER_TOKENS}"])
    assert status == 0
    return [json.loads(line) for line in path.read_text().splitlines()]


def served_answers(model: Path, prompts: list[str], *flags: str) -> list[str]:
    """llama-server's greedy answers from a GGUF file."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: str) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": ANSWER_TOKENS}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
        return json.load(direct.open(request))["choices"][0]["message"]["content"]

    command = ["llama-server", "--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--jinja", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            return [ask(prompt) for prompt in prompts]
        finally:
            server.kill()


def measure(
    run: str, folder: Path, types: list[str], flags: list[str], trained: list[dict[str, str]]
) -> dict[str, Measured]:
    """Export the run with these flags, and measure its file of each type."""
    paths = [f"--lora_weights={run}", f"--output_dir={folder}", "--overwrite_output_dir"]
    status = export_hf_checkpoint.main([*paths, *flags, "--gguf", *types])
    assert status == 0
    measured = {}
    for entry in json.loads((folder / "export.json").read_text())["gguf"]:
        answers = served_answers(folder / entry["file"], [row["prompt"] for row in trained])
        same = sum(answer == row["answer"] for answer, row in zip(answers, trained, strict=True))
        measured[entry["type"]] = Measured(
            mebibytes=f"{entry['bytes'] / 2**20:.0f}",
            figures=f"{entry['kl']:.2g}, {entry['kept']:.0%}, {same}",
        )
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--imatrix", required=True)
    parser.add_argument("--types", nargs="+", default=TYPES)
    args = parser.parse_args()

    imatrix = f"--imatrix={args.imatrix}"
    original = "--merge_into=original"
    flags_by_heading = {
        "Default": [],
        "`--imatrix`": [imatrix],
        "`--merge_into original`": [original],
        "Both": [imatrix, original],
    }
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        trained = trained_answers(args.run, args.prompts, Path(scratch))
        export = Path(scratch, "export")
        columns = [measure(args.run, export, args.types, flags, trained) for flags in flags_by_heading.values()]

    print(f"KL, fine-tune kept, and how many of {len(trained)} answers are the trained model's:\n")
    print_headings("Type", "MiB", *flags_by_heading)
    for kind in args.types:
        files = [column[kind] for column in columns]
        print_row(kind, files[0].mebibytes, *(file.figures for file in files))


if __name__ == "__main__":
    main()
