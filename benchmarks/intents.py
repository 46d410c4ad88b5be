"""What a first job gives: ten of Banking77's intents with 30 messages each, judged in plain transformers.

    python benchmarks/intents.py train.csv test.csv [--sets 0 1 2] [flags for finetune.py]

For each seeded set of intents, it trains, exports, and counts the test messages that get exactly their intent.
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from export_hf_checkpoint import export
from finetune import finetune

INTENTS = 10
PROMPTS_AT_ONCE = 50
LONGEST_ANSWER = 24

Row = tuple[str, str]  # A message and its intent.


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def draw_job(train: list[Row], test: list[Row], seed: int, rows_each: int) -> tuple[list[Row], list[Row]]:
    """Some training rows of a few random intents, and all their test rows."""
    chance = random.Random(seed)
    intents = chance.sample(sorted({intent for _, intent in train}), INTENTS)
    drawn = []
    for intent in intents:
        drawn += chance.sample([row for row in train if row[1] == intent], rows_each)
    return drawn, [row for row in test if row[1] in intents]


@torch.no_grad()
def count_right(model_folder: str, rows: list[Row]) -> int:
    tokenizer = AutoTokenizer.from_pretrained(model_folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    rows = sorted(rows, key=lambda row: len(row[0]))  # For less padding.
    right = 0
    for start in range(0, len(rows), PROMPTS_AT_ONCE):
        batch = rows[start : start + PROMPTS_AT_ONCE]
        chats = [[{"role": "user", "content": message}] for message, _ in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=LONGEST_ANSWER, do_sample=False)
        prompt_length = inputs["input_ids"].shape[1]
        answers = tokenizer.batch_decode(written[:, prompt_length:], skip_special_tokens=True)
        right += sum(answer == intent for answer, (_, intent) in zip(answers, batch, strict=True))
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--sets", type=int, nargs="+", default=[0, 1, 2], help="The seeds that draw the intents.")
    parser.add_argument("--rows_each", type=int, default=30)
    arguments, flags = parser.parse_known_args()
    train = read_rows(arguments.train)
    test = read_rows(arguments.test)
    for seed in arguments.sets:
        trained, asked = draw_job(train, test, seed, arguments.rows_each)
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "intents.csv")
            with data.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("question", "answer"), *trained])
            started = time.monotonic()
            run = finetune([f"--data_path={data}", f"--output_dir={folder}/run", *flags])
            seconds = time.monotonic() - started
            exported = export([f"--lora_weights={run['output_dir']}", f"--output_dir={folder}/export"])
            right = count_right(exported["output_dir"], asked)
        score = f"{right} of {len(asked)} right ({right / len(asked):.1%})"
        print(f"set {seed} {' '.join(flags)}: {score} after {run['steps']} steps in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
