"""Train on drawn receipts with nibbletune and with TRL, and print a table of the whole processes' times and peaks.

    python benchmarks/pictures.py

Both train the same rows, at the same size in pixels, with rank 16 on the text model's linear layers in NF4 and an
unquantized, frozen tower. TRL recomputes no layer, which is its faster setting. We start with an empty cache.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import compare
import peer
from markdown_table import print_headings, print_row

_JOBS = {"repeated": (3, 2), "once": (1, 1)}  # Questions a picture, and epochs.
_EDGE = 512
_BATCH = 8
_LEARNING_RATE = 1e-3


def train_ours(folder: Path, epochs: int, args: argparse.Namespace) -> compare.Result:
    flags = [f"--base_model={args.model}", f"--data_path={folder / 'data'}", f"--output_dir={folder / 'run'}"]
    flags += [f"--max_pixels={_EDGE**2}", f"--num_epochs={epochs}", f"--batch_size={_BATCH}", "--val_set_size=0"]
    compare.run(compare.HERE.parent / "finetune.py", *flags, f"--learning_rate={_LEARNING_RATE}")
    results: compare.Result = json.loads((folder / "run/run.json").read_text())["results"]
    return results


def train_trl(folder: Path, epochs: int, args: argparse.Namespace) -> compare.Result:
    import datasets
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    rows = map(json.loads, (folder / "data/metadata.jsonl").read_text().splitlines())
    data = datasets.Dataset.from_list([_as_trl_has_it(row, folder / "data") for row in rows])
    lora_config = LoraConfig.from_pretrained(folder / "run")
    lora_config.inference_mode = False
    dtype = peer.dtype_of(folder / "run")
    unquantized = ["model.vision_model", "model.connector", "lm_head"]
    config = SFTConfig(
        per_device_train_batch_size=_BATCH,
        learning_rate=_LEARNING_RATE,
        max_length=None,
        activation_checkpointing=False,
        **peer.common_settings(str(folder / "trl"), dtype) | {"num_train_epochs": epochs},
    )
    trainer = SFTTrainer(
        peer.load_base(args.model, 4, dtype, AutoModelForImageTextToText, unquantized),
        args=config,
        train_dataset=data.cast_column("images", datasets.List(datasets.Image())),
        processing_class=AutoProcessor.from_pretrained(args.model, size={"longest_edge": _EDGE}),
        peft_config=lora_config,
    )
    peer.undo_unasked_bfloat16(trainer)
    return peer.timed(trainer)


def _as_trl_has_it(row: dict[str, str], folder: Path) -> dict[str, Any]:
    return {
        "images": [str(folder / row["file_name"])],
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


def _with_seconds(run: Callable[[], compare.Result]) -> tuple[float, float]:
    started = time.monotonic()
    peak = run()["peak_memory_bytes"]
    return time.monotonic() - started, peak


def _compare(job: str, folder: Path, args: argparse.Namespace) -> None:
    questions, epochs = _JOBS[job]
    sizes = [f"--receipts={args.receipts}", f"--questions={questions}"]
    compare.run(compare.HERE.parent / "demo/make_receipts.py", folder / "data", *sizes)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    trl_flags = [job, f"--trl={folder}", f"--model={args.model}"]
    our_seconds, our_peak = _with_seconds(lambda: train_ours(folder, epochs, args))
    seconds, peak = _with_seconds(lambda: json.loads(compare.run(Path(__file__), *trl_flags)))
    print_row(str(questions), str(epochs), compare.OURS, f"{our_seconds:.0f}", f"{our_peak / 2**30:.2f}", "", "")
    ratios = f"{seconds / our_seconds:.1f}x", f"{our_peak / peak:.0%}"
    print_row("", "", "TRL", f"{seconds:.0f}", f"{peak / 2**30:.2f}", *ratios)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=" or ".join(_JOBS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--receipts", type=int, default=80)
    parser.add_argument("--trl", type=Path, help="run TRL alone on this folder, and print its figures as JSON")
    args = parser.parse_args(argv)
    if args.trl:
        _, epochs = _JOBS[args.jobs[0]]
        print(json.dumps(train_trl(args.trl, epochs, args)))
        return

    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME  # The downloads stay where they are.
    print_headings("Questions a picture", "Epochs", "Trainer", "Seconds", "Peak GiB", "Our speed", "Our memory")
    for job in args.jobs or _JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            _compare(job, Path(scratch), args)


if __name__ == "__main__":
    main()
