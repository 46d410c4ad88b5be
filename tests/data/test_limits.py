"""Past a limit, input is refused at once. Below it, memory follows what is kept."""

import gzip
import json
import math
from pathlib import Path

import pytest
import tiny
from reading import examples_in, fault_in

from nibbletune.data.chat import encoder
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.readers import json_rows, large_json
from nibbletune.runs.record import PromptFormat

WORDS = "It is 12345 so, naïve café.\n\n  The quick fox. "


@pytest.fixture
def tokenized(monkeypatch):
    """The length of every text that reaches the tokenizer, which needs about a hundred bytes a character."""
    lengths, ids = [], encoder.Encoder._ids
    monkeypatch.setattr(encoder.Encoder, "_ids", lambda self, text: lengths.append(len(text)) or ids(self, text))
    return lengths


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "x"),
        ("a.json", '[{"text": "a"}, {"text": "', "x,"),
        ("a.json", '{"data": [{"text": "', "x"),
        ("a.csv", 'text\n"é', "x" * 99 + "\n"),
        ("a.txt", "", "x"),
    ],
)
def test_a_row_over_the_limit_is_refused_before_the_rest_is_expanded(name, start, filler):
    million = gzip.compress(filler.encode() * (1_000_000 // len(filler)))
    Path(f"{name}.gz").write_bytes(gzip.compress(start.encode()) + million * 40 + b"what is never reached")
    assert "longer than the limit" in fault_in(f"{name}.gz")


def test_a_row_in_a_list_is_refused_even_just_over_the_limit():
    Path("a.json").write_text(json.dumps([{"question": "q", "answer": "x" * size} for size in (1, 32_000_001, 1)]))
    assert "row 2: the row is longer than the limit" in fault_in("a.json")


@pytest.mark.parametrize("options", [{}, {"source_max_len": 30, "target_max_len": 50}])
def test_only_the_ends_of_a_long_turn_are_tokenized(run, tokenized, options):
    def row(repeats):
        return {"question": WORDS * (repeats if options else 1), "answer": WORDS * repeats}

    data = tiny.write_rows("a.jsonl", [row(20), row(50_000)])
    (short, long), _ = run.examples(data, cutoff_len=100, **options)
    assert long["labels"] == short["labels"] and long["input_ids"] == short["input_ids"]
    assert max(tokenized) < 10_000


def test_turns_past_the_cutoff_are_never_rendered(run, tokenized):
    turns = [{"role": role, "content": "It is so."} for role in ("user", "assistant") * 5000]
    (example,), outcome = run.examples(tiny.write_rows("a.jsonl", [{"messages": turns}]), cutoff_len=100)
    assert len(tokenized) < 100 and "1 cut" in outcome.out and 80 < len(example["labels"]) <= 100


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_long_document_is_tokenized_in_chunks_to_the_same_ids(tokenized, monkeypatch, kind):
    monkeypatch.setattr(encoder, "_CHUNK_CHARACTERS", 100)
    tokenizer = tiny.chat_tokenizer() if kind == "bytes" else tiny.sentencepiece(Path("pieces"))
    ids = [token for chunk in ChatFormat(tokenizer, PromptFormat()).encoder.chunks(WORDS * 100, "") for token in chunk]
    assert ids == tokenizer.encode(WORDS * 100, add_special_tokens=False) and max(tokenized) <= 201


ROWS = [{"question": f'"a": NaN, {number}', "input": math.nan, "answer": [0.5, "é"]} for number in range(30)]


@pytest.fixture
def streamed(monkeypatch):
    """Files of over 1,000 characters take the way of those that are longer than a row may be."""
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(large_json, "_CHUNK_CHARACTERS", 7)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(ROWS, indent=1),
        json.dumps({"about": {"by": ["us"]}, "data": ROWS, "count": 30}),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
    ],
    ids=["list", "wrapped", "one after another"],
)
def test_a_large_json_file_gives_the_rows_of_a_small_one(streamed, text):
    Path("a.json").write_text(text)
    assert examples_in("a.json") == examples_in(tiny.write_rows("a.jsonl", ROWS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(ROWS)[:-20], "row 30: invalid JSON"),
        (json.dumps({"train": ROWS, "test": ROWS}), "second list of rows, 'test'"),
        (json.dumps({"system": "s", "data": ROWS}), "'system' stands outside"),
        (json.dumps([*ROWS, {"text": "\U0001f600 \\ud83e \ud83d"}]), "half of a Unicode character (\\ud83d)"),
    ],
    ids=["cut off", "two lists", "a column outside", "half a character"],
)
def test_a_broken_large_json_file_is_named(streamed, text, message):
    Path("a.json").write_text(text)
    assert message in fault_in("a.json")
