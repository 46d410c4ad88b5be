"""Evaluation against direct computation with stock transformers, and what a run shows of it."""

import html
import math
import random
import re
import shlex
from pathlib import Path

import pytest
import tiny
import torch
from grids import grid
from processes import finish
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import FLOAT32

from nibbletune.report import findings
from nibbletune.runs.state import TrainState


def results(folder="run"):
    return tiny.read_json(Path(folder, "run.json"))["results"]


def test_an_adapter_or_a_base_alone_is_evaluated_without_training(run):
    run.finetune(max_steps=8, **FLOAT32)
    examples, before = run.examples(run.data)[0], Path("run/run.json").read_bytes()
    for adapter, folder in (("run", "tuned"), (None, "base")):
        run.finetune(
            do_train=False,
            do_eval=True,
            lora_weights=adapter,
            valid_path=run.data,
            val_set_size=None,
            output_dir=folder,
            **FLOAT32,
        )
        model, hits = tiny.stock_model(run.model, 4, adapter), []
        for example in examples:
            picks = model(input_ids=torch.tensor([example["input_ids"]])).logits[0].argmax(1).tolist()
            hits += [pick == label for pick, label in zip(picks, example["labels"][1:], strict=False) if label != -100]
        loss = tiny.stock_loss(model, examples).item()
        expected = {
            "steps": 0,
            "eval_loss": loss,
            "eval_perplexity": math.exp(loss),
            "eval_token_accuracy": sum(hits) / len(hits),
        }
        assert {name: results(folder)[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert not Path(folder, "adapter_model.safetensors").exists()
    outcome = run.finetune(do_train=False, valid_path=run.data, val_set_size=None, **FLOAT32)
    assert f"{results('tuned')['eval_loss']:.4f}" in outcome.out and Path("run/run.json").read_bytes() == before


def test_generated_answers_are_scored_before_and_after(run):
    rows = [
        {"question": "What is it?", "answer": "It is the quick brown fox"},
        {"question": "So?", "answer": "the lazy dogs jump over it"},
    ]
    held_out = tiny.write_rows("held.jsonl", [*rows, rows[0] | {"answer": "It is the quick red fox"}])
    options = {"valid_path": held_out, "val_set_size": None, "val_metrics": "exact_match,bleu,rouge"}
    run.finetune(data_path=tiny.write_rows("data.jsonl", rows), max_steps=50, learning_rate=5e-3, **options)
    scores = results()
    assert (scores["eval_exact_match_before"], scores["eval_exact_match"]) == (0, pytest.approx(2 / 3))
    assert scores["eval_rouge1"] == pytest.approx((1 + 1 + 5 / 6) / 3)
    assert scores["eval_bleu"] == pytest.approx(100 * (17 / 18 * 13 / 15 * 10 / 12 * 7 / 9) ** 0.25)


def mmlu_rows(count, seed):
    chance = random.Random(seed)
    return [
        {
            "subject": ("big_sums", "small_sums", "small_sums")[index % 3],
            "question": row["question"],
            "choices": [str(chance.random())[:4] for _ in range(4)],
            "answer": chance.randrange(4),
        }
        for index, row in enumerate(tiny.sums(count))
    ]


def mmlu_text(row):
    return (
        row["question"]
        + "".join(f"\n{letter}. {choice}" for letter, choice in zip("ABCD", row["choices"], strict=True))
        + "\nAnswer:"
    )


@pytest.mark.parametrize("shots", [0, 5])
def test_mmlu_is_what_stock_transformers_gives(run, shots):
    """Each answer key is what stock transformers picks, except in every fourth row. Any other pick would show."""
    base = tiny.save_model("base", initializer_range=0.3)  # Wide enough for the pick to depend on the prompt.
    model, tokenizer, solved, rows = (
        tiny.stock_model(base, 4),
        tiny.chat_tokenizer(),
        mmlu_rows(18, 0),
        mmlu_rows(24, 1),
    )
    marks = {"big_sums": [], "small_sums": []}
    for index, row in enumerate(rows):
        prompt = (
            f"The following are multiple choice questions (with answers) about {row['subject'].replace('_', ' ')}.\n\n"
        )
        for shot in [other for other in solved if other["subject"] == row["subject"]][:shots]:
            prompt += f"{mmlu_text(shot)} {'ABCD'[shot['answer']]}\n\n"
        logits = model(**tokenizer(prompt + mmlu_text(row), return_tensors="pt")).logits[0, -1]
        row["answer"] = (
            int(logits[[tokenizer.encode(f" {letter}")[-1] for letter in "ABCD"]].argmax()) + (index % 4 == 0)
        ) % 4
        marks[row["subject"]].append(index % 4 > 0)
    assert len({row["answer"] for index, row in enumerate(rows) if index % 4}) > 1
    tiny.write_rows("mmlu/validation.jsonl", rows), tiny.write_rows("mmlu/dev.jsonl", solved)
    run.finetune(base_model=base, do_train=False, do_mmlu_eval=True, mmlu_dataset="mmlu", mmlu_shots=shots, **FLOAT32)
    assert results()["mmlu_by_subject"] == {subject: sum(right) / len(right) for subject, right in marks.items()}


def test_mmlu_from_the_hub_is_five_shot_when_asked(run, monkeypatch):
    import datasets

    tiny.write_rows("copy/validation.jsonl", mmlu_rows(3, 0))
    load, asked = datasets.load_dataset, []
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **more: asked.append(names) or load("copy"))
    assert "needs a dev split" in run.finetune(do_mmlu_eval=True, mmlu_dataset="mmlu-fs", status=2).err
    assert "mmlu accuracy" in run.finetune(do_mmlu_eval=True).out
    assert asked == [("cais/mmlu", "all")] * 2


@grid("fsdp", [True], rest=[False])
def test_every_measure_is_the_same_on_two_ranks(run, fsdp):
    options = {
        "base_model": run.model,
        "data_path": run.data,
        "max_steps": 10,
        "batch_size": 4,
        "learning_rate": 5e-3,
        "val_set_size": 11,
    }
    options |= {
        "val_metrics": "rouge",
        "do_mmlu_eval": True,
        "mmlu_dataset": tiny.write_rows("mmlu.jsonl", mmlu_rows(9, 0)),
        **FLOAT32,
    }
    finish(2, options | {"output_dir": "two", "fsdp": fsdp})
    run.finetune(**options)
    for key in ("eval_loss", "eval_token_accuracy", "eval_rougeL", "mmlu_accuracy", "mmlu_accuracy_before"):
        assert results("two")[key] == pytest.approx(results()[key], rel=1e-3)


@pytest.mark.report
def test_the_report_is_self_contained_escaped_and_reproduces_the_run(run):
    held_out = tiny.write_rows(
        "held.jsonl", [{"question": "<script>alert(1)</script>", "answer": "<img src=x> & more"}]
    )
    run.finetune("--system_prompt", "Don't <b>", "--r", "4", valid_path=held_out, val_set_size=None)
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "&lt;img src=x&gt; &amp; more" in page
    assert not re.search(r'<script|<img|<b>|<link|href="[^#]', page)
    assert all(
        part in page for part in ("<svg", "Learning rate", "Gradient norm", "Tokens a second", "quotes your data")
    )
    command = shlex.split(html.unescape(re.findall(r"<pre>(.*)</pre>", page)[-1]))
    run.finetune_as_typed(*(word for word in command if word.startswith("--")), "--output_dir=again")
    assert tiny.distance(tiny.adapter("again"), tiny.adapter()) == 0


def test_findings_name_the_step_where_overfitting_began():
    def found(*losses, steps_per_epoch=100):
        scores = [{"step": 60 * i, "eval_loss": loss} for i, loss in enumerate(losses)]
        return " ".join(findings.warnings(TrainState(0, eval_history=scores), scores, "loss", steps_per_epoch))

    assert "has risen since step 120, a sign of overfitting" in found(3, 2, 1, 1.5)
    assert "step 120, though no row was seen twice" in found(3, 2, 1, 1.5, steps_per_epoch=180)
    assert "still falling" in found(3, 2, 1) and "risen" not in found(3, 2, 1)
    assert "no lower than before" in found(3, 4)
    history = [{"step": step, "loss": loss} for step, loss in enumerate((2.6, 17, 24, 18), 1)]
    assert "ruined" in " ".join(findings.warnings(TrainState(0), history, "loss", 1))


def test_tensorboard_events_read_back(run):
    run.finetune(report_to="tensorboard", val_set_size=2)
    events = EventAccumulator("run/tensorboard").Reload()
    for key in ("loss", "learning_rate", "eval_loss"):
        assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(
            {line["step"]: line[key] for line in tiny.metrics("run", key)}
        )


def test_wandb_keeps_the_users_project_and_a_resume_goes_on_with_its_run(run, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "PROJECT": "mine", "CACHE_DIR": "cache", "CONFIG_DIR": "config"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    init, started = wandb.init, []

    def noting(**settings):
        tracked = init(**settings)
        started.append((tracked.project, tracked.id))
        return tracked

    monkeypatch.setattr(wandb, "init", noting)
    try:
        run.finetune(report_to="wandb", max_steps=2)
        run.finetune(report_to="wandb", max_steps=4, resume_from_checkpoint="run")
        run.finetune(report_to="wandb", max_steps=5, resume_from_checkpoint="run", output_dir="branch")
    finally:
        wandb.teardown()
    first, resumed, branch = started
    assert first == resumed != branch and first[0] == branch[0] == "mine"
    assert b"grad_norm" in next(Path("wandb").glob(f"*/run-{first[1]}.wandb")).read_bytes()


def test_a_whole_file_can_be_held_out_when_nothing_is_trained(run):
    assert "40 to evaluate" in run.finetune(do_train=False, val_set_size=1000).err
