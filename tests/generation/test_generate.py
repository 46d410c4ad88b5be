"""generate.py, against transformers' own generation."""

import io
import itertools
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from tiny import stock_answer

from nibbletune.data.chat.format import ChatFormat
from nibbletune.generation.assistant import Assistant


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
    outcome = run.generate("--compare", columns="prompt=text,response=label", **options)
    assert "test.csv: 3 rows, prompt=text, response=label\n" in outcome.err
    lines = [json.loads(line) for line in Path("out/answers.jsonl").read_text().splitlines()]
    assert [(line["prompt"], line["reference"]) for line in lines] == [(question, "yes") for question in questions]
    assert [line["answer"] for line in lines] == [stock_answer(tuned, question) for question in questions]
    with tuned.disable_adapter():
        assert [line["base_answer"] for line in lines] == [stock_answer(tuned, question) for question in questions]
    shown = run.generate("--compare", prompt="Hi", max_new_tokens=8).out
    assert "base" in shown and "tuned" in shown and lines[0]["answer"] in shown


@pytest.fixture
def keyboard(monkeypatch):
    monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
    with create_pipe_input() as keys, create_app_session(keys):
        yield keys.send_text


def test_a_chat_remembers_until_it_is_reset(run, keyboard):
    keyboard("one\rtwo\r/reset\rtwo\r\x04")
    model = tiny.stock_model(run.model)
    first = stock_answer(model, "one")
    expected = [first, stock_answer(model, "one", first, "two"), stock_answer(model, "two")]
    assert run.generate(base_model=run.model, max_new_tokens=8).out == "".join(f"{answer}\n" for answer in expected)


def test_tools_reach_the_prompt_and_a_call_is_a_reference(run, keyboard, monkeypatch):
    row, asked, prompt = tiny.tool_row(), [], ChatFormat.prompt
    (example,), _ = run.examples(tiny.write_rows("data.jsonl", [row]))
    monkeypatch.setattr(ChatFormat, "prompt", lambda *given: asked.append(prompt(*given)) or asked[-1])
    Path("tools.json").write_text(json.dumps([row["tools"][0]["function"]], indent=2), encoding="utf-16")
    ask = partial(run.generate, base_model=run.model, max_new_tokens=2, tools="tools.json")
    ask(prompt="Weather?")
    assert asked[0] == example["input_ids"][: len(asked[0])] and example["labels"][len(asked[0])] != -100
    line = json.loads(ask(prompts_file=tiny.write_rows("call.jsonl", [{"messages": row["messages"][:2]}])).out)
    assert line["reference"] + "<|im_end|>" == tiny.trained_texts(tiny.chat_tokenizer(), example)[0]
    keyboard("Weather?\r/result Sleet\r\x04")
    ask()
    assert "<tool_response>\nSleet" in tiny.chat_tokenizer().decode(asked[-1])
    for text in ("[1]", "{", '[{"description": "No name."}]'):
        Path("tools.json").write_text(text)
        assert "cannot use --tools" in ask(prompt="Hi", status=2).err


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
    Path("link").hardlink_to(tiny.write_rows("set/a.jsonl", [{"question": "q"}]))
    assert "overwrite" in run.generate(base_model=run.model, prompts_file="set", output_file="link", status=2).err


def test_earlier_answers_stay_until_the_new_ones_are_whole(run, monkeypatch):
    Path("answers.jsonl").write_text("earlier\n")
    options = {"base_model": run.model, "output_file": "answers.jsonl", "max_new_tokens": 2, "batch_size": 1}
    rows = [{"question": "x" * (5000 if number == 17 else 1)} for number in range(1, 20)]
    assert "a.jsonl, line 17" in run.generate(prompts_file=tiny.write_rows("a.jsonl", rows), status=2, **options).err

    options["prompts_file"] = tiny.write_rows("a.jsonl", rows[:3])
    with interrupted_after(2):
        run.generate(status=130, **options)
    assert (
        Path("answers.jsonl").read_text() == "earlier\n" and Path("answers.jsonl.partial").read_text().count("\n") == 2
    )
    run.generate(**options)
    assert Path("answers.jsonl").read_text().count("\n") == 3 and not Path("answers.jsonl.partial").exists()


