"""What earlier releases stored still opens. The fixtures are never regenerated."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from peft import PeftModel


@pytest.fixture
def version_1():
    """Written by commit 1d09c7d, from the files beside them."""
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_1", ".", dirs_exist_ok=True)


def test_a_finished_run_of_format_1_exports_and_answers(run, version_1):
    run.export(lora_weights="finished", dtype="float32")
    assert (
        tiny.kl(PeftModel.from_pretrained(tiny.rounded_to_nf4("base"), "finished"), tiny.stock_model("export")) < 1e-8
    )
    assert run.generate(lora_weights="finished", prompt="What is it?").out == "It is so.\n"


def test_a_checkpoint_of_format_1_resumes_to_the_finished_run(run, version_1):
    outcome = run.finetune_as_typed("--config=options.yaml", "--output_dir=unfinished")
    assert "Resuming from unfinished/checkpoint-" in outcome.err
    assert tiny.distance(tiny.adapter("unfinished"), tiny.adapter("finished")) < 1e-3


def test_a_run_of_format_1_on_wrong_tokens_exports_answers_and_resumes_on_the_right_ones(run, version_1):
    """Its template opens a <think> block, which that commit never closed."""
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_1_miswritten", ".", dirs_exist_ok=True)
    run.export(lora_weights="unclosed/checkpoint-35")
    assert run.generate(base_model="export", prompt="What is it?").out.endswith("It is so.\n")
    flags = "--config=options.yaml", "--chat_template=thinking.jinja", "--output_dir=unclosed", "--logging_steps=1"
    outcome = run.finetune_as_typed(*flags)
    assert "Resuming from unclosed/checkpoint-35" in outcome.err and "the corrected ones" in outcome.err
    tokenizer, examples = tiny.chat_tokenizer(), []
    for row in map(json.loads, Path("data.jsonl").read_text().splitlines()):
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n<think>\n")
        answer = tokenizer.encode(f"\n</think>\n\n{row['answer']}<|im_end|>")
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    model = PeftModel.from_pretrained(tiny.rounded_to_nf4("base"), "unclosed/checkpoint-35")
    (resumed,) = (line for line in tiny.metrics("unclosed") if line["step"] == 36)
    assert resumed["loss"] == pytest.approx(tiny.stock_loss(model, examples).item(), rel=1e-4)


def test_a_mixture_of_format_1_keeps_its_unquantized_experts(run, version_1):
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_1_mixture", ".", dirs_exist_ok=True)
    flags = "--config=options.yaml", "--base_model=mixture", "--max_steps=4", "--output_dir=resumed"
    run.finetune_as_typed(*flags, "--resume_from_checkpoint=mixture_run/checkpoint-2")
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter("mixture_run")) < 1e-3
    run.export(lora_weights="mixture_run", dtype="float32")
    trained = PeftModel.from_pretrained(tiny.rounded_to_nf4("mixture"), "mixture_run")
    assert tiny.kl(trained, tiny.stock_model("export")) < 1e-8


def test_a_run_of_format_1_on_right_tokens_still_refuses_other_data(run, version_1):
    other = tiny.write_rows("other.jsonl", tiny.sums(2))
    flags = "--config=options.yaml", "--output_dir=unfinished", f"--data_path={other}"
    assert "differs from it in the tokenized data" in run.finetune_as_typed(*flags, status=2).err


@pytest.fixture
def later_version_1():
    """Written by commit 2e28db2 with its defaults. Every file is as new as a copy's."""
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_1_2e28db2", ".", dirs_exist_ok=True, copy_function=shutil.copy)
    for path in Path().glob("*.jsonl"):
        os.utime(path)


PROMPT = "It is <so>\n\n1. So\n\n2. So"


@pytest.mark.parametrize(
    "words", [["--config=options.yaml", "--output_dir=unfinished"], ["--resume_from_checkpoint=unfinished"]]
)
def test_a_run_of_2e28db2_resumes_with_its_own_rate_tokens_and_rows(run, later_version_1, words):
    outcome = run.finetune_as_typed(*words)
    assert "Resuming from unfinished/checkpoint-2" in outcome.err and "corrected" not in outcome.err
    assert tiny.distance(tiny.adapter("unfinished"), tiny.adapter("finished")) < 1e-5
    resumed, finished = tiny.read_json("unfinished/run.json"), tiny.read_json("finished/run.json")
    assert resumed["results"]["eval_loss"] == pytest.approx(finished["results"]["eval_loss"], rel=1e-5)
    assert resumed["format_version"] == 2 and resumed["options"]["learning_rate"] == 2e-4

    run.finetune_as_typed("--resume_from_checkpoint=unfinished", "--num_epochs=4")  # Now from its own new record.
    assert tiny.read_json("unfinished/run.json")["data_fingerprint"] == finished["data_fingerprint"]


