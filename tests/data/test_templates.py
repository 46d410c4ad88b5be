"""Prompt layouts to the character, and any text under some real chat templates, token by token."""

import functools
import json
import re
import tempfile
from pathlib import Path

import chat_templates
import datasets
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tool_row

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.data.rows import RowParser
from nibbletune.runs.record import PromptFormat

LLAMA3 = ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>", ("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>"))
CHATML = (None, "<|im_end|>", "<|im_end|>", ("<|im_start|>",))
GEMMA = ("<bos>", "<eos>", "<end_of_turn>", ("<start_of_turn>",))
FAMILIES = {  # BOS, EOS, the stop token, other control tokens.
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2", "llama3_training"), LLAMA3),
    **dict.fromkeys(("smollm2", "qwen2_5"), CHATML),
    **dict.fromkeys(("gemma", "gemma3"), GEMMA),
    "mistral": ("<s>", "</s>", "</s>", ()),
    "phi3": (None, "<|endoftext|>", "<|end|>", ("<|user|>", "<|assistant|>", "<|system|>")),
}


@functools.cache
def chat_for(family):
    bos, eos, stop, others = FAMILIES[family]
    if family == "mistral":
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = tiny.sentencepiece(Path(folder))
    else:
        special = tuple(dict.fromkeys(filter(None, (bos, eos, stop, *others))))
        splitter = None if family == "smollm2" else tiny.split_by(tiny.QWEN_SPLITTING)
        tokenizer = tiny.byte_level(special, splitter, bos, eos)
    tokenizer.chat_template = (chat_templates.FOLDER / f"{family}.jinja").read_text()
    return ChatFormat(tokenizer, PromptFormat())


def flat(spans):
    return [token for span in spans for token in span.ids]


def answers(chat, spans):
    return [chat.tokenizer.decode(span.ids) for span in spans if span.is_answer]


