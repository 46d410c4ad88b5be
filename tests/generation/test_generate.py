"""generate.py, against transformers' own generation."""

import io
import json
import sys
from pathlib import Path

import pytest
import tiny
import torch


def stock_answer(model, *texts, tokens=8):
    tokenizer = tiny.chat_tokenizer()
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids).removesuffix("<|im_end|>")


@pytest.fixture
def tuned(run):
    if torch.cuda.is_available():
        pytest.skip("compares greedy answers in float32, and a GPU generates in half precision")
    run.finetune(output_dir="runs/tuned", max_steps=12)
    return tiny.stock_model(run.model, 4, "runs/tuned")


def test_one_prompt_from_a_flag_or_stdin_with_only_the_answer_on_stdout(run, tuned, monkeypatch):
    outcome = run.generate(prompt="What is it?", max_new_tokens=3)
    assert outcome.out == stock_answer(tuned, "What is it?", tokens=3) + "\n"
    assert "tokens/s" in outcome.err and "hit the length limit" in outcome.err
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is it?\n"))
    assert run.generate(max_new_tokens=3).out == outcome.out


def test_a_file_of_prompts_is_batched_and_compared(run, tuned):
    questions = ["Hi", "What is the sum of 1 and 2 and 3?", "What is it?"]
    Path("test.csv").write_text("text,label\n" + "".join(f"{question},yes\n" for question in questions))
    options = {"prompts_file": "test.csv", "output_file": "out/answers.jsonl", "max_new_tokens": 8, "batch_size": 2}
    run.generate("--compare", columns="prompt=text,response=label", **options)
    lines = [json.loads(line) for line in Path("out/answers.jsonl").read_text().splitlines()]
    assert [(line["prompt"], line["reference"]) for line in lines] == [(question, "yes") for question in questions]
    assert [line["answer"] for line in lines] == [stock_answer(tuned, question) for question in questions]
    with tuned.disable_adapter():
        assert [line["base_answer"] for line in lines] == [stock_answer(tuned, question) for question in questions]
    shown = run.generate("--compare", prompt="Hi", max_new_tokens=8).out
    assert "base" in shown and "tuned" in shown and lines[0]["answer"] in shown


def test_a_chat_remembers_until_it_is_reset(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdin", Terminal("one\ntwo\n/reset\ntwo\n"))
    model = tiny.stock_model(run.model)
    first = stock_answer(model, "one")
    expected = [first, stock_answer(model, "one", first, "two"), stock_answer(model, "two")]
    assert run.generate(base_model=run.model, max_new_tokens=8).out == "".join(f"{answer}\n" for answer in expected)


def test_a_stop_string_ends_the_answer_and_is_never_streamed(run, tuned):
    whole = run.generate(prompt="What is it?", max_new_tokens=20).out
    outcome = run.generate(prompt="What is it?", max_new_tokens=20, stop=". So")
    assert outcome.out == whole[: whole.index(". So")] + "\n" and "length limit" not in outcome.err


def test_sampling_follows_the_seed_and_bits_can_be_chosen(run):
    def answer(**options):
        return run.generate(base_model=run.model, prompt="Hi", max_new_tokens=12, **options).out

    assert answer(temperature=1, seed=1) == answer(temperature=1, seed=1) != answer(temperature=1, seed=2)
    assert answer(temperature=1, top_k=1) == answer()
    assert answer(bits=4) == stock_answer(tiny.stock_model(run.model, 4), "Hi", tokens=12) + "\n"


def test_bad_input(run):
    assert "no finished run" in run.generate(prompt="x", status=2).err
    assert "needs --lora_weights" in run.generate("--compare", base_model=run.model, prompt="x", status=2).err
    assert "context" in run.generate(base_model=run.model, prompt="x" * 5000, status=2).err
    assert "overwrite" in run.generate(prompts_file="a.jsonl", output_file="a.jsonl", status=2).err


def test_flags_replace_the_trained_format_and_system_prompt(run):
    for trained, flags in (
        ({"system_prompt": "Add."}, {"system_prompt": ""}),
        ({"prompt_type": "alpaca"}, {"prompt_type": "chat"}),
    ):
        run.finetune("--overwrite_output_dir", max_steps=1, **trained)
        expected = stock_answer(tiny.stock_model(run.model, 4, "run"), "Hi") + "\n"
        assert run.generate(lora_weights="run", prompt="Hi", max_new_tokens=8, **flags).out == expected
        assert run.generate(lora_weights="run", prompt="Hi", max_new_tokens=8).out != expected