def test_a_run_and_an_export_of_2e28db2_answer_export_and_score_as_they_did(run, later_version_1):
    answers = tiny.read_json("answers.json")
    run.export(lora_weights="finished")
    for model, answer in (
        ({"lora_weights": "finished"}, answers["finished"]),
        ({"base_model": "exported"}, answers["exported"]),
        ({"base_model": "export"}, answers["exported"]),
    ):
        assert run.generate(prompt=PROMPT, max_new_tokens=8, **model).out == f"{answer}\n"
    new, old = (transformers.AutoTokenizer.from_pretrained(name).encode(PROMPT) for name in ("export", "exported"))
    assert new == old and tiny.kl(tiny.stock_model("exported"), tiny.stock_model("export")) < 1e-8

    run.finetune_as_typed("--do_train=False", "--lora_weights=finished", "--output_dir=scored")
    scored, finished = (tiny.read_json(f"{name}/run.json")["results"]["eval_loss"] for name in ("scored", "finished"))
    assert scored == pytest.approx(finished, rel=1e-5)


def test_a_run_of_2e28db2_that_lost_its_passages_goes_on_with_them(run, later_version_1):
    flags = "--resume_from_checkpoint=no_passage", "--dump_examples=dump.jsonl"
    outcome = run.finetune_as_typed(*flags)
    assert "Resuming from no_passage/checkpoint-2" in outcome.err and "the corrected ones" in outcome.err
    ids = json.loads(Path("dump.jsonl").read_text().splitlines()[0])["input_ids"]
    assert "It is the fox." in transformers.AutoTokenizer.from_pretrained("base").decode(ids)
    # Against the reference's scores for the rows without their passage, the rewards would be far from 0.
    assert tiny.metrics("no_passage")[-1]["loss"] == pytest.approx(0.69, abs=0.02)


def test_a_run_of_2e28db2_still_refuses_rows_that_were_edited(run, later_version_1):
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("Steps", "Stops"))
    error = run.finetune_as_typed("--config=options.yaml", "--output_dir=unfinished", status=2).err
    assert "differs from it in the tokenized data" in error


@pytest.mark.parametrize(("name", "trained", "held_out"), [("on_folder", 8, 2), ("on_sheets", 5, 0)])
def test_a_run_of_2e28db2_goes_on_where_a_new_one_would_ask_or_read_more(run, later_version_1, name, trained, held_out):
    """The folder has a doubtful file name and numbers for answers. Of the workbook, one sheet was read."""
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_1_2e28db2_guessed", ".", dirs_exist_ok=True)
    shutil.copy(tiny.ROOT / "tests/data/cases/sheets.xlsx", ".")
    outcome = run.finetune_as_typed(f"--resume_from_checkpoint={name}", "--max_steps=3")
    assert f"Resuming from {name}/checkpoint-2" in outcome.err and "the corrected ones" in outcome.err
    assert f"{trained} to train on (0 duplicated), {held_out} held out" in outcome.err


@pytest.fixture
def version_2():
    """Written with the defaults, from the base and the data of 2e28db2's runs."""
    earlier = tiny.ROOT / "tests/fixtures/format_1_2e28db2"
    shutil.copytree(earlier / "base", "base")
    shutil.copy(earlier / "data.jsonl", ".")
    shutil.copytree(tiny.ROOT / "tests/fixtures/format_2", ".", dirs_exist_ok=True)


def test_a_checkpoint_of_format_2_resumes_to_the_finished_run(run, version_2):
    run.finetune_as_typed("--resume_from_checkpoint=finished/checkpoint-2", "--output_dir=resumed")
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter("finished")) < 1e-3
    resumed, finished = (tiny.read_json(f"{name}/run.json")["results"]["eval_loss"] for name in ("resumed", "finished"))
    assert resumed == pytest.approx(finished, rel=1e-4)


def test_a_run_and_an_export_of_format_2_answer_and_export_as_they_did(run, version_2):
    answers = tiny.read_json("answers.json")
    assert run.generate(prompt=PROMPT, max_new_tokens=8, lora_weights="finished").out == f"{answers['finished']}\n"
    assert run.generate(prompt=PROMPT, max_new_tokens=8, base_model="exported").out == f"{answers['exported']}\n"
    run.export(lora_weights="finished")
    assert tiny.kl(tiny.stock_model("exported"), tiny.stock_model("export")) < 1e-6
