"""Every chat template that ships with TRL, against its own rendering by transformers."""

import datetime
import json
import re
from pathlib import Path

import chat_templates
import numpy as np
import pytest
import tiny
import transformers
from chat_templates import tokenizer_for
from grids import grid
from policies import compare_first_step

from nibbletune.data import packing
from nibbletune.data.chat import replies
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.rows import RowParser
from nibbletune.runs.record import PromptFormat

# The token at which each family's servers stop. The first pattern that fits the template's name counts.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma4|diffusion_gemma": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s>",
    "olmo3_instruct.*training": "<|im_end|>",
    "mistral|olmo3": "<eos>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
CALL_STOPS = {"glm": "<|observation|>", "gptoss": "<|call|>", "gemma4(?!_v[26])|diffusion_gemma": "<|tool_response>"}


def chat(*texts, **fields):
    """`fields` go into every answer, numbered as it is."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    for number, turn in enumerate(turns[1::2], 1):
        turn |= {key: f"{value}{number}" for key, value in fields.items()}
    return {"messages": turns}


def tool_use(**fields):
    row = tiny.tool_row()
    row["messages"][1] |= {"content": ""} | fields
    row["messages"][2]["name"] = "forecast"
    return row


TWO_TURNS, TWO_REASONED = chat("Q1", "Ans1", "Q2", "Ans2"), chat("Q1", "Ans1", "Q2", "Ans2", reasoning_content="Why")


def exchanges(format, row):
    """Each answer's whole context and its trained text, from the tokens."""
    found, context = [], []
    for span in format.example(RowParser(()).parse(row)[1]):
        context = [] if span.opens_sequence else context
        if span.is_answer:
            found.append((format.tokenizer.decode(context), format.tokenizer.decode(span.ids)))
        context += span.ids
    return found


def own_rendering(name, messages, tools=None, thinks=False, ask=False):
    if name.startswith(("idefics", "smolvlm", "llava")):
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    switch = {"enable_thinking": thinks, "thinking": thinks}
    switch |= {"reasoning_effort": "high"} if thinks and name.startswith("mistral_medium") else {}
    return tokenizer_for(name).apply_chat_template(messages, tools, add_generation_prompt=ask, tokenize=False, **switch)


