"""What a run says of its answers with no flag, and --compare."""

import html
import re
from pathlib import Path

import pytest
import tiny
from answering import dictate

ANIMALS = ("fox", "dogs", "cat")


def results(folder="run"):
    return tiny.read_json(Path(folder, "run.json"))["results"]


def cells(path):
    rows = re.findall("<tr>(.*?)</tr>", Path(path).read_text(), re.DOTALL)
    return [[html.unescape(cell) for cell in re.findall("<pre>(.*?)</pre>", row, re.DOTALL)] for row in rows]


@pytest.fixture
def held_out():
    return [{"question": f"{animal} {number}", "answer": animal} for number in range(20, 24) for animal in ANIMALS]


@pytest.fixture
def options(held_out):
    """The cat is never trained, so its answers are wrong."""
    rows = [{"question": f"{animal} {number}", "answer": animal} for number in range(20) for animal in ANIMALS[:2]]
    files = {"data_path": tiny.write_rows("data.jsonl", rows), "valid_path": tiny.write_rows("held.jsonl", held_out)}
    return files | tiny.FLOAT32 | {"val_set_size": None, "max_steps": 30, "learning_rate": 3e-3, "batch_size": 8}


def test_short_answers_are_counted_as_the_export_gives_them(run, options, held_out):
    outcome = run.finetune(**options)
    run.export()
    model = tiny.stock_model("export")
    answers = [tiny.stock_answer(model, row["question"]) for row in held_out]
    right = sum(answer == row["answer"] for answer, row in zip(answers, held_out, strict=True))
    assert 0 < right < 12
    assert outcome.out.startswith(f"answers        {right} of 12 right, {12 - right} wrong: {right / 12:.1%} (95% ")
    assert (results()["eval_exact_match"], results()["eval_examples"]) == (pytest.approx(right / 12), 12)
    commonest = max(set(answers[2::3]), key=answers[2::3].count)
    assert ["cat", commonest, f"{answers[2::3].count(commonest)} of 4"] in [row[:3] for row in cells("run/report.html")]

    scored = run.generate(lora_weights="run", prompts_file="held.jsonl", max_new_tokens=8, compare=True).err
    assert f"exact_match    {right} of 12 right" in scored and "exact_match (base) 0 of 12 right" in scored


def test_wrong_answers_are_not_reported_as_good_news(run):
    options = {"data_path": tiny.write_rows("short.jsonl", tiny.short_sums(40)), "val_set_size": 4}
    assert "No held-out answer is right by exact_match" in run.finetune(**options).err
    page = Path("run/report.html").read_text()
    assert "<ul><li>Held-out answers: 0 of 4 right, 4 wrong" in page and "Some wrong answers" in page
    assert "answers  " not in run.finetune(**options, val_metrics="none", output_dir="unscored").out


def test_long_answers_are_not_scored_unasked(run):
    rows = [row | {"answer": row["answer"] * 9} for row in tiny.sums(12)]
    run.finetune(data_path=tiny.write_rows("long.jsonl", rows), val_set_size=2, max_steps=1)
    assert "eval_exact_match" not in results() and results()["eval_loss"]


def test_a_short_run_scores_a_sample_and_says_so(run, options, monkeypatch):
    dictate(monkeypatch, lambda number, case: case.reference)
    options |= {"valid_path": tiny.write_rows("many.jsonl", tiny.short_sums(200)), "max_steps": 1}
    notices = run.finetune(**options).err
    assert 16 <= results()["eval_examples"] < 200
    assert f"answers to {results()['eval_examples']} of the 200 held-out rows" in notices
    run.finetune(**options, val_metrics="exact_match", output_dir="all")
    assert results("all")["eval_examples"] == 200


def test_calls_are_scored_unasked(run, monkeypatch):
    dictate(monkeypatch, lambda number, case: case.reference.replace("Oslo", "Oslo" if number else "Bergen"))
    data = tiny.write_rows("calls.jsonl", [tiny.tool_row()] * 4)
    outcome = run.finetune(data_path=data, valid_path=data, val_set_size=None, max_steps=1)
    assert "3 of 4 right" in outcome.out and "by calls_right_arguments" in outcome.out
    assert (results()["eval_calls_right_tool"], results()["eval_exact_match"]) == (1, 1)

    calls = tiny.write_rows("calls.jsonl", [tiny.tool_row() | {"messages": tiny.tool_row()["messages"][:2]}])
    assert "calls_valid    0 of 1 right" in run.generate(lora_weights="run", prompts_file=calls, max_new_tokens=2).err


def test_runs_are_compared_on_the_same_rows(run, options):
    run.finetune(**options | {"output_dir": "early", "max_steps": 1, "prompt_type": "alpaca"})
    run.finetune(**options | {"output_dir": "late"})
    before = {path: path.read_bytes() for path in Path().glob("*/run.json")}
    outcome = run.finetune_as_typed("--compare", "early", "late", "--bf16=False", "--fp16=False")

    right = results("late")["eval_exact_match_right"]
    _, first, second, *_ = outcome.out.splitlines()
    assert first.split()[:4] == ["late", str(right), "of", "12"] and second.split()[:2] == ["early", "0"]
    assert f"{results('late')['eval_loss']:.4f}" in first and f"{results('early')['eval_loss']:.4f}" in second
    assert (
        f"late is right on {right} rows where early is wrong" in outcome.out
        and f"p = {2 / 2**right:.2g}" in outcome.out
    )
    assert "their losses do not compare" in outcome.out
    assert sum(row[2:3] == [f"✓ {row[1]}"] for row in cells("runs/comparison/report.html") if row) == right
    assert all(path.read_bytes() == content for path, content in before.items())


def test_runs_that_cannot_be_compared_are_refused(run):
    data = tiny.write_rows("short.jsonl", tiny.short_sums(40))
    for seed in (1, 2):
        run.finetune(data_path=data, val_set_size=2, max_steps=1, seed=seed, output_dir=f"seed{seed}")
    relabelled = tiny.write_rows("relabelled.jsonl", [row | {"answer": "So."} for row in tiny.short_sums(40)])
    run.finetune(data_path=relabelled, val_set_size=2, max_steps=1, seed=1, output_dir="other", prompt_type="alpaca")
    for words, named in (
        ("--compare seed1 other", "on different rows"),
        ("--compare seed1 seed2", "on different rows. Name data"),
        ("--compare seed1", "two runs or more"),
        ("--compare seed1 ./nowhere", "nowhere"),
        ("--compare seed1 seed2 --output_dir seed1", "holds a run"),
    ):
        assert named in run.finetune_as_typed(*words.split(), status=2).err
    words = f"--compare seed1 other --valid_path {data} --max_eval_samples 3 --val_metrics none"
    outcome = run.finetune_as_typed(*words.split())
    assert "The runs are not ranked" in outcome.out and "seed1 was trained on short.jsonl" in outcome.err
