"""The Modelfile in real Ollama: its prompts against the trained ones, and calls and thoughts in their fields."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import zoo
from chat_templates import NAMES, tokenizer_for
from grids import grid
from test_gguf import make_todays_base
from test_serving import PLAIN, REASONED, fit
from transformers import AutoTokenizer

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.export.ollama import modelfile
from nibbletune.io.errors import BadRow
from nibbletune.runs.record import PromptFormat
from nibbletune.runs.stored import read_record

PROPERTIES = {"city": {"type": "string", "description": 'As in "Oslo, <é>": or\\so.'}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks {{ ahead }}.", "parameters": SCHEMA}}
    for name in ("forecast", "other")
]
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo", "days": 2}}}
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}
ANSWER, RESULT = {"role": "assistant", "content": "Take a coat."}, {"role": "tool", "content": "Sleet"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CHATS = [[QUESTION], [SYSTEM, QUESTION], [QUESTION, ANSWER, QUESTION], [SYSTEM, *[QUESTION, ANSWER] * 2, QUESTION]]
TOOL_USE = [
    [QUESTION, CALLING, RESULT],
    [SYSTEM, QUESTION, CALLING, RESULT, ANSWER, QUESTION, CALLING, RESULT, CALLING, RESULT],
    [QUESTION, CALLING | {"tool_calls": [CALL, CALL], "content": "Wait."}, RESULT, RESULT],
]
ANY_BASE = SimpleNamespace(generation_config={}, context_length=None)


def prompts(create, gguf, name, settings, thinks):
    """Ollama's and ours, for each conversation."""
    trained = ChatFormat(tokenizer_for(name), settings)
    chat = ChatFormat(trained.tokenizer_to_save(with_tools=True), settings)
    run = read_record(tiny.ROOT / "tests/fixtures/format_2/finished")
    run = replace(run, thinking_rows=int(thinks), reasoning_rows=int(thinks), template_variables=settings.variables)
    Path("Modelfile").write_text(f"FROM ./{gguf}\n{modelfile.settings(chat, run, ANY_BASE)}")
    ask, switch = create("Modelfile"), trained.renderer().template.switch
    cases = [(turns, None) for turns in CHATS] + [(turns, TOOLS) for turns in CHATS + TOOL_USE]
    for think in (True, False) if thinks else (None,):
        for turns, tools in cases:
            row = Conversation(turns, tools, variables=switch(think) if thinks else {})
            try:
                ours = "".join(piece.text for piece in trained.renderer_of(row).prompt(row))
            except BadRow:  # Llama 3 takes one call at a time.
                continue
            rendered = ask(messages=turns, tools=tools, think=think, _debug_render_only=True)
            yield rendered["_debug_info"]["rendered_template"], ours.removeprefix(chat.bos)


def test_ollama_prompts_as_training_did(run, create):
    run.finetune(max_steps=1)
    run.export(gguf="f16", verify=False)
    quoting = PromptFormat(system_prompt='Say """{{ this }}""" \\n.')
    for name, settings, thinks in [
        ("smollm2", quoting, False),
        ("smollm2", PromptFormat("alpaca"), False),
        ("gemma3", PromptFormat(), False),
        ("llama3_1", PromptFormat(), False),
        ("qwen2_5", quoting, False),
        ("qwen3", PromptFormat(), True),
        ("qwen3_5_think", PromptFormat(), True),
        ("qwen3_5_think", PromptFormat(variables={"enable_thinking": False}), False),
        ("mistral_medium_3_5", PromptFormat(), True),
    ]:
        pairs = list(prompts(create, "export/export.f16.gguf", name, settings, thinks))
        assert len(pairs) >= 10
        for theirs, ours in pairs:
            assert theirs == ours, name


@grid(
    ("name", "thinks"),
    [("smollm2", True)],
    rest=[("qwen3_5_think", True), ("qwen3_5_think", False), ("qwen3_coder", False)],
)
def test_calls_and_thoughts_reach_their_fields(run, create, name, thinks):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Looks."}}]
    fit(
        run, name, [PLAIN, {"messages": [QUESTION, CALLING, RESULT, ANSWER], "tools": tools}] + [REASONED] * thinks, 120
    )
    ask, off = create("export/Modelfile"), {"think": False} if thinks else {}
    assert ask(messages=PLAIN["messages"][:1], **off)["message"]["content"] == "It is so."
    (call,) = ask(messages=[QUESTION], tools=tools, **off)["message"]["tool_calls"]
    assert {key: call["function"][key] for key in ("name", "arguments")} == CALL["function"]
    assert ask(messages=[QUESTION, CALLING, RESULT], tools=tools, **off)["message"]["content"] == "Take a coat."
    if thinks:
        message = ask(messages=REASONED["messages"][:1])["message"]
        assert (message["content"], message["thinking"].strip()) == ("The quick fox.", "Think it over.")


RELEASED = [name for name in NAMES if not re.search(r"training|_v\d", name)]
EXPORTED = [name for name in RELEASED if name.startswith(("qwen", "llama", "mistral", "gemma3", "smol"))]


def modelfile_for(name):
    trained = ChatFormat(tokenizer_for(name), PromptFormat())
    return modelfile.settings(ChatFormat(trained.tokenizer_to_save(with_tools=True), PromptFormat()), None, ANY_BASE)


@grid("name", ["gemma3", "llama3_1", "mistral_medium_3_5", "qwen3", "qwen3_5_think", "smollm2"], rest=EXPORTED)
def test_the_families_that_we_export_get_a_modelfile_with_tools(name):
    text = modelfile_for(name)
    assert "PARAMETER stop" in text
    assert ".Tools" in text or "RENDERER" in text


@grid("name", ["gemma4_v10", "gptoss"], rest=[name for name in RELEASED if name not in EXPORTED])
def test_every_other_template_gets_a_modelfile(name):
    assert "PARAMETER stop" in modelfile_for(name)


@grid("family", ["ministral3"], rest=["gemma3", "qwen3_5"])
def test_the_families_that_ollama_runs_itself_agree_there(run, create, family):
    window = {"sliding_window": 512} if family == "gemma3" else {}  # With a tiny one, Ollama differs from the others.
    run.finetune(base_model=make_todays_base(family, **window), bits=16, max_steps=4)
    run.export(gguf="f16", dtype="float32", verify=False)
    inputs = AutoTokenizer.from_pretrained("export").apply_chat_template(
        [QUESTION], add_generation_prompt=True, return_tensors="pt"
    )
    expected = zoo.stock("export")(**inputs).logits[0, -1].log_softmax(0).topk(5).values.tolist()
    first = create("export/Modelfile")(messages=[QUESTION], logprobs=True, top_logprobs=5)["logprobs"][0]
    assert [entry["logprob"] for entry in first["top_logprobs"]] == pytest.approx(expected, abs=0.01)