def by_family(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


@grid("name", chat_templates.VARIED, rest=chat_templates.NAMES)
def test_every_answer_is_what_the_template_writes_after_its_generation_prompt(name):
    format, stop = ChatFormat(tokenizer_for(name), PromptFormat()), by_family(STOPS, name)
    frame = format.renderer().frame
    assert format.tokenizer.convert_ids_to_tokens(format.stop_ids()[0]) == stop

    turns = TWO_TURNS["messages"]
    for end, (context, trained) in zip((1, 3), exchanges(format, TWO_TURNS), strict=True):
        assert context == own_rendering(name, turns[:end], ask=True)
        whole = own_rendering(name, turns[: end + 1])
        assert trained.endswith(stop) and trained.count(stop) == 1
        if whole.startswith(context):
            assert (whole + stop).startswith(context + trained)
        last_turn = (context + trained).rpartition(turns[end - 1]["content"])[2]
        assert last_turn.rfind("<think>") <= last_turn.rfind("</think>") < last_turn.index("Ans")
        assert replies.readable(trained.removesuffix(stop), frame).lstrip("\n") == turns[end]["content"]

    turns = TWO_REASONED["messages"]
    writes_reasoning = "Why1" in own_rendering(name, turns[:2], thinks=True)
    for end, (context, trained) in zip((1, 3), exchanges(format, TWO_REASONED), strict=True):
        if writes_reasoning or end == 1:
            assert context == own_rendering(name, turns[:end], thinks=True, ask=True)
        last_turn = (context + trained).rpartition(turns[end - 1]["content"])[2]
        if writes_reasoning:
            assert last_turn in own_rendering(name, turns[: end + 1], thinks=True) + stop
        else:
            opening, closing = ("<|channel>", "<channel|>") if "gemma4" in name else ("<think>", "</think>")
            assert re.findall(rf"{re.escape(opening)}|{re.escape(closing)}|Why|Ans", last_turn) == [
                opening,
                "Why",
                closing,
                "Ans",
            ]
        text = trained.removesuffix(stop)
        assert re.fullmatch(r"(<think>\n)?Why\d\n</think>\n\nAns\d", replies.readable(text, frame))
        for length in range(len(text)):  # Nothing that has been streamed is taken back.
            assert replies.readable(text, frame).startswith(
                replies.readable(replies.settled(text[:length], frame), frame)
            )

    row = tool_use()
    (asked, call), (context, answer) = exchanges(format, row)
    assert "Looks ahead." in asked and "Oslo" in call and "Sleet" in context and "Take a coat." in answer
    assert call.endswith(by_family(CALL_STOPS, name) or stop) and answer.endswith(stop)
    assert format.tokenizer.encode(call)[-1] in format.stop_ids()
    try:
        whole = own_rendering(name, row["messages"][:2], row["tools"])
    except Exception:  # It takes no such turn, or wants the arguments as text.
        whole = ""
    if "Oslo" in whole and "Looks ahead." in whole:
        assert asked == own_rendering(name, row["messages"][:1], row["tools"], ask=True)
        assert context == own_rendering(name, row["messages"][:3], row["tools"], ask=True)
        assert call.removeprefix("</think>").removesuffix("<|observation|>") in whole
    else:
        assert ("<｜tool▁call▁begin｜>" if re.match("deepseekv3(?!_v3)", name) else "<tool_call>") in call


def trained(run, name, rows, *words, **options):
    """The sequences as text, with what is trained between [[ and ]]."""
    tokenizer = tokenizer_for(name)
    base = Path(name) if Path(name).exists() else tiny.save_model(name, tokenizer=tokenizer)
    examples, outcome = run.examples(tiny.write_rows("data.jsonl", rows), *words, base_model=base, **options)
    texts = []
    for example in examples:
        marked = [
            tokenizer.decode(token) if label == -100 else f"[[{tokenizer.decode(token)}]]"
            for token, label in zip(example["input_ids"], example["labels"], strict=True)
        ]
        texts.append("".join(marked).replace("]][[", ""))
    return texts, outcome


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "A", "reasoning_content": "W"},
        {"content": "A", "thinking": "W"},
        {"content": "<think>W</think>A"},
        {"content": "W\n</think>\n\nA"},
        {"content": "<think>W</think>A", "reasoning_content": "W"},
        {"content": "<|channel>thought\nW\n<channel|>A"},
        {"content": [{"type": "thinking", "thinking": "W"}, {"type": "text", "text": "A"}]},
        {"parts": [{"text": "W", "thought": True}, {"text": "A"}]},
        {"content": [{"reasoningContent": {"reasoningText": {"text": "W"}}}, {"text": "A"}]},
    ],
)
def test_reasoning_goes_where_the_family_puts_it_however_the_row_holds_it(answer):
    row = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant"} | answer] * 2}
    expected = "<|channel|>analysis<|message|>W<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>"
    assert [text for _, text in exchanges(ChatFormat(tokenizer_for("gptoss"), PromptFormat()), row)] == [expected] * 2
    context, _ = exchanges(ChatFormat(tokenizer_for("qwen3_8"), PromptFormat()), row)[1]
    assert "assistant\n<think>\nW\n</think>\n\nA<|im_end|>" in context


@pytest.mark.parametrize("answer", ["Write `</think>` last.", "Cut '^.*?</think>' off.", "The tag (</think>) ends it."])
def test_an_answer_that_only_mentions_the_tag_stays_whole(answer):
    format = ChatFormat(tokenizer_for("gptoss"), PromptFormat())
    assert exchanges(format, chat("Q", answer))[0][1] == f"<|channel|>final<|message|>{answer}<|return|>"
    ((_, text),) = exchanges(format, chat("Q", "<think>Write `</think>` last.</think>A"))
    assert text.startswith("<|channel|>analysis<|message|>Write `</think>` last.<|end|>")