words = st.sampled_from(
    ["the", "It's", " ", "  ", "\n", "\n\n", "12345", "日本", "é", "{{ x }}", "assistant", ".", '"', "\\"]
)
texts = st.lists(words, min_size=1, max_size=6).map("".join).filter(str.strip)
replies = st.one_of(texts, st.builds("<think>\n{}\n</think>\n\n{}".format, texts, texts))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(system=st.none() | texts, exchanges=st.lists(st.tuples(texts, replies), min_size=1, max_size=3))
def test_the_answers_are_trained_and_the_generation_prompt_comes_first(family, system, exchanges):
    chat, stop = chat_for(family), FAMILIES[family][2]
    tokenizer, turns = chat.tokenizer, [{"role": "system", "content": system}] if system else []
    for question, answer in exchanges:
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    spans = list(chat.example(Conversation(turns)))

    trims = family.startswith(("llama3", "gemma"))
    expected = [(answer.strip() if trims else answer) + stop for _, answer in exchanges]
    assert answers(chat, spans) == expected
    prompt = chat.prompt(Conversation(turns[:-1]))
    assert flat(spans[:-1]) == prompt
    assert flat(spans).count(tokenizer.bos_token_id) == bool(FAMILIES[family][0])
    if len(exchanges) == 1 and not (system and family == "gemma"):
        assert prompt == tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_history_has_the_tokens_that_transformers_gives_it(family):
    chat = chat_for(family)
    turns = [{"role": role, "content": "It is so."} for role in ("user", "assistant", "user", "assistant", "user")]
    assert (
        chat.prompt(Conversation(turns))
        == chat.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_and_results_survive_every_template_and_spelling(family):
    chat, row = chat_for(family), tool_row()
    spans = list(chat.example(RowParser(()).parse(row)[1]))
    call, answer = answers(chat, spans)
    assert '{"city": "Oslo", "days": 2}' in call and "forecast" in call and call.endswith(FAMILIES[family][2])
    assert answer == "Take a coat." + FAMILIES[family][2]
    context = chat.tokenizer.decode(flat([span for span in spans if not span[1]]))
    assert "Looks ahead." in context and "Sleet" in context and "Oslo" not in context
    assert bool(chat.renderer().template.tools_notice) == (not family.startswith(("qwen", "llama3_1", "llama3_2")))

    saved = chat.tokenizer.apply_chat_template(
        row["messages"][:-1],
        row["tools"],
        chat_template=chat.renderer().template.text,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert chat.tokenizer.decode(flat(spans[:-1])).replace(" ", "") == saved.replace(" ", "")

    function, schema = row["messages"][1]["tool_calls"][0]["function"], row["tools"][0]["function"]
    older = [
        row["messages"][0],
        {"role": "assistant", "function_call": function},
        {"role": "function", "content": "Sleet"},
    ]
    sharegpt = zip(
        ("human", "function_call", "observation", "gpt"),
        ("Weather?", json.dumps(function), "Sleet", "Take a coat."),
        strict=True,
    )
    for other in (
        tool_row(as_string=True),
        {
            "messages": [
                row["messages"][0],
                {
                    "role": "assistant",
                    "tool_calls": [function | {"arguments": json.dumps(json.dumps(function["arguments"]))}],
                },
                *row["messages"][2:],
            ],
            "tools": [schema],
        },
        {
            "messages": [
                row["messages"][0],
                {"role": "tool_call", "content": json.dumps(function)},
                {"role": "tool_response", "content": "Sleet"},
                row["messages"][3],
            ],
            "tools": [schema],
        },
        {
            "contents": [
                {"parts": [{"text": "Weather?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "forecast", "args": function["arguments"]}}]},
                {"parts": [{"functionResponse": {"response": "Sleet"}}]},
                {"role": "model", "parts": [{"text": "Take a coat."}]},
            ],
            "tools": [{"functionDeclarations": [schema]}],
        },
        {
            "messages": [
                row["messages"][0],
                {"role": "assistant", "content": [{"toolUse": {"name": "forecast", "input": function["arguments"]}}]},
                {"role": "user", "content": [{"toolResult": {"content": [{"text": "Sleet"}]}}]},
                row["messages"][3],
            ],
            "toolConfig": {
                "tools": [
                    {
                        "toolSpec": {
                            "name": "forecast",
                            "description": "Looks ahead.",
                            "inputSchema": {"json": schema["parameters"]},
                        }
                    }
                ]
            },
        },
        {"messages": [*older, row["messages"][3]], "functions": [schema]},
        {"conversations": [{"from": role, "value": text} for role, text in sharegpt], "tools": json.dumps([schema])},
    ):
        assert list(chat.example(RowParser(()).parse(other)[1])) == spans


def test_a_row_renders_the_same_alone_as_beside_rows_with_other_schemas(run):
    alone, outcome = run.examples(tiny.write_rows("alone.jsonl", [tool_row()]))
    assert "no place for tool calls" in outcome.err
    rows = [tool_row(), tool_row("town")]
    datasets.Dataset.from_list(rows).to_parquet("both.parquet")
    for path in (tiny.write_rows("both.jsonl", rows), "both.parquet"):
        assert run.examples(path)[0][0] == alone[0]


CHAT = {"system": "S", "history": [["u", "a"]], "instruction": "I"}
WITH = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)
WITHOUT = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


@pytest.mark.parametrize(
    ("prompt_type", "row", "expected"),
    [
        ("0", {"instruction": "I", "input": "X"}, "I: X\n[O$]"),
        ("plain", {"instruction": "", "input": "X"}, "X\n[O$]"),
        ("plain", {"instruction": "I", "input": ""}, "I\n[O$]"),
        (
            "1",
            {"instruction": "I", "input": "X"},
            WITH + "\n\n### Instruction:\nI\n### Input:\nX\n\n### Response:\n[O$]",
        ),
        (
            "alpaca",
            {"instruction": "I", "input": "X"},
            WITH + "\n\n### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n[O$]",
        ),
        ("auto", {"instruction": "I"}, WITHOUT + "\n\n### Instruction:\nI\n\n### Response:\n[O$]"),
        ("3", {"instruction": "I", "input": "X"}, "<human>: I\nX\n<bot>:[O$]"),
        ("human_bot", {"instruction": "I"}, "<human>: I\n<bot>:[O$]"),
        (
            "alpaca",
            CHAT,
            f"S\n\n{WITHOUT}\n\n### Instruction:\nu\n\n### Response:\n[a$]"
            "\n\n### Instruction:\nI\n\n### Response:\n[O$]",
        ),
        ("human_bot", CHAT, "S\n<human>: u\n<bot>:[a$]\n<human>: I\n<bot>:[O$]"),
        ("plain", CHAT, "S\nu\n[a$]\nI\n[O$]"),
        ("raw", CHAT, "S\nu[a$]I[O$]"),
        ("vicuna", CHAT, "S USER: u ASSISTANT:[ a$]USER: I ASSISTANT:[ O$]"),
        (
            "vicuna",
            {"instruction": "I", "history": [["u", "a"]]},
            VICUNA + " USER: u ASSISTANT:[ a$]USER: I ASSISTANT:[ O$]",
        ),
    ],
)
def test_layouts_to_the_character(run, prompt_type, row, expected):
    tokenizer = tiny.byte_level(("<s>", "</s>"), bos="<s>")
    tokenizer.save_pretrained("tokenizer")
    data, expected = tiny.write_rows("data.jsonl", [row | {"output": "O"}]), expected.replace("$", "</s>")
    (example,), _ = run.examples(data, tokenizer="tokenizer", prompt_type=prompt_type)
    assert tokenizer.decode(example["input_ids"]) == "<s>" + re.sub(r"[\[\]]", "", expected)
    assert tiny.trained_texts(tokenizer, example) == re.findall(r"\[(.*?)\]", expected)


@pytest.mark.parametrize("prompt_type", ["alpaca", "vicuna", "human_bot"])
def test_sentencepiece_gets_no_extra_space_between_prompt_and_answer(prompt_type):
    chat = ChatFormat(tiny.sentencepiece(Path("tokenizer")), PromptFormat(prompt_type))
    row = Conversation([{"role": role, "content": "the sum"} for role in ("user", "assistant") * 2])
    text = "".join(piece.text for piece in chat.renderer().example(row, set()))
    assert flat(chat.example(row)) == chat.tokenizer(text, add_special_tokens=False).input_ids


def test_a_broken_template_is_one_clear_error(run):
    Path("broken.jinja").write_text("{% for m in messages %}")
    assert "Mend --chat_template" in run.finetune(chat_template="broken.jinja", status=2).err