def interrupted_after(count):
    result, calls = Assistant._result, itertools.count()

    def interrupting(*arguments):
        if next(calls) == count:
            raise KeyboardInterrupt
        return result(*arguments)

    return mock.patch.object(Assistant, "_result", interrupting)


def test_a_file_of_answers_goes_on_after_a_kill_and_is_scored_whole(run):
    options = {"base_model": run.model, "max_new_tokens": 3, "temperature": 1, "seed": 5, "batch_size": 2}
    options["prompts_file"] = tiny.write_rows("a.jsonl", tiny.short_sums(7))
    run.generate(**options, output_file="whole.jsonl")
    with interrupted_after(3):
        run.generate(**options, output_file="cut.jsonl", status=130)
    with open("cut.jsonl", "a") as file:
        file.write('{"prompt": "What is')
    notices = run.generate(**options, output_file="cut.jsonl").err
    assert "Going on after the 3 answers" in notices and "0 of 7 right" in notices
    assert Path("cut.jsonl").read_text() == Path("whole.jsonl").read_text()

    with interrupted_after(3):
        run.generate(**options, output_file="other.jsonl", status=130)
    assert "starts again" in run.generate(**options | {"seed": 6}, output_file="other.jsonl").err


def test_a_file_with_the_runs_columns_is_read_as_its_data_was(run):
    Path("train.csv").write_text("text,category\n" + "".join(f"Card {number},lost\n" for number in range(8)))
    run.finetune(data_path="train.csv", columns="prompt=text,response=category", max_steps=1)

    def first_answer(content, **options):
        Path("test.csv").write_text(content)
        return json.loads(run.generate(lora_weights="run", prompts_file="test.csv", max_new_tokens=1, **options).out)

    assert first_answer("text,category\nHi,found\n")["reference"] == "found"
    assert "reference" not in first_answer("text,category\nHi,found\n", columns="prompt=text")
    assert first_answer("question\nHi\n")["prompt"] == "Hi"


LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 48, "short_factor": [1] * 8}


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("gpt2", {"n_positions": 64}, {}),
        ("llama", {"rope_parameters": LONG_ROPE | {"long_factor": [9] * 8, "factor": 4.0}}, {}),
        ("gpt2", {}, {"prompt_type": "raw", "repetition_penalty": 100.0}),
        ("llama", {}, {"temperature": 1.0, "seed": 1}),
    ],
    ids=["context", "longrope", "penalty", "sampling"],
)
def test_an_answer_does_not_depend_on_its_batch(run, family, config, options):
    if torch.cuda.is_available():
        pytest.skip("compares answers in float32, and a GPU generates in half precision")
    base = tiny.save_model("base", family, **config)
    if "repetition_penalty" in options:  # The token to pad with is also the one to stop at, and here the likeliest.
        model = tiny.stock_model(base)
        model.transformer.ln_f.bias.data = 20 * model.lm_head.weight.data[tiny.chat_tokenizer().eos_token_id]
        model.save_pretrained(base)
    prompts = tiny.write_rows("a.jsonl", [{"question": text} for text in ("Hi", "x" * 48, "What is it?")])
    alone, together = (
        run.generate(base_model=base, prompts_file=prompts, max_new_tokens=20, batch_size=size, **options).out
        for size in (1, 3)
    )
    assert together == alone


def test_flags_replace_the_trained_format_and_system_prompt(run):
    for trained, flags in (
        ({"system_prompt": "Add."}, {"system_prompt": ""}),
        ({"prompt_type": "alpaca"}, {"prompt_type": "chat"}),
    ):
        run.finetune("--overwrite_output_dir", max_steps=1, **trained)
        expected = stock_answer(tiny.stock_model(run.model, 4, "run"), "Hi") + "\n"
        assert run.generate(lora_weights="run", prompt="Hi", max_new_tokens=8, **flags).out == expected
        assert run.generate(lora_weights="run", prompt="Hi", max_new_tokens=8).out != expected