def test_reasoning_that_is_cut_off_is_refused(run):
    base, data = tiny.save_model("base", tokenizer=tokenizer_for("qwen3")), [chat("Q", "<think>\nAnd so")]
    assert "never closed" in run.finetune(base_model=base, data_path=tiny.write_rows("a.jsonl", data), status=2).err


def test_the_saved_thinking_switch_is_that_of_the_rows_that_are_trained(run):
    rows = [chat("Q", "A", reasoning_content="W")] * 2 + [chat("Q", "A")] * 9
    assert '"enable_thinking": false' in trained(run, "qwen3", rows)[1].out
    (text,), outcome = trained(run, "qwen3", rows, max_train_samples=1, data_seed=2)
    assert "W" in text and '"enable_thinking": true' in outcome.out


def test_an_answer_that_is_context_only_is_not_counted_as_cut(run):
    row = chat("Q1", "A1", "Q2", "A2", reasoning_content="W")
    row["messages"][1] |= {"weight": 0, "reasoning_content": "W " * 200}
    assert len(trained(run, "qwen3", [row], "--drop_truncations", cutoff_len=90)[0]) == 1


def test_the_flag_and_then_the_row_override_the_thinking_switch(run):
    rows = [chat("Q", "A"), chat("Q", "A") | {"chat_template_kwargs": {"enable_thinking": False, "tpyo": 1}}]
    (on, off), outcome = trained(run, "qwen3", rows, chat_template_kwargs='{"enable_thinking": true}')
    assert on.endswith("assistant\n[[<think>\n\n</think>\n\nA<|im_end|>]]")
    assert off.endswith("assistant\n<think>\n\n</think>\n\n[[A<|im_end|>]]")
    assert "tpyo in chat_template_kwargs has no effect" in outcome.err

    Path("c.yaml").write_text("chat_template_kwargs: {enable_thinking: false}")
    (text,), outcome = trained(run, "qwen3", [chat("Q", "A", reasoning_content="W")], config="c.yaml")
    assert text == off and "in 1 row, the template leaves out" in outcome.err
    assert "Mend --chat_template" in run.finetune(chat_template_kwargs='{"tokenize": true}', status=2).err
    assert "takes a JSON object" in run.finetune(chat_template_kwargs="enable_thinking=false", status=2).err


def test_what_a_template_cannot_write_is_said_or_refused(run):
    (text,), outcome = trained(run, "deepseek_r1_distill", [chat("Q", "A")])
    assert text.endswith("<think>\n[[\n</think>\n\nA<｜end▁of▁sentence｜>]]") and "well-formed answer" in outcome.err
    row = tool_use()
    row["messages"][1]["tool_calls"] *= 2  # gpt-oss writes the first call only.
    assert "the template leaves out calls" in trained(run, "gptoss", [row], columns="unused=tool_calls")[1].err
    assert "only some of a turn's calls" in run.finetune(base_model="gptoss", data_path="data.jsonl", status=2).err


def test_an_opening_greeting_is_trained_where_the_template_has_a_prompt_for_it(run):
    row = {"messages": chat("", "Hi", "Q", "A")["messages"][1:]}
    assert re.findall(r"\[\[(.*?)<", trained(run, "qwen2", [row])[0][0]) == ["Hi", "A"]
    (text,), outcome = trained(run, "qwen3_5_think", [row])
    assert re.findall(r"\[\[(.*?)<", text) == ["A"] and "1 open with a greeting" in outcome.out


