"""Real files train with no flag but --data_path, and what is trained decodes to their answers."""

import csv
import json

import pytest
import tiny
from grids import grid


def said_by(key, text, *roles):
    return lambda row: [turn[text] for turn in row.get("messages") or row["conversations"] if turn[key] in roles]


ANSWERS = {
    "gsm8k_train.jsonl": lambda row: [row["answer"]],
    "gsm8k_test.jsonl": lambda row: [row["answer"]],
    "banking77_qa.jsonl": lambda row: [row["answer"]],
    "banking77_train.csv": lambda row: [row["category"]],
    "banking77_test.csv": lambda row: [row["category"]],
    "oasst1_messages.jsonl": said_by("role", "content", "assistant"),
    "glaive_messages_tools.jsonl": said_by("role", "content", "assistant"),
    "fastchat_dummy_conversation.json": said_by("from", "value", "gpt"),
    "glaive_toolcall_en_demo.json": lambda row: [
        turn["value"] if turn["from"] == "gpt" else None for turn in row["conversations"][1::2]
    ],
    "llmbar_preference.jsonl": lambda row: [row["chosen"]],
    "mmlu_zero_shot_val.jsonl": lambda row: [row["output"]],
    "h2ogpt_dai_faq.json": lambda row: [row["output"]],
    "h2ogpt_personality.json": lambda row: [row["input"]],
}


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=10**5)


@grid("name", ["glaive_toolcall_en_demo.json", "llmbar_preference.jsonl", "h2ogpt_personality.json"], rest=ANSWERS)
def test_the_trained_text_is_the_answers(run, shared, long_context, name):
    path, tokenizer = shared / "data" / name, tiny.chat_tokenizer()
    with path.open() as file:
        rows = list(
            csv.DictReader(file)
            if path.suffix == ".csv"
            else json.load(file)
            if path.suffix == ".json"
            else map(json.loads, file)
        )
    columns = "prompt=text,response=category" if path.suffix == ".csv" else None
    examples, _ = run.examples(path, base_model=long_context, cutoff_len=10**5, columns=columns, max_memory="999GiB")
    assert len(examples) == len(rows)
    for example, row in zip(examples, rows, strict=True):
        for trained, answer in zip(tiny.trained_texts(tokenizer, example), ANSWERS[name](row), strict=True):
            assert trained.startswith('<tool_call>\n{"name": ') if answer is None else trained == f"{answer}<|im_end|>"
    run.finetune(data_path=path, columns=columns, max_steps=1, batch_size=2)


def test_long_articles_are_trained_whole(run, shared):
    path = shared / "data/wiki_demo.txt"
    labels = [token for example in run.examples(path)[0] for token in example["labels"]]
    assert tiny.chat_tokenizer().decode(labels) == "".join(
        f"{line}<|im_end|>" for line in path.read_text().splitlines()
    )
    run.finetune(data_path=path, max_steps=1, batch_size=1)