def test_a_rewritten_conversation_is_one_example_whose_sequences_are_cut_apart(run):
    row = chat("Q1", "A1", "Q2", "A2", "Q3", "A3", reasoning_content="W")
    row["messages"][1]["reasoning_content"], row["messages"][3]["weight"] = "long " * 99, 0
    (first, last), outcome = trained(run, "qwen3", [row], cutoff_len=90)
    assert first.endswith("]]") and "A1" not in first and last.endswith("[[<think>\nW3\n</think>\n\nA3<|im_end|>]]")
    assert "1 to train on" in outcome.out and "1 cut" in outcome.out and "rewrites earlier turns" in outcome.err

    first, second = trained(run, "qwen3", [TWO_REASONED], "--train_on_inputs")[0]
    assert first.startswith("[[<|im_start|>user") and second.startswith(
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA[[ns1"
    )


@pytest.mark.parametrize("fast", [True, False])
def test_rewritten_conversations_have_the_gradient_of_their_sequences(run, fast):
    base = tiny.save_model("base", tokenizer=tokenizer_for("gptoss"))
    rows = [chat(*(f"{word} {number}" for word in "QAQAQA"), reasoning_content="W") for number in range(3)]
    compare_first_step(run, base, 16, tiny.write_rows("data.jsonl", rows), fast=fast)
    assert tiny.read_json("run/run.json")["training_examples"] == 3


def test_a_conversation_is_split_over_passes_only_if_it_is_too_large_for_one():
    ids = [np.r_[np.arange(20), np.full(10, 99 + number)].astype(np.int32) for number in range(4)]
    group = Group(*(TokenSequence(own, own > 50) for own in ids), is_separable=True)
    assert [batch.input_ids.size for batch in packing.pack([group], 60)] == [60]
    assert [batch.input_ids.size for batch in packing.pack([group], 59)] == [40, 40]
    assert [batch.input_ids.shape for batch in packing.pad([group], 60)] == [(2, 30), (2, 30)]
    assert len(packing.pack([Group(*group.sequences)], 59)) == 1


def test_named_templates_are_used_and_exported(run):
    tokenizer = tiny.byte_level()
    for_tools = "{% for tool in tools %}{% endfor %}" + (chat_templates.FOLDER / "qwen2_5.jinja").read_text()
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": for_tools, "rag": "other"}
    options = {"base_model": tiny.save_model("base", tokenizer=tokenizer), "system_prompt": "Be brief."}
    rows = [tool_use(), chat("Q", "A")]
    examples, outcome = run.examples(tiny.write_rows("data.jsonl", rows), **options)
    run.finetune(data_path="data.jsonl", **options)
    run.export()
    exported = transformers.AutoTokenizer.from_pretrained("export")
    assert exported.chat_template["rag"] == "other" and "no place for tool calls" not in outcome.err
    for row, example in zip(rows, examples, strict=True):
        text = exported.apply_chat_template(row["messages"], row.get("tools"), tokenize=False)
        assert text == tokenizer.decode(example["input_ids"]) + "\n" and "Be brief." in text
        assert ("# Tools" in text) == ("tools" in row)


def test_a_run_keeps_its_date(run, monkeypatch):
    day = datetime.date(2020, 2, 3)

    class Then(datetime.date):
        @classmethod
        def today(cls):
            return day

    options = {"base_model": tiny.save_model("base", tokenizer=tokenizer_for("llama3_2")), "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(datetime, "date", Then)
        run.finetune(**options)
    run.finetune(resume_from_checkpoint="run", max_steps=4, cache_dir="cold", dump_examples="dump.jsonl", **options)
    example = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    assert "Today Date: 03 Feb 2020" in tokenizer_for("llama3_2").decode(example["input_ids"])
    assert tiny.read_json("run/run.json")["template_date"] == "2020-02-03"


def test_a_base_with_its_instruct_models_tokenizer_learns_to_stop(run):
    base = tiny.save_model("base", tokenizer=tiny.byte_level(eos="<|endoftext|>"))
    assert "never learnt to stop at <|im_end|>" in run.finetune(base_model=base, tokenizer=run.model).err
    rows = tiny.read_json("run/adapter_config.json")["trainable_token_indices"]["lm_head"]
    assert tiny.chat_tokenizer().eos_token_id in rows
